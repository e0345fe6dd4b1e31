//! The guard's work inside a finished container, while it still has every right there: secrets,
//! mounts, the inner network and the Landlock rules.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::policy::environment::EnvironmentPolicy;
use config_translator::policy::{Context, Policy};
use config_translator::settings::Settings;
use oci_spec::runtime::{LinuxNamespaceType as Kind, Process};
use rustix::fs::{self, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::Plan;
use super::entry::{self, Terms};
use crate::credentials::{self, Secrets, Shown, Sources};
use crate::guard::{Calls, Watch};
use crate::launch::landlock::{self, Duties};
use crate::launch::mounts::{self, Extras, OWN_FOLDER};
use crate::launch::{caches, network, terminal};
use crate::lifecycle::bundle::Bundle;
use crate::lifecycle::program::{Program, groups};
use crate::lifecycle::{capabilities, namespaces};
use crate::proxy::doors::Doors;

pub struct SetUp {
    pub policy: Policy,
    pub home: Option<PathBuf>,
    pub watch: Watch,
    pub terms: Terms,
    pub secrets: Secrets,
    /// Empty for a member of a pod, which uses its owner's.
    pub doors: Doors,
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
        read: &|path| {
            if bundle.is_host() {
                credentials::read_file(path)
            } else {
                read_as(process, path)
            }
        },
    })?;
    // A pod's later members take their names from this file, so even one that is right is covered.
    let hosts = Path::new("/etc/hosts");
    if !bundle.is_host()
        && prepared.files.iter().all(|file| file.path != hosts)
        && let Ok(content) = read_as(process, hosts)
    {
        prepared.files.push(Shown {
            path: hosts.into(),
            content,
        });
    }
    context.hidden = std::mem::take(&mut prepared.hidden);
    if bundle.is_host() {
        context.hidden.push(plan.state_root.clone());
        context
            .sources
            .extend([bundle.folder.join("config.json"), plan.node_folder.clone()]);
        context
            .sources
            .extend(crate::lifecycle::steering_paths().chain(plan.event_log.clone()));
    }
    let mut policy = Policy::new(&layers, &context)?;
    policy.files.expand_reads()?;
    caches::provide_to_bundle(&policy, &context, &mut prepared);
    for warning in prepared
        .warnings
        .iter()
        .map(String::as_str)
        .chain(policy.files.warnings())
    {
        let _ = writeln!(io::stderr(), "srt-runtime: {warning}");
    }

    let mut doors = Doors::default();
    if plan.shares_with.is_none() {
        namespaces::make(Kind::Network)?;
        doors = network::open_own(true)?;
        // With nothing listening there, each guard announces its own workload's connections to the
        // proxy's address. That is how a pod's proxy knows whose secrets and log to use.
        doors.proxy.retain(|_| bundle.is_host());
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
    mounts::cover(
        &policy.files,
        &context.cwd,
        // An engine's `/dev/shm` stays.
        config_translator::oci::temporary_mounts(
            &layers,
            bundle.is_host() && Path::new("/dev/shm").is_dir(),
        ),
        &Extras {
            shown: &prepared.files,
            seals,
            ..Extras::default()
        },
    )?;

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
    let duties = Duties {
        files: &policy.files,
        refuses_writes: calls.writes,
        scopes_signals: false,
        host_devices: None,
    };
    let ruleset = landlock::workload_ruleset(&duties)?.context("Landlock is off")?;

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
        policy,
        home: context.home,
        watch,
        terms,
        secrets: prepared.secrets,
        doors,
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

/// Reads a file with the workload's rights, so that masking cannot show it a file, or use one for
/// it, that it could not have opened.
fn read_as(process: &Process, path: &Path) -> io::Result<Vec<u8>> {
    // There `self` is this process, with the runtime's own variables and descriptors.
    if path.canonicalize()?.starts_with("/proc") {
        return Err(io::Error::other("it is in /proc"));
    }
    let (user, own) = (process.user(), thread::capabilities(None)?);
    let effective = capabilities::running(process);
    let wear = |uid: Uid, gid: Gid, effective| {
        thread::set_capabilities(None, own)?;
        thread::set_thread_res_gid(Gid::ROOT, gid, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT)?;
        thread::set_capabilities(
            None,
            CapabilitySets {
                effective: own.permitted & effective,
                ..own
            },
        )
    };
    // Where this is refused, the workload keeps the same groups.
    let _ = thread::set_thread_groups(&groups(process));
    let worn = wear(
        Uid::from_raw(user.uid()),
        Gid::from_raw(user.gid()),
        effective,
    );
    let content = worn
        .map_err(io::Error::from)
        .and_then(|()| credentials::read_file(path));
    wear(Uid::ROOT, Gid::ROOT, own.effective)?;
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    content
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
