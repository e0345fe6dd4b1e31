//! The counters of a cgroup v2 folder. libcgroups gives none if one file is missing or not as it
//! expects, and which there are depends on the kernel and on the controllers that were handed down.

use std::collections::HashMap;
use std::path::Path;

use libcgroups::stats::{self, BlkioDeviceStat, HugeTlbStats, MemoryData, Stats};

/// What is missing counts as zero.
pub fn read(folder: &Path) -> Stats {
    let text = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap_or_default();
    let number = |name: &str| stats::parse_single_value(&folder.join(name)).unwrap_or(0);
    let pressure = |name: &str| stats::psi_stats(&folder.join(name)).unwrap_or_default();
    let table = |name: &str| -> HashMap<String, u64> {
        let pair = |line: &str| {
            let (key, value) = line.split_once(' ')?;
            Some((key.to_owned(), value.parse().ok()?))
        };
        text(name).lines().filter_map(pair).collect()
    };
    let field = |name: &str, key: &str| table(name).get(key).copied().unwrap_or(0);
    let memory = |kind: &str, failure: &str| MemoryData {
        usage: number(&format!("{kind}.current")),
        max_usage: number(&format!("{kind}.peak")),
        fail_count: field(&format!("{kind}.events"), failure),
        limit: number(&format!("{kind}.max")),
    };

    let mut all = Stats::default();
    let nanoseconds = |key: &str| field("cpu.stat", key).saturating_mul(1000);
    all.cpu.usage.usage_total = nanoseconds("usage_usec");
    all.cpu.usage.usage_user = nanoseconds("user_usec");
    all.cpu.usage.usage_kernel = nanoseconds("system_usec");
    all.cpu.throttling.periods = field("cpu.stat", "nr_periods");
    all.cpu.throttling.throttled_periods = field("cpu.stat", "nr_throttled");
    all.cpu.throttling.throttled_time = nanoseconds("throttled_usec");
    all.cpu.psi = pressure("cpu.pressure");
    all.memory.memory = memory("memory", "oom");
    all.memory.memswap = memory("memory.swap", "fail");
    all.memory.stats = table("memory.stat");
    all.memory.psi = pressure("memory.pressure");
    all.pids = stats::pid_stats(folder).unwrap_or_default();
    let disks = text("io.stat");
    all.blkio.service_bytes = per_disk(&disks, ["rbytes", "wbytes"]);
    all.blkio.serviced = per_disk(&disks, ["rios", "wios"]);
    all.blkio.psi = pressure("io.pressure");
    for size in stats::supported_page_sizes().unwrap_or_default() {
        let pages = HugeTlbStats {
            usage: number(&format!("hugetlb.{size}.current")),
            fail_count: field(&format!("hugetlb.{size}.events"), "max"),
            ..HugeTlbStats::default()
        };
        all.hugetlb.insert(size, pages);
    }
    all
}

/// A disk that has seen no work has a line with no counts.
fn per_disk(text: &str, [read, write]: [&str; 2]) -> Vec<BlkioDeviceStat> {
    let one = |line: &str, key: &str, operation: &str| {
        let mut words = line.split_whitespace();
        let (major, minor) = words.next()?.split_once(':')?;
        let value = words.find_map(|word| word.strip_prefix(key)?.strip_prefix('='))?;
        Some(BlkioDeviceStat {
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
            op_type: Some(operation.to_owned()),
            value: value.parse().ok()?,
        })
    };
    let both = |line| [one(line, read, "read"), one(line, write, "write")];
    text.lines().flat_map(both).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_controller_hides_no_other() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("cpu.stat", "usage_usec 5\n"),
            ("pids.current", "2\n"),
            ("pids.max", "7\n"),
            ("io.stat", "7:0 \n8:1 rbytes=10 wbytes=20 rios=1 wios=2\n"),
        ] {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let all = read(folder.path());
        assert_eq!(
            (
                all.cpu.usage.usage_total,
                all.pids.limit,
                all.memory.memory.usage
            ),
            (5000, 7, 0)
        );
        let bytes: Vec<_> = all
            .blkio
            .service_bytes
            .iter()
            .map(|disk| (disk.major, disk.value))
            .collect();
        assert_eq!(bytes, [(8, 10), (8, 20)]);
    }
}
