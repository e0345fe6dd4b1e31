//! The sandbox itself: its run options, its logs, and the back ends that enforce it.

#[cfg(target_os = "linux")]
pub mod cgroup;
pub mod control;
#[cfg(target_os = "linux")]
pub mod launch;
pub mod logs;
#[cfg(any(target_os = "macos", test))]
pub mod macos;
pub mod options;
