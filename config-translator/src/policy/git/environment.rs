//! Where the host's git looks for configuration outside a repository, by the caller's variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::config::Entry;
use super::references::Reference;
use crate::policy::files::resolve;

const VARIABLES: [&str; 9] = [
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_DIR",
    "GIT_EXEC_PATH",
    "GIT_TEMPLATE_DIR",
    "GIT_WORK_TREE",
    "PATH",
    "USER",
    "XDG_CONFIG_HOME",
];

/// What one user's variables tell git. Making one reads no file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitEnvironment {
    cwd: OsString,
    home: Option<OsString>,
    variables: Vec<(String, OsString)>,
    /// The keys and values of `git -c` that name a path. Others may hold secrets.
    parameters: Vec<(Vec<u8>, Vec<u8>)>,
}

impl GitEnvironment {
    /// For a process in `cwd` with these variables.
    pub fn new(cwd: &Path, home: Option<&Path>, get: impl Fn(&str) -> Option<OsString>) -> Self {
        let bytes = |name: &str| get(name).map(OsString::into_encoded_bytes);
        let pair = |index| {
            let part = |part| bytes(&format!("GIT_CONFIG_{part}_{index}"));
            part("KEY").zip(part("VALUE"))
        };
        let counted = get("GIT_CONFIG_COUNT").into_iter();
        let counted = counted.flat_map(|_| (0usize..).map_while(pair));
        let parameters = counted
            .chain(quoted_pairs(
                &bytes("GIT_CONFIG_PARAMETERS").unwrap_or_default(),
            ))
            .filter(|(key, value)| Reference::of(&Entry::from_key(key, Some(value))).is_some());
        let set = |name: &str| Some((name.to_owned(), get(name).filter(|text| !text.is_empty())?));
        Self {
            cwd: cwd.into(),
            home: home.map(OsString::from),
            variables: VARIABLES.into_iter().filter_map(set).collect(),
            parameters: parameters.collect(),
        }
    }

    fn variable(&self, name: &str) -> Option<&OsStr> {
        let (_, value) = self.variables.iter().find(|(own, _)| own == name)?;
        Some(value)
    }

    pub(super) fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.cwd().join(self.variable(name)?))
    }

    pub(super) fn cwd(&self) -> &Path {
        Path::new(&self.cwd)
    }

    fn home(&self) -> Option<&Path> {
        self.home.as_deref().map(Path::new)
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = Entry> {
        let pairs = self.parameters.iter();
        pairs.map(|(key, value)| Entry::from_key(key, Some(value)))
    }

    /// The files that apply to every repository. The usual ones count even where a variable
    /// replaces them, since another shell may not have it set.
    pub(super) fn configs(&self) -> Vec<PathBuf> {
        let mut files = vec![PathBuf::from("/etc/gitconfig")];
        if let Some(home) = self.home() {
            files.extend([home.join(".gitconfig"), home.join(".config/git/config")]);
        }
        files.extend(self.path("XDG_CONFIG_HOME").map(|at| at.join("git/config")));
        files.extend(self.path("GIT_CONFIG_GLOBAL"));
        files.extend(self.path("GIT_CONFIG_SYSTEM"));
        files.extend(self.prefixes().iter().map(|at| at.join("etc/gitconfig")));
        files
    }

    /// Where each git on `PATH` is installed, before and after symlinks: Homebrew's keeps its
    /// configuration by the first, and conda's by the second.
    fn prefixes(&self) -> Vec<PathBuf> {
        let folders = std::env::split_paths(self.variable("PATH").unwrap_or_default());
        let programs = folders
            .map(|folder| folder.join("git"))
            .filter(|program| program.is_absolute() && program.is_file())
            .flat_map(|program| [resolve(&program).path, program]);
        let mut prefixes: Vec<PathBuf> = programs
            .chain(self.path("GIT_EXEC_PATH"))
            .filter_map(|path| Some(path.parent()?.parent()?.to_owned()))
            .chain(["/usr".into()])
            .collect();
        prefixes.sort();
        prefixes.dedup();
        prefixes
    }

    /// Each path that git may take `value` for, once `~`, `~user` or `%(prefix)` is replaced.
    pub(super) fn expand(&self, value: &Path) -> Vec<PathBuf> {
        let bytes = value.as_os_str().as_bytes();
        let mut parts = bytes.splitn(2, |byte| *byte == b'/');
        let (first, rest) = (parts.next().unwrap_or_default(), parts.next());
        let starts = match (first, rest) {
            (b"%(prefix)", Some([b'/', ..])) => vec!["/".into()],
            (b"%(prefix)", Some(_)) => self.prefixes(),
            (b"~", _) => self.home().into_iter().map(Path::to_owned).collect(),
            ([b'~', user @ ..], _) => self.homes_of(OsStr::from_bytes(user)),
            _ => return vec![value.to_owned()],
        };
        let rest = Path::new(OsStr::from_bytes(rest.unwrap_or_default()));
        let rest = rest.strip_prefix("/").unwrap_or(rest);
        starts.iter().map(|start| start.join(rest)).collect()
    }

    /// A user from a directory service is not in the file, so each usual place counts.
    fn homes_of(&self, user: &OsStr) -> Vec<PathBuf> {
        let users = std::fs::read("/etc/passwd").unwrap_or_default();
        let listed = users.split(|byte| *byte == b'\n').find_map(|line| {
            let mut fields = line.split(|byte| *byte == b':').map(OsStr::from_bytes);
            (fields.next()? == user).then(|| fields.nth(4))?
        });
        let mut homes = match listed {
            Some(home) => vec![Path::new("/").join(home)],
            None => [Some(Path::new("/home")), self.home().and_then(Path::parent)]
                .into_iter()
                .filter_map(|homes| Some(homes?.join(user)))
                .collect(),
        };
        let own = self.home().filter(|_| self.variable("USER") == Some(user));
        homes.extend(own.map(Path::to_owned));
        homes
    }
}

/// The words of `GIT_CONFIG_PARAMETERS`, each `'key'='value'` or `'key=value'` in a shell's quotes.
fn quoted_pairs(text: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let (mut pairs, mut word, mut equals) = (Vec::new(), Vec::new(), None);
    let (mut bytes, mut quoted) = (text.iter().copied().chain([b' ']), false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\'' => quoted = !quoted,
            _ if quoted => word.push(byte),
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => {
                let at = equals.take().or(word.iter().position(|byte| *byte == b'='));
                pairs.extend(
                    at.map(|at| (word[..at].trim_ascii().to_vec(), word[at + 1..].to_vec())),
                );
                word.clear();
            }
            _ => {
                equals.get_or_insert(word.len());
                word.push(byte);
            }
        }
    }
    pairs
}
