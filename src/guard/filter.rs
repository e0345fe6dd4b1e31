//! Which calls go to the guard.

use config_translator::policy::Policy;
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use srt_sys::filter::{Filter, Program, Test, fail_with};

use super::domain::Watch;
use super::files::{MEDIATED_CALLS, MEDIATED_FDS};
use super::nested::{MARK, REGISTER};

/// What one sandbox's guard has to see.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Calls {
    /// Changes to files. Landlock must then refuse whatever the guard would.
    pub writes: bool,
    /// Opening for reading, to report what is hidden.
    pub reads: bool,
    /// Landlock hides paths by granting their siblings, so the guard opens what was made since.
    pub opens_for_reading: bool,
    /// Running a program, for the audit log.
    pub execs: bool,
    /// Landlock cannot refuse truncation, as before its ABI 3.
    pub truncation_is_open: bool,
    /// Nothing but the guard refuses a write, so it lets the kernel continue none.
    pub lacks_landlock: bool,
    /// A datagram socket leads to the service manager's, through the guard.
    pub relays_notices: bool,
    /// The workload's process group has members outside its pid namespace.
    pub foreign_group: bool,
    /// Landlock does not keep its signals from them.
    pub signals_leak: bool,
    /// It has no namespaces of its own.
    pub shares_namespaces: bool,
    /// `pidfd_getfd` is forbidden, so the guard makes each socket and keeps a copy.
    pub holds_sockets: bool,
    /// Every Unix socket may be reached.
    pub all_unix_sockets: bool,
    /// Landlock keeps a datagram from every Unix socket outside, as from its ABI 9.
    pub confines_datagrams: bool,
    /// A write that no rule names is put to the owner.
    pub asks_writes: bool,
    /// The proxy is told of each port that the workload listens on.
    pub announces_ports: bool,
    /// The container's addresses in the engine's namespace, which inside stand for its own loopback.
    pub own_addresses: [Option<std::net::IpAddr>; 2],
    /// Its user namespace has this user and group, and no other.
    pub sole_ids: Option<[u32; 2]>,
    /// The guard may start threads, which would count against a limit on processes.
    pub may_use_threads: bool,
    /// Each command starts with the guard's user and groups.
    pub starts_as_one_user: bool,
    /// How many layers are the operator's, where others narrow them.
    pub ceilings: usize,
    /// The workload may make user namespaces.
    pub user_namespaces: bool,
}

impl Calls {
    /// For a sandbox with namespaces and a session of its own.
    pub fn new(policy: &Policy, watch: Watch) -> Self {
        let abi = srt_sys::landlock::abi();
        Self {
            // Landlock's first version lets no file move between folders, so the guard has to.
            writes: policy.files.restricts() || abi == 1,
            lacks_landlock: abi == 0,
            reads: (watch != Watch::Nothing && policy.files.hides()) || policy.files.asks_reads(),
            execs: watch == Watch::Everything,
            truncation_is_open: abi < 3,
            all_unix_sockets: policy.files.opens_all_sockets(),
            confines_datagrams: !policy.files.opens_all_sockets() && abi >= 9,
            ..Self::default()
        }
    }
}

/// A Unix socket of type SOCK_DGRAM, or SOCK_RAW which means the same. It can name any peer in `sendmsg`.
pub(super) const DATAGRAMS: [(u8, Test); 2] = [
    (
        0,
        Test::Masked {
            mask: 0xffff_ffff,
            value: 1,
        },
    ),
    (
        1,
        Test::Masked {
            mask: 0xe,
            value: 2,
        },
    ),
];

const CHANGES: &str = "creat truncate mkdir mkdirat mknod mknodat symlink symlinkat link linkat \
    unlink unlinkat rmdir rename renameat renameat2 chmod fchmod fchmodat fchmodat2 \
    chown lchown fchown fchownat setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr";

/// The filter whose listener the guard serves.
pub fn filter(calls: Calls) -> Program {
    const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;
    const TIOCSPGRP: u32 = 0x5410;
    const NEW_LISTENER: u32 = 8;
    let mut filter = Filter::default();
    if calls.writes {
        let writing = OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC;
        let slots = Test::Masked {
            mask: !u64::from(MEDIATED_FDS.end - MEDIATED_FDS.start - 1),
            value: MEDIATED_FDS.start.into(),
        };
        filter
            .add(CHANGES, &[], NOTIFY)
            .add(MEDIATED_CALLS, &[(0, slots)], NOTIFY)
            // After this error a program copies by `write`.
            .add("sendfile", &[(0, slots)], fail_with(Errno::INVAL))
            .add("copy_file_range", &[(2, slots)], fail_with(Errno::INVAL));
        // Its flags lie in memory, so it could truncate once it has been let through.
        filter.add(
            "openat2",
            &[],
            if calls.truncation_is_open {
                fail_with(Errno::NOSYS)
            } else {
                NOTIFY
            },
        );
        // FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR change a file through a read-only descriptor.
        for request in [0x4008_6602, 0x401c_5820] {
            filter.add("ioctl", &[(1, Test::int(request))], fail_with(Errno::PERM));
        }
        for (name, flags) in [("open", 1), ("openat", 2)] {
            let test = [(flags, Test::any_bit(writing.bits()))];
            filter.add(name, if calls.reads { &[] } else { &test }, NOTIFY);
        }
    }
    if calls.execs {
        filter.add("execve execveat", &[], NOTIFY);
    }

    filter.add("connect bind listen", &[], NOTIFY);
    if !calls.all_unix_sockets && !calls.confines_datagrams {
        filter
            .add(
                "socket",
                &DATAGRAMS,
                if calls.relays_notices {
                    NOTIFY
                } else {
                    fail_with(Errno::ACCESS)
                },
            )
            .add("socketpair", &DATAGRAMS, NOTIFY);
    }
    if calls.holds_sockets {
        filter.add("socket", &[], NOTIFY);
    }

    if calls.foreign_group {
        filter.add("ioctl", &[(1, Test::int(TIOCSPGRP))], NOTIFY);
    }
    if calls.foreign_group && calls.signals_leak {
        filter.add("kill", &[(0, Test::int(0))], NOTIFY);
    }

    // The kernel would call any other id invalid, where outside it is forbidden.
    for (id, kind) in calls.sole_ids.into_iter().flatten().zip(["uid", "gid"]) {
        for (count, call) in
            (1..).zip(["set", "setre", "setres"].map(|start| format!("{start}{kind}")))
        {
            for choice in 0..1 << count {
                let tests = (0..count).map(|at| {
                    (
                        at,
                        Test::int(if choice >> at & 1 == 0 { id } else { u32::MAX }),
                    )
                });
                filter.add(&call, &Vec::from_iter(tests), libc::SECCOMP_RET_ALLOW);
            }
            filter.add(&call, &[], fail_with(Errno::PERM));
        }
    }

    let sets = (2, Test::Above(0));
    filter.add("prctl", &[(0, Test::int(REGISTER))], NOTIFY);
    filter.add("setrlimit", &[(0, Test::int(MARK))], fail_with(Errno::PERM));
    filter.add(
        "prlimit64",
        &[(1, Test::int(MARK)), sets],
        fail_with(Errno::PERM),
    );
    filter.add("prlimit64", &[(0, Test::any_bit(u32::MAX)), sets], NOTIFY);
    // Once the guard is gone the kernel would take another listener, which could let any call through.
    let listens = [
        (0, Test::int(libc::SECCOMP_SET_MODE_FILTER)),
        (1, Test::any_bit(NEW_LISTENER)),
    ];
    filter.add("seccomp", &listens, fail_with(Errno::BUSY));
    filter.compile()
}
