//! An OCI seccomp profile, read as runc and libseccomp read it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg,
    LinuxSeccompFilterFlag as Flag, LinuxSeccompOperator as Operator,
};
use rustix::io::Errno;

use super::bpf::{Case, Table, Test};
use super::{FIRST_UNKNOWN, NATIVE, Program, bpf, fail_with, native_number};

const I386: u32 = 0x4000_0003;
const X32_BIT: u32 = 0x4000_0000;
const MAX_INSTRUCTIONS: usize = 4096;

/// Compiles an engine's profile.
///
/// Where the default is to refuse, a call newer than any that the profile names gets ENOSYS, so
/// that libc falls back on an older one. x32 and 32-bit Arm calls are always refused.
pub fn compile(profile: &LinuxSeccomp) -> Result<Program> {
    let mut tables = vec![table(profile, NATIVE, native_number)?];
    let architectures = profile.architectures().as_deref().unwrap_or_default();
    if cfg!(target_arch = "x86_64") && architectures.contains(&Arch::ScmpArchX86) {
        let number = |name: &str| name.parse::<syscalls::x86::Sysno>().ok();
        tables.push(table(profile, I386, |name| {
            Some(number(name)?.id().unsigned_abs())
        })?);
    }
    program(profile, &tables, libc::SECCOMP_RET_KILL_THREAD)
}

/// Compiles a sandbox's own profile: calls that are not native, or newer than we know, get ENOSYS.
pub fn compile_strict(profile: &LinuxSeccomp) -> Result<Program> {
    let mut table = table(profile, NATIVE, native_number)?;
    table.beyond.0 = table.beyond.0.min(FIRST_UNKNOWN);
    program(profile, &[table], fail_with(Errno::NOSYS))
}

fn program(profile: &LinuxSeccomp, tables: &[Table], foreign: u32) -> Result<Program> {
    let instructions = bpf::assemble(tables, foreign);
    ensure!(
        instructions.len() <= MAX_INSTRUCTIONS,
        "linux.seccomp needs {} instructions, and the kernel takes {MAX_INSTRUCTIONS}",
        instructions.len()
    );
    let flag = |flag: &Flag| match flag {
        Flag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
        // The filter is loaded by a process that has one thread.
        Flag::SeccompFilterFlagTsync => 0,
        Flag::SeccompFilterFlagSpecAllow => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
        Flag::SeccompFilterFlagWaitKillableRecv => libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    };
    let flags = match profile.flags() {
        Some(flags) => flags.iter().map(flag).fold(0, |all, one| all | one),
        None => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
    };
    Ok(Program {
        instructions,
        flags,
    })
}

fn table(
    profile: &LinuxSeccomp,
    architecture: u32,
    number: impl Fn(&str) -> Option<u32>,
) -> Result<Table> {
    let default = action(profile.default_action(), profile.default_errno_ret())
        .context("linux.seccomp.defaultErrnoRet")?;
    let mut calls = BTreeMap::<u32, Vec<Case>>::new();
    let mut newest = 0;
    for rule in profile.syscalls().iter().flatten() {
        let action =
            action(rule.action(), rule.errno_ret()).context("linux.seccomp.syscalls: errnoRet")?;
        let args = rule.args().as_deref().unwrap_or_default();
        let alternatives = alternatives(args, architecture == I386)?;
        for number in rule.names().iter().filter_map(|name| number(name)) {
            newest = newest.max(number);
            if action != default {
                let cases = calls.entry(number).or_default();
                cases.extend(alternatives.iter().map(|tests| Case {
                    tests: tests.clone(),
                    action,
                }));
            }
        }
        // Through these calls the arguments lie in memory, so a rule on them cannot follow.
        if architecture == I386 && args.is_empty() && action != default {
            for (number, test) in rule.names().iter().filter_map(|name| multiplexed(name)) {
                calls.entry(number).or_default().push(Case {
                    tests: vec![(0, test)],
                    action,
                });
            }
        }
    }
    // A rule with no condition outranks those that have one.
    calls
        .values_mut()
        .for_each(|cases| cases.sort_by_key(|case| !case.tests.is_empty()));
    let lenient = matches!(
        profile.default_action(),
        Action::ScmpActAllow | Action::ScmpActLog | Action::ScmpActTrace
    );
    let end = if lenient || newest == 0 {
        X32_BIT
    } else {
        newest + 1
    };
    Ok(Table {
        architecture,
        calls,
        default,
        beyond: (end, fail_with(Errno::NOSYS)),
    })
}

/// The other way in which an i386 program makes a socket or System V call: the call that stands for
/// them all, and the test of its first argument.
fn multiplexed(name: &str) -> Option<(u32, Test)> {
    use syscalls::x86::Sysno;
    const SOCKETS: &str = "socket bind connect listen accept getsockname getpeername socketpair send recv \
        sendto recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg";
    let families = [
        (Sysno::socketcall, 1, SOCKETS),
        (Sysno::ipc, 1, "semop semget semctl semtimedop"),
        (Sysno::ipc, 11, "msgsnd msgrcv msgget msgctl"),
        (Sysno::ipc, 21, "shmat shmdt shmget shmctl"),
    ];
    families.into_iter().find_map(|(call, first, names)| {
        let (value, _) = (first..)
            .zip(names.split_ascii_whitespace())
            .find(|(_, one)| *one == name)?;
        // `ipc` keeps a version in the upper half.
        Some((
            call.id().unsigned_abs(),
            Test::Masked {
                mask: 0xffff,
                value,
            },
        ))
    })
}

fn action(action: Action, errno: Option<u32>) -> Result<u32> {
    let data = errno.unwrap_or(libc::EPERM.unsigned_abs());
    ensure!(data <= libc::SECCOMP_RET_DATA, "{data} is too large");
    Ok(match action {
        Action::ScmpActAllow => libc::SECCOMP_RET_ALLOW,
        Action::ScmpActErrno => libc::SECCOMP_RET_ERRNO | data,
        Action::ScmpActKill | Action::ScmpActKillThread => libc::SECCOMP_RET_KILL_THREAD,
        Action::ScmpActKillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        Action::ScmpActLog => libc::SECCOMP_RET_LOG,
        Action::ScmpActNotify => libc::SECCOMP_RET_USER_NOTIF,
        Action::ScmpActTrace => libc::SECCOMP_RET_TRACE | data,
        Action::ScmpActTrap => libc::SECCOMP_RET_TRAP,
    })
}

/// A rule's conditions must all hold, unless two are on one argument: then any one is enough.
fn alternatives(args: &[LinuxSeccompArg], narrow: bool) -> Result<Vec<Vec<(u8, Test)>>> {
    let width = if narrow { u32::MAX.into() } else { u64::MAX };
    let mut tests = Vec::new();
    for arg in args {
        let Ok(index @ 0..6) = u8::try_from(arg.index()) else {
            bail!("linux.seccomp: a call has no argument {}", arg.index());
        };
        let value = arg.value() & width;
        let test = match arg.op() {
            Operator::ScmpCmpEq => Test::Masked { mask: width, value },
            Operator::ScmpCmpNe => Test::NotMasked { mask: width, value },
            Operator::ScmpCmpMaskedEq => Test::Masked {
                mask: value,
                value: arg.value_two().unwrap_or(0) & value,
            },
            Operator::ScmpCmpGt => Test::Above(value),
            Operator::ScmpCmpGe => Test::AtLeast(value),
            Operator::ScmpCmpLt => Test::Below(value),
            Operator::ScmpCmpLe => Test::AtMost(value),
        };
        tests.push((index, test));
    }
    let repeats = (0..6).any(|index| tests.iter().filter(|test| test.0 == index).count() > 1);
    Ok(if repeats {
        tests.into_iter().map(|test| vec![test]).collect()
    } else {
        vec![tests]
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn decide(program: &Program, name: &str, first: u64) -> u32 {
        bpf::run(
            &program.instructions,
            NATIVE,
            native_number(name).unwrap(),
            [first, 0, 0, 0, 0, 0],
        )
    }

    #[test]
    fn an_engines_profile_keeps_each_of_its_outcomes() {
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [
            {"names": ["read", "no_such_call", "openat2"], "action": "SCMP_ACT_ALLOW"},
            {"names": ["write"], "action": "SCMP_ACT_ERRNO", "errnoRet": 22},
            {"names": ["clone"], "action": "SCMP_ACT_ALLOW", "args": [
                {"index": 0, "value": 0xf0, "valueTwo": 0x10, "op": "SCMP_CMP_MASKED_EQ"}]},
            {"names": ["kill"], "action": "SCMP_ACT_ALLOW", "args": [
                {"index": 0, "value": 1, "op": "SCMP_CMP_EQ"},
                {"index": 0, "value": 2, "op": "SCMP_CMP_EQ"}]},
        ]});
        let program = compile(&serde_json::from_value(profile).unwrap()).unwrap();
        let (allow, refuse) = (libc::SECCOMP_RET_ALLOW, fail_with(Errno::PERM));
        for (name, argument, expected) in [
            ("read", 0, allow),
            ("write", 0, fail_with(Errno::INVAL)),
            ("close", 0, refuse),
            ("clone", 0x11, allow),
            ("clone", 0x31, refuse),
            ("kill", 2, allow),
            ("kill", 3, refuse),
            ("fchmodat2", 0, fail_with(Errno::NOSYS)),
        ] {
            assert_eq!(
                decide(&program, name, argument),
                expected,
                "{name}({argument})"
            );
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn a_rule_also_holds_for_the_multiplexed_form_of_an_i386_call() {
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"],
            "syscalls": [{"names": ["connect", "shmget"], "action": "SCMP_ACT_ERRNO"}]});
        let program = compile(&serde_json::from_value(profile).unwrap()).unwrap();
        let (socketcall, ipc) = (102, 117);
        let refused =
            [(socketcall, 3), (socketcall, 2), (ipc, 0x1_0017), (ipc, 3)].map(|(number, first)| {
                bpf::run(&program.instructions, I386, number, [first, 0, 0, 0, 0, 0])
                    == fail_with(Errno::PERM)
            });
        assert_eq!(refused, [true, false, true, false]);
    }

    #[test]
    fn a_strict_profile_refuses_new_x32_and_foreign_calls() {
        let profile = serde_json::from_value(json!({"defaultAction": "SCMP_ACT_ALLOW"})).unwrap();
        let program = compile_strict(&profile).unwrap();
        let run =
            |architecture, number| bpf::run(&program.instructions, architecture, number, [0; 6]);
        assert_eq!(run(NATIVE, FIRST_UNKNOWN - 1), libc::SECCOMP_RET_ALLOW);
        for (architecture, number) in [(NATIVE, FIRST_UNKNOWN), (NATIVE, X32_BIT | 1), (I386, 1)] {
            assert_eq!(run(architecture, number), fail_with(Errno::NOSYS));
        }
    }
}
