//! File rules at access time, git, and Unix sockets.
#![cfg(target_os = "linux")]

mod fidelity;
mod git;
mod links;
mod names;
mod races;
mod sockets;
