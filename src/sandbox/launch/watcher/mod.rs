//! The watcher: it keeps the sandbox's mounts true while the host changes the files beneath them.
//!
//! The kernel takes a mount off when the host replaces the file that it is on. So this process
//! watches the way to each hidden, masked or writable path, plans again, and mounts what is missing.
//! It stays outside the pid namespace, where no workload can stop it.

mod changes;
mod copies;
mod follow;
mod inotify;
mod remount;
mod shown;
mod view;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};
use config_translator::oci::Planner;
use config_translator::policy::files::Scanned;
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use follow::Follower;
use remount::Remounter;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Pid, Uid, getegid, geteuid};
use rustix::thread::{self, CapabilitySet, LinkNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};
use shown::ShownFiles;
use srt_proxy::credentials::{FileReader, Secrets};
use srt_sys::channel::Channel;
use srt_sys::filter::{Filter, fail_with};
use srt_sys::link::Link;
use view::View;

use super::{mounts, privileges, terminal};

/// To mount, to see every folder of the workload's, and to read a secret with its rights.
const CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETGID);
const FORBIDDEN: &str = "execve execveat socket connect ptrace process_vm_readv process_vm_writev \
    pidfd_getfd open_by_handle_at bpf io_uring_setup";

/// What the first plan was made from.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub context: Context,
    pub planner: Planner,
    pub scanned: Scanned,
    /// The files that are shown in place of the host's, in the order of their backing files.
    pub shown: Vec<PathBuf>,
    pub reader: FileReader,
    pub is_guarded: bool,
    /// Where changes are held, if they can be.
    pub held: Option<srt_workspace::held::Store>,
}

/// Sent by the process that made the mounts. It carries its user and mount namespaces, and then
/// those of the last two that it says it has.
#[derive(Debug, Serialize, Deserialize)]
struct Mounted {
    own: Vec<mounts::trees::FilesystemId>,
    ids: (u32, u32),
    has_seal: bool,
    has_outside: bool,
}

/// A copy of this process's mount namespace, for a watcher that cannot make do with its own.
pub fn copy_namespace() -> Result<OwnedFd> {
    let (own, cwd) = (File::open("/proc/self/ns/mnt")?, File::open(".").ok());
    srt_sys::process::unshare(UnshareFlags::NEWNS)?;
    let copy = File::open("/proc/self/ns/mnt")?;
    thread::move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::Mount))?;
    cwd.map(rustix::process::fchdir).transpose()?;
    Ok(copy.into())
}

/// Tells the watcher at the other end of `link` that the mounts are made. `outside` is a
/// [`copy_namespace`] from before, and `seals` is as it was for the mounts.
pub fn hand_over(
    link: &Link,
    own: Vec<mounts::trees::FilesystemId>,
    seals: bool,
    outside: Option<OwnedFd>,
) -> Result<()> {
    let [user, mount] = ["user", "mnt"].map(|kind| File::open(format!("/proc/self/ns/{kind}")));
    let (user, mount, seal) = (user?, mount?, seals.then(mounts::trees::seal).transpose()?);
    let mounted = Mounted {
        own,
        ids: (geteuid().as_raw(), getegid().as_raw()),
        has_seal: seal.is_some(),
        has_outside: outside.is_some(),
    };
    let rest = seal.iter().chain(&outside).map(AsFd::as_fd);
    let fds: Vec<_> = [user.as_fd(), mount.as_fd()]
        .into_iter()
        .chain(rest)
        .collect();
    link.send(&mounted, &fds).context("reaching the watcher")
}

/// The running watcher. It ends when this is dropped.
pub struct Watcher {
    pid: Pid,
    link: Link,
    /// Takes a change of the rules, and is answered with it and a copy of the root.
    pub changes: Option<Link>,
    is_awaited: bool,
}

impl Watcher {
    /// Forks it, to wait for the [`hand_over`] on `inside`. Also gives the channel on which refreshed
    /// secrets reach the proxy.
    pub fn start(
        layers: &[Settings],
        start: Start,
        secrets: &Secrets,
        inside: Link,
    ) -> Result<(Self, Channel)> {
        let ((link, theirs), (refreshed, proxy)) = (Link::pair()?, Channel::pair()?);
        let (changes, owner) = Link::pair()?;
        let watch = || {
            let follow = || {
                srt_sys::process::close_others(&[
                    theirs.as_fd(),
                    proxy.as_fd(),
                    inside.as_fd(),
                    owner.as_fd(),
                ])?;
                terminal::let_go(true)?;
                rustix::process::setsid()?;
                thread::set_name(c"sandbox-watcher")?;
                srt_sys::poll::wait([theirs.as_fd(), inside.as_fd()], None)?;
                let Some((mounted, fds)) = srt_sys::poll::is_ready(&inside)
                    .then(|| inside.next())
                    .transpose()?
                    .flatten()
                else {
                    // The sandbox did not start, and says why itself.
                    return theirs.next::<()>().map(drop);
                };
                let (view, seal) = enter(mounted, fds)?;
                let Start {
                    context,
                    planner,
                    scanned,
                    shown,
                    reader,
                    is_guarded,
                    held,
                } = start;
                let files = Policy::new(layers, &context)?.files;
                srt_workspace::recall_caches(&files);
                let occupied = planner
                    .anchors()
                    .chain([planner.cwd()])
                    .map(PathBuf::from)
                    .collect();
                let mounts = Remounter::new(view, seal, occupied, is_guarded);
                let shown = ShownFiles::new(
                    layers.to_vec(),
                    context,
                    reader,
                    secrets.of_files(),
                    proxy,
                    shown,
                    &files,
                );
                let copies = held.map(|store| copies::Copies::new(inside, store));
                Follower::new(files, planner, mounts, shown, scanned).run(
                    theirs.as_fd(),
                    &owner,
                    copies,
                )
            };
            i32::from(follow().is_err_and(|error| theirs.fail(&error)))
        };
        let pid =
            srt_sys::process::fork(UnshareFlags::empty(), watch).context("starting the watcher")?;
        let is_awaited = !super::sidecar::orphans_are_reaped();
        Ok((
            Self {
                pid,
                link,
                changes: Some(changes),
                is_awaited,
            },
            refreshed,
        ))
    }

    /// Why it has ended, once its descriptor is readable. The sandbox must not go on without it.
    pub fn failure(&self) -> anyhow::Error {
        let cause = self
            .link
            .next::<()>()
            .err()
            .unwrap_or_else(|| anyhow!("the watcher was killed"));
        cause.context("the sandbox has ended, since its files could not be kept hidden")
    }
}

impl Drop for Watcher {
    /// The kernel takes a while over an inotify queue, so it is waited for only if nobody else would.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.link, rustix::net::Shutdown::Both);
        if self.is_awaited {
            let _ = rustix::process::waitpid(Some(self.pid), rustix::process::WaitOptions::empty());
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.as_fd()
    }
}

/// Joins the sandbox's user namespace, and gives up what following the host does not need.
fn enter(mounted: Mounted, fds: Vec<OwnedFd>) -> Result<(View, Option<OwnedFd>)> {
    let mut fds = fds.into_iter();
    let mut next = || fds.next().context("the watcher has too many open files");
    let (user, inside) = (File::from(next()?), next()?);
    let seal = mounted.has_seal.then(&mut next).transpose()?;
    if user.metadata()?.ino() != std::fs::metadata("/proc/self/ns/user")?.ino() {
        thread::move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
    }
    let outside = match mounted.has_outside {
        true => next()?,
        false => {
            srt_sys::process::unshare(UnshareFlags::NEWNS)?;
            mounts::isolate()?;
            File::open("/proc/self/ns/mnt")?.into()
        }
    };
    let (user, group) = (Uid::from_raw(mounted.ids.0), Gid::from_raw(mounted.ids.1));
    if (geteuid(), getegid()) != (user, group) {
        thread::set_thread_res_gid(group, group, group)?;
        thread::set_thread_res_uid(user, user, user)?;
    }
    let view = View::new(outside, inside, mounted.own)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::process::umask(rustix::fs::Mode::empty());
    privileges::keep_only(CAPABILITIES)?;
    let mut filter = Filter::default();
    filter.add(FORBIDDEN, &[], fail_with(Errno::PERM));
    filter.compile().load()?;
    Ok((view, seal))
}
