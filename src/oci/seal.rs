//! Keeping the runtime's binary out of a container's reach (CVE-2019-5736).
//!
//! An image can name `/proc/self/exe` as its program, and so run our binary inside, where its other
//! processes can open the file. So we first become a copy that nobody can write.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use rustix::fs::{self, MemfdFlags, SealFlags, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, OpenTreeFlags, open_tree};

const SEALS: SealFlags = SealFlags::SEAL
    .union(SealFlags::SHRINK)
    .union(SealFlags::GROW)
    .union(SealFlags::WRITE);

/// Returns if the running binary is sealed. Otherwise it starts this command again from one that is.
pub fn ensure() -> Result<()> {
    let binary = File::open("/proc/self/exe").context("opening the runtime's binary")?;
    let read_only = fs::fstatvfs(&binary)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY);
    if read_only || fs::fcntl_get_seals(&binary).is_ok_and(|seals| seals.contains(SEALS)) {
        return Ok(());
    }
    let sealed = mount(&binary)
        .or_else(|_| copy(binary))
        .context("sealing the runtime's binary")?;
    let text = |word: OsString| CString::new(word.into_vec());
    let arguments: Vec<_> = std::env::args_os().map(text).collect::<Result<_, _>>()?;
    let variables = std::env::vars_os().map(|(name, value)| text([name, value].join("=".as_ref())));
    let variables: Vec<_> = variables.collect::<Result<_, _>>()?;
    let Err(errno) = nix::unistd::fexecve(sealed.as_raw_fd(), &arguments, &variables);
    Err(errno).context("running the sealed binary")
}

/// A read-only mount that is in no namespace, so that nobody can make it writable again.
fn mount(binary: &File) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = open_tree(binary, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?;
    srt_sys::mount::restrict(mount.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY, false)?;
    Ok(mount)
}

/// The slower way, for a caller that may not mount.
fn copy(mut binary: File) -> Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut copy = File::from(
        match fs::memfd_create("srt-runtime", flags | MemfdFlags::EXEC) {
            Err(Errno::INVAL) => fs::memfd_create("srt-runtime", flags)?,
            result => result?,
        },
    );
    std::io::copy(&mut binary, &mut copy)?;
    fs::fcntl_add_seals(&copy, SEALS)?;
    Ok(copy.into())
}
