//! The scanner's view of the disk. Whatever it reads, it first asks to have watched.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::Scanner;
use crate::policy::files::{FilePolicy, is_kernels, links_in};
use crate::policy::git::references::MAX_SCANNED_MIB;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// Which changes at a path would put a scan out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Interest {
    /// The folder gets a `.git` or a protected name. It is scanned again when it is next written in.
    Visited,
    /// The same, or it gets a subfolder, for as long as the sandbox runs.
    Searched,
    /// The name comes or goes.
    Name,
    /// The file is written.
    Content,
    /// Any name comes or goes in the folder.
    Entries,
    /// A folder comes or goes in it.
    Subfolders,
}

/// A policy together with what its judge knows about the disk.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    /// The rules.
    pub files: &'a FilePolicy,
    /// Whether the bearer of a path exists, and was not made by this sandbox.
    pub is_old: &'a dyn Fn(&Path) -> bool,
    /// Where the root can be seen without the mounts that hide paths.
    pub unmasked: Option<&'a Path>,
    /// Whether the sandbox sees a private copy at a path, which says nothing about the host.
    pub is_held: &'a dyn Fn(&Path) -> bool,
    /// Watches the second path for the scan of the first, and says whether it could.
    pub watch: &'a dyn Fn(&Path, &Path, Interest) -> bool,
    /// Whether the filesystem of a folder is known not to answer just now.
    pub is_stalled: &'a dyn Fn(&Path) -> bool,
}

impl<'a> Host<'a> {
    /// As it is outside a sandbox, for one question.
    pub fn new(files: &'a FilePolicy) -> Self {
        Self {
            files,
            is_old: &|path| path.symlink_metadata().is_ok(),
            unmasked: None,
            is_held: &|_| false,
            watch: &|_, _, _| true,
            is_stalled: &|_| false,
        }
    }

    pub(in crate::policy::git) fn exists(&self, path: &Path) -> bool {
        self.locate(path).symlink_metadata().is_ok()
    }

    /// Where the host's own `path` can be read.
    fn locate(&self, path: &Path) -> PathBuf {
        match self.unmasked.zip(path.strip_prefix("/").ok()) {
            Some((root, rest)) if !self.files.may_read(path).allowed || (self.is_held)(path) => {
                root.join(rest)
            }
            _ => path.to_owned(),
        }
    }
}

/// Where a path leads.
pub struct Route {
    pub path: PathBuf,
    pub links: Vec<PathBuf>,
    /// The folders that it leaves by `..`, where a symlink would lead it elsewhere.
    pub turns: Vec<PathBuf>,
    pub has_absolute_link: bool,
}

impl Route {
    /// Whether it passes through `/proc`, whose links lead each process to another place.
    pub fn is_personal(&self) -> bool {
        self.turns
            .iter()
            .chain([&self.path])
            .any(|at| is_kernels(at))
    }
}

fn steps(path: &Path) -> impl Iterator<Item = OsString> {
    let parts = path.components().rev();
    parts
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .map(|part| part.as_os_str().to_owned())
}

impl Scanner<'_> {
    pub(super) fn watch(&mut self, path: &Path, interest: Interest) {
        if self.watched.insert((path.to_owned(), interest)) {
            // A name is listed by its folder, which may be hidden though the name is not.
            let at = match (interest, path.parent().zip(path.file_name())) {
                (Interest::Name, Some((folder, name))) => self.host.locate(folder).join(name),
                _ => self.host.locate(path),
            };
            self.scan.is_watched &= (self.host.watch)(self.key, &at, interest);
        }
    }

    /// Parts that are absent, or cannot be inspected, are taken as written.
    pub(super) fn follow(&mut self, path: &Path) -> Route {
        let mut route = Route {
            path: "/".into(),
            links: Vec::new(),
            turns: Vec::new(),
            has_absolute_link: false,
        };
        let mut pending: Vec<_> = steps(path).collect();
        let mut absent = None;
        while let Some(name) = pending.pop() {
            if name == ".." {
                if !self.folder.starts_with(&route.path) {
                    route.turns.push(route.path.clone());
                }
                route.path.pop();
                continue;
            }
            route.path.push(name);
            let is_absent = absent.as_ref().is_some_and(|at: &PathBuf| {
                route
                    .path
                    .as_os_str()
                    .as_encoded_bytes()
                    .starts_with(at.as_os_str().as_encoded_bytes())
            });
            if is_absent || self.folder.starts_with(&route.path) || is_kernels(&route.path) {
                continue;
            }
            self.watch(&route.path, Interest::Name);
            let target = fs::read_link(self.host.locate(&route.path));
            if target
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::NotFound)
            {
                absent = Some(route.path.join(""));
            }
            if let Ok(target) = target
                && route.links.len() < MAX_LINKS
            {
                self.saw_hidden |= !self.host.files.may_read(&route.path).allowed;
                route.links.push(route.path.clone());
                route.path.pop();
                if target.is_absolute() {
                    (route.path, route.has_absolute_link) = ("/".into(), true);
                }
                pending.extend(steps(&target));
            }
        }
        route
    }

    pub(super) fn status(&self, path: &Path) -> io::Result<fs::Metadata> {
        self.host.locate(path).symlink_metadata()
    }

    pub(super) fn subfolders(&mut self, folder: &Path, most: usize) -> Vec<PathBuf> {
        self.watch(folder, Interest::Subfolders);
        let entries = fs::read_dir(self.host.locate(folder))
            .into_iter()
            .flatten()
            .flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders
            .take(most)
            .map(|entry| folder.join(entry.file_name()))
            .collect()
    }

    /// The symlinks beneath the resolved `folder`.
    pub(super) fn links_beneath(&mut self, folder: &Path) -> Vec<PathBuf> {
        self.watch(folder, Interest::Entries);
        let at = self.host.locate(folder);
        let links = links_in(&at);
        self.saw_hidden |= !links.is_empty() && !self.host.files.may_read(folder).allowed;
        let inside = links.iter().filter_map(|link| link.strip_prefix(&at).ok());
        inside.map(|rest| folder.join(rest)).collect()
    }

    /// Reads one of git's files with `reader`. One that exists and cannot be read never counts as
    /// empty: a workload can close its own files, by their modes or a lease, and open them later.
    pub(super) fn read<T>(
        &mut self,
        file: &Path,
        reader: impl Fn(&Path) -> io::Result<T>,
    ) -> Option<T> {
        if self.room == Some(0) {
            self.give_up(self.folder);
        }
        self.room?;
        let file = self.follow(file).path;
        self.watch(&file, Interest::Content);
        let is_hidden = !self.host.files.may_read(&file).allowed;
        let error = match reader(&self.host.locate(&file)) {
            Ok(content) => {
                self.saw_hidden |= is_hidden;
                return Some(content);
            }
            Err(error) => error,
        };
        let problem = match error.kind() {
            // git finds nothing there either.
            ErrorKind::NotFound
            | ErrorKind::NotADirectory
            | ErrorKind::InvalidData
            | ErrorKind::InvalidFilename => return None,
            _ if error.raw_os_error() == Some(libc::ELOOP) => return None,
            ErrorKind::PermissionDenied if is_hidden && self.host.unmasked.is_none() => {
                return None;
            }
            ErrorKind::PermissionDenied => {
                let mut above = file.ancestors();
                let (closed, status) = above.find_map(|at| Some((at, self.status(at).ok()?)))?;
                // What another user has closed is closed to this user's git too.
                if status.uid() == rustix::process::geteuid().as_raw() && self.is_writable(closed) {
                    self.close(closed, format!("{} cannot be read", closed.display()));
                }
                return None;
            }
            ErrorKind::WouldBlock => "is leased".to_owned(),
            ErrorKind::FileTooLarge => {
                format!("is too large; a config may hold {MAX_SCANNED_MIB} MiB")
            }
            _ => format!("cannot be read: {error}"),
        };
        self.close(&file, format!("{} {problem}", file.display()));
        None
    }

    /// The global configuration is looked for in many places, some of which are closed for good.
    fn is_writable(&self, path: &Path) -> bool {
        self.folder.is_absolute() || self.host.files.may_change(path, &|_| false).allowed
    }
}
