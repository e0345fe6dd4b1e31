//! The guard's work inside a finished container, while it still has every right there: secrets,
//! mounts, the inner network and the Landlock rules.

use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use config_translator::oci::Planner;
use config_translator::policy::{Context, PRIVATE_TEMP, Policy, git};
use config_translator::settings::Settings;
use oci_spec::runtime::LinuxNamespaceType as Kind;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::thread::CapabilitySet;
use srt_guard::{Calls, Watch};
use srt_proxy::credentials::{self, FileReader, Secrets, Shown};
use srt_proxy::listeners::Listeners;
use srt_sandbox::launch::landlock::{self, LandlockOptions};
use srt_sandbox::launch::mounts::{self, Extras, OWN_FOLDER};
use srt_sandbox::launch::plan::{self, Places, Screen, Site};
use srt_sandbox::launch::{caches, network, terminal, watcher};
use srt_sys::link::Link;

use super::{Plan, variables};
use crate::bundle::Bundle;
use crate::program::{Program, groups};
use crate::{capabilities, namespaces};

pub struct SetUp {
    pub policy: Policy,
    pub watch: Watch,
    pub calls: Calls,
    pub screen: Screen,
    /// The root as it was before the rules' mounts, if the guard will need it.
    pub unmasked: Option<OwnedFd>,
    pub watched: (watcher::Start, Link),
    pub secrets: Secrets,
    /// Empty for a member of a pod, which uses its owner's.
    pub listeners: Listeners,
    pub ruleset: OwnedFd,
    pub audited: Option<config_translator::policy::files::FilePolicy>,
}

/// What is known of the network before the guard is born.
#[derive(Clone, Copy)]
pub struct Network {
    pub own_addresses: [Option<IpAddr>; 2],
    /// The process is in a sibling's inner namespace already.
    pub is_beside: bool,
}

/// The first address of each family that the engine gives the container's host name.
pub fn addresses(plan: &Plan) -> [Option<IpAddr>; 2] {
    let (hosts, system) = (
        credentials::read_file("/etc/hosts".as_ref()).unwrap_or_default(),
        rustix::system::uname(),
    );
    let (hosts, name) = (
        String::from_utf8_lossy(&hosts),
        system.nodename().to_string_lossy(),
    );
    let own = Vec::from_iter(
        srt_proxy::name_files::hosts_entries(&hosts)
            .filter(|(address, names)| {
                plan.has_own_address && !address.is_loopback() && names.contains(&&*name)
            })
            .map(|(address, _)| address),
    );
    [IpAddr::is_ipv4, IpAddr::is_ipv6].map(|is_of_family| own.iter().copied().find(is_of_family))
}

pub fn set_up(
    plan: &Plan,
    place: Network,
    bundle: &Bundle,
    program: &Program<'_>,
) -> Result<SetUp> {
    mounts::label_with(plan.mount_label.as_deref());
    let (mut layers, process) = (plan.layers.stack(), &program.process);
    spare_pause(bundle, &mut layers);
    let mut context = Context::new(
        process.cwd().canonicalize().context("process.cwd")?,
        program.variable("HOME").map(PathBuf::from),
    );
    context.container = !bundle.is_host();
    context.git = git::GitEnvironment::new(&context.cwd, context.home.as_deref(), |name| {
        match bundle.is_host() {
            true => std::env::var_os(name),
            false => program.variable(name).map(Into::into),
        }
    });
    let has_file_rules = bundle.is_host() || layers.iter().any(|layer| layer.filesystem.is_some());
    let variables = variables::of(process);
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
    let mut made = plan::Plan::new(Site {
        layers: &layers,
        context,
        variables: &variables,
        originals: &originals,
        places: Places {
            temp: has_file_rules.then(|| PRIVATE_TEMP.into()),
            own: OWN_FOLDER.into(),
            helper: None,
        },
        reader: reader.clone(),
        has_mounts: true,
        has_dns: true,
        has_private_tmp: false,
        roots: &|| plan.roots.clone(),
    })?;
    // A pod's later members take their names from this file, so even one that is right is covered.
    let (hosts, shown) = (Path::new("/etc/hosts"), &mut made.prepared.files);
    if !bundle.is_host()
        && shown.iter().all(|file| file.path != hosts)
        && let Ok(content) = reader.read(hosts)
    {
        shown.push(Shown {
            path: hosts.into(),
            content,
        });
    }
    caches::provide_to_bundle(&made.policy, &made.context, &mut made.prepared);
    made.warn("srt-runtime");
    if layers.iter().any(|layer| layer.record) {
        eprintln!(
            "srt-runtime: record: a container's changes are not recorded; only srt keeps a history"
        );
    }
    let (policy, context) = (&made.policy, &made.context);
    let audited = Some(plan.layers.audited())
        .filter(|layers| !layers.is_empty())
        .map(|layers| Policy::new(&layers, context))
        .transpose()?;
    let mut listeners = Listeners::default();
    if place.is_beside {
        listeners = network::open_beside()?;
        let (dns, shown) = (
            listeners.dns.iter().flat_map(|socket| socket.local_addr()),
            made.prepared.files.iter_mut(),
        );
        for (dns, file) in dns.zip(shown.filter(|file| file.path == Path::new("/etc/resolv.conf")))
        {
            file.content = srt_proxy::name_files::resolv_conf(dns.ip());
        }
    } else if plan.shares_with.is_none() {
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
            &caches::staged(bundle.whole_spec(), policy, context),
            &Extras {
                terminal: terminal::name(),
                ..Extras::default()
            },
        )?;
    }
    let seals = capabilities::ceiling(process).contains(CapabilitySet::DAC_OVERRIDE);
    let outside = watcher::copy_namespace().context("copying the mount namespace")?;
    let planner = Planner::new(&policy.files, &context.cwd, context.home.as_deref(), true)
        .with_private_tmp(bundle.is_host());
    let unmasked = (policy.files.asks() || planner.has_several_roots(&policy.files))
        .then(mounts::copy_root)
        .transpose()?;
    let mount_plan = planner.plan(&policy.files, &mounts::is_read_only);
    let own = mounts::restrict(
        &mount_plan,
        &context.cwd,
        // An engine's `/dev/shm` stays.
        config_translator::oci::temporary_mounts(
            &layers,
            bundle.is_host() && Path::new("/dev/shm").is_dir(),
        ),
        &Extras {
            shown: &made.prepared.files,
            mirrors: Some(&mount_plan.mirrors),
            seals,
            ..Extras::default()
        },
    )?;

    let (to_watcher, watchers) = Link::pair()?;
    watcher::hand_over(&to_watcher, own, seals, Some(outside))?;
    // Watching reads costs time, so it is done for a node that keeps a log.
    let watch = if plan.event_log.is_some() || plan.layers.cluster.is_some() {
        Watch::Refusals
    } else {
        Watch::Nothing
    };
    let usual = Calls::new(policy, watch);
    let relays_notices = !usual.all_unix_sockets
        && program.variable("NOTIFY_SOCKET") == Some(srt_guard::sockets::NOTIFY_SOCKET);
    let calls = Calls {
        own_addresses: place.own_addresses,
        ceilings: plan.layers.narrowed_ceilings().len(),
        announces_ports: plan.origin.is_some()
            && plan.has_own_address
            && plan.layers.takes_declared_ports(),
        relays_notices,
        confines_datagrams: usual.confines_datagrams && !relays_notices,
        user_namespaces: layers
            .iter()
            .all(|layer| layer.allow_nested_user_namespaces),
        ..usual
    };
    // Each `exec` is a Landlock domain of its own, and must be able to signal the others.
    let options = LandlockOptions {
        files: &policy.files,
        refuses_writes: calls.writes,
        scopes_signals: false,
        host_devices: None,
        confines_sockets: calls.confines_datagrams,
        has_stdio: true,
    };
    let ruleset = landlock::workload_ruleset(&options)?.context("Landlock is off")?;

    Ok(SetUp {
        audited: audited.map(|policy| policy.files),
        screen: made.screen(&variables),
        watched: (made.watched(planner, true), watchers),
        policy: made.policy,
        secrets: made.prepared.secrets,
        watch,
        calls,
        unmasked,
        listeners,
        ruleset,
    })
}

/// A Pod's pause container gets the Pod's settings but not its volumes, so it lacks a CA that they
/// name, and has no use for one. Forging the mark gains nothing: there is then no key to hide.
fn spare_pause(bundle: &Bundle, layers: &mut [Settings]) {
    let mark = bundle.spec.annotations().as_ref().and_then(|all| {
        all.get("io.kubernetes.cri.container-type")
            .or(all.get("io.kubernetes.cri-o.ContainerType"))
    });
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
