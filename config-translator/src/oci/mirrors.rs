//! The folders that the workload sees as a mirror: a tmpfs with one bind mount for each name.
//!
//! A mask comes off when the host replaces the file beneath it, and is put back an instant later.
//! In a mirror the mask sits on a placeholder instead, and a new name shows only once it has been
//! judged, so there is no such instant. Only a folder that the workload cannot write can be one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, FileType};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::policy::TMP;
use crate::policy::files::{FilePolicy, is_kernels, looks_temporary};

/// Each name costs a mount at every start.
const MAX_NAMES: usize = 1024;
const MAX_NAMES_IN_ALL: usize = 4096;
/// How long a file whose name looks temporary has to last before it is shown.
const SETTLED: Duration = Duration::from_secs(1);
/// Folders of locks and sockets that tools keep in `/tmp` whatever `TMPDIR` says. The host's could not be
/// written, so the sandbox does not get them, and each tool makes its own.
const RUNTIME_FOLDERS: [&str; 4] = [
    ".dotnet",
    "hsperfdata_",
    "pnpm-store-operation-locks-",
    "tmux-",
];
const STICKY: u32 = 0o1000;

/// One folder as it was listed.
#[derive(Clone, Debug)]
pub struct Mirror {
    /// Its permission bits.
    pub mode: u32,
    /// Its user and group.
    pub owner: (u32, u32),
    /// The rules make it read-only, and so every mount in it.
    pub is_read_only: bool,
    /// It is the sandbox's `/tmp`: a folder of the temporary space, in which the workload can make names.
    pub is_private: bool,
    /// It leaves out a new file for now.
    pub is_unsettled: bool,
    /// The names that are shown as the host has them.
    pub bound: Vec<(OsString, FileType)>,
    /// The names that have a mount of their own in the plan.
    pub planned: Vec<(OsString, FileType)>,
}

/// Lists the folders on the way to what is hidden or masked. Those above `home` are left alone, as
/// are shared ones such as `/tmp`: nothing remakes the former, and the latter change all the time.
pub(super) fn list(
    files: &FilePolicy,
    home: Option<&Path>,
    has_private_tmp: bool,
    is_read_only: impl Fn(&Path) -> bool,
) -> BTreeMap<PathBuf, Mirror> {
    let ways = files.concealed().flat_map(Path::ancestors);
    let mut pending: BTreeSet<PathBuf> = ways.map(Path::to_owned).collect();
    pending.extend(has_private_tmp.then(|| TMP.into()));
    let (mut mirrors, mut room) = (BTreeMap::<_, Mirror>::new(), MAX_NAMES_IN_ALL);
    while let Some(folder) = pending.pop_first() {
        let is_above_home = home.is_some_and(|home| home != folder && home.starts_with(&folder));
        let is_wanted = folder.parent().is_some()
            && !is_above_home
            && !is_kernels(&folder)
            && files.conceals_through(&folder);
        let is_private = has_private_tmp && folder == Path::new(TMP);
        if !(is_wanted || is_private) || !is_read_only(&folder) {
            continue;
        }
        let Some(mut mirror) = listing(
            &folder,
            if is_private {
                MAX_NAMES_IN_ALL
            } else {
                room.min(MAX_NAMES)
            },
            is_private,
        ) else {
            // If it has gone since the folder above was listed, what comes next must not be bound.
            if !folder.is_dir()
                && let Some(above) = folder.parent().and_then(|above| mirrors.get_mut(above))
            {
                above
                    .bound
                    .retain(|(name, kind)| !kind.is_dir() || !folder.ends_with(name));
            }
            continue;
        };
        let is_tools_own = |name: &OsString| {
            is_private
                && RUNTIME_FOLDERS
                    .iter()
                    .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        mirror
            .bound
            .retain(|(name, _)| !is_tools_own(name) || files.watches_beneath(&folder.join(name)));
        room -= if is_private { 0 } else { mirror.bound.len() };
        let is_shown = |(name, kind): &(OsString, FileType)| {
            let path = folder.join(name);
            // What was a symlink a moment ago may be the secret itself by now.
            let is_secret =
                files.is_masked(&path) || (files.is_concealed_link(&path) && !kind.is_symlink());
            kind.is_symlink() || (!is_secret && files.may_read(&path).allowed)
        };
        (mirror.bound, mirror.planned) = mirror.bound.into_iter().partition(is_shown);
        let listed = mirror.bound.len();
        mirror.bound.retain(|(name, kind)| {
            is_private || !kind.is_file() || !is_passing(&folder.join(name))
        });
        mirror.is_unsettled = mirror.bound.len() < listed;
        let folders = mirror.bound.iter().filter(|(_, kind)| kind.is_dir());
        pending.extend(folders.map(|(name, _)| folder.join(name)));
        mirrors.insert(folder, mirror);
    }
    mirrors
}

/// Whether `file` may be a secret on its way to its name.
fn is_passing(file: &Path) -> bool {
    let age = || {
        let status = file.symlink_metadata().ok()?;
        let born = status.created().or_else(|_| status.modified()).ok()?;
        Some(born.elapsed().unwrap_or_else(|ahead| ahead.duration()))
    };
    looks_temporary(file) && age().is_none_or(|age| age < SETTLED)
}

fn listing(folder: &Path, most: usize, is_private: bool) -> Option<Mirror> {
    let status = folder.symlink_metadata().ok()?;
    // The kubelet's volumes are sticky too.
    let is_shared = status.mode() & STICKY != 0 && !folder.join("..data").is_symlink();
    if !status.is_dir() || (is_shared && !is_private) {
        return None;
    }
    let entries = fs::read_dir(folder).ok()?.take(most + 1).flatten();
    let named = |entry: fs::DirEntry| Some((entry.file_name(), entry.file_type().ok()?));
    let bound: Vec<_> = entries.filter_map(named).collect();
    (bound.len() <= most).then(|| Mirror {
        mode: status.mode() & 0o7777,
        owner: (status.uid(), status.gid()),
        is_read_only: true,
        is_private,
        is_unsettled: false,
        bound,
        planned: Vec::new(),
    })
}
