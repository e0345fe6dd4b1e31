//! What a cgroup has used, in the shape of runc's `events`.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use libcgroups::common::CgroupManager;
use libcgroups::stats::{BlkioDeviceStat, MemoryData};
use serde_json::{Map, Value, json};

use super::hierarchy::{UNIFIED, is_unified};
use super::{Cgroup, counters};

impl Cgroup {
    pub fn usage(&self) -> Result<Value> {
        let stats = match self.folders.get(UNIFIED).filter(|_| is_unified()) {
            Some(folder) => counters::read(folder),
            None => self.files()?.stats()?,
        };
        let (cpu, memory, disks) = (stats.cpu, stats.memory, stats.blkio);
        let amount = |data: &MemoryData| json!({"limit": data.limit, "usage": data.usage, "max": data.max_usage, "failcnt": data.fail_count});
        let each = |list: &[BlkioDeviceStat]| -> Value {
            let one = |disk: &BlkioDeviceStat| json!({"major": disk.major, "minor": disk.minor, "op": disk.op_type, "value": disk.value});
            list.iter().map(one).collect()
        };
        let pages = stats.hugetlb.into_iter().map(|(size, pages)| {
            (
                size,
                json!({"usage": pages.usage, "max": pages.max_usage, "failcnt": pages.fail_count}),
            )
        });
        Ok(json!({
            "cpu": {
                "usage": {
                    "total": cpu.usage.usage_total,
                    "percpu": cpu.usage.per_core_usage_total,
                    "kernel": cpu.usage.usage_kernel,
                    "user": cpu.usage.usage_user,
                },
                "throttling": {
                    "periods": cpu.throttling.periods,
                    "throttledPeriods": cpu.throttling.throttled_periods,
                    "throttledTime": cpu.throttling.throttled_time,
                },
                "psi": cpu.psi,
            },
            "memory": {
                "cache": memory.cache,
                "usage": amount(&memory.memory),
                "swap": amount(&memory.memswap),
                "kernel": amount(&memory.kernel),
                "kernelTCP": amount(&memory.kernel_tcp),
                "raw": memory.stats,
                "psi": memory.psi,
            },
            "pids": {"current": stats.pids.current, "limit": stats.pids.limit},
            "blkio": {
                "ioServiceBytesRecursive": each(&disks.service_bytes),
                "ioServicedRecursive": each(&disks.serviced),
                "psi": disks.psi,
            },
            "hugetlb": pages.collect::<Map<_, _>>(),
        }))
    }

    pub fn memory_kills(&self) -> MemoryKills {
        let name = if self.legacy("memory").is_some() {
            "memory.oom_control"
        } else {
            "memory.events"
        };
        MemoryKills(
            self.folder("memory")
                .and_then(|folder| File::open(folder.join(name)).ok()),
        )
    }
}

/// A cgroup's count of the processes that the kernel has killed for want of memory. It is held
/// open, so that a confined process can read it.
#[derive(Debug)]
pub struct MemoryKills(Option<File>);

impl MemoryKills {
    pub fn count(&self) -> u64 {
        let mut table = [0; 512];
        let length = self
            .0
            .as_ref()
            .and_then(|file| file.read_at(&mut table, 0).ok())
            .unwrap_or(0);
        let table = String::from_utf8_lossy(&table[..length]);
        table
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
            .unwrap_or(0)
    }
}
