//! Seccomp filters: from an OCI profile, or from rules of our own.

mod bpf;
mod profile;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
pub use bpf::{Case, Test};
pub use profile::{compile, compile_strict};
use rustix::io::Errno;
use syscalls::Sysno;

#[cfg(target_arch = "x86_64")]
const NATIVE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE: u32 = 0xc000_00b7;

/// The first call that a strict filter does not know. It is `setxattrat`: that and `file_setattr`
/// change files in ways that the guard does not follow, and programs fall back on ENOSYS.
const FIRST_UNKNOWN: u32 = 463;

pub const fn fail_with(errno: Errno) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.raw_os_error().unsigned_abs()
}

/// A compiled filter. Loading it needs no_new_privs or CAP_SYS_ADMIN.
#[derive(Clone)]
pub struct Program {
    instructions: Vec<libc::sock_filter>,
    flags: libc::c_ulong,
}

impl Program {
    /// Adds the filter to this thread.
    pub fn load(&self) -> Result<()> {
        let flags = self.flags & !libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        crate::seccomp::load(&self.instructions, flags).context("loading a seccomp filter")
    }

    /// Adds the filter to this thread, and returns the descriptor for its notifications.
    pub fn load_with_listener(&self) -> rustix::io::Result<OwnedFd> {
        let load = |flags| crate::seccomp::load_with_listener(&self.instructions, flags);
        match load(self.flags) {
            Err(Errno::INVAL) => load(self.flags & !libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV),
            loaded => loaded,
        }
    }
}

/// A filter that allows each known native call unless a case says otherwise.
#[derive(Debug, Default)]
pub struct Filter(BTreeMap<u32, Vec<Case>>);

impl Filter {
    /// Adds a case to each call in `names`, which spaces separate. Earlier cases win. A name that
    /// this architecture lacks is passed over.
    pub fn add(&mut self, names: &str, tests: &[(u8, Test)], action: u32) -> &mut Self {
        for number in names.split_ascii_whitespace().filter_map(native_number) {
            self.0.entry(number).or_default().push(Case {
                tests: tests.to_vec(),
                action,
            });
        }
        self
    }

    pub fn compile(self) -> Program {
        let unknown = fail_with(Errno::NOSYS);
        let table = bpf::Table {
            architecture: NATIVE,
            calls: self.0,
            default: libc::SECCOMP_RET_ALLOW,
            beyond: (FIRST_UNKNOWN, unknown),
        };
        Program {
            instructions: bpf::assemble(&[table], unknown),
            // Once the guard has a call, only a fatal signal may end the wait. Otherwise the
            // caller would repeat a call that the guard had already performed.
            flags: libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW
                | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        }
    }
}

/// Whether a call that the guard has received goes on waiting through a signal, as from Linux 5.19.
pub fn waits_through_signals() -> bool {
    crate::seccomp::supports(
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    )
}

fn native_number(name: &str) -> Option<u32> {
    // The table has arm64's `newfstatat` under the name that the kernel's generic header gives it.
    let call = name
        .parse::<Sysno>()
        .or_else(|()| name.strip_prefix("new").unwrap_or(name).parse());
    call.ok().map(|call| call.id().unsigned_abs())
}
