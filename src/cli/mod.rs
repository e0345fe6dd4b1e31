//! The command lines of the two binaries.

mod agent;
mod proxy;
#[cfg(target_os = "linux")]
mod runc;
pub mod runtime;
pub mod srt;
mod template;
