//! Telling the user that the private temporary space ran out, which tools report as a full disk.

use config_translator::policy::PRIVATE_TEMP;

pub const SHORTAGE: &str =
    "TMPDIR and /dev/shm are full, or nearly; to give them more room, raise resources.tempSize";

/// Whether the space is all but full. Call it in the sandbox's mounts.
pub fn is_short() -> bool {
    // A tool often removes the file that did not fit.
    let is_low = |free: u64, all: u64| free < all / 10;
    rustix::fs::statvfs(PRIVATE_TEMP).is_ok_and(|space| {
        is_low(space.f_bfree, space.f_blocks) || is_low(space.f_ffree, space.f_files)
    })
}
