//! The control sockets of a user's sandboxes, by name. A name is in use for as long as its socket
//! answers, so a crash leaves none taken.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, RenameFlags, renameat_with, unlinkat};
use rustix::io::Errno;

use super::{Client, Error};

/// In the state root. The guard lets no workload connect to a socket in a folder of this name.
pub const FOLDER: &str = ".sandboxes";
/// A socket's address has room for this much after `/proc/self/fd/N/`.
pub const MAX_NAME: usize = 80;

#[derive(Clone, Debug)]
pub struct Registry(PathBuf);

/// A name and its socket. The name is given up when this is dropped.
pub struct Claim {
    pub name: String,
    pub listener: UnixListener,
    path: PathBuf,
}

impl Registry {
    pub fn new(state_root: &Path) -> Self {
        Self(state_root.join(FOLDER))
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn check_name(name: &str) -> Result<()> {
        let is_plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
        ensure!(
            is_plain && !name.starts_with(['.', '-']) && (1..=MAX_NAME).contains(&name.len()),
            "{name:.100} cannot name a sandbox; use up to {MAX_NAME} letters, digits and _+-. with no dot or dash first",
            name = format!("{name:?}")
        );
        Ok(())
    }

    /// Takes `name`, unless a sandbox that runs has it.
    pub fn claim(&self, name: &str) -> Result<Claim> {
        // The folder goes with its last socket, perhaps just now.
        let is_gone = |error: &anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == ErrorKind::NotFound)
        };
        (0..8)
            .map(|_| self.bind(name))
            .find(|claimed| !claimed.as_ref().is_err_and(is_gone))
            .unwrap_or_else(|| self.bind(name))
    }

    fn bind(&self, name: &str) -> Result<Claim> {
        let folder = self
            .make()
            .with_context(|| format!("cannot make {}", self.0.display()))?;
        // It listens before it has its name, so that nobody takes it for a dead one.
        let mut random = [0; 8];
        getrandom::getrandom(&mut random)?;
        let draft = format!(".new-{:016x}", u64::from_ne_bytes(random));
        let listener = UnixListener::bind(self.address(&folder, &draft))
            .with_context(|| format!("cannot make a socket in {}", self.0.display()))?;
        let rename = || renameat_with(&folder, &draft, &folder, name, RenameFlags::NOREPLACE);
        let renamed = rename().or_else(|errno| {
            if self.remove_if_dead(&folder, name) {
                rename()
            } else {
                Err(errno)
            }
        });
        if let Err(errno) = renamed {
            let _ = unlinkat(&folder, &draft, AtFlags::empty());
            ensure!(
                errno != Errno::EXIST,
                "a sandbox named {name:?} is running; choose another name, or end it with `srt-runtime delete --force {name}`"
            );
            bail!("cannot make a socket in {}: {errno}", self.0.display());
        }
        Ok(Claim {
            name: name.to_owned(),
            listener,
            path: self.0.join(name),
        })
    }

    /// Takes a name that starts with `stem` and is free.
    pub fn claim_any(&self, stem: &str) -> Result<Claim> {
        let pid = std::process::id();
        // What was killed is cleared away now and then, at no cost to the other starts.
        if pid.is_multiple_of(251) {
            self.names();
        }
        // Another pid namespace may have the same number.
        let others = (2..64).map(|count| format!("{stem}-{pid}-{count}"));
        let mut names = [format!("{stem}-{pid}")]
            .into_iter()
            .chain(others)
            .peekable();
        loop {
            let name = names.next().unwrap_or_default();
            match self.claim(&name) {
                Err(_) if names.peek().is_some() && self.0.join(&name).exists() => {}
                claimed => return claimed,
            }
        }
    }

    pub fn connect(&self, name: &str) -> Result<Client, Error> {
        let unknown = || Error::Unknown(name.chars().take(100).collect());
        Self::check_name(name).map_err(|_| unknown())?;
        match self.dial(name) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Err(unknown())
            }
            socket => Client::greet(socket?),
        }
    }

    pub fn dial(&self, name: &str) -> io::Result<UnixStream> {
        UnixStream::connect(self.address(&File::open(&self.0)?, name))
    }

    /// The sandboxes that run, in order.
    pub fn names(&self) -> Vec<String> {
        let Ok(folder) = File::open(&self.0) else {
            return Vec::new();
        };
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.retain(|name| {
            !name.starts_with(".new-")
                && !self.remove_if_dead(&folder, name)
                && !name.starts_with('.')
        });
        names.sort();
        names
    }

    /// Removes the socket of `name` if nothing answers there, and the folder if that was the last.
    pub fn forget(&self, name: &str) {
        if let Ok(folder) = File::open(&self.0) {
            self.remove_if_dead(&folder, name);
            let _ = fs::remove_dir(&self.0);
        }
    }

    fn make(&self) -> Result<File> {
        let folder = File::open(&self.0).or_else(|_| {
            DirBuilder::new()
                .mode(0o700)
                .recursive(true)
                .create(&self.0)?;
            File::open(&self.0)
        })?;
        let found = folder.metadata()?;
        ensure!(
            found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0,
            "it is not a private folder of yours"
        );
        Ok(folder)
    }

    /// Under a lock, or a second caller could remove the socket that took the dead one's place.
    fn remove_if_dead(&self, folder: &File, name: &str) -> bool {
        let is_dead = || {
            let refusal = UnixStream::connect(self.address(folder, name)).err();
            refusal.is_some_and(|error| {
                matches!(
                    error.kind(),
                    ErrorKind::ConnectionRefused | ErrorKind::NotFound
                )
            })
        };
        if !is_dead() {
            return false;
        }
        // Anyone who can read the folder can hold its lock, so it is not waited for without end.
        let _ = (0..200).any(|_| {
            folder
                .try_lock()
                .inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(5)))
                .is_ok()
        });
        let was_dead = is_dead();
        if was_dead {
            let _ = unlinkat(folder, name, AtFlags::empty());
        }
        let _ = folder.unlock();
        was_dead
    }

    /// A socket's address has room for about a hundred bytes.
    fn address(&self, folder: &File, name: &str) -> PathBuf {
        use std::os::fd::AsRawFd;
        let path = self.0.join(name);
        match cfg!(target_os = "linux") && path.as_os_str().len() > 100 {
            true => format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(),
            false => path,
        }
    }
}

impl Claim {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn folder(&self) -> Option<&Path> {
        self.path.parent()
    }

    /// Frees the name at once.
    pub fn release(&mut self) {
        // A process that may not remove it leaves a dead socket, which takes no name.
        let _ = fs::remove_file(std::mem::take(&mut self.path));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}
