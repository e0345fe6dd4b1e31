//! The Landlock calls that the `landlock` crate keeps to itself.

use std::os::fd::{AsRawFd, BorrowedFd};

const CREATE_RULESET_VERSION: libc::c_uint = 1;

/// The kernel's Landlock ABI version, or 0 without Landlock.
pub fn abi() -> i32 {
    version().unwrap_or(0)
}

/// The same, with the reason why there is none.
pub fn version() -> rustix::io::Result<i32> {
    // SAFETY: with this flag the kernel reads no memory and makes no descriptor.
    let version = unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            0usize,
            0usize,
            CREATE_RULESET_VERSION,
        )
    };
    super::check(version).map(|version| i32::try_from(version).unwrap_or(0))
}

/// Puts this thread under a ruleset, which another process may have built.
pub fn restrict_self(ruleset: BorrowedFd<'_>) -> rustix::io::Result<()> {
    // SAFETY: no memory is involved.
    super::check(unsafe {
        libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0u32)
    })
    .map(drop)
}
