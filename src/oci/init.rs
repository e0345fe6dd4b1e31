//! A container's first process, from its birth to its program.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use libcontainer::network::link::LinkClient;
use libcontainer::network::wrapper::create_network_client;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use oci_spec::runtime::{Hooks, LinuxNamespaceType as Kind};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_bind};
use serde_json::Value;
use srt_sandbox::launch::mounts::{OWN_FOLDER, isolate};
use srt_sys::link::{Link, Listener};

use super::attachment::Attachment;
use super::builder::{Builder, Interlude, Mounts, procfs};
use super::bundle::Bundle;
use super::confine::{Plan, guard};
use super::namespaces::Namespaces;
use super::program::Program;
use super::{hooks, namespaces};

/// Where it waits for `start`, in the state folder.
pub const SOCKET: &str = "start";

pub struct Init<'a> {
    pub bundle: &'a Bundle,
    pub plan: Option<&'a Plan>,
    /// A host bundle has none yet: its guard makes them.
    pub mounts: Option<&'a Mounts>,
    pub attachment: &'a Attachment,
    pub listener: &'a Listener,
    pub new_keyring: bool,
    pub no_pivot: bool,
}

/// Whether building stops half-way for hooks.
pub fn pauses(bundle: &Bundle) -> bool {
    #[allow(deprecated)]
    let lists = bundle.spec.hooks().iter().flat_map(|hooks| {
        [
            hooks.prestart(),
            hooks.create_runtime(),
            hooks.create_container(),
        ]
    });
    lists.flatten().any(|list| !list.is_empty())
}

impl Init<'_> {
    /// `creator` leads to the `create` command.
    pub fn run(&self, builder: Builder, mut program: Program<'_>, creator: &Link) -> Result<()> {
        rustix::thread::set_name(c"srt-init")?;
        self.build(builder, creator)?;
        // No descriptor of the host's may be open when a path of the image's is followed.
        let kept = program
            .descriptors()
            .chain([creator.as_fd(), self.listener.as_fd()]);
        srt_sys::process::close_others(&kept.collect::<Vec<_>>())?;
        program.settle()?;
        let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
        signals.thread_block()?;
        let ending =
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        // Confining takes every right, so under a policy they are kept until `start`.
        let path = if self.plan.is_some() {
            program.locate()?
        } else {
            program.drop_rights()?
        };
        creator.release()?;
        creator.wait()?;

        let starter = await_start(self.listener, &ending)?;
        drop(ending);
        let begin = || {
            let (state, mut siblings) = starter.receive::<Value>()?;
            let launch = |program: &Program<'_>, path: &Path| {
                program.finish()?;
                hooks::run(
                    "startContainer",
                    self.hooks().start_container(),
                    &seen_inside(&state),
                    Some(program.variables()),
                )?;
                program.execute(path)
            };
            match self.plan {
                Some(plan) => guard::confine(
                    (plan, siblings.pop().map(Into::into)),
                    self.bundle,
                    &mut program,
                    &starter,
                    |program| launch(program, &program.drop_rights()?),
                ),
                None => launch(&program, &path),
            }
        };
        let _ = { begin }().inspect_err(|error| _ = starter.fail(error));
        srt_sys::process::exit(1)
    }

    fn hooks(&self) -> Hooks {
        self.bundle.spec.hooks().clone().unwrap_or_default()
    }

    fn build(&self, builder: Builder, creator: &Link) -> Result<()> {
        let (bundle, hooks) = (self.bundle, self.hooks());
        let run_hooks = || {
            creator.release()?;
            let (state, _) = creator.receive::<Value>()?;
            // It may run on a thread that was started before the namespaces were made.
            Namespaces::of("self")?.join()?;
            hooks::run(
                "createContainer",
                hooks.create_container(),
                &seen_inside(&state),
                None,
            )
        };
        let interlude: Interlude<'_> = &|| {
            pauses(bundle).then(run_hooks).transpose()?;
            if self.no_pivot {
                Namespaces::of("self")?.join()?;
                procfs::detach_hosts(&bundle.rootfs)?;
            }
            Ok(())
        };
        let (interlude, console) = (
            (pauses(bundle) || self.no_pivot).then_some(interlude),
            self.attachment.lend_console()?,
        );
        let Some(mounts) = self.mounts else {
            [Kind::Mount, Kind::Ipc, Kind::Uts, Kind::Cgroup]
                .into_iter()
                .try_for_each(namespaces::make)?;
            isolate().context("changing mounts in a user namespace; see `srt-runtime doctor`")?;
            if console.is_some() {
                // libcontainer takes a terminal only from a `ptmx` that lies in a devpts.
                mount(
                    "devpts",
                    "/dev/pts",
                    "devpts",
                    MountFlags::empty(),
                    c"newinstance,ptmxmode=0666",
                )
                .and_then(|()| mount_bind("/dev/pts/ptmx", "/dev/ptmx"))
                .context("making a terminal")?;
            }
            interlude.map(|interlude| interlude()).transpose()?;
            return builder.build(&bundle.process, console, None);
        };
        mounts.prepare()?;
        builder.build(&bundle.process, console, interlude)?;
        if self.plan.is_some() {
            procfs::verify(&bundle.linux)?;
            // Now, since /dev may be about to become read-only.
            std::fs::create_dir(OWN_FOLDER).context(OWN_FOLDER)?;
        }
        mounts.finish(bundle.process.cwd())?;
        // libcontainer names only a namespace that it has made.
        if !bundle.makes(Kind::Uts) {
            let (host, domain) = (bundle.spec.hostname(), bundle.spec.domainname());
            host.iter()
                .try_for_each(|name| rustix::system::sethostname(name.as_bytes()))
                .context("hostname")?;
            domain
                .iter()
                .try_for_each(|name| rustix::system::setdomainname(name.as_bytes()))
                .context("domainname")?;
        }
        if bundle.makes(Kind::Network) {
            const LOOPBACK: u32 = 1;
            LinkClient::new(create_network_client())?
                .set_up(LOOPBACK)
                .context("raising loopback")?;
        }
        if self.new_keyring {
            super::selinux::set("keycreate", &bundle.process)?;
            leave_keyring()
        } else {
            Ok(())
        }
    }
}

/// A hook that runs inside gets the pid as it is there.
fn seen_inside(state: &Value) -> Value {
    let mut state = state.clone();
    state["pid"] = std::process::id().into();
    state
}

/// Waits for `start`. A namespace's first process would otherwise ignore a request to end.
fn await_start(listener: &Listener, ending: &SignalFd) -> Result<Link> {
    srt_sys::poll::wait([listener.as_fd(), ending.as_fd()], None)?;
    match ending.read_signal()? {
        Some(signal) => srt_sys::process::exit(128 + i32::try_from(signal.ssi_signo)?),
        None => Ok(listener.accept()?),
    }
}

/// Keeps the caller's keys from the container.
pub fn leave_keyring() -> Result<()> {
    match srt_sys::process::new_session_keyring() {
        // The kernel has no keys, or a filter that the container inherits shuts them.
        Err(Errno::NOSYS | Errno::PERM) => Ok(()),
        result => result.context("making a session keyring; see --no-new-keyring"),
    }
}
