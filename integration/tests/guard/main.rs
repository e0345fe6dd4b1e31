//! File rules at access time, git, and Unix sockets.
#![cfg(target_os = "linux")]

mod fidelity;
mod folder_verdicts;
mod git;
mod git_config;
mod git_references;
mod links;
mod names;
mod races;
mod slow_calls;
mod sockets;
mod threads;
mod verdicts;
