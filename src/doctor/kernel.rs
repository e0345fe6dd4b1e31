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

pub fn checks() -> Vec<Check> {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let namespaces = user_namespaces();
    let apparmor = apparmor(namespaces.ok);
    vec![
        Check::pass("kernel", format!("Linux {release}")),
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
        (true, true) => Check::fail(
            NAME,
            "restricts user namespaces",
            "install the .deb, or put the binaries in /usr/local/bin and run: sudo cp deploy/apparmor/srt-runtime \
             /etc/apparmor.d/ && sudo apparmor_parser -r /etc/apparmor.d/srt-runtime",
        ),
    }
}

fn landlock() -> Check {
    match srt_sys::landlock::abi() {
        ..2 => Check::fail(
            "Landlock",
            "ABI 2 is not available",
            "use Linux 5.19 or later, with landlock in the kernel's lsm= list",
        ),
        abi => Check::pass("Landlock", format!("ABI {abi}")),
    }
}

fn notification() -> Check {
    const NAME: &str = "seccomp notification";
    match (try_listening(), sysctl("kernel/yama/ptrace_scope")) {
        (Ok(()), Some(3)) => Check::fail(
            NAME,
            "Yama keeps the guard from reading a call's arguments",
            "boot with kernel.yama.ptrace_scope at 2 or less",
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
            format!("use Linux 5.19 or later, or {WEAKER}"),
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
