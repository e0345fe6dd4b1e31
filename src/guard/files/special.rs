//! The opens that are left to Landlock where there is one: of devices, pipes, `/proc` and the command's output.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, major, minor};
use rustix::io::{Errno, Result};
use srt_sys::seccomp::AddFdOptions;

use super::Opening;
use crate::lookup::{Object, kind};
use crate::procfs::{HANDLE, path_to};
use crate::request::{Reply, Request};

/// The major numbers of `/dev/tty` and of a pseudo-terminal.
const TTY: u32 = 5;
const PTS: u32 = 136;
/// What a write to these does is the same whoever has opened them.
const OWN_PROCESS: [&str; 3] = ["comm", "coredump_filter", "oom_score_adj"];

impl Request<'_> {
    pub(super) fn open_to_read(&mut self, object: Object, flags: OFlags) -> Result<Reply> {
        let is_in_view = |path: &Path| {
            self.domain.policy.files.may_read(path).allowed && !path.starts_with("/proc")
        };
        match kind(&object.status) {
            FileType::Directory => Err(Errno::ISDIR),
            _ if !object.path.as_deref().is_some_and(is_in_view) => Err(Errno::ACCESS),
            _ => self.confirm().and_then(|()| {
                Opening {
                    handle: object.fd,
                    flags,
                }
                .attempt()
            }),
        }
    }

    pub(super) fn open_special(&mut self, object: Object, flags: OFlags) -> Result<Reply> {
        let (found, device) = (kind(&object.status), object.status.st_rdev);
        let own = Path::new("/proc").join(self.status()?.field("Tgid"));
        self.confirm()?;
        let handle = match object.path.as_deref() {
            _ if found == FileType::CharacterDevice
                && (major(device), minor(device)) == (TTY, 0) =>
            {
                self.terminal()?.unwrap_or(object.fd)
            }
            Some(path)
                if path.starts_with(own) && OWN_PROCESS.iter().any(|name| path.ends_with(name)) =>
            {
                let file = rustix::fs::open(
                    path_to(object.fd.as_fd()),
                    (flags & OFlags::RWMODE) | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                return Ok(Reply::File(
                    file,
                    AddFdOptions::new(flags.contains(OFlags::CLOEXEC)),
                ));
            }
            Some(path) if found == FileType::CharacterDevice && path.starts_with("/dev") => {
                object.fd
            }
            None if found == FileType::Fifo && self.is_anonymous(&object) => object.fd,
            _ if self.is_output(&object) && flags & OFlags::RWMODE == OFlags::WRONLY => object.fd,
            _ => return Err(Errno::ACCESS),
        };
        Opening { handle, flags }.attempt()
    }

    /// The caller's controlling terminal, unless that is the guard's too.
    fn terminal(&self) -> Result<Option<std::os::fd::OwnedFd>> {
        let of = |process: &str| {
            let status = self.state.procfs.read(&format!("{process}/stat"))?;
            let fields = Vec::from_iter(
                status
                    .rsplit(") ")
                    .next()
                    .unwrap_or_default()
                    .split(' ')
                    .skip(3)
                    .take(2)
                    .map(str::parse::<u64>),
            );
            match fields[..] {
                [Ok(session), Ok(device)] => Ok((session, device)),
                _ => Err(Errno::SRCH),
            }
        };
        match of(&self.caller.number.to_string())? {
            (session, _) if session == of(&self.state.procfs.own)?.0 => Ok(None),
            (_, device) if major(device) == PTS => {
                rustix::fs::open(format!("/dev/pts/{}", minor(device)), HANDLE, Mode::empty())
                    .map(Some)
            }
            _ => Err(Errno::NXIO),
        }
    }
}
