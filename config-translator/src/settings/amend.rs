//! Adds entries to a settings file, keeping its comments, order and spelling.

use jsonc_parser::cst::{CstInputValue, CstRootNode};
use jsonc_parser::errors::ParseError;
use serde_json::json;

use super::dialects::ALIASES;
use super::read::{SYNTAX, decode, describe, syntax_fault};
use super::{Error, PathEntry, Settings};

/// One more entry for a list of the settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Addition {
    /// For `filesystem.allowWrite`.
    Write(PathEntry),
    /// For `filesystem.allowRead`.
    Read(PathEntry),
    /// For `network.publish`.
    Publish(String),
    /// For `network.allowedDomains`.
    Host(String),
    /// For `network.allowUnixSockets`.
    Socket(String),
}

impl Addition {
    /// The section and the key of its list.
    pub fn list(&self) -> (&'static str, &'static str) {
        match self {
            Self::Write(_) => ("filesystem", "allowWrite"),
            Self::Read(_) => ("filesystem", "allowRead"),
            Self::Publish(_) => ("network", "publish"),
            Self::Host(_) => ("network", "allowedDomains"),
            Self::Socket(_) => ("network", "allowUnixSockets"),
        }
    }

    /// Adds the entry to `settings`.
    pub fn apply(self, settings: &mut Settings) {
        let Settings {
            filesystem,
            network,
            ..
        } = settings;
        match self {
            Self::Write(path) => filesystem.get_or_insert_default().allow_write.push(path),
            Self::Read(path) => filesystem.get_or_insert_default().allow_read.push(path),
            Self::Publish(ports) => network
                .publish
                .extend(serde_json::from_value::<super::Publish>(ports.into()).ok()),
            Self::Host(host) => network.allowed_domains.push(host),
            Self::Socket(path) => network.allow_unix_sockets.push(path),
        }
    }

    fn json(&self) -> String {
        match self {
            Self::Write(entry) | Self::Read(entry) => json!(entry),
            Self::Host(text) | Self::Socket(text) | Self::Publish(text) => json!(text),
        }
        .to_string()
    }
}

/// The text of the settings in `bytes`, with `additions` at the end of their lists.
pub fn amend(bytes: &[u8], origin: &str, additions: &[Addition]) -> Result<String, Error> {
    Settings::parse(bytes, origin)?;
    let mut text = decode(bytes, origin)?.into_owned();
    let mut rest = Vec::from_iter(additions);
    while let Some(list) = rest.first().map(|addition| addition.list()) {
        let entries = rest.extract_if(.., |addition| addition.list() == list);
        let entries: Vec<_> = entries.map(Addition::json).collect();
        text = append(&text, list, &entries)
            .map_err(|error| describe(&syntax_fault(&error, &text), &text, origin))?;
    }
    Ok(text)
}

/// The parser goes through a whole list to add to it. So it adds only two marks, which show where
/// the entries belong and how this file separates them. No settings hold a NUL.
fn append(text: &str, (name, key): (&str, &str), entries: &[String]) -> Result<String, ParseError> {
    let file = CstRootNode::parse(text, &SYNTAX)?;
    let section = file.object_value_or_set().object_value_or_set(name);
    let mut aliases = ALIASES.iter();
    let alias = aliases.find(|(home, _, lists)| *home == name && *lists == [key]);
    let aliased = alias.and_then(|(_, alias, _)| section.array_value(alias));
    let list = aliased.unwrap_or_else(|| section.array_value_or_set(key));
    for _ in 0..2 {
        list.append(CstInputValue::Number("\0".to_owned()));
    }
    let marked = file.to_string();
    let mut parts = marked.split('\0');
    let [before, between, after] = [(); 3].map(|()| parts.next().unwrap_or_default());
    Ok([before, &entries.join(between), after].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_the_files_own_spelling_survive() {
        let text = "{\n  // why\n  \"network\": {\"allowed_domains\": [\"a.test\"]}\n}\n";
        let amended = amend(text.as_bytes(), "s", &[Addition::Host("b.test".into())]).unwrap();
        assert_eq!(
            amended,
            text.replace(r#""a.test""#, r#""a.test", "b.test""#)
        );
    }

    #[test]
    fn an_odd_name_stays_one_entry() {
        let name = "/a\", \"/\\\n\u{1b}*";
        let additions = [
            Addition::Write(PathEntry::literal(name)),
            Addition::Write(name.into()),
            Addition::Socket(name.into()),
        ];
        let amended = amend(b"{}", "s", &additions).unwrap();
        let mut expected = Settings::default();
        additions
            .into_iter()
            .for_each(|one| one.apply(&mut expected));
        assert_eq!(Settings::parse(amended.as_bytes(), "s").unwrap(), expected);
    }
}
