//! Having libcontainer build a container around the calling process.
//!
//! It gets a derived spec, in memory: the mounts in a form that it handles, and a process that
//! keeps its rights. We stop it at its executor, where the container is finished but the process
//! can still be confined.

mod copy_up;
mod diagnosis;
mod idmap;
mod mounts;
mod options;
pub mod procfs;
mod staging;

use std::mem::ManuallyDrop;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use libcgroups::common::CgroupConfig;
use libcontainer::container::Container;
use libcontainer::notify_socket::NotifyListener;
use libcontainer::process::args::{ContainerArgs, ContainerType};
use libcontainer::process::channel;
use libcontainer::process::init::container_init_process;
use libcontainer::process::init::error::InitProcessError;
use libcontainer::syscall::syscall::SyscallType;
use libcontainer::workload::{Executor, ExecutorError, ExecutorValidationError};
pub use mounts::Mounts;
use oci_spec::runtime::{Hooks, Linux, LinuxNamespaceType as Kind, Process, Spec};
use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior};
use rustix::thread;

use super::bundle::Bundle;
use super::state::Folder;

/// The executor: reaching it is the sign that the container is built.
#[derive(Clone)]
struct Built;

const BUILT: &str = "built";

impl Executor for Built {
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        Err(ExecutorValidationError::CantHandle(BUILT))
    }

    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        Err(ExecutorError::CantHandle(BUILT))
    }
}

/// Made outside the container, and used once by the process that is forked into it.
pub struct Builder(ManuallyDrop<ContainerArgs>);

/// Runs once the mounts are made, while the host's files are still in view.
pub type Interlude<'a> = &'a (dyn Fn() -> Result<()> + Sync);

impl Builder {
    /// For a container's first process.
    pub fn container(
        bundle: &Bundle,
        mounts: &Mounts,
        no_pivot: bool,
        folder: &Folder,
    ) -> Result<Self> {
        let mut linux = bundle.linux.clone();
        // The stage has entered the rest. A user namespace stays listed, as the cue to bind devices.
        let ours = |kind| bundle.makes(kind) || kind == Kind::User;
        let namespaces = bundle
            .namespaces()
            .iter()
            .filter(|namespace| ours(namespace.typ()));
        linux.set_namespaces(Some(namespaces.cloned().collect()));
        linux
            .set_rootfs_propagation(mounts.root_propagation())
            .set_net_devices(None)
            .set_mount_label(None);
        let mut spec = bundle.spec.clone();
        spec.root_mut()
            .iter_mut()
            .for_each(|root| _ = root.set_readonly(None));
        spec.set_mounts(Some(mounts.for_libcontainer()))
            .set_linux(Some(linux));
        let mut builder = Self::new(spec, ContainerType::InitContainer, folder)?;
        (builder.0.rootfs, builder.0.no_pivot) = (bundle.rootfs.clone(), no_pivot);
        Ok(builder)
    }

    /// For a process whose container is there already: its terminal, scheduling and labels.
    pub fn tenant(container: &Linux, folder: &Folder) -> Result<Self> {
        let mut linux = Linux::default();
        linux
            .set_namespaces(None)
            .set_personality(container.personality().clone());
        linux.set_memory_policy(container.memory_policy().clone());
        let mut spec = Spec::default();
        spec.set_linux(Some(linux));
        Self::new(
            spec,
            ContainerType::TenantContainer { exec_notify_fd: -1 },
            folder,
        )
    }

    fn new(spec: Spec, container_type: ContainerType, folder: &Folder) -> Result<Self> {
        // libcontainer insists on a socket to wait at, though it never gets that far. The fork
        // closes it, so it must not be dropped.
        let socket = folder.entry(&format!("unused.{}", std::process::id()));
        let notify_listener =
            NotifyListener::new(&socket).context("using the container's state folder")?;
        let _ = std::fs::remove_file(socket);
        Ok(Self(ManuallyDrop::new(ContainerArgs {
            container_type,
            syscall: SyscallType::default(),
            spec: Rc::new(spec),
            rootfs: PathBuf::new(),
            console_socket: None,
            notify_listener,
            preserve_fds: 0,
            container: Some(Container::default()),
            user_ns_config: None,
            cgroup_config: CgroupConfig {
                cgroup_path: PathBuf::new(),
                systemd_cgroup: false,
                container_name: String::new(),
            },
            detached: true,
            executor: Box::new(Built),
            no_pivot: false,
            stdin: None,
            stdout: None,
            stderr: None,
            as_sibling: false,
            pid_file: None,
        })))
    }

    /// Builds. The master of the process's terminal goes to `console`.
    pub fn build(
        mut self,
        process: &Process,
        console: Option<OwnedFd>,
        interlude: Option<Interlude<'_>>,
    ) -> Result<()> {
        become_root()?;
        let spec = Rc::make_mut(&mut self.0.spec);
        spec.set_process(Some(privileged(process)))
            .set_hooks(interlude.map(|_| Hooks::default()));
        self.0.console_socket = console.map(IntoRawFd::into_raw_fd);
        let (mut sender, mut requests) = channel::main_channel()?;
        let (mut answers, mut receiver) = channel::init_channel()?;
        let (built, faults, hooks) = std::thread::scope(|scope| {
            // libcontainer pauses for a runtime's hooks, and this answers in the runtime's place.
            let serve = |interlude: Interlude<'_>| {
                let asked = requests.wait_for_hook_request().is_ok();
                let result = if asked { interlude() } else { Ok(()) };
                let _ = if asked && result.is_ok() {
                    answers.hook_done()
                } else {
                    answers.close()
                };
                result
            };
            let server = interlude.map(|interlude| scope.spawn(move || { serve }(interlude)));
            let (built, faults) =
                diagnosis::collect(|| container_init_process(&self.0, &mut sender, &mut receiver));
            let _ = sender.close();
            (built, faults, server.and_then(|server| server.join().ok()))
        });
        hooks.transpose()?;
        match built {
            Err(InitProcessError::WorkloadValidation(ExecutorValidationError::CantHandle(
                BUILT,
            ))) => Ok(process::set_dumpable_behavior(
                DumpableBehavior::NotDumpable,
            )?),
            result => result.context(faults),
        }
    }
}

/// What libcontainer sets up of `process`. The rest is left to [`super::program`].
fn privileged(process: &Process) -> Process {
    let mut user = process.user().clone();
    user.set_uid(process::geteuid().as_raw())
        .set_gid(process::getegid().as_raw());
    user.set_additional_gids(None)
        .set_umask(Some(process.user().umask().unwrap_or(0o022)));
    let mut derived = process.clone();
    derived
        .set_user(user)
        .set_capabilities(None)
        .set_no_new_privileges(None)
        .set_cwd("/".into());
    // Without it libcontainer would look the user up through the image's libraries.
    derived.set_env(Some(vec!["HOME=/".into()]));
    derived
}

/// Files can be made only by an id that the user namespace maps. Where it maps no root, as in a
/// host bundle, it maps the caller.
fn become_root() -> Result<()> {
    let group = thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT);
    for result in [
        group,
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT),
    ] {
        if result != Err(Errno::INVAL) {
            result.context(
                "becoming root; without a user namespace, only root can run a container",
            )?;
        }
    }
    Ok(process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}
