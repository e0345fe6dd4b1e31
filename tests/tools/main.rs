//! Events, live updates, the tools for writing a policy, and the manual's examples. These run on
//! macOS too.

mod control;
mod events;
#[cfg(target_os = "linux")]
#[cfg(target_os = "linux")]
mod hints;
mod init;
mod learn;
#[cfg(target_os = "linux")]
mod limits;
mod manual;
mod policy;
