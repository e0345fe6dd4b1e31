//! What is wrong with a settings file, in words for the person who wrote it.

use std::fmt;

use serde::de::{self, Expected, Unexpected};

/// A flaw in the text. The reader turns its offset into a line, a column and a key.
#[derive(Debug)]
pub(super) struct Fault {
    pub at: Option<usize>,
    pub kind: Kind,
}

#[derive(Debug)]
pub(super) enum Kind {
    UnknownKey {
        key: String,
        known: &'static [&'static str],
    },
    Other(String),
}

impl Fault {
    pub fn new(at: usize, message: impl fmt::Display) -> Self {
        <Self as de::Error>::custom(message).or_at(at)
    }

    /// Places the fault, unless something deeper in the file already has.
    pub fn or_at(mut self, at: usize) -> Self {
        self.at.get_or_insert(at);
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Other(message) => f.write_str(message),
            Kind::UnknownKey { key, known } => match nearest(key, known) {
                Some((name, true)) => write!(f, "unknown key; did you mean {name:?}?"),
                Some((name, false)) => write!(f, "unknown key; the nearest known one is {name:?}"),
                None => f.write_str("unknown key"),
            },
        }
    }
}

impl std::error::Error for Fault {}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self {
            at: None,
            kind: Kind::Other(message.to_string()),
        }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(value) => value.to_string(),
            Unexpected::Unsigned(value) => value.to_string(),
            Unexpected::Signed(value) => value.to_string(),
            Unexpected::Float(value) => value.to_string(),
            // The text may be a secret that was put under the wrong key, so it is not repeated.
            Unexpected::Str(_) => "a string".to_owned(),
            Unexpected::Unit => "null".to_owned(),
            Unexpected::Seq => "a list".to_owned(),
            Unexpected::Map => "an object".to_owned(),
            other => other.to_string(),
        };
        Self::custom(format_args!("expected {}, found {found}", plain(expected)))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let Unexpected::Str(text) = found else {
            return Self::invalid_type(found, expected);
        };
        let text = shortened(text);
        Self::custom(format_args!("expected {}, found {text:?}", plain(expected)))
    }

    fn unknown_variant(word: &str, known: &'static [&'static str]) -> Self {
        let known: Vec<_> = known.iter().map(|name| format!("{name:?}")).collect();
        let (known, word) = (known.join(", "), shortened(word));
        Self::custom(format_args!("expected one of {known}, found {word:?}"))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        let key = shortened(key);
        Self {
            at: None,
            kind: Kind::UnknownKey { key, known },
        }
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format_args!("the key {key:?} is missing"))
    }
}

/// serde names what it wants by its Rust type.
fn plain(expected: &dyn Expected) -> String {
    let text = expected.to_string();
    let plain = match text.as_str() {
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "a map" => "an object",
        "u16" => "a port from 1 to 65535",
        "u8" | "u32" => "a small whole number",
        "f64" => "a number",
        _ => return text,
    };
    plain.to_owned()
}

/// `text`, cut to a length that suits a message.
pub(crate) fn shortened(text: &str) -> String {
    match text.char_indices().nth(160) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// The known key most like `key`, and whether it is close enough to be a slip.
fn nearest(key: &str, known: &[&'static str]) -> Option<(&'static str, bool)> {
    let fold = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let key = fold(key);
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&key, &fold(name));
    let scored = known.iter().rev().map(|name| (*name, likeness(name)));
    let (name, score) = scored.max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some((name, score >= 0.6))
}
