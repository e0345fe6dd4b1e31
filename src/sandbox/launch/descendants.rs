//! Ending every process of the workload.

use std::collections::HashSet;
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

/// For the killed `init` of a pid namespace. The kernel ends the rest only after init's last thread, which
/// may wait for a FUSE server. Says whether `/proc` showed init.
pub fn end_beneath(init: i32) -> bool {
    let (mut killed, own) = (HashSet::new(), numbers("self", "NSpid:").first().copied());
    loop {
        let (all, before) = (processes(), killed.len());
        let is_init =
            |process: &&Process| process.pid.as_raw() == init && Some(process.parent) == own;
        let Some(init) = all.iter().find(is_init) else {
            return false;
        };
        let (mut parents, mut known) = (HashSet::from([init.number]), 0);
        while std::mem::replace(&mut known, parents.len()) < parents.len() {
            for child in &all {
                if parents.contains(&child.parent)
                    && parents.insert(child.number)
                    && killed.insert(child.pid)
                {
                    let _ = kill(child.pid, Signal::SIGKILL);
                }
            }
        }
        if killed.len() == before {
            return true;
        }
    }
}

fn children() -> Vec<Pid> {
    let own = numbers("self", "NSpid:");
    let all = processes().into_iter();
    all.filter(|process| Some(&process.parent) == own.first())
        .map(|process| process.pid)
        .collect()
}

struct Process {
    /// By this process's own numbering, which is not that of `/proc` if that is an outer namespace's.
    pid: Pid,
    /// These two are by that of `/proc`.
    number: i32,
    parent: i32,
}

fn processes() -> Vec<Process> {
    let depth = numbers("self", "NSpid:").len();
    let describe = |name: String| {
        Some(Process {
            number: name.parse().ok()?,
            parent: *numbers(&name, "PPid:").first()?,
            pid: Pid::from_raw(*numbers(&name, "NSpid:").get(depth.checked_sub(1)?)?),
        })
    };
    let listed = fs::read_dir("/proc").into_iter().flatten().flatten();
    listed
        .filter_map(|entry| describe(entry.file_name().into_string().ok()?))
        .collect()
}

fn numbers(process: &str, key: &str) -> Vec<i32> {
    let status = fs::read(format!("/proc/{process}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let line = status
        .split('\n')
        .find_map(|line| line.strip_prefix(key))
        .unwrap_or_default();
    line.split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect()
}
