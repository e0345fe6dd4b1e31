//! What ordinary programs need of macOS beyond files and sockets, and the settings that open more.

use super::tree::{Filter, Profile};
use crate::settings::{Fallback, Settings};

/// Users and groups, logging and notifications, the keychain, fonts and sound, and file types.
const SERVICES: [&str; 15] = [
    "com.apple.system.opendirectoryd.libinfo",
    "com.apple.system.opendirectoryd.membership",
    "com.apple.bsd.dirhelper",
    "com.apple.logd",
    "com.apple.system.logger",
    "com.apple.system.notification_center",
    "com.apple.distributed_notifications@Uv3",
    "com.apple.PowerManagement.control",
    "com.apple.SecurityServer",
    "com.apple.securityd.xpc",
    "com.apple.fonts",
    "com.apple.FontObjectsServer",
    "com.apple.audio.systemsoundserver",
    "com.apple.lsd.mapdb",
    "com.apple.coreservices.launchservicesd",
];
const APPLE_EVENT_SERVICES: [&str; 3] = [
    "com.apple.coreservices.appleevents",
    "com.apple.coreservices.quarantine-resolver",
    "com.apple.CoreServices.coreservicesd",
];

/// Each group's prefix, and the names under it. A name that ends in `*` is a prefix itself.
const SYSCTLS: [(&str, &str); 4] = [
    (
        "hw.",
        "activecpu busfrequency_compat byteorder cacheconfig cachelinesize_compat cpufamily \
         cpufrequency cpufrequency_compat cputype l1dcachesize_compat l1icachesize_compat \
         l2cachesize_compat l3cachesize_compat logicalcpu logicalcpu_max machine memsize model ncpu \
         nperflevels optional.arm* packages pagesize pagesize_compat perflevel* physicalcpu \
         physicalcpu_max tbfrequency_compat vectorunit",
    ),
    (
        "kern.",
        "argmax bootargs grade_cputype hostname maxfiles maxfilesperproc maxproc ngroups osproductversion \
         osrelease ostype osvariant_status osversion proc.all* proc.pgrp.* proc.pid.* \
         secure_kernel sysv.* tcsm_available tcsm_enable usrstack64 version willshutdown",
    ),
    ("machdep.", "cpu.* ptrauth_enabled"),
    (
        "",
        "net.routetable.* security.mac.lockdown_mode_state sysctl.proc_cputype vm.loadavg",
    ),
];

/// What leads out of the sandbox, and so stays shut under `"default": "allow"`.
const WAYS_OUT: &str = "appleevent-send file-ioctl file-mount file-unmount file-write* \
    job-creation lsopen mach-lookup mach-priv-task-port mach-task-name network* signal \
    system-socket user-preference-write";

const HARMLESS_DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/random",
    "/dev/urandom",
    "/dev/dtracehelper",
    "/dev/tty",
];

/// TIOCSTI, whose name older systems do not define.
const PUSH_INPUT: &str = "2147578994";
/// F_MAKECOMPRESSED and F_TRANSFEREXTENTS.
const WRITING_FCNTLS: &str = "80 110";

pub(super) fn open(profile: &mut Profile, settings: &Settings) {
    if settings.default == Some(Fallback::Allow) {
        profile.allow_all("default");
        profile.deny_all(WAYS_OUT);
    } else {
        profile.deny_all("default");
    }

    profile.comment("Processes");
    profile.allow_all("process-exec process-fork");
    profile.deny_all("process-info*");
    let fellow = || [Filter::Words("target", "same-sandbox")];
    profile.allow("process-info*", fellow());
    profile.allow("signal", fellow());
    profile.allow("mach-priv-task-port", fellow());
    profile.allow_all("ipc-posix-shm ipc-posix-sem");

    profile.comment("Facts about the machine");
    profile.allow_all("user-preference-read iokit-get-properties distributed-notification-post");
    let sysctls = SYSCTLS.iter().flat_map(|(group, names)| {
        let names = names.split(' ').map(move |name| format!("{group}{name}"));
        names.map(|name| named(["sysctl-name", "sysctl-name-prefix"], &name))
    });
    profile.allow("sysctl-read", sysctls);
    let text = |name, text: &str| Filter::Text(name, text.to_owned());
    profile.allow("sysctl-write", [text("sysctl-name", "kern.tcsm_enable")]);
    let drivers = [
        text("iokit-registry-entry-class", "RootDomainUserClient"),
        text("iokit-registry-entry-class", "IOSurfaceRootUserClient"),
        text("iokit-user-client-class", "IOSurfaceSendRight"),
    ];
    profile.allow("iokit-open", drivers);
    let kernel_control = vec![
        Filter::Words("socket-domain", "AF_SYSTEM"),
        Filter::Words("socket-protocol", "2"),
    ];
    profile.allow("system-socket", [Filter::All(kernel_control)]);

    profile.comment("Services");
    let mut services = SERVICES.to_vec();
    if settings.enable_weaker_network_isolation {
        services.push("com.apple.trustd.agent");
    }
    if settings.allow_apple_events {
        services.extend(APPLE_EVENT_SERVICES);
        profile.allow_all("appleevent-send lsopen");
    }
    services.extend(
        settings
            .network
            .allow_mach_lookup
            .iter()
            .map(String::as_str),
    );
    let service = |name| named(["global-name", "global-name-prefix"], name);
    profile.allow("mach-lookup", services.into_iter().map(service));
}

/// Comes after the file rules, which could otherwise hide a device or open what this shuts.
pub(super) fn devices(profile: &mut Profile, settings: &Settings, terminals: &[String]) {
    profile.comment("Devices");
    let own = terminals.iter().map(String::as_str);
    let mut devices: Vec<_> = HARMLESS_DEVICES
        .into_iter()
        .chain(own)
        .map(Filter::literal)
        .collect();
    if settings.allow_pty {
        profile.allow_all("pseudo-tty");
        devices.extend([
            Filter::literal("/dev/ptmx"),
            Filter::regex("^/dev/ttys[0-9]+$"),
        ]);
        // Taking a new terminal changes its owner and mode.
        profile.allow("file-write*", devices[devices.len() - 2..].to_vec());
    }
    profile.allow("file-read* file-write-data file-ioctl", devices);
    // Opening one of these duplicates a descriptor, and gives no more access than that has.
    let descriptors = Filter::regex("^/dev/(fd/[0-9]+|stdin|stdout|stderr)$");
    profile.allow("file-read* file-write-data", [descriptors]);

    profile.comment("Typing into the terminal, and writing through a read-only descriptor");
    profile.deny("file-ioctl", [Filter::Words("ioctl-command", PUSH_INPUT)]);
    profile.deny_where_known(
        "system-fcntl",
        Filter::Words("fcntl-command", WRITING_FCNTLS),
    );
}

/// The filter for a name, or for a prefix if it ends in `*`.
fn named([whole, prefix]: [&'static str; 2], name: &str) -> Filter {
    match name.strip_suffix('*') {
        Some(start) => Filter::Text(prefix, start.to_owned()),
        None => Filter::Text(whole, name.to_owned()),
    }
}
