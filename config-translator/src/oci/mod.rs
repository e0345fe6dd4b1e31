//! The OCI runtime spec of a host bundle: one whose root is the host's own.

mod caches;
mod mirrors;
mod mount_plan;
mod restrictions;
mod system;
mod temporary;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

pub use mirrors::Mirror;
pub use mount_plan::{COPY_SYMLINK, MASK, MIRROR, MountPlan, Planner, mount_point};
use oci_spec::runtime::{
    Capability, Linux, LinuxCapabilities, LinuxIdMapping, LinuxIdMappingBuilder, LinuxNamespace,
    LinuxNamespaceType, Mount, Process, Root, Spec, User,
};
pub use restrictions::{BaseRestrictions, TERMINAL_INPUT, base_profile};
pub use temporary::{TEMPORARY_SOURCE, refuse_lowered_bound, temporary_mounts};

use crate::policy::{Error, Policy};
use crate::settings::Settings;

/// The annotation that holds the settings.
pub const SETTINGS_ANNOTATION: &str = "io.srt.settings";

/// What root keeps, so that it can work in a folder that another user owns.
const FILE_CAPABILITIES: [Capability; 4] = [
    Capability::Chown,
    Capability::DacOverride,
    Capability::Fowner,
    Capability::Fsetid,
];

/// The process that a spec starts.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// The command and its arguments.
    pub args: Vec<String>,
    /// `NAME=value` pairs.
    pub env: Vec<String>,
    /// The working directory, with no symlink in it.
    pub cwd: PathBuf,
    /// The caller's user id, which the workload keeps.
    pub uid: u32,
    /// The caller's group id.
    pub gid: u32,
}

/// The spec that runs `workload` on this host under `policy`, which was made from `settings` and
/// has had its read patterns expanded. Without `guarded` the mounts have to do the guard's work.
pub fn host_spec(
    settings: &Settings,
    policy: &Policy,
    plan: &MountPlan,
    workload: Workload,
    guarded: bool,
) -> Result<Spec, Error> {
    let mut mounts = system::mounts(settings, plan.root_is_writable)?;
    mounts.extend_from_slice(&plan.mounts);
    let mut root = Root::default();
    root.set_path("/".into())
        .set_readonly(Some(!plan.root_is_writable));

    let mut linux = Linux::default();
    let restrictions = BaseRestrictions {
        user_namespaces: settings.allow_nested_user_namespaces,
        unix_sockets: guarded || policy.files.opens_all_sockets(),
        shared_network: false,
    };
    linux
        .set_namespaces(Some(namespaces()))
        .set_uid_mappings(Some(identity(workload.uid, workload.uid)))
        .set_gid_mappings(Some(identity(workload.gid, workload.uid)))
        .set_resources(None)
        .set_masked_paths(None)
        .set_readonly_paths((workload.uid == 0).then(system::readonly_paths))
        .set_seccomp(Some(restrictions::base_profile(restrictions)));

    let annotation = serde_json::to_string(settings).unwrap_or_default();
    let mut spec = Spec::default();
    spec.set_version("1.2.0".into())
        .set_hostname(None)
        .set_root(Some(root))
        .set_mounts(Some(mounts))
        .set_process(Some(process(workload)))
        .set_annotations(Some(HashMap::from([(
            SETTINGS_ANNOTATION.into(),
            annotation,
        )])))
        .set_linux(Some(linux));
    Ok(spec)
}

fn namespaces() -> Vec<LinuxNamespace> {
    use LinuxNamespaceType as Kind;
    let kinds = [
        Kind::User,
        Kind::Mount,
        Kind::Pid,
        Kind::Ipc,
        Kind::Uts,
        Kind::Network,
    ];
    let namespace = |kind| {
        let mut namespace = LinuxNamespace::default();
        namespace.set_typ(kind);
        namespace
    };
    kinds.map(namespace).into()
}

/// An ordinary user can map only itself. Root maps everyone, so that files keep their owners.
fn identity(id: u32, uid: u32) -> Vec<LinuxIdMapping> {
    let (first, count) = if uid == 0 { (0, u32::MAX) } else { (id, 1) };
    let mapping = LinuxIdMappingBuilder::default()
        .host_id(first)
        .container_id(first)
        .size(count);
    mapping.build().into_iter().collect()
}

fn process(workload: Workload) -> Process {
    let kept: HashSet<_> = FILE_CAPABILITIES
        .into_iter()
        .filter(|_| workload.uid == 0)
        .collect();
    let mut capabilities = LinuxCapabilities::default();
    capabilities
        .set_bounding(Some(kept.clone()))
        .set_effective(Some(kept.clone()))
        .set_permitted(Some(kept))
        .set_inheritable(None)
        .set_ambient(None);
    let mut user = User::default();
    user.set_uid(workload.uid).set_gid(workload.gid);
    let mut process = Process::default();
    process
        .set_args(Some(workload.args))
        .set_env(Some(workload.env))
        .set_cwd(workload.cwd)
        .set_user(user)
        .set_capabilities(Some(capabilities))
        .set_rlimits(None)
        .set_no_new_privileges(Some(true));
    process
}

/// One mount of a spec. `options` are separated by spaces.
pub fn mount(
    kind: &str,
    source: impl Into<PathBuf>,
    destination: impl Into<PathBuf>,
    options: &str,
) -> Mount {
    let mut mount = Mount::default();
    mount
        .set_typ(Some(kind.into()))
        .set_source(Some(source.into()))
        .set_destination(destination.into())
        .set_options(Some(options.split(' ').map(str::to_owned).collect()));
    mount
}
