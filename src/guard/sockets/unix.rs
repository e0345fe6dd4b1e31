//! Unix sockets. One that was bound inside the sandbox can be reached, and the host's only if listed.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use config_translator::policy::files::key::SOCKETS;
use config_translator::policy::{Rule, Verdict};
use rustix::fs::{AtFlags, FileType, Mode, ResolveFlags, Stat, fstat, openat2};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use srt_protocol::control;
use srt_protocol::events::{Operation, is_name_service};
use srt_sys::seccomp::AddFdOptions;

use super::{Connecting, type_and_flags};
use crate::domain::Watch;
use crate::lookup::{FOLDER, kind, same_file, split};
use crate::procfs::path_to;
use crate::request::{DONE, Reply, Request};

const FAMILY: [u8; 2] = 1u16.to_ne_bytes();
/// `sizeof(struct sockaddr_un)`.
const MAX_ADDRESS: usize = 110;
const MAX_BOUND: usize = 4096;

/// The sockets that were bound inside, each with the domains that it counts as inside of.
#[derive(Default)]
pub struct Bound {
    /// Holding the file keeps its inode's number from being used again.
    files: Vec<(OwnedFd, Stat, Vec<u64>)>,
    /// Abstract names, with the inode of the socket.
    names: HashMap<Vec<u8>, (u64, Vec<u64>)>,
}

pub enum Name<'a> {
    Path(&'a [u8]),
    Abstract(&'a [u8]),
    /// No name at all, or an address that the kernel will refuse.
    Other,
}

pub fn parse(address: &[u8]) -> Name<'_> {
    match address
        .strip_prefix(&FAMILY)
        .filter(|_| address.len() <= MAX_ADDRESS)
    {
        Some([0, name @ ..]) => Name::Abstract(name),
        Some([]) | None => Name::Other,
        Some(path) => Name::Path(path.split(|byte| *byte == 0).next().unwrap_or(path)),
    }
}

fn address(path: &[u8]) -> Vec<u8> {
    [&FAMILY, path].concat()
}

impl Request<'_> {
    /// A datagram socket could send to any peer, even as one of a pair. This kind keeps the
    /// boundaries between messages too.
    pub(crate) fn socket_pair(&mut self, kind: u32, into: u64) -> Result<Reply> {
        let (_, flags) = type_and_flags(kind);
        // A descriptor cannot be taken back, so a bad address is found first.
        self.caller.read(into, size_of::<[i32; 2]>())?;
        self.write_back(into, |request| {
            let (a, b) = socketpair(
                AddressFamily::UNIX,
                SocketType::SEQPACKET,
                flags | SocketFlags::CLOEXEC,
                None,
            )?;
            let options = AddFdOptions::new(flags.contains(SocketFlags::CLOEXEC));
            let give = |socket: OwnedFd| {
                request
                    .listener
                    .give(request.id, socket.as_fd(), options)
                    .map(i32::to_ne_bytes)
            };
            Ok([give(a)?, give(b)?].concat())
        })
    }

    pub(super) fn connect_unix(&mut self, socket: OwnedFd, raw: Vec<u8>) -> Result<Reply> {
        let opens_all = self.domain.policy.files.opens_all_sockets();
        if opens_all && !self.domain.shares_namespaces && self.domain.watch != Watch::Everything {
            // Every connection that the call could be turned into is allowed, and the peer learns
            // who the caller really is.
            return Ok(Reply::Resume);
        }
        let connecting = match parse(&raw) {
            Name::Path(text)
                if self.state.calls.relays_notices && text == super::NOTIFY_SOCKET.as_bytes() =>
            {
                return Ok(DONE);
            }
            Name::Path(text) => {
                let found = self.object(libc::AT_FDCWD, text, AtFlags::empty());
                let target = found.inspect_err(|errno| {
                    self.report_hidden(Operation::UnixConnect, libc::AT_FDCWD, text, *errno)
                })?;
                let path = target.path.as_deref();
                let hidden =
                    path.is_some_and(|path| !self.domain.policy.files.may_read(path).allowed);
                if kind(&target.status) != FileType::Socket && !hidden {
                    return Err(Errno::CONNREFUSED);
                }
                if let Some(path) = path.filter(|path| {
                    path.parent()
                        .is_some_and(|folder| folder.ends_with(control::FOLDER))
                }) {
                    self.report(
                        Operation::UnixConnect,
                        path,
                        &Verdict::deny(Rule::bare("control socket")),
                    );
                    return Err(Errno::ACCESS);
                }
                self.permit_unix(path, self.holders_of(&target.status), text)?;
                let address = address(path_to(target.fd.as_fd()).as_bytes());
                Connecting {
                    _pinned: Some(target.fd),
                    ..Connecting::new(socket, address)
                }
            }
            Name::Abstract(name) if self.domain.shares_namespaces || !self.is_local(&socket)? => {
                let bound = self
                    .state
                    .sockets
                    .bound
                    .names
                    .get(name)
                    .filter(|(inode, _)| self.is_open(*inode));
                self.permit_unix(
                    None,
                    bound.map_or(&[], |(_, domains)| domains),
                    &[b"@", name].concat(),
                )?;
                Connecting::new(socket, raw)
            }
            Name::Abstract(_) | Name::Other => Connecting::new(socket, raw),
        };
        self.confirm()?;
        connecting.attempt()
    }

    /// The domains inside which the socket file with this status was bound.
    pub(crate) fn holders_of(&self, file: &Stat) -> &[u64] {
        let mut bound = self.state.sockets.bound.files.iter();
        bound
            .find(|(_, status, _)| same_file(status, file))
            .map_or(&[], |(.., domains)| domains)
    }

    /// Each sandbox around the caller must either hold the socket or list it.
    fn permit_unix(&self, path: Option<&Path>, inside: &[u64], spelled: &[u8]) -> Result<()> {
        let mut verdict = None;
        for domain in self
            .domain
            .chain()
            .filter(|domain| !inside.contains(&domain.id))
        {
            let outer = domain
                .parent
                .as_ref()
                .map_or(0, |parent| parent.policy.files.layers().len());
            for layer in &domain.policy.files.layers()[outer..] {
                let unnamed = || Verdict {
                    allowed: layer.sockets.is_none(),
                    rule: Rule::bare("network.allowAllUnixSockets"),
                };
                let own = path.map_or_else(unnamed, |path| layer.may_connect_unix(path));
                verdict = verdict
                    .filter(|earlier: &Verdict| !earlier.allowed)
                    .or(Some(own));
            }
            verdict.get_or_insert(Verdict::deny(Rule::bare(SOCKETS)));
        }
        let Some(verdict) = verdict else {
            return Ok(());
        };
        let spelled = String::from_utf8_lossy(spelled);
        let is_routine = path.is_some_and(is_name_service);
        if (!verdict.allowed && !is_routine) || self.domain.watch == Watch::Everything {
            self.report(
                Operation::UnixConnect,
                path.unwrap_or(Path::new(&*spelled)),
                &verdict,
            );
        }
        if verdict.allowed {
            Ok(())
        } else {
            Err(Errno::ACCESS)
        }
    }

    /// Once a socket is closed, anyone can take its abstract name.
    fn is_open(&self, inode: u64) -> bool {
        let table = std::fs::read("/proc/self/net/unix").unwrap_or_default();
        let inode = inode.to_string();
        String::from_utf8_lossy(&table)
            .lines()
            .any(|line| line.split_whitespace().nth(6) == Some(&inode))
    }

    pub(super) fn bind_unix(&mut self, socket: &OwnedFd, raw: &[u8]) -> Result<Reply> {
        let Name::Path(text) = parse(raw) else {
            self.confirm()?;
            srt_sys::net::bind(socket.as_fd(), raw)?;
            let own = rustix::net::SocketAddrUnix::try_from(rustix::net::getsockname(socket)?)?;
            let names = &mut self.state.sockets.bound.names;
            if names.len() >= MAX_BOUND {
                names.clear();
            }
            names.insert(
                own.abstract_name().unwrap_or_default().to_vec(),
                (fstat(socket)?.st_ino, self.domain.ids()),
            );
            return Ok(DONE);
        };
        let entry = self.entry(libc::AT_FDCWD, text)?;
        if entry.status()?.is_some() {
            return Err(Errno::ADDRINUSE);
        }
        // Peers hear the name as it was bound, so the caller's own spelling is used if it leads the
        // guard to the same folder.
        let cwd = self.state.procfs.handle(self.caller, libc::AT_FDCWD)?;
        let above = [split(text).0, b"."].concat();
        let folder = fstat(&entry.folder)?;
        let found = openat2(
            &cwd,
            above,
            FOLDER,
            Mode::empty(),
            ResolveFlags::NO_MAGICLINKS,
        );
        let agrees = found
            .and_then(fstat)
            .is_ok_and(|found| same_file(&found, &folder));
        let bind = || {
            let is_entered =
                agrees && (text.starts_with(b"/") || rustix::process::fchdir(&cwd).is_ok());
            let bound = match is_entered {
                true => srt_sys::net::bind(socket.as_fd(), raw),
                false => rustix::process::fchdir(&entry.folder).and_then(|()| {
                    srt_sys::net::bind(socket.as_fd(), &address(entry.spelled().as_encoded_bytes()))
                }),
            };
            let _ = rustix::process::chdir("/");
            bound
        };
        self.make(&entry, FileType::Socket, bind)?;
        let made = entry.into_object()?;
        let files = &mut self.state.sockets.bound.files;
        files.retain(|(file, ..)| fstat(file).is_ok_and(|status| status.st_nlink > 0));
        files.drain(..files.len().saturating_sub(MAX_BOUND - 1));
        files.push((made.fd, made.status, self.domain.ids()));
        Ok(DONE)
    }
}
