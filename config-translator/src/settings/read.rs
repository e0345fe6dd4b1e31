//! From a file to [`Settings`]: bytes → text → syntax tree → dialects folded → types → checks.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use jsonc_parser::errors::{ParseError, ParseErrorKind};
use jsonc_parser::{CollectOptions, ParseOptions};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::fault::{Fault, Kind, shortened};
use super::tree::Node;
use super::{
    Credentials, Environment, Filesystem, Git, Network, Resources, Settings, dialects, validate,
};

/// The file in the home folder that applies when none is named.
pub const DEFAULT_FILE: &str = ".srt-settings.json";
/// The largest settings file: room for about 100,000 entries.
pub const MAX_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;

/// JSON with comments and trailing commas, and none of the guesses of looser dialects.
pub(super) const SYNTAX: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

/// Why settings cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be read.
    #[error("cannot read the settings file {}: {cause}", path.display())]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The content is wrong. The text reads `FILE:LINE:COLUMN: KEY: what is wrong`.
    #[error("{0}")]
    Invalid(String),
}

impl Settings {
    /// Reads the file at `path`.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_file(path)?, &path.display().to_string())
    }

    /// Reads the `named` file, or else [`DEFAULT_FILE`] in `home`, whose absence means the default
    /// settings. Gives the path even then, since a workload must not be able to make that file.
    pub fn find(
        named: Option<&Path>,
        home: Option<&Path>,
    ) -> Result<(Self, Option<PathBuf>), Error> {
        if let Some(path) = named {
            return Ok((Self::load(path)?, Some(path.to_owned())));
        }
        let Some(path) = home.map(|home| home.join(DEFAULT_FILE)) else {
            return Ok((Self::default(), None));
        };
        // A dangling link is not an absent file: its rules were meant to apply.
        let absent = path.symlink_metadata().is_err_and(|error| {
            matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            )
        });
        let settings = if absent {
            Self::default()
        } else {
            Self::load(&path)?
        };
        Ok((settings, Some(path)))
    }

    /// Reads settings from `bytes`. Errors name `origin` as their source.
    pub fn parse(bytes: &[u8], origin: &str) -> Result<Self, Error> {
        let text = decode(bytes, origin)?;
        interpret(&text).map_err(|fault| describe(&fault, &text, origin))
    }
}

/// Reads another kind of file that is written as settings are, with the same messages for its faults.
pub fn parse_as<T: serde::de::DeserializeOwned>(bytes: &[u8], origin: &str) -> Result<T, Error> {
    let text = decode(bytes, origin)?;
    let read = syntax_tree(&text)
        .and_then(|root| inspect(&root, 0).and_then(|()| T::deserialize(Node(&root))));
    read.map_err(|fault| describe(&fault, &text, origin))
}

/// The bytes of a settings file, or enough of them to see that there are too many. It may be a
/// pipe, or a device that never ends.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::Unreadable {
            path: path.to_owned(),
            cause,
        })?;
    Ok(bytes)
}

pub(super) fn decode<'a>(bytes: &'a [u8], origin: &str) -> Result<Cow<'a, str>, Error> {
    if bytes.len() > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        let message = format!("{origin}: settings may be at most {limit} MiB");
        return Err(Error::Invalid(message));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let spoiled = malformed.then(|| text.find(char::REPLACEMENT_CHARACTER));
    match spoiled.flatten().or_else(|| text.find('\0')) {
        Some(at) => {
            let message = "this is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8";
            Err(describe(&Fault::new(at, message), &text, origin))
        }
        None => Ok(text),
    }
}

fn syntax_tree(text: &str) -> Result<Value<'_>, Fault> {
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &SYNTAX);
    let root = parsed.map_err(|error| syntax_fault(&error, text))?.value;
    root.ok_or_else(|| Fault::new(0, "the settings are empty; write {} for the defaults"))
}

pub(super) fn syntax_fault(error: &ParseError, text: &str) -> Fault {
    let at = error.range().start;
    // A curly quote or an invisible character is hard to find by its column alone.
    let found = text.get(at..).and_then(|rest| rest.chars().next());
    match (error.kind(), found) {
        (ParseErrorKind::NestingDepthExceeded, _) => too_deep(at),
        (kind @ ParseErrorKind::UnexpectedToken, Some(found)) => {
            Fault::new(at, format_args!("invalid JSON: {kind} {found:?}"))
        }
        (kind, _) => Fault::new(at, format_args!("invalid JSON: {kind}")),
    }
}

fn too_deep(at: usize) -> Fault {
    Fault::new(at, format_args!("nested more than {MAX_DEPTH} deep"))
}

fn interpret(text: &str) -> Result<Settings, Fault> {
    let mut root = syntax_tree(text)?;
    inspect(&root, 0)?;
    let switches = match &mut root {
        Value::Object(object) => dialects::fold(object)?,
        other => return Err(Fault::new(other.start(), "expected an object: { ... }")),
    };
    let mut settings = Settings::deserialize(Node(&root)).map_err(point_to_section)?;
    validate::check(&settings)
        .map_err(|flaw| Fault::new(offset_of(&root, &flaw.place), flaw.message))?;
    switches.apply(&mut settings.network);
    Ok(settings)
}

/// Refuses what JSON permits but no setting can mean.
fn inspect(value: &Value<'_>, depth: usize) -> Result<(), Fault> {
    let no_nul = |text: &str, at| match text.contains('\0') {
        true => Err(Fault::new(at, "holds a NUL character")),
        false => Ok(()),
    };
    match value {
        _ if depth > MAX_DEPTH => Err(too_deep(value.start())),
        Value::StringLit(text) => no_nul(&text.value, text.start()),
        Value::Array(list) => list
            .elements
            .iter()
            .try_for_each(|one| inspect(one, depth + 1)),
        Value::Object(object) => {
            let mut seen = HashSet::new();
            object.properties.iter().try_for_each(|property| {
                let (key, at) = (property.name.as_str(), property.start());
                if !seen.insert(key) {
                    return Err(Fault::new(at, "duplicate key; merge it with the first"));
                }
                no_nul(key, at)?;
                inspect(&property.value, depth + 1)
            })
        }
        _ => Ok(()),
    }
}

/// A key that is spelled right but stands in the wrong section is better told where it belongs.
fn point_to_section(fault: Fault) -> Fault {
    let (Kind::UnknownKey { key, .. }, Some(at)) = (&fault.kind, fault.at) else {
        return fault;
    };
    let homes: Vec<_> = [
        ("at the top level", keys_of::<Settings>()),
        ("under filesystem", keys_of::<Filesystem>()),
        ("under network", keys_of::<Network>()),
        ("under environment", keys_of::<Environment>()),
        ("under credentials", keys_of::<Credentials>()),
        ("under git", keys_of::<Git>()),
        ("under resources", keys_of::<Resources>()),
    ]
    .into_iter()
    // Short words such as "allow" say too little about what was meant.
    .filter(|(_, keys)| key.len() > 5 && keys.contains(&key.as_str()))
    .map(|(home, _)| home)
    .collect();
    if homes.is_empty() {
        return fault;
    }
    let homes = homes.join(" or ");
    Fault::new(
        at,
        format_args!("unknown key here; {key:?} belongs {homes}"),
    )
}

/// serde tells a type's keys only when it meets one that it does not know.
fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
    let probed = syntax_tree(r#"{"": 0}"#).and_then(|probe| T::deserialize(Node(&probe)));
    match probed.err().map(|fault| fault.kind) {
        Some(Kind::UnknownKey { known, .. }) => known,
        _ => &[],
    }
}

/// Where the value at a dotted `place` starts, or its nearest parent.
fn offset_of(root: &Value<'_>, place: &str) -> usize {
    let mut value = root;
    for step in place.split('.') {
        let next = match value {
            Value::Object(object) => object.get(step).map(|property| &property.value),
            Value::Array(list) => step.parse().ok().and_then(|i: usize| list.elements.get(i)),
            _ => None,
        };
        let Some(next) = next else { break };
        value = next;
    }
    value.start()
}

/// The key, as written, of the innermost value that covers the offset `at`.
fn key_at(root: &Value<'_>, at: usize) -> String {
    let covers = |node: &dyn Ranged| (node.start()..node.end()).contains(&at);
    let (mut key, mut value) = (String::new(), root);
    for _ in 0..8 {
        if let Value::Object(object) = value
            && let Some(property) = object.properties.iter().find(|one| covers(*one))
        {
            let name = shortened(property.name.as_str());
            let dot = if key.is_empty() { "" } else { "." };
            let _ = write!(key, "{dot}{}", name.escape_debug());
            value = &property.value;
        } else if let Value::Array(list) = value
            && let Some(index) = list.elements.iter().position(|one| covers(one))
        {
            let _ = write!(key, "[{index}]");
            value = &list.elements[index];
        }
    }
    key
}

pub(super) fn describe(fault: &Fault, text: &str, origin: &str) -> Error {
    let at = fault.at.unwrap_or(0);
    let before = text.get(..at).unwrap_or(text);
    let line = before.matches('\n').count() + 1;
    let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
    let key = syntax_tree(text).map_or(String::new(), |root| key_at(&root, at));
    let colon = if key.is_empty() { "" } else { ": " };
    Error::Invalid(format!("{origin}:{line}:{column}: {key}{colon}{fault}"))
}
