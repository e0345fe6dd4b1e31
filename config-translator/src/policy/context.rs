//! Where a policy's relative paths start, and which folders are the sandbox's own.

use std::io;
use std::path::{Path, PathBuf};

use super::git;

/// `TMPDIR` in a Linux sandbox that has mounts of its own.
pub const PRIVATE_TEMP: &str = "/dev/srt/tmp";

/// A sandbox with mounts and a guard has one of its own, which also shows the host's files.
pub const TMP: &str = "/tmp";

/// What the settings' paths are read against.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Context {
    /// The working directory.
    pub cwd: PathBuf,
    /// What `~` stands for.
    pub home: Option<PathBuf>,
    /// The files that the policy was read from, or would be next time. None can be written.
    pub sources: Vec<PathBuf>,
    /// The executables that enforce it. None can be written.
    pub programs: Vec<PathBuf>,
    /// Files that cannot be read, whatever the settings say.
    pub hidden: Vec<PathBuf>,
    /// Folders that only this sandbox sees, in which anything may be written.
    pub private: Vec<PathBuf>,
    /// An engine built the filesystem, so a layer with no `filesystem` section leaves it alone.
    pub container: bool,
    /// Where the host's git looks for its configuration.
    pub git: git::GitEnvironment,
    /// Where the project's caches are kept.
    pub caches: super::caches::CacheContext,
}

impl Context {
    /// For a Linux sandbox with mounts of its own.
    pub fn new(cwd: PathBuf, home: Option<PathBuf>) -> Self {
        let private = [PRIVATE_TEMP, "/dev/shm", "/dev/pts", "/dev/mqueue"];
        let home = home.filter(|home| home.is_absolute());
        Self {
            git: git::GitEnvironment::new(&cwd, home.as_deref(), |_| None),
            cwd,
            home,
            sources: Vec::new(),
            programs: Vec::new(),
            hidden: Vec::new(),
            private: private.map(PathBuf::from).into(),
            container: false,
            caches: Default::default(),
        }
    }

    /// With this process's working directory, home folder and environment.
    pub fn current() -> io::Result<Self> {
        Ok(Self::new(std::env::current_dir()?, std::env::home_dir()).with_own_environment())
    }

    /// Takes what this process's variables say about git's configuration.
    #[must_use]
    pub fn with_own_environment(mut self) -> Self {
        let variable = |name: &str| std::env::var_os(name);
        self.git = git::GitEnvironment::new(&self.cwd, self.home.as_deref(), variable);
        self
    }

    /// Splits a path as the settings write it into the folder that it starts from and the rest.
    /// There is no answer for `~` without a home folder.
    pub fn anchor<'a>(&self, path: &'a str) -> Option<(&Path, &'a str)> {
        let (start, rest) = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => (self.home.as_deref()?, rest),
            _ if path.starts_with('/') => (Path::new("/"), path),
            _ => (self.cwd.as_path(), path),
        };
        Some((start, rest.trim_matches('/')))
    }
}
