//! The `srt` command: its walls, its manners, and the hosts that it runs on.
#![cfg(target_os = "linux")]

mod busy_host;
mod command;
mod faults;
mod files;
mod hosts;
mod manual;
mod nested;
mod terminal;
mod walls;
mod weaker;
