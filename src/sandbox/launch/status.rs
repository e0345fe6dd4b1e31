//! Exit statuses, as a shell and `timeout` give them.

use rustix::process::WaitStatus;

pub use crate::options::FAILURE;

/// `resources.timeout` has passed.
pub const TIMED_OUT: u8 = 124;
pub const NOT_RUNNABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;
pub const KILLED: u8 = of_signal(libc::SIGKILL);

pub const fn of_signal(signal: i32) -> u8 {
    128 | signal.to_le_bytes()[0]
}

/// For a start that has failed.
pub fn of_failure(error: &anyhow::Error) -> u8 {
    use srt_sys::link::Cause;
    match Cause::of(error) {
        Cause::NotFound => NOT_FOUND,
        Cause::NotRunnable => NOT_RUNNABLE,
        Cause::NoNamespaces | Cause::Other => FAILURE,
    }
}

/// For a process that has ended.
pub fn of(ended: WaitStatus) -> u8 {
    let code = ended.exit_status().and_then(|code| code.try_into().ok());
    code.or(ended.terminating_signal().map(of_signal))
        .unwrap_or(FAILURE)
}
