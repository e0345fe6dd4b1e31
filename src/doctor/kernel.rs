//! What the kernel lets this user do. Each feature is used, not looked up.

use config_translator::settings::Resources;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::UnshareFlags;
use srt_sandbox::cgroup::is_unified;
use srt_sandbox::launch::level::{WEAKER, try_listening};
use srt_sandbox::launch::limits::Limits;
use srt_sys::procfs::is_rootless;

use super::Check;

const APPARMOR_RESTRICTS: &str = "kernel/apparmor_restrict_unprivileged_userns";

/// It fails on a kernel that is too old for every mode, where no other check's fix would help.
pub fn age() -> Check {
    const NAME: &str = "kernel";
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    // Landlock is the newer of the two, and gVisor has advice of its own.
    if srt_sys::mount::has_setattr() || srt_sys::landlock::abi() > 0 || is_gvisor() {
        return Check::pass(NAME, format!("Linux {release}"));
    }
    Check::fail(
        NAME,
        format!(
            "Linux {release} has neither mount_setattr nor Landlock, so no mode and no container works"
        ),
        "use Linux 5.14 or later",
    )
}

pub fn checks() -> Vec<Check> {
    let namespaces = user_namespaces();
    let apparmor = apparmor(namespaces.ok);
    vec![
        namespaces,
        apparmor,
        landlock(),
        notification(),
        limit(
            "memory limit",
            Resources {
                memory: Some(1 << 30),
                ..Resources::default()
            },
        ),
        limit(
            "processor limit",
            Resources {
                cpus: Some(1.0),
                ..Resources::default()
            },
        ),
        limit(
            "process limit",
            Resources {
                pids: Some(100),
                ..Resources::default()
            },
        ),
    ]
}

fn sysctl(name: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/sys/{name}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

fn user_namespaces() -> Check {
    const NAME: &str = "user namespaces";
    // Under AppArmor's restriction the namespace is made, but gives no rights.
    let flags = UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET;
    let Err(errno) = srt_sys::process::attempt(flags, || {
        mount("tmpfs", "/dev", "tmpfs", MountFlags::RDONLY, None)
    }) else {
        return Check::pass(NAME, "can be made, and can mount");
    };
    let fix = if sysctl("kernel/unprivileged_userns_clone") == Some(0) {
        "sudo sysctl kernel.unprivileged_userns_clone=1"
    } else if errno == Errno::NOSPC {
        "sudo sysctl user.max_user_namespaces=15000"
    } else if sysctl(APPARMOR_RESTRICTS) == Some(1) {
        "install the AppArmor profile as below"
    } else {
        "in a container, give it a seccomp profile that allows unshare and mount"
    };
    Check::fail(NAME, errno.to_string(), format!("{fix}, or {WEAKER}"))
}

fn apparmor(namespaces_work: bool) -> Check {
    const NAME: &str = "AppArmor";
    match (
        libcontainer::apparmor::is_enabled().unwrap_or(false),
        sysctl(APPARMOR_RESTRICTS) == Some(1),
    ) {
        (false, _) => Check::pass(NAME, "is off"),
        (true, false) => Check::pass(NAME, "does not restrict user namespaces"),
        (true, true) if namespaces_work => {
            Check::pass(NAME, "lets this program use user namespaces")
        }
        (true, true) => Check::fail(NAME, "restricts user namespaces", profile_command()),
    }
}

/// One command that gives the programs beside this one a profile, wherever they are.
fn profile_command() -> String {
    let own = std::env::current_exe().unwrap_or_default();
    let folder = own.parent().unwrap_or(&own).display().to_string();
    let folder = String::from_iter(folder.chars().map(|c| {
        if c.is_ascii_alphanumeric() || "/._- ".contains(c) {
            c
        } else {
            '?'
        }
    }));
    let (name, profile) = (
        "srt-runtime-local",
        format!(r#""{folder}/srt{{,-runtime}}" flags=(unconfined) {{ userns, }}"#),
    );
    format!(
        "echo 'abi <abi/4.0>, profile {name} {profile}' | sudo sh -c 'tee /etc/apparmor.d/{name} | apparmor_parser -r'"
    )
}

fn landlock() -> Check {
    const NAME: &str = "Landlock";
    let (detail, fix) = match srt_sys::landlock::version() {
        Ok(abi) => return Check::pass(NAME, format!("ABI {abi}")),
        Err(Errno::OPNOTSUPP) => (
            "is built in, but off",
            "add landlock to the kernel's lsm= parameter",
        ),
        Err(_) if is_gvisor() => (
            "gVisor does not have it",
            "run on the node's own kernel, for which srt-runtime can take gVisor's place",
        ),
        Err(_) if srt_sys::seccomp::is_filtered() => (
            "is not in this kernel, or a seccomp profile forbids it",
            "allow the three landlock_ calls in the container's profile, or use a host whose kernel has it",
        ),
        Err(_) => (
            "is not built into this kernel",
            "use a kernel with CONFIG_SECURITY_LANDLOCK",
        ),
    };
    Check::fail(
        NAME,
        detail,
        format!("{fix}; or with user namespaces, {WEAKER}"),
    )
}

/// It has always given this build date.
fn is_gvisor() -> bool {
    rustix::system::uname()
        .version()
        .to_bytes()
        .ends_with(b"Sun Jan 10 15:06:54 PST 2016")
}

fn notification() -> Check {
    const NAME: &str = "seccomp notification";
    match (try_listening(), sysctl("kernel/yama/ptrace_scope")) {
        (Ok(()), Some(3)) => Check::fail(
            NAME,
            "Yama keeps the guard from reading a call's arguments",
            "boot with kernel.yama.ptrace_scope at 2 or less",
        ),
        (Ok(()), _) if !srt_sys::filter::waits_through_signals() => Check::pass(
            NAME,
            "the guard can run, though a signal can interrupt a call that it has begun",
        ),
        (Ok(()), _) => Check::pass(NAME, "the guard can run"),
        (Err(Errno::BUSY), _) => Check::fail(
            NAME,
            "another listener holds this process",
            format!("on WSL2 set networkingMode=NAT, or {WEAKER}"),
        ),
        (Err(errno), _) => Check::fail(
            NAME,
            errno.to_string(),
            format!("use Linux 5.14 or later, or {WEAKER}"),
        ),
    }
}

fn limit(name: &'static str, resources: Resources) -> Check {
    let enter = |mut limits: Limits| {
        let (wait, release) = rustix::pipe::pipe()?;
        let child: Pid = srt_sys::process::fork(UnshareFlags::empty(), || {
            rustix::io::read(&wait, &mut [0]).is_err().into()
        })?;
        let admitted = limits.admit(child);
        rustix::io::write(release, &[0])?;
        waitpid(Some(child), WaitOptions::empty())?;
        admitted
    };
    let Err(error) = Limits::new(&resources, false).and_then(|limits| limits.map_or(Ok(()), enter))
    else {
        return Check::pass(
            name,
            if is_unified() {
                "cgroup v2"
            } else {
                "cgroup v1"
            },
        );
    };
    let fix = match (is_unified(), libcgroups::systemd::booted() && is_rootless()) {
        (true, true) => {
            "log in with a systemd user session (dbus-user-session), and add `Delegate=cpu memory pids` \
             with: sudo systemctl edit user@.service"
        }
        (false, true) => "boot with systemd.unified_cgroup_hierarchy=1, or run as root",
        (_, false) => "run as root with /sys/fs/cgroup writable, or under systemd on cgroup v2",
    };
    Check::fail(name, error.root_cause().to_string(), fix)
}
