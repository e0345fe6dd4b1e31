//! The settings reader, through its public interface.

mod denials;
mod faults;
mod properties;
mod spellings;

use config_translator::settings::Settings;

/// A file of the first release that sets every key to something other than its default.
const EVERY_KEY: &str = include_str!("fixtures/0.1.json");

#[track_caller]
fn read(text: impl AsRef<[u8]>) -> Settings {
    Settings::parse(text.as_ref(), "s.json").unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn refusal(text: impl AsRef<[u8]>) -> String {
    Settings::parse(text.as_ref(), "s.json")
        .unwrap_err()
        .to_string()
}
