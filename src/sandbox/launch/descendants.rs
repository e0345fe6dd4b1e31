//! Ending every process of the workload.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{WaitOptions, getpid, wait};

const EVERY_CHILD: WaitOptions = WaitOptions::from_bits_retain(libc::__WALL.unsigned_abs());

/// For the first process of a pid namespace.
pub fn end_namespace() {
    if getpid().is_init() {
        let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
        while wait(EVERY_CHILD).is_ok() {}
    }
}

/// For a subreaper, which inherits the children of each child that it kills.
pub fn end_all() {
    while wait(EVERY_CHILD | WaitOptions::NOHANG).err() != Some(Errno::CHILD) {
        let children = children();
        for &child in &children {
            let _ = kill(child, Signal::SIGKILL);
        }
        match children.first() {
            Some(_) => drop(wait(EVERY_CHILD)),
            None if fs::metadata("/proc/self").is_ok() => std::thread::yield_now(),
            None => return,
        }
    }
}

/// By this process's own numbering, which is not that of `/proc` if that is an outer namespace's.
fn children() -> Vec<Pid> {
    let numbers = |process: &str, key: &str| -> Vec<i32> {
        let status = fs::read(format!("/proc/{process}/status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let line = status
            .split('\n')
            .find_map(|line| line.strip_prefix(key))
            .unwrap_or_default();
        line.split_whitespace()
            .filter_map(|word| word.parse().ok())
            .collect()
    };
    let own = numbers("self", "NSpid:");
    let listed = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = listed
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.parse::<u32>().is_ok());
    let ours = processes.filter(|process| {
        own.first()
            .is_some_and(|own| numbers(process, "PPid:") == [*own])
    });
    ours.filter_map(|process| numbers(&process, "NSpid:").get(own.len() - 1).copied())
        .map(Pid::from_raw)
        .collect()
}
