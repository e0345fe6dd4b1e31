//! The lines of a run's journal, and the state of a path.

use std::ffi::OsString;
use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use percent_encoding::{percent_decode_str, percent_encode};
use rustix::fs::{AtFlags, FileType, StatxFlags, StatxTimestamp, readlinkat, statx};
use rustix::io::Errno;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path, with percent escapes since it need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub PathBuf);

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&percent_encode(
            self.0.as_os_str().as_bytes(),
            crate::store::ESCAPED,
        ))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Ok(Self(
            OsString::from_vec(percent_decode_str(&text).collect()).into(),
        ))
    }
}

/// An inode and its time of birth. The number alone is soon used again, and a device's number can
/// change at a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId(u64, i64);

impl fmt::Display for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.0, self.1)
    }
}

/// What bears a name. Times are nanoseconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub id: FileId,
    pub mode: u32,
    pub owner: (u32, u32),
    pub size: u64,
    pub links: u32,
    pub mtime: i64,
    pub ctime: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Name>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Line {
    /// It is written before each change begins. Only the first for a path has its state.
    Before(Name, Option<State>),
    /// What a call has left there. Writes to an open file can follow.
    During(Name, Option<State>),
    /// The run has closed the file. Only its times can still change unseen.
    Closed(Name, Option<State>),
    /// What the run has left there.
    After(Name, Option<State>),
    /// Someone else has changed it too.
    Shared(Name),
}

impl State {
    /// Of `name` in `folder`, or of `folder` itself for an empty name.
    pub fn at(folder: &OwnedFd, name: &Path) -> rustix::io::Result<Option<Self>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        let found = match statx(
            folder,
            name,
            flags,
            StatxFlags::BASIC_STATS | StatxFlags::BTIME,
        ) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            found => found?,
        };
        let time = |time: StatxTimestamp| {
            time.tv_sec
                .saturating_mul(1_000_000_000)
                .saturating_add(time.tv_nsec.into())
        };
        let mode = found.stx_mode.into();
        let target = FileType::from_raw_mode(mode)
            .is_symlink()
            .then(|| readlinkat(folder, name, Vec::new()))
            .transpose()?;
        Ok(Some(Self {
            id: FileId(found.stx_ino, time(found.stx_btime)),
            mode,
            owner: (found.stx_uid, found.stx_gid),
            size: found.stx_size,
            links: found.stx_nlink,
            mtime: time(found.stx_mtime),
            ctime: time(found.stx_ctime),
            target: target.map(|target| Name(OsString::from_vec(target.into_bytes()).into())),
        }))
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    /// Whether nothing but the inode tells the two apart, as far as that shows without reading them.
    pub(super) fn resembles(&self, other: &Self) -> bool {
        let same_id = |a, b| a == b || is_unmapped(a) || is_unmapped(b);
        same_id(self.owner.0, other.owner.0)
            && same_id(self.owner.1, other.owner.1)
            && (self.mode, &self.target) == (other.mode, &other.target)
            && (!self.kind().is_file() || (self.size, self.mtime) == (other.size, other.mtime))
    }
}

/// In an ordinary user's sandbox every other user and group looks like nobody.
pub(super) fn is_unmapped(id: u32) -> bool {
    id == 65534 && !rustix::process::geteuid().is_root()
}

/// Whether a path that had `before` has changed. A workload can set a file's mtime, but not its ctime.
pub(super) fn differs(before: Option<&State>, after: Option<&State>) -> bool {
    match (before, after) {
        (Some(a), Some(b)) => {
            !a.resembles(b) || (a.kind().is_file() && (a.id, a.ctime) != (b.id, b.ctime))
        }
        (a, b) => a != b,
    }
}

/// Counts changed files, and changed folders. git's index does not count, since `git status` rewrites it.
pub(super) fn count<'a>(
    pairs: impl Iterator<Item = (&'a PathBuf, Option<&'a State>, Option<&'a State>)>,
) -> (usize, usize) {
    pairs
        .filter(|(path, a, b)| differs(*a, *b) && !path.ends_with(".git/index"))
        .fold((0, 0), |(files, folders), (_, a, b)| {
            if a.iter().chain(&b).all(|state| state.kind().is_dir()) {
                (files, folders + 1)
            } else {
                (files + 1, folders)
            }
        })
}
