//! The node's configuration, and the policy that it and a container's annotations choose.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use config_translator::oci::SETTINGS_ANNOTATION;
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::network::NetworkPolicy;
use config_translator::settings::Settings;
use serde::{Deserialize, Serialize};
use srt_protocol::cluster::{self, PodPolicy};
use srt_protocol::json::read_json;
use srt_sys::procfs::is_rootless;

pub const PROFILE_ANNOTATION: &str = "io.srt.profile";
const UNCONFINED: &str = "unconfined";
use srt_workspace::sources::{SYSTEM_FOLDER, node_folders};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Node {
    default_profile: Option<String>,
    /// The file to which every container's refusals are appended.
    pub event_log: Option<PathBuf>,
    /// The proxy resolves with this and the node's `hosts`, whatever a container's own files say.
    pub resolv_conf: Option<PathBuf>,
    #[serde(skip)]
    pub folder: PathBuf,
}

/// A container's policy. Presets are expanded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layers {
    /// The operator's.
    pub profile: Option<Settings>,
    /// The container's own, which can only narrow the profile.
    pub own: Option<Settings>,
    /// What the cluster says of its Pod. That lies between the two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<PodPolicy>,
}

impl Layers {
    /// Refuses the keys by which a container would have its sidecar connect to a socket of the node.
    pub fn keep_off_the_node(&self) -> Result<()> {
        ensure!(
            self.own
                .iter()
                .chain(self.cluster.iter().flat_map(|pod| &pod.policies))
                .all(|own| own.network.mitm_proxy.is_none()),
            "network.mitmProxy names a socket of the node, so only a profile can set it"
        );
        Ok(())
    }

    /// The operator's layers.
    pub fn ceilings(&self) -> Vec<Settings> {
        self.profile
            .iter()
            .chain(self.cluster.iter().flat_map(|pod| &pod.ceilings))
            .cloned()
            .collect()
    }

    /// The same, if the container's author has settings that a hint could be taken to mean.
    pub fn narrowed_ceilings(&self) -> Vec<Settings> {
        if self.own.is_some() || self.cluster.is_some() {
            self.ceilings()
        } else {
            Vec::new()
        }
    }

    /// The layers that nothing widens, and the container's own.
    pub fn enforced(&self) -> (Vec<Settings>, Option<Settings>) {
        let mut ceilings = self.ceilings();
        let audited = self.audited();
        ceilings.extend(audited.iter().map(relaxed));
        ceilings.extend(
            self.cluster
                .iter()
                .filter(|pod| !pod.audit)
                .flat_map(|pod| pod.policies.clone()),
        );
        (ceilings, self.own.clone().filter(|_| audited.is_empty()))
    }

    /// The layers whose refusals are only reported.
    pub fn audited(&self) -> Vec<Settings> {
        let Some(pod) = self.cluster.as_ref().filter(|pod| pod.audit) else {
            return Vec::new();
        };
        let layers = Vec::from_iter(pod.policies.iter().chain(&self.own).cloned());
        if layers.is_empty() {
            vec![Settings::default()]
        } else {
            layers
        }
    }

    /// Whether the ports that the engine declares are published.
    pub fn takes_declared_ports(&self) -> bool {
        self.stack()
            .iter()
            .all(|layer| layer.network.declared_ports != Some(false))
    }

    /// Outermost first. With neither, the empty settings apply: no network.
    pub fn stack(&self) -> Vec<Settings> {
        let (mut stack, own) = self.enforced();
        stack.extend(own);
        if stack.is_empty() {
            vec![Settings::default()]
        } else {
            stack
        }
    }
}

/// `settings` with every host and every write allowed. What they hide or mask stays so.
fn relaxed(settings: &Settings) -> Settings {
    let mut open = settings.clone();
    let (old, secrets) = (&settings.network, &mut open.credentials);
    let hosts = secrets
        .env_vars
        .iter_mut()
        .map(|one| &mut one.inject_hosts)
        .chain(secrets.files.iter_mut().map(|one| &mut one.inject_hosts));
    hosts.for_each(|hosts| _ = hosts.get_or_insert_with(|| old.allowed_domains.clone()));
    let network = &mut open.network;
    network.allowed_domains = ["*", "0.0.0.0/0", "::/0"].map(str::to_owned).into();
    network.denied_domains.clear();
    network.denied_domain_reasons.clear();
    if let Some(files) = &mut open.filesystem {
        // One rule keeps the guard at work.
        (files.default, files.deny_write) = (
            Some(config_translator::settings::Fallback::Allow),
            vec!["/proc".into()],
        );
    }
    open
}

impl Node {
    pub fn load(given: Option<&Path>) -> Result<Self> {
        let file = given.map_or_else(
            || Ok(default_folder().join("config.json")),
            std::path::absolute,
        )?;
        let absent = file
            .symlink_metadata()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        let node: Self = if absent && given.is_none() {
            Self::default()
        } else {
            read_json(&file)?
        };
        for (key, path) in [
            ("eventLog", &node.event_log),
            ("resolvConf", &node.resolv_conf),
        ] {
            ensure!(
                path.as_deref().is_none_or(Path::is_absolute),
                "{}: {key} must be an absolute path",
                file.display()
            );
        }
        // The system's log is root's, so an ordinary user who goes by the system's configuration has one of their own.
        let is_shared = is_rootless() && file.starts_with(SYSTEM_FOLDER);
        let own_log = || {
            Some(
                srt_workspace::sources::state_root()
                    .ok()
                    .filter(|root| std::fs::create_dir_all(root).is_ok())?
                    .join(".events.jsonl"),
            )
        };
        Ok(Self {
            event_log: node
                .event_log
                .clone()
                .map(|log| is_shared.then(own_log).flatten().unwrap_or(log)),
            folder: file.parent().unwrap_or(&file).to_owned(),
            ..node
        })
    }

    /// The policy for a container with these annotations. `None` means that it runs as under runc.
    pub fn layers(&self, annotations: &HashMap<String, String>) -> Result<Option<Layers>> {
        if let Some(key) = annotations.keys().find(|key| is_mangled(key)) {
            bail!(
                "unknown annotation {key:?}: the keys are {SETTINGS_ANNOTATION} and {PROFILE_ANNOTATION}; \
                 if the engine split or quoted the settings, pass them as base64"
            );
        }
        let own = annotations
            .get(SETTINGS_ANNOTATION)
            .map(|value| decode(value))
            .transpose()?;
        let profile = match (
            annotations.get(PROFILE_ANNOTATION),
            self.default_profile.as_deref(),
        ) {
            (Some(name), _) => Some(
                self.profile(name)
                    .context(format!("the annotation {PROFILE_ANNOTATION}"))?,
            ),
            (None, Some(UNCONFINED)) if own.is_none() => return Ok(None),
            (None, Some(UNCONFINED) | None) => None,
            (None, Some(name)) => Some(self.profile(name).context("the node's defaultProfile")?),
        };
        Ok(Some(Layers {
            profile,
            own,
            cluster: None,
        }))
    }

    /// The same for a Pod that the cluster has a word on. It is never unconfined.
    pub fn layers_of_pod(&self, mut pod: PodPolicy) -> Result<Layers> {
        ensure!(
            pod.version == cluster::VERSION,
            "the node's agent is of another release than the runtime"
        );
        if let Some(error) = pod.error.take() {
            bail!(error)
        }
        for layer in pod.ceilings.iter_mut().chain(&mut pod.policies) {
            *layer = std::mem::take(layer).expanded();
        }
        let layers = self
            .layers(&pod.annotations.clone().into_iter().collect())?
            .unwrap_or_default();
        Ok(Layers {
            cluster: Some(pod),
            ..layers
        })
    }

    /// Reads every profile.
    pub fn check(&self) -> Result<()> {
        let files = self
            .folder
            .join("profiles")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        for name in files
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned()))
        {
            let layers = [self.profile(&name)?];
            let checked = NetworkPolicy::new(&layers)
                .map(drop)
                .and(EnvironmentPolicy::new(&layers).map(drop));
            checked.with_context(|| format!("the profile {name}"))?;
        }
        Ok(())
    }

    fn profile(&self, name: &str) -> Result<Settings> {
        ensure!(
            name != UNCONFINED,
            "only the node's configuration can choose {UNCONFINED:?}"
        );
        let plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        ensure!(
            plain && !name.is_empty() && !name.starts_with('.'),
            "{name:?} is not the name of a profile"
        );
        let file = self.folder.join(format!("profiles/{name}.json"));
        ensure!(
            file.exists(),
            "unknown profile {name:?}: there is no {}",
            file.display()
        );
        Ok(Settings::load(&file)?.expanded())
    }
}

/// The user's own folder, and the system's.
fn default_folder() -> PathBuf {
    let [own, _] = node_folders();
    own.filter(|own| is_rootless() && own.is_dir())
        .unwrap_or(SYSTEM_FOLDER.into())
}

/// A policy that was meant but cannot be read must not pass for no policy.
fn is_mangled(key: &str) -> bool {
    let bare = key
        .trim_start_matches(|c: char| !c.is_ascii_alphanumeric())
        .to_ascii_lowercase();
    let ours = bare
        .strip_prefix("io.srt")
        .is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_alphanumeric()));
    ours && key != SETTINGS_ANNOTATION && key != PROFILE_ANNOTATION
}

fn decode(value: &str) -> Result<Settings> {
    const LENIENT: GeneralPurposeConfig =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let origin = format!("the annotation {SETTINGS_ANNOTATION}");
    let bytes = if value.contains('{') {
        value.as_bytes().to_owned()
    } else {
        let text: String = value.split_ascii_whitespace().collect();
        let bytes = GeneralPurpose::new(&STANDARD, LENIENT)
            .decode(text.replace('-', "+").replace('_', "/"));
        bytes
            .ok()
            .filter(|bytes| !bytes.is_empty())
            .with_context(|| format!("{origin} is neither JSON nor base64"))?
    };
    Ok(Settings::parse(&bytes, &origin)?.expanded())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(default: Option<&str>, annotations: &[(&str, &str)]) -> Result<Option<(bool, bool)>> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("profiles")).unwrap();
        for name in [
            "profiles/strict.json",
            "profiles/unconfined.json",
            "outside.json",
        ] {
            std::fs::write(folder.path().join(name), "{}").unwrap();
        }
        let node = Node {
            default_profile: default.map(str::to_owned),
            folder: folder.path().to_owned(),
            ..Node::default()
        };
        let annotations = annotations
            .iter()
            .map(|&(key, value)| (key.to_owned(), value.to_owned()))
            .collect();
        Ok(node
            .layers(&annotations)?
            .map(|layers| (layers.profile.is_some(), layers.own.is_some())))
    }

    #[test]
    fn only_the_node_can_switch_confinement_off() {
        let settings = [(SETTINGS_ANNOTATION, "{}")];
        assert_eq!(choose(Some(UNCONFINED), &[]).unwrap(), None);
        assert_eq!(
            choose(Some(UNCONFINED), &settings).unwrap(),
            Some((false, true))
        );
        assert_eq!(choose(None, &[]).unwrap(), Some((false, false)));
        assert_eq!(
            choose(Some("strict"), &settings).unwrap(),
            Some((true, true))
        );
        assert_eq!(
            choose(None, &[(PROFILE_ANNOTATION, "strict")]).unwrap(),
            Some((true, false))
        );
        for name in [UNCONFINED, "../outside", "absent", ""] {
            assert!(
                choose(Some(UNCONFINED), &[(PROFILE_ANNOTATION, name)]).is_err(),
                "{name}"
            );
        }
    }

    #[test]
    fn a_mangled_key_or_value_is_refused_rather_than_taken_for_no_policy() {
        for key in [
            "\"io.srt.settings",
            "io.srt.setings",
            "IO.SRT.profile",
            " io.srt.profile",
            "io.srt/settings",
        ] {
            assert!(choose(Some(UNCONFINED), &[(key, "{}")]).is_err(), "{key}");
        }
        for value in ["", "{\"network\":{", "strict", "/etc/settings.json"] {
            assert!(
                choose(Some(UNCONFINED), &[(SETTINGS_ANNOTATION, value)]).is_err(),
                "{value}"
            );
        }
        assert_eq!(
            choose(
                Some(UNCONFINED),
                &[("io.srtp.key", "x"), ("studio.srt", "x")]
            )
            .unwrap(),
            None
        );
    }

    #[test]
    fn base64_may_be_wrapped_or_unpadded() {
        for value in ["eyJhbGxvd1B0eSI6dHJ1ZX0=", "eyJhbGxvd1B0\neSI6dHJ1ZX0\n"] {
            assert!(decode(value).unwrap().allow_pty);
        }
    }
}
