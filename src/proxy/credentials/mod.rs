//! Keeping secrets outside the sandbox: what the workload gets in their place, and what the proxy
//! keeps in order to use them on its behalf.

mod authority;
pub mod aws;
mod files;
mod java;
mod jwt;
mod mask;
#[cfg(target_os = "linux")]
mod reader;
mod secrets;
#[cfg(test)]
mod tests;
mod trust;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub(crate) use authority::Authority;
pub use authority::Signer;
use config_translator::policy::environment::{EnvironmentPolicy, Surroundings};
use config_translator::settings::{CredentialMode, Preset, Settings};
pub use files::refresh_files;
pub use java::java_options;
use mask::{Masked, Request};
#[cfg(target_os = "linux")]
pub use reader::FileReader;
pub use secrets::{Echoes, Secrets};
pub(crate) use trust::certificates_in;
pub use trust::{host_roots, host_trust_paths};

const MAX_FILE: u64 = 4 << 20;

/// Everything that [`prepare`] draws on.
pub struct Sources<'a> {
    pub layers: &'a [Settings],
    /// The workload's variables. The environment rules may already have been applied to them.
    pub variables: &'a [(OsString, OsString)],
    /// Where the real values of masked variables are found.
    pub originals: &'a [(OsString, OsString)],
    pub surroundings: Surroundings<'a>,
    pub cwd: &'a Path,
    pub home: Option<&'a Path>,
    /// The folder in which the workload sees new files.
    pub folder: &'a Path,
    /// Whether an existing file can be covered by another.
    pub has_mounts: bool,
    /// The sandbox's own name, if it has a DNS listener.
    pub hostname: Option<&'a str>,
    /// Reads a file by the path that the workload would use.
    pub read: &'a dyn Fn(&Path) -> io::Result<Vec<u8>>,
    /// Gives [`host_roots`]. Inside a container that would find the image's, so it is called earlier.
    pub roots: &'a dyn Fn() -> String,
}

/// A file to show read-only inside. It is new if it lies in [`Sources::folder`], and otherwise
/// covers one that exists.
#[derive(Debug)]
pub struct Shown {
    pub path: PathBuf,
    pub content: Vec<u8>,
}

/// What a launch needs from the settings' `environment`, `credentials` and `tlsTerminate`.
#[derive(Debug, Default)]
pub struct Prepared {
    pub environment: Vec<(OsString, OsString)>,
    pub files: Vec<Shown>,
    /// Files that the workload must not be able to read.
    pub hidden: Vec<PathBuf>,
    pub warnings: Vec<String>,
    pub secrets: Secrets,
}

impl Prepared {
    /// Adds words to a variable that holds a list of them.
    pub fn append(&mut self, name: &str, words: &str) {
        match self.environment.iter_mut().find(|(own, _)| own == name) {
            Some((_, value)) if value.is_empty() => value.push(words),
            Some((_, value)) => value.push(format!(" {words}")),
            None => self.environment.push((name.into(), words.into())),
        }
    }

    /// Java ignores `TMPDIR`, so where `/tmp` is not the sandbox's own, its build tools are told of `temp`.
    pub fn lead_java_to(&mut self, temp: &Path, layers: &[Settings]) {
        let mut presets = layers.iter().flat_map(|layer| &layer.presets);
        if presets.any(|preset| matches!(preset, Preset::Maven | Preset::Gradle)) {
            self.append(
                java::OPTIONS,
                &format!("-Djava.io.tmpdir={} -XX:-UsePerfData", temp.display()),
            );
        }
    }
}

type Variables = BTreeMap<OsString, OsString>;

/// Takes the secrets out of what the workload will see.
pub fn prepare(sources: &Sources<'_>) -> Result<Prepared> {
    let policy = EnvironmentPolicy::new(sources.layers)?;
    let variables = policy.apply(sources.variables.iter().cloned(), &sources.surroundings);
    let mut variables: Variables = variables.into_iter().collect();
    let mut prepared = Prepared::default();
    prepared.secrets.password = sources.surroundings.secret.map(str::to_owned);
    prepared.mask_variables(sources, &policy, &mut variables)?;
    prepared.secrets.pair_aws_keys(sources, &variables);
    prepared.mask_files(sources)?;
    for value in variables.values_mut() {
        if let Some(masked) = prepared.secrets.mask_copies(value.as_bytes()) {
            *value = OsString::from_vec(masked);
        }
    }
    trust::arrange(sources, &mut prepared, &mut variables)?;
    if let Some(hostname) = sources.hostname.filter(|_| sources.has_mounts) {
        let files = crate::name_files::name_files(hostname, sources.read).into_iter();
        (prepared.files).extend(files.map(|(path, content)| Shown { path, content }));
    }
    prepared.environment = variables.into_iter().collect();
    Ok(prepared)
}

/// Reads a regular file of at most 4 MiB. A FIFO in its place is refused and not waited for.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut options = OpenOptions::new();
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = options.read(true).custom_flags(flags).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut content = Vec::new();
    if file.take(MAX_FILE + 1).read_to_end(&mut content)? as u64 > MAX_FILE {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    Ok(content)
}

impl Prepared {
    fn mask_variables(
        &mut self,
        sources: &Sources<'_>,
        policy: &EnvironmentPolicy,
        variables: &mut Variables,
    ) -> Result<()> {
        let originals = sources.originals.iter();
        let originals: BTreeMap<_, _> = originals.map(|(n, v)| (n.as_os_str(), v)).collect();
        let mut values = BTreeMap::new();
        for layer in sources.layers {
            for entry in &layer.credentials.env_vars {
                let name = OsStr::new(&entry.name);
                let masked = entry.mode == CredentialMode::Mask && policy.admits(&entry.name);
                let Some(original) = originals.get(name).filter(|_| masked) else {
                    continue;
                };
                let value = values.entry(name);
                let value = value.or_insert_with(|| Some(original.as_bytes().to_vec()));
                self.mask(value, &Request::for_variable(layer, entry))?;
            }
        }
        for (name, value) in values {
            variables.extend(value.map(|value| (name.to_owned(), OsString::from_vec(value))));
        }
        Ok(())
    }

    fn mask_files(&mut self, sources: &Sources<'_>) -> Result<()> {
        let mut contents = files::Contents::new();
        for (layer, entry) in files::entries(sources.layers) {
            let request = Request::for_file(layer, entry);
            let path = sources.locate(&entry.path).context(request.place.clone())?;
            if sources.has_mounts {
                self.mask_file(&request, &path, sources.read, &mut contents)?;
            } else {
                if (sources.read)(&path).is_ok() {
                    let warning = "files cannot be masked on this system, so it is hidden";
                    self.warnings.push(format!("{}: {warning}", request.place));
                }
                self.hidden.push(path);
            }
        }
        let shown = contents.into_iter().filter_map(|(path, content)| {
            Some(Shown {
                path,
                content: content?,
            })
        });
        self.files.extend(shown);
        Ok(())
    }

    /// Masks `value`, which is `None` once it is withheld.
    fn mask(&mut self, value: &mut Option<Vec<u8>>, request: &Request<'_>) -> Result<()> {
        let Some(text) = value else { return Ok(()) };
        let masked = request.apply(text, &mut self.secrets);
        match masked.with_context(|| request.place.clone())? {
            Masked::Text(masked) => *text = masked,
            Masked::Withheld => {
                *value = None;
                self.warnings.push(format!(
                    "{}: {}, so the value is withheld",
                    request.place,
                    request.miss()
                ));
            }
            Masked::Unmatched => self.warnings.push(format!(
                "{}: {}, so the command can read the value as it is",
                request.place,
                request.miss()
            )),
        }
        Ok(())
    }
}

impl Sources<'_> {
    fn locate(&self, path: &str) -> Result<PathBuf> {
        let path = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.home.context("~ needs HOME to be set")?.join(rest),
            Err(_) => self.cwd.join(path),
        };
        Ok(path.components().collect())
    }
}
