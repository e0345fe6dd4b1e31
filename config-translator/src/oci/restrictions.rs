//! The seccomp profile that holds with no help from the guard.
//!
//! Numbers are the same on x86-64 and arm64. The launcher adds what a profile cannot say: calls
//! of another architecture, and calls newer than it knows, get ENOSYS.

use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompArgBuilder,
    LinuxSeccompOperator as Operator, LinuxSyscall,
};

const EPERM: u32 = 1;
const EACCES: u32 = 13;
const ENOSYS: u32 = 38;
const EOPNOTSUPP: u32 = 95;
const EAFNOSUPPORT: u32 = 97;

const UNIX: u64 = 1;
const INET: u64 = 2;
const INET6: u64 = 10;
const NETLINK: u64 = 16;

/// The kernel ignores the upper half of an `int`, so a comparison has to as well.
const INT: u64 = 0xffff_ffff;

const MOUNTS: &str =
    "mount umount2 pivot_root open_tree move_mount fsopen fsconfig fsmount fspick mount_setattr";
/// A fault that the workload serves itself could stall the guard as it reads an argument.
const KERNEL: &str = "add_key request_key keyctl bpf userfaultfd open_by_handle_at acct swapon swapoff \
                      quotactl quotactl_fd syslog init_module finit_module delete_module kexec_load kexec_file_load";
/// A ring's operations are not seen by seccomp.
const RINGS: &str = "io_uring_setup io_uring_enter io_uring_register";

/// The `ioctl` requests that push input into a terminal: `TIOCSTI` and `TIOCLINUX`.
pub const TERMINAL_INPUT: [u32; 2] = [0x5412, 0x541c];

/// What differs between sandboxes.
#[derive(Clone, Copy, Debug)]
pub struct BaseRestrictions {
    /// The workload may make user namespaces.
    pub user_namespaces: bool,
    /// It may make Unix sockets, because the guard judges them or all are allowed.
    pub unix_sockets: bool,
    /// It has no network namespace of its own, so every connection has to pass the guard.
    pub shared_network: bool,
}

/// The profile.
pub fn base_profile(restrictions: BaseRestrictions) -> LinuxSeccomp {
    let mut rules = vec![
        refuse(MOUNTS, &[], EPERM),
        refuse(KERNEL, &[], EPERM),
        refuse(RINGS, &[], ENOSYS),
    ];
    if !restrictions.user_namespaces {
        const NEWUSER: u64 = 0x1000_0000;
        rules.push(refuse(
            "clone unshare",
            &[masked(0, NEWUSER, NEWUSER)],
            EPERM,
        ));
        rules.push(refuse("setns", &[], EPERM));
        // Its flags are out of seccomp's sight. libc falls back on `clone`.
        rules.push(refuse("clone3", &[], ENOSYS));
    }
    let mut requests = TERMINAL_INPUT.to_vec();
    // Changing files through a read-only descriptor: fs-verity, an encryption policy, and making
    // or removing btrfs subvolumes and snapshots.
    requests.extend([0x4080_6685, 0x800c_6613]);
    requests.extend([1, 14, 15, 23, 24, 63].map(|number| 0x5000_9400 | number));
    rules.extend(
        requests
            .iter()
            .map(|&request| refuse("ioctl", &[masked(1, INT, request.into())], EPERM)),
    );

    rules.push(refuse(
        "socket socketpair",
        &[compare(0, Operator::ScmpCmpGt, NETLINK, None)],
        EAFNOSUPPORT,
    ));
    let others = (0..NETLINK).filter(|family| ![UNIX, INET, INET6].contains(family));
    rules.extend(others.map(|family| refuse("socket", &[masked(0, INT, family)], EAFNOSUPPORT)));
    if !restrictions.unix_sockets {
        rules.push(refuse("socket", &[masked(0, INT, UNIX)], EPERM));
        // SOCK_DGRAM and SOCK_RAW, which can send to any peer.
        rules.push(refuse("socketpair", &[masked(1, 0xe, 2)], EPERM));
    }
    if restrictions.shared_network {
        rules.extend(only_tcp());
    }
    let mut profile = LinuxSeccomp::default();
    profile
        .set_default_action(LinuxSeccompAction::ScmpActAllow)
        .set_syscalls(Some(rules));
    profile
}

fn only_tcp() -> Vec<LinuxSyscall> {
    const TCP: u64 = 6;
    const FAST_OPEN: u64 = 0x2000_0000;
    let mut rules = vec![
        // These connect as they send.
        refuse(
            "sendto sendmmsg",
            &[masked(3, FAST_OPEN, FAST_OPEN)],
            EOPNOTSUPP,
        ),
        refuse("sendmsg", &[masked(2, FAST_OPEN, FAST_OPEN)], EOPNOTSUPP),
        refuse(
            "socket",
            &[
                masked(0, INT, NETLINK),
                compare(2, Operator::ScmpCmpNe, 0, None),
            ],
            EACCES,
        ),
    ];
    // A source route sends a packet to a first hop of its own: IP_OPTIONS, and IPv6's three forms.
    for (level, option) in [(0, 4), (41, 5), (41, 6), (41, 57)] {
        rules.push(refuse(
            "setsockopt",
            &[masked(1, INT, level), masked(2, INT, option)],
            EPERM,
        ));
    }
    for family in [INET, INET6] {
        // Any type but SOCK_STREAM has one of these bits, and any other protocol is higher or odd.
        let types = [2, 4, 8].map(|bit| masked(1, bit, bit));
        let protocols = [compare(2, Operator::ScmpCmpGt, TCP, None), masked(2, 1, 1)];
        let tests = types.into_iter().chain(protocols);
        rules.extend(tests.map(|test| refuse("socket", &[masked(0, INT, family), test], EACCES)));
    }
    rules
}

fn refuse(names: &str, args: &[LinuxSeccompArg], errno: u32) -> LinuxSyscall {
    let mut rule = LinuxSyscall::default();
    rule.set_names(names.split_ascii_whitespace().map(str::to_owned).collect())
        .set_action(LinuxSeccompAction::ScmpActErrno)
        .set_errno_ret(Some(errno))
        .set_args((!args.is_empty()).then(|| args.to_vec()));
    rule
}

fn masked(index: usize, mask: u64, value: u64) -> LinuxSeccompArg {
    compare(index, Operator::ScmpCmpMaskedEq, mask, Some(value))
}

fn compare(index: usize, operator: Operator, value: u64, second: Option<u64>) -> LinuxSeccompArg {
    let builder = LinuxSeccompArgBuilder::default()
        .index(index)
        .op(operator)
        .value(value);
    let builder = second
        .into_iter()
        .fold(builder, LinuxSeccompArgBuilder::value_two);
    builder.build().expect("every field has a default")
}
