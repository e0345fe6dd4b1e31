//! Which environment variables a workload gets.

mod git;
mod proxy;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::path::Path;

use super::PRIVATE_TEMP;
use super::network::Error;
use super::network::glob::Glob;
use crate::settings::{CredentialMode, Settings};

/// What gets in beside the names of `environment.allow`, with every `LC_*`.
const MINIMUM: [&str; 12] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "PWD",
    "HOSTNAME",
    "TERM",
    "COLORTERM",
    "LANG",
    "LANGUAGE",
    "TZ",
];

/// What the sandbox tells its workload about itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Surroundings<'a> {
    /// The private temporary folder. Without one, `TMPDIR` is left alone.
    pub temp: Option<&'a Path>,
    /// The proxy's address. Without one, no proxy variable is set.
    pub proxy: Option<SocketAddr>,
    /// The proxy's password, made of letters and digits.
    pub secret: Option<&'a str>,
    /// `srt` as the workload sees it, where ssh needs a `ProxyCommand` to get out.
    pub helper: Option<&'a Path>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct VariableNames {
    exact: BTreeSet<String>,
    globs: Vec<Glob>,
}

impl VariableNames {
    fn add(&mut self, key: &'static str, entries: &[String]) -> Result<(), Error> {
        for entry in entries {
            if Glob::is_one(entry) {
                let glob = Glob::new(entry).map_err(|problem| Error::new(key, entry, problem))?;
                self.globs.push(glob);
            } else {
                self.exact.insert(entry.clone());
            }
        }
        Ok(())
    }

    fn contains(&self, name: &str) -> bool {
        self.exact.contains(name) || self.globs.iter().any(|glob| glob.matches(name))
    }
}

/// The environment rules of every layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EnvironmentPolicy {
    allow_lists: Vec<VariableNames>,
    /// Each layer's, with its exceptions.
    denied: Vec<(VariableNames, Vec<String>)>,
    masked: BTreeSet<String>,
    set: BTreeMap<String, String>,
    safe_directories: Vec<String>,
    /// Something is hidden or masked, so the folders on the way to it may be mirrors.
    has_mirrors: bool,
}

impl EnvironmentPolicy {
    /// Checks the rules. Where two layers set one variable, the outer one, which comes first, wins.
    pub fn new(layers: &[Settings]) -> Result<Self, Error> {
        let mut policy = Self::default();
        for settings in layers.iter().rev() {
            let rules = &settings.environment;
            let (mut masked, mut denied) = (BTreeSet::new(), VariableNames::default());
            for credential in &settings.credentials.env_vars {
                match credential.mode {
                    CredentialMode::Deny => denied.exact.insert(credential.name.clone()),
                    CredentialMode::Mask => masked.insert(credential.name.clone()),
                };
            }
            denied.add("environment.deny", &rules.deny)?;
            policy.denied.push((denied, rules.except.clone()));
            if let Some(entries) = &rules.allow {
                let mut allowed = VariableNames::default();
                allowed.add("environment.allow", entries)?;
                allowed.exact.extend(masked.iter().cloned());
                policy.allow_lists.push(allowed);
            }
            if let Some(name) = masked.iter().find(|name| rules.set.contains_key(*name)) {
                let problem = "a masked variable takes its value from the caller, not from a file \
                               that the command can read";
                return Err(Error::new("environment.set", name, problem));
            }
            policy.masked.extend(masked);
            policy.set.extend(rules.set.clone());
            let mut files = settings.filesystem.iter().filter(|files| !files.disabled);
            let hides = files.any(|files| !files.deny_read.is_empty());
            policy.has_mirrors |=
                cfg!(target_os = "linux") && (hides || !settings.credentials.files.is_empty());
            let safe = &settings.git.safe_directories;
            policy.safe_directories.extend_from_slice(safe);
        }
        Ok(policy)
    }

    /// Whether the caller's variable gets in, as it is or as a placeholder.
    pub fn admits(&self, name: &str) -> bool {
        let basic = MINIMUM.contains(&name) || name.starts_with("LC_");
        !self.denied.iter().any(|(denied, except)| {
            denied.exact.contains(name)
                || (denied.contains(name) && !except.iter().any(|one| one == name))
        }) && (basic || self.allow_lists.iter().all(|list| list.contains(name)))
    }

    /// The workload's environment, sorted by name. Applying it again changes nothing.
    ///
    /// Masked variables are left out, so the result holds no withheld value and may be stored. The
    /// proxy adds their placeholders when it takes the real values.
    pub fn apply(
        &self,
        caller: impl IntoIterator<Item = (OsString, OsString)>,
        surroundings: &Surroundings<'_>,
    ) -> Vec<(OsString, OsString)> {
        let mut variables: Variables = caller.into_iter().collect();
        proxy::forget_parent(&mut variables);
        variables.retain(|name, _| {
            let name = name.to_string_lossy();
            self.admits(&name) && !self.masked.contains(&*name)
        });
        set(&mut variables, "SANDBOX_RUNTIME", "1");
        if let Some(temp) = surroundings.temp {
            set(&mut variables, "TMPDIR", temp);
            // tmux goes by its own variable, and otherwise by `/tmp`.
            set(&mut variables, "TMUX_TMPDIR", temp);
            if cfg!(target_os = "macos") {
                // The host's xcrun would run the tools that its own cache names.
                set(&mut variables, "xcrun_db", temp.join("xcrun_db"));
            }
        }
        if let Some(address) = surroundings.proxy {
            proxy::point_at(&mut variables, address, surroundings.secret);
        }
        // A preset names the private folder, which is elsewhere in a sandbox without mounts.
        let temp = surroundings
            .temp
            .and_then(Path::to_str)
            .unwrap_or(PRIVATE_TEMP);
        for (name, value) in &self.set {
            set(&mut variables, name, value.replace(PRIVATE_TEMP, temp));
        }
        if self.has_mirrors {
            git::cross_mirrors(&mut variables);
        }
        git::configure(&mut variables, &self.safe_directories, surroundings);
        variables.into_iter().collect()
    }
}

type Variables = BTreeMap<OsString, OsString>;

fn set(variables: &mut Variables, name: &str, value: impl AsRef<OsStr>) {
    variables.insert(name.into(), value.as_ref().to_owned());
}

fn get<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    variables.get(OsStr::new(name))?.to_str()
}
