//! Getting at the caller's socket. Where `pidfd_getfd` is forbidden, as by Docker's default
//! profile, the guard makes each socket and keeps a copy until it is connected or listens.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, Stat, fstat};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::net::{AddressFamily, Protocol, SocketFlags, socket_with};
use srt_sys::seccomp::AddFdOptions;

use super::type_and_flags;
use crate::caller::Caller;
use crate::lookup::{kind, same_file};
use crate::request::{Reply, Request};

/// The guard does not hear of `close`, so the oldest is dropped.
const MAX_HELD: usize = 512;

#[derive(Default)]
pub struct Held(VecDeque<Copy>);

struct Copy {
    socket: OwnedFd,
    status: Stat,
    /// Who got it, and under which number.
    given: (Caller, i32),
}

impl Request<'_> {
    pub(crate) fn socket(&mut self, family: u32, kind: u32, protocol: u32) -> Result<Reply> {
        let family = AddressFamily::from_raw(family.try_into().map_err(|_| Errno::AFNOSUPPORT)?);
        let (kind, flags) = type_and_flags(kind);
        if self.state.calls.relays_notices && family == AddressFamily::UNIX {
            return self.notice_socket(flags);
        }
        let protocol = protocol.try_into().ok().map(Protocol::from_raw);
        let socket = socket_with(family, kind, flags | SocketFlags::CLOEXEC, protocol)?;
        let options = AddFdOptions::new(flags.contains(SocketFlags::CLOEXEC));
        let number = self.listener.give(self.id, socket.as_fd(), options)?;
        let held = &mut self.state.sockets.held.0;
        held.push_front(Copy {
            status: fstat(&socket)?,
            socket,
            given: (self.caller, number),
        });
        held.truncate(MAX_HELD);
        Ok(Reply::Value(number.into()))
    }

    /// The caller's socket `fd`. One that the guard has let go gives `past`.
    pub(super) fn socket_at(&self, fd: i32, past: Errno) -> Result<OwnedFd> {
        if !self.state.calls.holds_sockets {
            return self.state.procfs.copy(self.caller, fd);
        }
        let status = self.status_at((self.caller, fd))?;
        match self
            .state
            .sockets
            .held
            .0
            .iter()
            .find(|copy| same_file(&copy.status, &status))
        {
            Some(copy) => fcntl_dupfd_cloexec(&copy.socket, 0),
            None if kind(&status) == FileType::Socket => Err(past),
            None => Err(Errno::NOTSOCK),
        }
    }

    /// Lets go of the caller's socket `fd`, so that closing it means what it should.
    pub(super) fn release(&mut self, fd: i32) {
        if self.state.calls.holds_sockets
            && let Ok(status) = self.status_at((self.caller, fd))
        {
            self.state
                .sockets
                .held
                .0
                .retain(|copy| !same_file(&copy.status, &status));
        }
    }

    /// Lets go of the sockets that the workload has closed. Returns whether there was one.
    pub(super) fn drop_closed(&mut self) -> bool {
        let mut held = std::mem::take(&mut self.state.sockets.held.0);
        let before = held.len();
        held.retain(|copy| {
            self.status_at(copy.given)
                .is_ok_and(|status| same_file(&status, &copy.status))
        });
        self.state.sockets.held.0 = held;
        self.state.sockets.held.0.len() < before
    }

    fn status_at(&self, (caller, fd): (Caller, i32)) -> Result<Stat> {
        if fd < 0 {
            Err(Errno::BADF)
        } else {
            fstat(self.state.procfs.handle(caller, fd)?)
        }
    }
}
