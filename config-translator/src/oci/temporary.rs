//! The private temporary space: `TMPDIR` and `/dev/shm`, as two folders of one bounded tmpfs.

use oci_spec::runtime::Mount;

use super::mount;
use crate::policy::{Error, PRIVATE_TEMP};
use crate::settings::Settings;

/// The tmpfs mounts that have this source are folders of one filesystem. `df` shows it, and so
/// names the key to raise.
pub const TEMPORARY_SOURCE: &str = "srt:resources.tempSize";

/// pip unpacks the largest wheels in use into about this much.
const DEFAULT_BYTES: u64 = 4 << 30;
/// An empty file takes no room, but does take the kernel's memory.
const BYTES_PER_INODE: u64 = 8 << 10;
const MIN_INODES: u64 = 1024;

/// The mounts of `TMPDIR` and, if `with_shm`, of `/dev/shm`. Only the first of `layers` can raise
/// the bound.
pub fn temporary_mounts(layers: &[Settings], with_shm: bool) -> Vec<Mount> {
    let mut sizes = layers.iter().map(|layer| layer.resources.temp_size);
    let outermost = sizes.next().flatten().unwrap_or_else(default_size);
    let size = sizes.flatten().fold(outermost, u64::min);
    let inodes = MIN_INODES.max(size / BYTES_PER_INODE);
    let options = format!("nosuid nodev mode=1777 size={size} nr_inodes={inodes}");
    let folders = with_shm.then_some("/dev/shm").into_iter();
    let folder = |path| mount("tmpfs", TEMPORARY_SOURCE, path, &options);
    folders.chain([PRIVATE_TEMP]).map(folder).collect()
}

/// For a sandbox without mounts, whose `TMPDIR` is on the host's disk. A raised bound asks for
/// room, which is there. A lowered one is a rule that cannot be enforced.
pub fn refuse_lowered_bound(settings: &Settings) -> Result<(), Error> {
    match settings.resources.temp_size {
        Some(size) if size < DEFAULT_BYTES => {
            let problem = "only a Linux sandbox with mounts of its own can bound its temporary \
                           space; remove the key";
            Err(Error::new("resources", "tempSize", problem))
        }
        _ => Ok(()),
    }
}

fn default_size() -> u64 {
    half_of_memory().map_or(DEFAULT_BYTES, |half| half.min(DEFAULT_BYTES))
}

fn half_of_memory() -> Option<u64> {
    use std::io::Read;
    let mut start = [0; 64];
    let mut file = std::fs::File::open("/proc/meminfo").ok()?;
    file.read_exact(&mut start).ok()?;
    let line = str::from_utf8(&start).ok()?.strip_prefix("MemTotal:")?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    kibibytes.checked_mul(512).filter(|half| *half > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inner_layer_can_lower_the_bound_but_not_raise_it() {
        let size = |sizes: [Option<u64>; 2]| {
            let layers = sizes.map(|size| {
                let mut layer = Settings::default();
                layer.resources.temp_size = size;
                layer
            });
            temporary_mounts(&layers, false)[0]
                .options()
                .as_ref()
                .unwrap()[3]
                .clone()
        };
        assert_eq!(size([Some(1 << 40), None]), "size=1099511627776");
        assert_eq!(size([None, Some(4096)]), "size=4096");
        assert_eq!(size([None, Some(1 << 40)]), size([None, None]));
    }
}
