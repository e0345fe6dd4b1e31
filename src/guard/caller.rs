//! The thread that made a call, and the arguments in its memory.

use rustix::io::{Errno, Result};
use rustix::process::Pid;
use srt_sys::process::read_memory;

pub const PATH_MAX: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub thread: Pid,
    /// The thread's number in `/proc`.
    pub number: u32,
}

impl Caller {
    pub fn read(self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let whole = length == 0 || read_memory(self.thread, address, &mut bytes)? == length;
        if whole { Ok(bytes) } else { Err(Errno::FAULT) }
    }

    /// A string of less than [`PATH_MAX`] bytes. Most are short, and a second page costs as much
    /// as the first.
    pub fn read_path(self, address: u64) -> Result<Vec<u8>> {
        for length in [256, PATH_MAX] {
            let mut bytes = vec![0; length];
            let count = read_memory(self.thread, address, &mut bytes)?;
            if let Some(end) = memchr::memchr(0, &bytes[..count]) {
                bytes.truncate(end);
                return Ok(bytes);
            }
            if count < length {
                return Err(Errno::FAULT);
            }
        }
        Err(Errno::NAMETOOLONG)
    }
}
