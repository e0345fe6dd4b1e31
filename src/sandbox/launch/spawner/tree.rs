//! Finding all that a command has started, daemons too, by the mark that none of it can shed.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags, openat};
use srt_sys::mark::Mark;

/// A process in the kernel's hands, as on a dead mount, takes its signal when it gets out.
const MAX_ROUNDS: usize = 400;
const EMPTY_ROUNDS: usize = 16;

/// Sends `signal` to each process of `command`, and says how many there are. It goes through the
/// process's folder, since our pid namespace is not the one that `/proc` shows.
pub fn signal(command: u64, signal: i32) -> usize {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes =
        entries.filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    let processes = processes.filter_map(|entry| File::open(entry.path()).ok());
    let own = processes.filter(|process| {
        Mark::of(process).is_ok_and(|mark| mark.command == command) && !has_ended(process)
    });
    own.filter(|process| srt_sys::signal::send(process.as_fd(), signal).is_ok())
        .count()
}

/// Until several passes in a row find none, since one may fork and end as it is looked at.
pub fn kill(command: u64) {
    let mut empty = 0;
    for _ in 0..MAX_ROUNDS {
        empty = if signal(command, libc::SIGKILL) > 0 {
            0
        } else {
            empty + 1
        };
        match empty {
            0 => std::thread::sleep(std::time::Duration::from_millis(1)),
            EMPTY_ROUNDS => return,
            _ => {}
        }
    }
}

/// A process whose first thread has ended looks like a zombie while the others run.
fn has_ended(process: &File) -> bool {
    let mut status = Vec::new();
    let read = openat(process, "status", OFlags::CLOEXEC, Mode::empty())
        .map(|file| File::from(file).read_to_end(&mut status));
    let status = String::from_utf8_lossy(&status);
    !matches!(read, Ok(Ok(_)))
        || (status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n"))
}
