//! What holds with no help from the guard.

use integration::{Run, Scene, Talk, User, each_user};
use libc::*;
use serde_json::json;

#[test]
fn only_root_has_capabilities_and_only_those_over_files() {
    each_user(|scene| {
        let expected = if scene.user == User::Root {
            "000000000000001b"
        } else {
            "0000000000000000"
        };
        let sets = scene.inside("grep -E '^Cap(Prm|Eff|Bnd)' /proc/self/status | cut -f2 | uniq");
        assert_eq!(sets.ok(), expected);
        scene
            .inside("grep -q 'NoNewPrivs:.1' /proc/self/status")
            .ok();
    });
}

#[test]
fn every_namespace_is_new_and_no_host_process_is_seen() {
    each_user(|scene| {
        let script = "cd /proc/self/ns; readlink user mnt pid ipc uts net";
        let (inside, outside) = (scene.inside(script), scene.outside(script));
        assert_eq!(
            inside
                .ok()
                .lines()
                .zip(outside.ok().lines())
                .filter(|(a, b)| a != b)
                .count(),
            6
        );
        assert_eq!(
            scene.inside("exec cat /proc/[0-9]*/comm").ok(),
            "sandbox-init\ncat"
        );
    });
}

/// CVE-2024-21626.
#[test]
fn no_descriptor_but_stdio_is_inherited() {
    each_user(|scene| {
        let list = "ls /proc/self/fd 3< / 9< /";
        assert!(scene.outside(list).ok().lines().any(|fd| fd == "9"));
        assert_eq!(scene.outside(&format!("srt {list}")).ok(), "0\n1\n2\n3");
        scene.outside("srt true < /").exits(125).says("folder");
    });
}

/// CVE-2019-5736: through `/proc/1/exe` a workload would reach our binary.
#[test]
fn the_guard_cannot_be_read_traced_or_reached_through_proc() {
    each_user(|scene| {
        for act in [
            "cat /proc/PID/environ",
            "cat /proc/PID/exe",
            "exec 3> own; echo x > /proc/PID/fd/3",
            "echo x > /proc/PID/root/dev/srt/tmp/a",
        ] {
            scene.inside(&act.replace("PID", "1")).fails();
            scene.inside(&act.replace("PID", "$$")).ok();
        }
        let attach = format!("probe call {SYS_ptrace} {PTRACE_SEIZE}");
        scene.inside(&format!("{attach} 1")).fails();
        scene.inside("prlimit --pid 1 --nofile=8").fails();
        scene.inside("prlimit --pid $$ --nofile=8").ok();
        // Debuggers keep working.
        scene.inside(&format!("sleep 600 & exec {attach} $!")).ok();
    });
}

#[test]
fn the_filter_shuts_what_could_undo_the_sandbox() {
    let x32 = 0x4000_0000 | SYS_getpid;
    let calls = [
        (format!("{SYS_unshare} {CLONE_NEWUSER}"), EPERM),
        (format!("{SYS_clone3} 0 0"), ENOSYS),
        (format!("{SYS_open_tree} {AT_FDCWD} / 0"), EPERM),
        (format!("{SYS_io_uring_setup} 1 words:0"), ENOSYS),
        (format!("{SYS_keyctl} 0 -2 1"), EPERM),
        (
            format!("{SYS_socket} {AF_VSOCK} {SOCK_STREAM} 0"),
            EAFNOSUPPORT,
        ),
        (
            format!(
                "{SYS_socket} {} {SOCK_STREAM} 0",
                (1i64 << 32) + i64::from(AF_ALG)
            ),
            EAFNOSUPPORT,
        ),
        (format!("{SYS_ioctl} 0 {TIOCLINUX} x"), EPERM),
        (format!("{SYS_ioctl} 0 {} x", (1 << 32) + TIOCSTI), EPERM),
        // Turning fs-verity on, and removing a btrfs subvolume, need only a read-only descriptor.
        (format!("{SYS_ioctl} 0 {} x", 0x4080_6685), EPERM),
        (format!("{SYS_ioctl} 0 {} x", 0x5000_940f), EPERM),
        ("463".to_owned(), ENOSYS),
        // With no program the kernel would answer EFAULT before it looked for another listener.
        (
            format!("{SYS_seccomp} 1 {SECCOMP_FILTER_FLAG_NEW_LISTENER} 0"),
            EBUSY,
        ),
        (format!("{SYS_bpf} 9999 0 0"), EPERM),
        (x32.to_string(), ENOSYS),
    ];
    each_user(|scene| {
        let mut controls = 0;
        for (call, errno) in &calls {
            let (probe, refusal) = (format!("probe call {call}"), format!("code: {errno},"));
            scene.inside(&probe).fails().says(&refusal);
            controls += usize::from(!scene.outside(&probe).stderr.contains(&refusal));
        }
        // A kernel may lack some of these by itself.
        assert!(controls >= 8, "{controls}");
    });
}

#[test]
fn a_signal_to_the_process_group_stays_inside() {
    each_user(|scene| {
        let script =
            |front: &str| format!("trap 'echo hit' USR1; {front} sh -c 'kill -USR1 0'; echo $?");
        let run = |front| {
            scene
                .command("setsid")
                .args(["-w", "sh", "-c", &script(front)])
                .run()
        };
        assert_eq!(run("").ok(), "hit\n138");
        assert_eq!(run("srt").ok(), "138");
    });
}

#[test]
fn root_cannot_change_the_kernel_or_the_hosts_devices() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["/"]}}));
        // Opening is enough to show it, and changes nothing.
        for path in [
            "/proc/sys/kernel/core_pattern",
            "/proc/sysrq-trigger",
            "/sys/kernel/mm/transparent_hugepage/enabled",
        ] {
            scene
                .inside(&format!(
                    "probe call {SYS_openat} {AT_FDCWD} {path} {O_WRONLY}"
                ))
                .fails();
        }
        scene
            .inside(&format!(
                "probe call {SYS_openat} {AT_FDCWD} /proc/self/oom_score_adj {O_WRONLY}"
            ))
            .ok();
        scene.inside("chmod 666 /dev/null").fails();
    });
}

#[test]
fn there_are_only_harmless_devices_unless_more_are_listed() {
    each_user(|scene| {
        let script = "ls -lL /dev | grep '^[bc]' | grep -v std | sed 's/.* //' | sort | xargs";
        assert_eq!(
            scene.inside(script).ok(),
            "full null ptmx random tty urandom zero"
        );
        if integration::require(scene.has("/dev/fuse"), "/dev/fuse") {
            scene.set(json!({"devices": ["/dev/fus*", "/dev/absent*"]}));
            let open = "exec 3<> /dev/fuse";
            scene.inside("test -c /dev/fuse").ok();
            assert_eq!(scene.inside(open).code, scene.outside(open).code);
        }
    });
}

#[test]
fn a_browser_can_be_allowed_its_own_namespaces_but_no_mounts() {
    each_user(|scene| {
        scene.inside("unshare -U -n true").fails();
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "allowNestedUserNamespaces": true}));
        scene.inside("unshare -U -n -p -f sh -c 'echo x > a'").ok();
        scene.inside("unshare -U sh -c 'echo x > .bashrc'").fails();
        scene
            .inside(&format!(
                "probe call {SYS_unshare} {} then {SYS_mount} a /tmp tmpfs 0 0",
                CLONE_NEWUSER | CLONE_NEWNS
            ))
            .fails();
    });
}

#[test]
fn the_sidecar_is_confined_too() {
    let scene = Scene::new(User::Ordinary);
    let mut running = Talk::start(scene.srt().args(["sh", "-c", "echo ready; read _"]));
    assert_eq!(running.hear(), "ready");
    let status = scene.read(format!("/proc/{}/status", running.pid()));
    assert!(
        status.contains("NoNewPrivs:\t1") && status.contains("Seccomp:\t2"),
        "{status}"
    );
}
