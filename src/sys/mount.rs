//! `mount_setattr`, which rustix does not wrap.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::mount::MountAttrFlags;

use super::check;

/// Whether the kernel has the call, with which every mount is finished. Linux has had it since 5.12.
pub fn has_setattr() -> bool {
    // With no flag to add, the call changes nothing.
    restrict(rustix::fs::CWD, MountAttrFlags::empty(), false) != Err(Errno::NOSYS)
}

/// Adds `flags` to the mount whose root is `mount`, and if `recursive` to every mount beneath it.
pub fn restrict(mount: BorrowedFd<'_>, flags: MountAttrFlags, recursive: bool) -> Result<()> {
    change(mount, flags.bits().into(), 0, 0, recursive)
}

/// Makes one mount writable. The kernel refuses that for a mount from a more privileged namespace.
pub fn make_writable(mount: BorrowedFd<'_>) -> Result<()> {
    change(
        mount,
        0,
        MountAttrFlags::MOUNT_ATTR_RDONLY.bits().into(),
        0,
        false,
    )
}

/// Gives a mount, or all beneath it, a propagation type, such as `MS_SLAVE`.
pub fn set_propagation(mount: BorrowedFd<'_>, kind: u64, recursive: bool) -> Result<()> {
    change(mount, 0, 0, kind, recursive)
}

fn change(
    mount: BorrowedFd<'_>,
    set: u64,
    clear: u64,
    propagation: u64,
    recursive: bool,
) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set,
        attr_clr: clear,
        propagation,
        userns_fd: 0,
    };
    apply(mount, attributes, recursive)
}

/// Shows the owners of a detached mount's files as `namespace` maps them.
pub fn map_ids(mount: BorrowedFd<'_>, namespace: BorrowedFd<'_>, recursive: bool) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP,
        attr_clr: 0,
        propagation: 0,
        userns_fd: namespace.as_raw_fd().unsigned_abs().into(),
    };
    apply(mount, attributes, recursive)
}

fn apply(mount: BorrowedFd<'_>, attributes: libc::mount_attr, recursive: bool) -> Result<()> {
    // SAFETY: the path and the attributes are valid for the call, and the size is the struct's.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 },
            &raw const attributes,
            size_of::<libc::mount_attr>(),
        )
    })
    .map(drop)
}
