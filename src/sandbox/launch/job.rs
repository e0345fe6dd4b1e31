//! All that one run needs, worked out before any process is started.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use config_translator::oci::{self, BaseRestrictions, Mirror, Planner, Workload};
use config_translator::policy::environment::Surroundings;
use config_translator::policy::network::PROXY_ADDRESS;
use config_translator::policy::{Context, PRIVATE_TEMP, Policy};
use config_translator::settings::Settings;
use oci_spec::runtime::Spec;
use rustix::process::{getegid, geteuid};
use srt_guard::{Calls, Watch};
use srt_proxy::credentials;
use srt_proxy::credentials::{FileReader, Prepared, Shown, Sources};

use super::level::{Level, can_copy_descriptors};
use super::mounts::OWN_FOLDER;
use super::scratch::Scratch;
use super::{landlock, mounts, reports, watcher};
use crate::options::RunOptions;

pub struct Job {
    pub level: Level,
    pub settings: Settings,
    pub context: Context,
    pub policy: Policy,
    /// Its arguments and variables are in `command` and `prepared`, as they need not be UTF-8.
    pub spec: Spec,
    pub mirrors: BTreeMap<PathBuf, Mirror>,
    /// Without mounts there is no watcher.
    pub watched: Option<watcher::Start>,
    pub command: Vec<OsString>,
    pub prepared: Prepared,
    pub calls: Calls,
    pub watch: Watch,
    /// Stands in for [`OWN_FOLDER`] where there are no mounts.
    pub scratch: Option<Scratch>,
}

impl Job {
    pub fn new(run_options: &RunOptions, command: &[OsString], level: Level) -> Result<Self> {
        let mut settings = run_options.settings.clone();
        let scratch = (!level.has_namespaces()).then(Scratch::new).transpose()?;
        let mut context = run_options.context();
        context
            .sources
            .extend(srt_workspace::sources::runtime_config_paths());
        if let Some(scratch) = &scratch {
            // The sandbox around a nested one has its own `/dev/shm`, or guards the host's.
            context
                .private
                .retain(|folder| level == Level::Nested && folder == Path::new("/dev/shm"));
            context.private.push(scratch.temp());
        }
        super::caches::suit(level, &mut settings, &mut context)?;
        let mut prepared = prepare(run_options, &context, level, scratch.as_ref())?;
        context.hidden = std::mem::take(&mut prepared.hidden);

        let mut policy = Policy::new(std::slice::from_ref(&settings), &context)?;
        let scanned = policy.files.expand_reads()?;
        prepared.files.retain(|file| {
            !policy.files.is_masked(&file.path) || policy.files.may_read(&file.path).allowed
        });
        if level == Level::Unguarded {
            policy.files.expand_writes()?;
        }
        refuse_what_needs_more(&settings, level)?;
        super::caches::provide(&policy, &context, &mut prepared);
        let warnings = prepared
            .warnings
            .iter()
            .map(String::as_str)
            .chain(policy.files.warnings());
        warnings.for_each(|warning| eprintln!("srt: {warning}"));

        let cwd = std::env::current_dir().context("cannot find the working directory")?;
        let is_guarded = level != Level::Unguarded;
        let planner = Planner::new(&policy.files, &cwd, context.home.as_deref(), is_guarded);
        let covers = match level.has_namespaces() {
            true => planner.plan(&policy.files, &mounts::is_read_only),
            false => planner.stored(&policy.files),
        };
        let workload = Workload {
            cwd,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            ..Workload::default()
        };
        let mut spec = oci::host_spec(&settings, &policy, &covers, workload, is_guarded)?;
        match (&scratch, spec.linux_mut()) {
            (Some(scratch), Some(linux)) => {
                scratch.show(&prepared.files)?;
                let restrictions = BaseRestrictions {
                    user_namespaces: false,
                    unix_sockets: true,
                    shared_network: true,
                };
                linux.set_seccomp(Some(oci::base_profile(restrictions)));
            }
            _ => prepared.files.extend(ssh_configuration(&context)),
        }
        let watch = reports::watch(run_options.recorder.scope());
        let hides_by_landlock = !level.has_namespaces() && policy.files.hides();
        let calls = Calls {
            opens_for_reading: hides_by_landlock,
            reads: hides_by_landlock || (watch != Watch::Nothing && policy.files.hides()),
            foreign_group: level.has_namespaces(),
            signals_leak: !landlock::scopes_signals(),
            shares_namespaces: !level.has_namespaces(),
            holds_sockets: !can_copy_descriptors(),
            user_namespaces: settings.allow_nested_user_namespaces,
            ..Calls::new(&policy, watch)
        };
        tracing::debug!(
            ?level,
            ?calls,
            mounts = spec.mounts().as_ref().map(Vec::len)
        );
        let watched = level.has_namespaces().then(|| watcher::Start {
            context: context.clone(),
            shown: prepared
                .files
                .iter()
                .map(|file| file.path.clone())
                .collect(),
            reader: FileReader::Own,
            planner,
            scanned,
            is_guarded,
        });
        Ok(Self {
            mirrors: covers.mirrors,
            watched,
            level,
            settings,
            context,
            policy,
            spec,
            command: command.to_vec(),
            prepared,
            calls,
            watch,
            scratch,
        })
    }
}

fn prepare(
    run_options: &RunOptions,
    context: &Context,
    level: Level,
    scratch: Option<&Scratch>,
) -> Result<Prepared> {
    let temp = scratch.map_or(PRIVATE_TEMP.into(), Scratch::temp);
    // With the guard and DNS, ssh needs no help.
    let helper = (level != Level::Full)
        .then(std::env::current_exe)
        .transpose()?;
    let system = rustix::system::uname();
    credentials::prepare(&Sources {
        layers: std::slice::from_ref(&run_options.settings),
        variables: &run_options.environment,
        originals: &run_options.environment,
        surroundings: Surroundings {
            temp: Some(&temp),
            proxy: Some(PROXY_ADDRESS),
            secret: None,
            helper: helper.as_deref(),
        },
        cwd: &context.cwd,
        home: context.home.as_deref(),
        folder: scratch.map_or(Path::new(OWN_FOLDER), Scratch::path),
        covers: level.has_namespaces(),
        hostname: system
            .nodename()
            .to_str()
            .ok()
            .filter(|_| level == Level::Full),
        read: &credentials::read_file,
        roots: &credentials::host_roots,
    })
}

fn refuse_what_needs_more(settings: &Settings, level: Level) -> Result<()> {
    if !level.has_namespaces() {
        oci::refuse_lowered_bound(settings)?;
    }
    let network = &settings.network;
    ensure!(
        level == Level::Full || network.publish.is_empty(),
        "network.publish needs both the guard and a network namespace, and this sandbox cannot have \
         both; without a namespace, a port on loopback is reachable as it is"
    );
    ensure!(
        level != Level::Unguarded
            || network.allow_unix_sockets.is_empty()
            || network.allow_all_unix_sockets,
        "network.allowUnixSockets needs the guard, which cannot run here; remove it, or open every \
         socket with network.allowAllUnixSockets"
    );
    ensure!(
        level.has_namespaces() || !settings.allow_nested_user_namespaces,
        "allowNestedUserNamespaces needs user namespaces, which this sandbox cannot have; remove it"
    );
    Ok(())
}

/// In an ordinary user's namespace root's files seem to belong to nobody, and ssh refuses to run
/// with such configuration. So it is shown copies.
fn ssh_configuration(context: &Context) -> Vec<Shown> {
    if geteuid().is_root() {
        return Vec::new();
    }
    let included = fs::read_dir("/etc/ssh/ssh_config.d")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let own = context.home.iter().map(|home| home.join(".ssh/config"));
    let all = included.chain(own).chain([PathBuf::from(
        "/etc/crypto-policies/back-ends/openssh.config",
    )]);
    let roots = all.filter(|path| path.metadata().is_ok_and(|status| status.uid() == 0));
    roots
        .filter_map(|path| {
            Some(Shown {
                content: credentials::read_file(&path).ok()?,
                path,
            })
        })
        .collect()
}
