//! The sidecar reads hostile bytes outside the sandbox, so it gives up what it does not need.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use config_translator::oci::TERMINAL_INPUT;
use landlock::AccessFs;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::thread::CapabilitySet;
use srt_sys::filter::{Filter, Test, fail_with};

use super::landlock::{READ, Rules, every_change};
use super::privileges;

/// Running programs, reaching into processes, changing what Landlock does not cover, and the
/// parts of the kernel that the workload is kept from too.
const FORBIDDEN: &str = "\
    execve execveat ptrace process_vm_readv process_vm_writev pidfd_getfd chmod fchmod fchmodat \
    fchmodat2 chown lchown fchown fchownat truncate utime utimes utimensat futimesat openat2 \
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr open_by_handle_at mount \
    umount2 pivot_root chroot open_tree move_mount fsopen fspick mount_setattr unshare setns \
    add_key request_key keyctl bpf perf_event_open userfaultfd io_uring_setup";

/// Leaves this thread, and those that it starts, able to read only the system's files and to use
/// the network. It can also delete inside `removable`, and read `readable`.
pub fn sidecar(removable: &[&Path], readable: Option<&Path>) -> Result<()> {
    let mut rules = Rules::new(every_change() | READ | AccessFs::Execute, false)?;
    // `/etc` as a whole, since a rule on a file is lost when the host replaces it.
    let outside_etc = srt_proxy::readable_paths()
        .into_iter()
        .filter(|path| !path.starts_with("/etc") || path.is_symlink());
    for path in outside_etc.chain(["/etc".into(), "/proc".into()]) {
        rules.grant(path, READ)?;
    }
    readable
        .map(|folder| rules.grant(folder, READ))
        .transpose()?;
    for folder in removable {
        rules.grant(folder, READ | AccessFs::RemoveDir | AccessFs::RemoveFile)?;
    }
    // Root may have to look into the workload's folders, and to remove what it left there.
    privileges::keep_only(CapabilitySet::DAC_OVERRIDE | CapabilitySet::KILL)?;
    if let Some(ruleset) = rules.finish() {
        srt_sys::landlock::restrict_self(ruleset.as_fd()).context("confining the sidecar")?;
    }
    let refuse = fail_with(Errno::PERM);
    let mut filter = Filter::default();
    filter.add(FORBIDDEN, &[], refuse);
    // Before its ABI 3, Landlock lets a file that may be read be emptied as it is opened.
    let truncates = Test::any_bit(OFlags::TRUNC.bits());
    filter.add("open", &[(1, truncates)], refuse);
    filter.add("openat", &[(2, truncates)], refuse);
    for request in TERMINAL_INPUT {
        filter.add("ioctl", &[(1, Test::int(request))], refuse);
    }
    filter.compile().load()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_sidecar_reads_the_system_and_changes_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let emptying = OFlags::RDONLY | OFlags::TRUNC;
        let acts = || {
            [
                fs::read("/etc/passwd").is_ok(),
                fs::read(&file).is_ok(),
                fs::write(&file, "").is_ok(),
                rustix::fs::open(file.path(), emptying, 0.into()).err() != Some(Errno::PERM),
                std::process::Command::new("/bin/true").status().is_ok(),
            ]
        };
        assert_eq!(acts(), [true; 5]);
        let confined = std::thread::scope(|scope| {
            scope
                .spawn(|| sidecar(&[], None).map(|()| acts()))
                .join()
                .unwrap()
        });
        assert_eq!(confined.unwrap(), [true, false, false, false, false]);
    }
}
