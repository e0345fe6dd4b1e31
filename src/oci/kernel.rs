//! The least that the kernel must have for any container or sandbox.

use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

/// Whether it has `mount_setattr`, with which every mount is finished. Linux has had it since 5.12.
pub fn can_change_mounts() -> bool {
    // With no flag to add, the call changes nothing.
    srt_sys::mount::restrict(rustix::fs::CWD, MountAttrFlags::empty(), false) != Err(Errno::NOSYS)
}
