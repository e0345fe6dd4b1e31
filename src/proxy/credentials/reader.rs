//! Reading a secret with the workload's rights, so that masking cannot show it a file, or use one
//! for it, that it could not have opened.

use std::io;
use std::path::Path;

use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use super::read_file;

/// Whose rights a file is read with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileReader {
    /// This process's, which is the workload's user.
    Own,
    /// Those of a container's process. This one is root there.
    Container {
        user: u32,
        group: u32,
        groups: Vec<u32>,
        capabilities: u64,
    },
}

impl FileReader {
    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let Self::Container {
            user,
            group,
            groups,
            capabilities,
        } = self
        else {
            return read_file(path);
        };
        // There `self` is this process, with the runtime's own variables and descriptors.
        if path.canonicalize()?.starts_with("/proc") {
            return Err(io::Error::other("it is in /proc"));
        }
        let own = thread::capabilities(None)?;
        let assume = |uid: Uid, gid: Gid, effective| {
            thread::set_capabilities(None, own)?;
            thread::set_thread_res_gid(Gid::ROOT, gid, Gid::ROOT)?;
            thread::set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT)?;
            thread::set_capabilities(
                None,
                CapabilitySets {
                    effective: own.permitted & effective,
                    ..own
                },
            )
        };
        // Where this is refused, the workload keeps the same groups.
        let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
        let _ = thread::set_thread_groups(&groups);
        let assumed = assume(
            Uid::from_raw(*user),
            Gid::from_raw(*group),
            CapabilitySet::from_bits_retain(*capabilities),
        );
        let content = assumed
            .map_err(io::Error::from)
            .and_then(|()| read_file(path));
        assume(Uid::ROOT, Gid::ROOT, own.effective)?;
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        content
    }
}
