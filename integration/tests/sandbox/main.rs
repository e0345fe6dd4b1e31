//! The `srt` command: its restrictions, its manners, and the hosts that it runs on.
#![cfg(target_os = "linux")]

mod busy_host;
mod command;
mod faults;
mod files;
mod hosts;
mod manual;
mod nested;
mod older_kernels;
mod own_programs;
mod restrictions;
mod terminal;
mod weaker;
