//! What is known of one agent. Each is a file, ours or the user's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use config_translator::settings::{parse_as, read_file};
use regex_lite::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u32 = 1;
const BUILT_IN: [(&str, &str); 6] = [
    ("aider", include_str!("profiles/aider.jsonc")),
    ("claude", include_str!("profiles/claude.jsonc")),
    ("codex", include_str!("profiles/codex.jsonc")),
    ("gemini", include_str!("profiles/gemini.jsonc")),
    ("opencode", include_str!("profiles/opencode.jsonc")),
    ("qwen", include_str!("profiles/qwen.jsonc")),
];

/// The keys are described in `docs/agents.md`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Profile {
    version: u32,
    pub program: String,
    pub install: String,
    pub places: BTreeMap<String, Vec<String>>,
    pub make: Vec<String>,
    pub arguments: Vec<String>,
    pub variables: BTreeMap<String, Value>,
    pub files: BTreeMap<String, Value>,
    pub instructions_file: Option<String>,
    pub providers: Vec<Provider>,
    pub configs: Vec<String>,
    pub base_url_pattern: Option<String>,
    pub key_variable_pattern: Option<String>,
    pub refreshed_pattern: Option<String>,
    pub sign_in: Vec<String>,
    pub login_urls: Vec<String>,
    pub owns: Vec<String>,
    pub holds_names: Vec<String>,
    pub settings: serde_json::Map<String, Value>,
}

/// Where a model is served, and how the agent proves itself there.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Provider {
    pub hosts: Vec<String>,
    pub key_variables: Vec<String>,
    /// Each file, and the pattern whose first group is a key in it.
    pub key_files: BTreeMap<String, String>,
    pub base_url_variables: Vec<String>,
}

fn folders() -> impl Iterator<Item = PathBuf> {
    srt_workspace::sources::node_folders()
        .into_iter()
        .flatten()
        .map(|folder| folder.join("agents"))
}

fn known() -> BTreeSet<String> {
    let files = folders().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
    let own =
        files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned()));
    own.chain(BUILT_IN.map(|(name, _)| name.to_owned()))
        .collect()
}

/// Applies `fill` to each text in `value`, keys too.
fn each_text(value: Value, fill: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => fill(&text).into(),
        Value::Array(items) => items
            .into_iter()
            .map(|item| each_text(item, fill))
            .collect(),
        Value::Object(pairs) => pairs
            .into_iter()
            .map(|(key, value)| (fill(&key), each_text(value, fill)))
            .collect(),
        other => other,
    }
}

impl Profile {
    /// The user's file takes the place of ours.
    pub fn find(name: &str) -> Result<Self> {
        let known = known();
        let file = folders()
            .map(|folder| folder.join(format!("{name}.json")))
            .find(|file| known.contains(name) && file.exists());
        let (bytes, origin) = match (file, BUILT_IN.iter().find(|(own, _)| *own == name)) {
            (Some(file), _) => (read_file(&file)?, file.display().to_string()),
            (None, Some((_, text))) => (text.as_bytes().to_vec(), name.to_owned()),
            (None, None) => bail!(
                "--agent: {:?} is not known. Choose from {}, or add a profile in ~/.config/srt-runtime/agents",
                format!("{name:.60}"),
                Vec::from_iter(known).join(", ")
            ),
        };
        let profile: Self = parse_as(&bytes, &origin)?;
        ensure!(
            profile.version == VERSION,
            r#"{origin}: this release reads profiles with "version": {VERSION}"#
        );
        ensure!(
            !profile.program.is_empty(),
            r#"{origin}: "program" is missing"#
        );
        let patterns = [
            &profile.base_url_pattern,
            &profile.key_variable_pattern,
            &profile.refreshed_pattern,
        ]
        .into_iter()
        .flatten();
        for pattern in patterns.chain(
            profile
                .providers
                .iter()
                .flat_map(|provider| provider.key_files.values()),
        ) {
            Regex::new(pattern).with_context(|| format!("{origin}: {pattern:?}"))?;
        }
        Ok(profile)
    }

    /// Replaces each `${NAME}` that `values` or the profile's own places give.
    pub fn filled(self, values: &[(&str, &str)]) -> Result<Self> {
        let reference = Regex::new(r"\$\{(\w+)\}")?;
        let from_variables = |choice: &String| {
            let variable = |found: &Captures<'_>| {
                std::env::var(&found[1])
                    .ok()
                    .filter(|value| value.starts_with('/'))
            };
            let is_set = reference
                .captures_iter(choice)
                .all(|found| variable(&found).is_some());
            is_set.then(|| {
                reference
                    .replace_all(choice, |found: &Captures<'_>| {
                        variable(found).unwrap_or_default()
                    })
                    .into_owned()
            })
        };
        let places = self.places.iter().filter_map(|(name, choices)| {
            Some((name.clone(), choices.iter().find_map(from_variables)?))
        });
        let all: BTreeMap<_, _> = places
            .chain(
                values
                    .iter()
                    .map(|(name, value)| ((*name).to_owned(), (*value).to_owned())),
            )
            .collect();
        let fill = |text: &str| {
            reference
                .replace_all(text, |found: &Captures<'_>| {
                    all.get(&found[1]).map_or(found[0].to_owned(), Clone::clone)
                })
                .into_owned()
        };
        Ok(serde_json::from_value(each_text(
            serde_json::to_value(self)?,
            &fill,
        ))?)
    }
}
