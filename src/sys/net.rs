//! Interface set-up, and socket calls whose address is a workload's own bytes.

use std::ffi::CStr;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};

use super::check;

/// `struct ifreq`: a name, and a union that each request reads in its own way.
#[repr(C, align(8))]
struct InterfaceRequest {
    name: [u8; 16],
    value: [u8; 24],
}

fn configure(
    socket: BorrowedFd<'_>,
    request: libc::Ioctl,
    name: &CStr,
    value: &[u8],
) -> Result<()> {
    let mut argument = InterfaceRequest {
        name: [0; 16],
        value: [0; 24],
    };
    argument.name[..name.count_bytes()].copy_from_slice(name.to_bytes());
    argument.value[..value.len()].copy_from_slice(value);
    // SAFETY: both requests used here read one `ifreq` with no pointer in it.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const argument) }).map(drop)
}

/// Brings up the loopback interface of `socket`'s namespace, with `alias` as a second address.
pub fn raise_loopback(socket: BorrowedFd<'_>, alias: Ipv4Addr) -> Result<()> {
    const UP: u16 = 1;
    const INET: [u8; 2] = 2u16.to_ne_bytes();
    configure(socket, libc::SIOCSIFFLAGS, c"lo", &UP.to_ne_bytes())?;
    let address = [&INET[..], &[0, 0], &alias.octets()].concat();
    configure(socket, libc::SIOCSIFADDR, c"lo:1", &address)
}

type AddressCall =
    unsafe extern "C" fn(libc::c_int, *const libc::sockaddr, libc::socklen_t) -> libc::c_int;

fn with_address(call: AddressCall, socket: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    let length = address.len().try_into().map_err(|_| Errno::INVAL)?;
    // SAFETY: the kernel copies `length` bytes from the slice and validates them itself.
    check(unsafe { call(socket.as_raw_fd(), address.as_ptr().cast(), length) }).map(drop)
}

pub fn connect(socket: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    with_address(libc::connect, socket, address)
}

pub fn bind(socket: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    with_address(libc::bind, socket, address)
}

/// A number that identifies the network namespace that `socket` was made in.
pub fn namespace_cookie(socket: BorrowedFd<'_>) -> Result<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let mut cookie = 0u64;
    let mut length: libc::socklen_t = 8;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `cookie`.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut length,
        )
    })?;
    Ok(cookie)
}

/// The process that made the other end of a Unix socket. One outside our pid namespace has no id.
pub fn peer_pid(socket: BorrowedFd<'_>) -> Result<rustix::process::Pid> {
    let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials);
    peer.ok()
        .and_then(|peer| rustix::process::Pid::from_raw(peer.pid()))
        .ok_or(rustix::io::Errno::SRCH)
}
