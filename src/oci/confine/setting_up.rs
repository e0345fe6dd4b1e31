//! The guard's work inside a finished container, while it still has every right there: secrets,
//! mounts, the inner network and the Landlock rules.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::oci::Planner;
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::{Context, Policy, git};
use config_translator::settings::Settings;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::thread::CapabilitySet;
use srt_guard::{Calls, Watch};
use srt_proxy::credentials;
use srt_proxy::credentials::{FileReader, Secrets, Shown, Sources};
use srt_proxy::listeners::Listeners;
use srt_sandbox::launch::landlock::LandlockOptions;
use srt_sandbox::launch::mounts::{Extras, OWN_FOLDER};
use srt_sandbox::launch::{caches, landlock, mounts, network, terminal, watcher};
use srt_sys::link::Link;

use super::entry::Terms;
use super::{Plan, entry};
use crate::bundle::Bundle;
use crate::program::{Program, groups};
use crate::{capabilities, namespaces};

pub struct SetUp {
    pub policy: Policy,
    pub watch: Watch,
    pub terms: Terms,
    pub watched: (watcher::Start, Link),
    pub secrets: Secrets,
    /// Empty for a member of a pod, which uses its owner's.
    pub listeners: Listeners,
    pub ruleset: OwnedFd,
}

pub fn set_up(plan: &Plan, bundle: &Bundle, program: &Program<'_>) -> Result<SetUp> {
    let (mut layers, process) = (plan.layers.stack(), &program.process);
    spare_pause(bundle, &mut layers);
    let mut context = Context::new(
        process.cwd().canonicalize().context("process.cwd")?,
        program.variable("HOME").map(PathBuf::from),
    );
    context.container = !bundle.is_host();
    context.git = git::Environment::new(&context.cwd, context.home.as_deref(), |name| match bundle
        .is_host()
    {
        true => std::env::var_os(name),
        false => program.variable(name).map(Into::into),
    });
    let has_file_rules = bundle.is_host() || layers.iter().any(|layer| layer.filesystem.is_some());
    let surroundings = entry::surroundings(has_file_rules);

    let variables = entry::variables(process);
    caches::suit_bundle(&mut layers, &mut context, &variables)?;
    // A host bundle holds no secret, so there they come from whoever runs it.
    let originals = if bundle.is_host() {
        std::env::vars_os().collect()
    } else {
        variables.clone()
    };
    let reader = match bundle.is_host() {
        true => FileReader::Own,
        false => FileReader::Container {
            user: process.user().uid(),
            group: process.user().gid(),
            groups: groups(process).iter().map(|group| group.as_raw()).collect(),
            capabilities: capabilities::running(process).bits(),
        },
    };
    let system = rustix::system::uname();
    let mut prepared = credentials::prepare(&Sources {
        layers: &layers,
        variables: &variables,
        originals: &originals,
        surroundings,
        cwd: &context.cwd,
        home: context.home.as_deref(),
        folder: Path::new(OWN_FOLDER),
        covers: true,
        roots: &|| plan.roots.clone(),
        hostname: Some(&system.nodename().to_string_lossy()),
        read: &|path| reader.read(path),
    })?;
    // A pod's later members take their names from this file, so even one that is right is covered.
    let hosts = Path::new("/etc/hosts");
    if !bundle.is_host()
        && prepared.files.iter().all(|file| file.path != hosts)
        && let Ok(content) = reader.read(hosts)
    {
        prepared.files.push(Shown {
            path: hosts.into(),
            content,
        });
    }
    context.hidden = std::mem::take(&mut prepared.hidden);
    if bundle.is_host() {
        context.hidden.push(plan.state_root.clone());
        context.programs.clone_from(&plan.programs);
        context
            .sources
            .extend([bundle.folder.join("config.json"), plan.node_folder.clone()]);
        context
            .sources
            .extend(srt_workspace::sources::runtime_config_paths().chain(plan.event_log.clone()));
    }
    let mut policy = Policy::new(&layers, &context)?;
    let scanned = policy.files.expand_reads()?;
    prepared.files.retain(|file| {
        !policy.files.is_masked(&file.path) || policy.files.may_read(&file.path).allowed
    });
    caches::provide_to_bundle(&policy, &context, &mut prepared);
    for warning in prepared
        .warnings
        .iter()
        .map(String::as_str)
        .chain(policy.files.warnings())
    {
        let _ = writeln!(io::stderr(), "srt-runtime: {warning}");
    }

    let mut listeners = Listeners::default();
    if plan.shares_with.is_none() {
        namespaces::make(Kind::Network)?;
        listeners = network::open_own(true)?;
        // With nothing listening there, each guard announces its own workload's connections to the
        // proxy's address. That is how a pod's proxy knows whose secrets and log to use.
        listeners.proxy.retain(|_| bundle.is_host());
        carry_sysctls(bundle)?;
    }
    if bundle.is_host() {
        // The rules go on top of the bundle's own mounts, which were planned for the host as it was.
        mounts::build(
            &caches::staged(bundle.whole_spec(), &policy, &context),
            &Extras {
                terminal: terminal::name(),
                ..Extras::default()
            },
        )?;
    }
    let seals = capabilities::ceiling(process).contains(CapabilitySet::DAC_OVERRIDE);
    let outside = watcher::copy_namespace().context("copying the mount namespace")?;
    let planner = Planner::new(&policy.files, &context.cwd, context.home.as_deref(), true);
    let covers = planner.plan(&policy.files, &mounts::is_read_only);
    let own = mounts::cover(
        &covers,
        &context.cwd,
        // An engine's `/dev/shm` stays.
        config_translator::oci::temporary_mounts(
            &layers,
            bundle.is_host() && Path::new("/dev/shm").is_dir(),
        ),
        &Extras {
            shown: &prepared.files,
            mirrors: Some(&covers.mirrors),
            seals,
            ..Extras::default()
        },
    )?;

    let (to_watcher, watchers) = Link::pair()?;
    watcher::hand_over(&to_watcher, own, seals, Some(outside))?;
    let watched = watcher::Start {
        context: context.clone(),
        shown: prepared
            .files
            .iter()
            .map(|file| file.path.clone())
            .collect(),
        is_guarded: true,
        planner,
        scanned,
        reader,
    };
    // Watching reads costs time, so it is done for a node that keeps a log.
    let watch = if plan.event_log.is_some() {
        Watch::Refusals
    } else {
        Watch::Nothing
    };
    let calls = Calls {
        user_namespaces: layers
            .iter()
            .all(|layer| layer.allow_nested_user_namespaces),
        ..Calls::new(&policy, watch)
    };
    // Each `exec` is a Landlock domain of its own, and must be able to signal the others.
    let options = LandlockOptions {
        files: &policy.files,
        refuses_writes: calls.writes,
        scopes_signals: false,
        host_devices: None,
    };
    let ruleset = landlock::workload_ruleset(&options)?.context("Landlock is off")?;

    let plain = EnvironmentPolicy::new(&layers)?.apply(variables, &surroundings);
    let mut additions: Vec<_> = prepared
        .environment
        .iter()
        .filter(|pair| plain.binary_search(pair).is_err())
        .cloned()
        .collect();
    let java = credentials::java_options(&plain, Path::new(OWN_FOLDER));
    let has_key_store = additions.contains(&java);
    additions.retain(|pair| *pair != java);
    let terms = Terms {
        has_key_store,
        calls,
        has_file_rules,
        variables: entry::joined(&prepared.environment).collect(),
        additions: entry::joined(&additions).collect(),
    };
    Ok(SetUp {
        watched: (watched, watchers),
        policy,
        watch,
        terms,
        secrets: prepared.secrets,
        listeners,
        ruleset,
    })
}

/// A Pod's pause container gets the Pod's settings but not its volumes, so it lacks a CA that they
/// name, and has no use for one. Forging the mark gains nothing: there is then no key to hide.
fn spare_pause(bundle: &Bundle, layers: &mut [Settings]) {
    let mark = bundle
        .spec
        .annotations()
        .as_ref()
        .and_then(|all| all.get("io.kubernetes.cri.container-type"));
    let sections = layers
        .iter_mut()
        .filter_map(|layer| layer.network.tls_terminate.as_mut());
    for tls in sections.filter(|_| mark.is_some_and(|mark| mark == "sandbox")) {
        if tls
            .ca_key_path
            .as_deref()
            .map(Path::new)
            .is_some_and(|key| key.is_absolute() && !key.exists())
        {
            (tls.ca_cert_path, tls.ca_key_path) = (None, None);
        }
    }
}

/// libcontainer set them in the outer namespace, and has made `/proc/sys` read-only since.
fn carry_sysctls(bundle: &Bundle) -> Result<()> {
    let all = bundle
        .linux
        .sysctl()
        .iter()
        .flatten()
        .map(|(key, value)| (key, key.replace('.', "/"), value));
    let ours: Vec<_> = all
        .filter(|(_, path, _)| path.starts_with("net/"))
        .collect();
    if ours.is_empty() {
        return Ok(());
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let uncovered = open_tree(fs::CWD, "/proc", flags).context("linux.sysctl")?;
    for (key, path, value) in ours {
        match fs::openat(
            &uncovered,
            format!("sys/{path}"),
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        ) {
            // It is about an interface of the outer namespace.
            Err(Errno::NOENT) => Ok(()),
            file => file
                .map_err(io::Error::from)
                .and_then(|file| File::from(file).write_all(value.as_bytes())),
        }
        .with_context(|| format!("linux.sysctl: {key}"))?;
    }
    Ok(())
}
