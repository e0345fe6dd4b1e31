//! `srt --agent` with the real agents, and the ssh agent with the real ssh.
#![cfg(target_os = "linux")]

mod model;
mod profiles;
mod sessions;
mod ssh;
