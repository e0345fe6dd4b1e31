//! `sd_notify` from a container. A datagram socket could reach any peer, so the caller gets one end of
//! a pair instead. That ignores the address in a message, and the guard passes the message on.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socketpair};
use srt_sys::seccomp::AddFdOptions;

use crate::request::{Reply, Request};

/// Where runc and podman put the service manager's socket.
pub const NOTIFY_SOCKET: &str = "/run/notify/notify.sock";
const MAX_OPEN: usize = 64;
/// What a service may say of itself. `MAINPID` is not among it.
const KEYS: [&str; 7] = [
    "READY=",
    "STATUS=",
    "RELOADING=",
    "STOPPING=",
    "WATCHDOG=",
    "ERRNO=",
    "MONOTONIC_USEC=",
];

#[derive(Default)]
pub struct Notices(VecDeque<std::sync::Arc<OwnedFd>>);

impl Notices {
    pub(crate) fn wakers(&self) -> impl Iterator<Item = crate::Waker> {
        self.0.iter().map(|socket| socket.clone() as _)
    }

    pub fn pass_on(&mut self) {
        self.0.retain(|socket| {
            let mut bytes = [0; 4096];
            let count = match recv(socket, &mut bytes, RecvFlags::DONTWAIT) {
                Ok((count @ 1.., _)) => count,
                other => return other == Err(Errno::AGAIN),
            };
            let text = String::from_utf8_lossy(&bytes[..count]);
            let lines = Vec::from_iter(
                text.lines()
                    .filter(|line| KEYS.iter().any(|key| line.starts_with(key))),
            );
            if let Some(out) = UnixDatagram::unbound()
                .ok()
                .filter(|out| !lines.is_empty() && out.set_nonblocking(true).is_ok())
            {
                let _ = out.send_to(lines.join("\n").as_bytes(), NOTIFY_SOCKET);
            }
            true
        });
    }
}

impl Request<'_> {
    pub(super) fn notice_socket(&mut self, flags: SocketFlags) -> Result<Reply> {
        let (ours, theirs) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            flags | SocketFlags::CLOEXEC,
            None,
        )?;
        let open = &mut self.state.sockets.notices.0;
        open.push_front(ours.into());
        open.truncate(MAX_OPEN);
        Ok(Reply::File(
            theirs,
            AddFdOptions::new(flags.contains(SocketFlags::CLOEXEC)),
        ))
    }
}
