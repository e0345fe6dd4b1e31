//! The spellings of request rules: the allow, ask and deny lists of the `network` section.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// One entry of an ask or deny list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restriction {
    /// What it covers, each as `host` or `host/path`. Never empty.
    pub paths: Vec<String>,
    /// It applies only if the sandbox's owner says that this holds of the request.
    pub when: Option<Value>,
    /// What it leaves alone.
    pub unless: Vec<RequestGrant>,
    /// Text to show with a refusal or a question.
    pub reason: Option<String>,
    /// The most that a yes may cover.
    pub yes_lasts: Option<YesLasts>,
}

/// How long a yes to an ask rule's question may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum YesLasts {
    /// Each request is asked about.
    Request,
    /// Until the sandbox ends.
    Session,
}

/// One path of an allow list, or of an `unless`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestGrant {
    /// `host` or `host/path`. Only an `unless` may leave it out, and then means every request.
    pub path: Option<String>,
    /// As in a [`Restriction`].
    pub when: Option<Value>,
}

impl From<&str> for Restriction {
    fn from(path: &str) -> Self {
        Self {
            paths: vec![path.to_owned()],
            ..Self::default()
        }
    }
}

impl From<&str> for RequestGrant {
    fn from(path: &str) -> Self {
        Self {
            path: Some(path.to_owned()),
            when: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct SpelledRestriction {
    #[serde(deserialize_with = "one_or_more")]
    path: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    when: Option<Value>,
    #[serde(
        default,
        deserialize_with = "exceptions",
        skip_serializing_if = "Vec::is_empty"
    )]
    unless: Vec<RequestGrant>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    yes_lasts: Option<YesLasts>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SpelledGrant {
    #[serde(
        default,
        deserialize_with = "one_or_more",
        skip_serializing_if = "Vec::is_empty"
    )]
    path: Vec<String>,
    #[serde(default)]
    when: Option<Value>,
}

impl Serialize for RequestGrant {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (&self.path, &self.when) {
            (Some(path), None) => serializer.serialize_str(path),
            _ => SpelledGrant {
                path: self.path.iter().cloned().collect(),
                when: self.when.clone(),
            }
            .serialize(serializer),
        }
    }
}

/// Reads a bare `"host/path"`, or whatever object `T` is, as a [`Restriction`].
struct RuleVisitor<T>(fn(T) -> Restriction);

impl<'de, T: Deserialize<'de>> Visitor<'de> for RuleVisitor<T> {
    type Value = Restriction;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#""host/path", or an object with a "path""#)
    }

    fn visit_str<E: de::Error>(self, path: &str) -> Result<Restriction, E> {
        Ok(path.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Restriction, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(self.0)
    }
}

impl<'de> Deserialize<'de> for Restriction {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RuleVisitor(|spelled: SpelledRestriction| Self {
            paths: spelled.path,
            when: spelled.when,
            unless: spelled.unless,
            reason: spelled.reason,
            yes_lasts: spelled.yes_lasts,
        }))
    }
}

impl Serialize for Restriction {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let [path] = &self.paths[..]
            && *self == path.as_str().into()
        {
            return serializer.serialize_str(path);
        }
        let spelled = SpelledRestriction {
            path: self.paths.clone(),
            unless: self.unless.clone(),
            reason: self.reason.clone(),
            when: self.when.clone(),
            yes_lasts: self.yes_lasts,
        };
        spelled.serialize(serializer)
    }
}

/// Reads an allow list, with one grant for each path.
pub(super) fn grants<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<RequestGrant>, D::Error> {
    let grants = exceptions(deserializer)?;
    match grants.iter().all(|grant| grant.path.is_some()) {
        true => Ok(grants),
        false => Err(de::Error::missing_field("path")),
    }
}

/// The same for an `unless`, where a condition can stand alone.
fn exceptions<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<RequestGrant>, D::Error> {
    struct Grant(Restriction);

    impl<'de> Deserialize<'de> for Grant {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let rule = RuleVisitor(|spelled: SpelledGrant| Restriction {
                paths: spelled.path,
                when: spelled.when,
                ..Restriction::default()
            });
            let grant = deserializer.deserialize_any(rule)?;
            match grant == Restriction::default() {
                true => Err(de::Error::missing_field("path")),
                false => Ok(Self(grant)),
            }
        }
    }

    let mut grants = Vec::new();
    for Grant(Restriction { paths, when, .. }) in Vec::deserialize(deserializer)? {
        let anywhere = paths.is_empty().then_some(None);
        grants.extend(
            paths
                .into_iter()
                .map(Some)
                .chain(anywhere)
                .map(|path| RequestGrant {
                    path,
                    when: when.clone(),
                }),
        );
    }
    Ok(grants)
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    struct Paths;

    impl<'de> Visitor<'de> for Paths {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(r#""host/path", or a list of at least one"#)
        }

        fn visit_str<E: de::Error>(self, path: &str) -> Result<Vec<String>, E> {
            Ok(vec![path.to_owned()])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<String>, A::Error> {
            let paths = Vec::deserialize(SeqAccessDeserializer::new(list))?;
            if paths.is_empty() {
                return Err(de::Error::invalid_length(0, &self));
            }
            Ok(paths)
        }
    }

    deserializer.deserialize_any(Paths)
}

fn paths_schema() -> Schema {
    json_schema!({"anyOf": [
        {"type": "string"},
        {"type": "array", "items": {"type": "string"}, "minItems": 1}
    ]})
}

pub(super) fn grants_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": {"anyOf": [
        {"type": "string"},
        {
            "type": "object",
            "properties": {"path": paths_schema(), "when": true},
            "minProperties": 1,
            "additionalProperties": false
        }
    ]}})
}

impl JsonSchema for Restriction {
    fn schema_name() -> Cow<'static, str> {
        "Restriction".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [
            {"type": "string"},
            {
                "type": "object",
                "properties": {
                    "path": paths_schema(),
                    "unless": grants_schema(generator),
                    "when": true,
                    "yesLasts": {"enum": ["request", "session"]},
                    "reason": {"type": "string"}
                },
                "required": ["path"],
                "additionalProperties": false
            }
        ]})
    }
}
