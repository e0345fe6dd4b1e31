//! Hosts that allow less than this one, made with a seccomp filter.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::*;

use crate::call::{address, syscall};

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: code.try_into().unwrap(),
        jt,
        jf,
        k,
    }
}

/// Fails `call` with `errno`, if its first argument has a bit of `mask` or there is no mask.
fn refusal(call: c_long, mask: Option<c_int>, errno: c_int) -> [sock_filter; 5] {
    refusal_by(0, call, mask, errno)
}

fn refusal_by(argument: u32, call: c_long, mask: Option<c_int>, errno: c_int) -> [sock_filter; 5] {
    let test = mask.map_or(instruction(BPF_JMP | BPF_JA, 0, 0, 0), |mask| {
        instruction(BPF_JMP | BPF_JSET, mask.unsigned_abs(), 0, 1)
    });
    [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, call.try_into().unwrap(), 0, 3),
        instruction(BPF_LD | BPF_W | BPF_ABS, 16 + 8 * argument, 0, 0),
        test,
        instruction(BPF_RET, SECCOMP_RET_ERRNO | errno.unsigned_abs(), 0, 0),
    ]
}

pub fn run(conditions: &str, command: &[&str]) -> io::Result<()> {
    let (mut program, mut flags) = (Vec::new(), 0);
    for condition in conditions.split(',') {
        match condition {
            "listener" => flags = SECCOMP_FILTER_FLAG_NEW_LISTENER,
            "no-namespaces" => program.extend(
                [SYS_clone, SYS_unshare]
                    .map(|call| refusal(call, Some(CLONE_NEWUSER), EPERM))
                    .concat(),
            ),
            // As under AppArmor on Ubuntu: the namespaces are made, and are of no use.
            "no-mounts" => program.extend(refusal(SYS_mount, None, EACCES)),
            // As before Linux 5.19.
            "no-killable-wait" => program.extend(refusal_by(
                1,
                SYS_seccomp,
                SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV.try_into().ok(),
                EINVAL,
            )),
            // As before Linux 5.12.
            "no-setattr" => program.extend(refusal(SYS_mount_setattr, None, ENOSYS)),
            "no-getfd" => program.extend(refusal(SYS_pidfd_getfd, None, EPERM)),
            "no-landlock" => program.extend(refusal(SYS_landlock_create_ruleset, None, EOPNOTSUPP)),
            other => panic!("no condition is named {other}"),
        }
    }
    program.push(instruction(BPF_RET, SECCOMP_RET_ALLOW, 0, 0));
    let filter = sock_fprog {
        len: program.len().try_into().unwrap(),
        filter: program.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true)?;
    let listener = syscall(
        SYS_seccomp,
        &[
            SECCOMP_SET_MODE_FILTER.into(),
            flags.cast_signed(),
            address(&raw const filter),
        ],
    )?;
    if flags != 0 {
        syscall(SYS_fcntl, &[listener, F_SETFD.into(), 0])?;
    }
    Err(Command::new(command[0]).args(&command[1..]).exec())
}
