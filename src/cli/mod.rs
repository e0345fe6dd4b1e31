//! The command lines of the two binaries.

mod proxy;
#[cfg(target_os = "linux")]
mod runc;
pub mod runtime;
pub mod srt;
