//! Every `unsafe` block of the project, behind safe functions, and the other thin wrappers of the
//! kernel that several parts share.

#![allow(unsafe_code)]

pub mod announce;
pub mod blocking;
#[cfg_attr(target_os = "macos", path = "no_channel.rs")]
pub mod channel;
#[cfg(target_os = "linux")]
pub mod filter;
#[cfg(target_os = "linux")]
pub mod identity;
pub mod inherit;
#[cfg(target_os = "linux")]
pub mod link;
pub mod random;

#[cfg(target_os = "linux")]
pub mod bpf;
#[cfg(target_os = "linux")]
pub mod copy;
pub mod descriptor;
#[cfg(target_os = "linux")]
pub mod landlock;
#[cfg(target_os = "linux")]
pub mod mark;
#[cfg(target_os = "linux")]
pub mod mount;
#[cfg(target_os = "linux")]
pub mod net;
pub mod poll;
#[cfg(target_os = "linux")]
pub mod process;
#[cfg(target_os = "linux")]
pub mod procfs;
#[cfg(target_os = "linux")]
pub mod seccomp;
#[cfg(target_os = "linux")]
pub mod signal;

/// Turns a C return value into a result, reading `errno` if it is negative.
fn check<T: Default + PartialOrd>(value: T) -> rustix::io::Result<T> {
    if value >= T::default() {
        return Ok(value);
    }
    let error = std::io::Error::last_os_error();
    Err(rustix::io::Errno::from_io_error(&error).unwrap_or(rustix::io::Errno::IO))
}
