//! All that one run of `srt` needs, worked out before any process is started.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use config_translator::oci::{self, BaseRestrictions, Mirror, Planner, Workload};
use config_translator::policy::PRIVATE_TEMP;
use config_translator::settings::Settings;
use oci_spec::runtime::Spec;
use rustix::process::{getegid, geteuid};
use srt_guard::{Calls, Watch};
use srt_protocol::control::Access;
use srt_proxy::credentials::{self, FileReader};

use srt_workspace::held::Store;

use super::level::{Level, can_copy_descriptors};
use super::mounts::{self, OWN_FOLDER};
use super::plan::{Places, Plan, Site};
use super::scratch::Scratch;
use super::{caches, landlock, reports, watcher};
use crate::options::RunOptions;

pub struct Job {
    pub level: Level,
    pub settings: Settings,
    pub plan: Plan,
    /// Its arguments and variables are in `command` and the plan, as they need not be UTF-8.
    pub spec: Spec,
    pub mirrors: BTreeMap<PathBuf, Mirror>,
    /// Without mounts there is no watcher.
    pub watched: Option<watcher::Start>,
    /// A sandbox that lasts until it is closed has none.
    pub command: Vec<OsString>,
    pub takes_commands: bool,
    pub has_several_roots: bool,
    /// The folder of the undo record, if one is kept.
    pub history: Option<PathBuf>,
    /// Where changes are held. That needs both mounts and the guard.
    pub held: Option<Store>,
    pub calls: Calls,
    pub watch: Watch,
    /// Stands in for [`OWN_FOLDER`] where there are no mounts.
    pub scratch: Option<Scratch>,
}

impl Job {
    pub fn new(run_options: &RunOptions, command: &[OsString], level: Level) -> Result<Self> {
        let mut settings = run_options.settings.clone();
        refuse_what_needs_more(run_options, level)?;
        let scratch = (!level.has_namespaces()).then(Scratch::new).transpose()?;
        let history = prepare_history(run_options, level)?;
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
        caches::suit(level, &mut settings, &mut context)?;
        let has_private_tmp = level == Level::Full;
        let mut plan = Plan::new(Site {
            layers: std::slice::from_ref(&settings),
            context,
            variables: &run_options.environment,
            originals: &run_options.environment,
            places: Places {
                temp: Some(scratch.as_ref().map_or(PRIVATE_TEMP.into(), Scratch::temp)),
                own: scratch
                    .as_ref()
                    .map_or(Path::new(OWN_FOLDER), Scratch::path)
                    .to_owned(),
                // With the guard and DNS, ssh needs no help.
                helper: (level != Level::Full)
                    .then(std::env::current_exe)
                    .transpose()?,
            },
            reader: FileReader::Own,
            has_mounts: level.has_namespaces(),
            has_dns: level == Level::Full,
            has_private_tmp,
            roots: &credentials::host_roots,
        })?;
        let is_guarded = level != Level::Unguarded;
        if !is_guarded {
            ensure!(
                !plan.policy.files.asks(),
                "filesystem.askRead and askWrite need the guard, which cannot run here; use denyRead or denyWrite"
            );
            plan.policy.files.expand_writes()?;
        }
        caches::provide(&plan.policy, &plan.context, &mut plan.prepared);
        plan.warn("srt");

        let (policy, files) = (&plan.policy, &plan.policy.files);
        let cwd = std::env::current_dir().context("cannot find the working directory")?;
        let planner = Planner::new(files, &cwd, plan.context.home.as_deref(), is_guarded)
            .with_private_tmp(has_private_tmp);
        let mount_plan = match level.has_namespaces() {
            true => planner.plan(files, &mounts::is_read_only),
            false => planner.stored(files),
        };
        let workload = Workload {
            cwd,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            ..Workload::default()
        };
        let mut spec = oci::host_spec(&settings, policy, &mount_plan, workload, is_guarded)?;
        if let (Some(scratch), Some(linux)) = (&scratch, spec.linux_mut()) {
            scratch.show(&plan.prepared.files)?;
            let restrictions = BaseRestrictions {
                user_namespaces: false,
                unix_sockets: true,
                shared_network: true,
            };
            linux.set_seccomp(Some(oci::base_profile(restrictions)));
        }

        let watch = reports::watch(run_options.recorder.scope());
        let hides_by_landlock = !level.has_namespaces() && files.hides();
        let usual = Calls::new(policy, watch);
        let calls = Calls {
            opens_for_reading: hides_by_landlock,
            reads: hides_by_landlock || usual.reads,
            foreign_group: level.has_namespaces(),
            may_use_threads: level.has_namespaces() && settings.resources.pids.is_none(),
            starts_as_one_user: true,
            signals_leak: !landlock::scopes_signals(),
            shares_namespaces: !level.has_namespaces(),
            holds_sockets: !can_copy_descriptors(),
            user_namespaces: settings.allow_nested_user_namespaces,
            sole_ids: (level.has_namespaces()
                && !geteuid().is_root()
                && !settings.allow_nested_user_namespaces)
                .then(|| [geteuid().as_raw(), getegid().as_raw()]),
            asks_writes: run_options.asks.contains(&Access::Write),
            ..usual
        };
        tracing::debug!(
            ?level,
            ?calls,
            mounts = spec.mounts().as_ref().map(Vec::len)
        );
        let held = Store::of(&plan.context.cwd).filter(|_| level == Level::Full && calls.writes);
        Ok(Self {
            mirrors: mount_plan.mirrors,
            has_several_roots: planner.has_several_roots(&plan.policy.files),
            watched: level.has_namespaces().then(|| watcher::Start {
                held: held.clone(),
                ..plan.watched(planner, is_guarded)
            }),
            held,
            level,
            settings,
            plan,
            spec,
            command: command.to_vec(),
            takes_commands: run_options.takes_commands,
            history,
            calls,
            watch,
            scratch,
        })
    }
}

fn prepare_history(run_options: &RunOptions, level: Level) -> Result<Option<PathBuf>> {
    let settings = &run_options.settings;
    if !settings.record {
        return Ok(None);
    }
    if level == Level::Nested {
        eprintln!(
            "srt: a sandbox inside another keeps no record of its own; its changes are the outer run's"
        );
        return Ok(None);
    }
    ensure!(
        level.has_own_guard(),
        "record: only the guard sees each change, and it cannot run here; see `srt-runtime doctor`"
    );
    ensure!(
        !settings
            .filesystem
            .as_ref()
            .is_some_and(|files| files.disabled),
        "record: with filesystem.disabled no guard sees the changes; remove one of the two"
    );
    srt_workspace::history::History::prepare(&run_options.workspace)
        .map(Some)
        .context("record")
}

fn refuse_what_needs_more(run_options: &RunOptions, level: Level) -> Result<()> {
    let (settings, network) = (&run_options.settings, &run_options.settings.network);
    if !level.has_namespaces() {
        oci::refuse_lowered_bound(settings)?;
    }
    ensure!(
        !run_options.takes_commands || level.has_own_guard(),
        "a sandbox that takes later commands needs a guard of its own, which it cannot have here; run each command with srt"
    );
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
