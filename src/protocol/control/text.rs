//! Arguments, paths and variables, which need not be UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::{Deserialize, Serialize};

/// A JSON string, or a list of bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Text {
    Unicode(String),
    Bytes(Vec<u8>),
}

impl Text {
    pub fn pairs(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Vec<(Self, Self)> {
        variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    pub fn variables(pairs: Vec<(Self, Self)>) -> Vec<(OsString, OsString)> {
        pairs
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}

impl From<OsString> for Text {
    fn from(text: OsString) -> Self {
        text.into_string()
            .map_or_else(|text| Self::Bytes(text.into_vec()), Self::Unicode)
    }
}

impl From<Text> for OsString {
    fn from(text: Text) -> Self {
        match text {
            Text::Unicode(text) => text.into(),
            Text::Bytes(bytes) => Self::from_vec(bytes),
        }
    }
}
