//! The `filesystem` and `git` sections.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Fallback, is_default};

/// Reads are open unless denied. Writes are closed unless allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Filesystem {
    /// With "allow", a path that no list names is writable, and no name is protected.
    #[serde(skip_serializing_if = "is_default")]
    pub default: Option<Fallback>,
    /// Switches off every file rule, the protected names included.
    #[serde(skip_serializing_if = "is_default")]
    pub disabled: bool,
    /// Paths that cannot be read.
    #[serde(skip_serializing_if = "is_default")]
    pub deny_read: Vec<PathEntry>,
    /// Paths inside a denied folder that can be read after all. The more specific rule wins.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_read: Vec<PathEntry>,
    /// Paths that can be written.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_write: Vec<PathEntry>,
    /// Paths that cannot be written, whatever else allows them.
    #[serde(skip_serializing_if = "is_default")]
    pub deny_write: Vec<PathEntry>,
    /// Paths that are hidden until the owner says yes to a read.
    #[serde(skip_serializing_if = "is_default")]
    pub ask_read: Vec<PathEntry>,
    /// Paths at which each write waits for the owner's yes, inside a write root or outside.
    #[serde(skip_serializing_if = "is_default")]
    pub ask_write: Vec<PathEntry>,
    /// Paths whose changes stay in a private copy until the user accepts them.
    #[serde(skip_serializing_if = "is_default")]
    pub hold: Vec<PathEntry>,
    /// Folders of which each project has a version of its own, as it has of a preset's caches.
    #[serde(skip_serializing_if = "is_default")]
    pub per_project: Vec<String>,
    /// Lets any key of a repository's config change, including those that run programs.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_git_config: bool,
    /// Protected names to treat as ordinary ones, such as ".vscode".
    #[serde(skip_serializing_if = "is_default")]
    pub unprotect: Vec<String>,
}

/// Access to git repositories.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Git {
    /// Makes the working directory's git folder writable from a linked worktree, a submodule or a
    /// subfolder. Its hooks and config stay guarded.
    #[serde(skip_serializing_if = "is_default")]
    pub allow_repository: bool,
    /// Repositories that git should trust though another user owns them. It grants no write.
    #[serde(skip_serializing_if = "is_default")]
    pub safe_directories: Vec<String>,
}

/// One entry of a list of paths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathEntry {
    /// Absolute, relative to the working directory, or starting with `~`.
    pub path: String,
    /// `*`, `?` and `[` in the path stand for themselves.
    pub literal: bool,
}

impl PathEntry {
    /// An entry in which no character is a wildcard.
    pub fn literal(path: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            literal: true,
        }
    }
}

impl From<&str> for PathEntry {
    fn from(path: &str) -> Self {
        path.to_owned().into()
    }
}

impl From<String> for PathEntry {
    fn from(path: String) -> Self {
        Self {
            path,
            literal: false,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Spelled<'a> {
    path: Cow<'a, str>,
    #[serde(default)]
    literal: bool,
}

impl Serialize for PathEntry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.literal {
            return serializer.serialize_str(&self.path);
        }
        let spelled = Spelled {
            path: Cow::Borrowed(&self.path),
            literal: true,
        };
        spelled.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PathEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = PathEntry;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a path, or {"path": "...", "literal": true}"#)
            }

            fn visit_str<E: de::Error>(self, path: &str) -> Result<PathEntry, E> {
                Ok(path.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<PathEntry, A::Error> {
                let Spelled { path, literal } =
                    Spelled::deserialize(MapAccessDeserializer::new(map))?;
                let path = path.into_owned();
                Ok(PathEntry { path, literal })
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl JsonSchema for PathEntry {
    fn schema_name() -> Cow<'static, str> {
        "PathEntry".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A path or glob: absolute, relative to the working directory, or starting with ~.",
            "anyOf": [
                {"type": "string", "minLength": 1},
                {
                    "type": "object",
                    "properties": {
                        "path": {"type": "string", "minLength": 1},
                        "literal": {"type": "boolean", "description": "No character of the path is a wildcard."}
                    },
                    "required": ["path"],
                    "additionalProperties": false
                }
            ]
        })
    }
}
