//! Loading seccomp filters, and answering their notifications. See seccomp_unotify(2).

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result};

use super::check;

fn set_filter(program: &[libc::sock_filter], flags: libc::c_ulong) -> Result<libc::c_long> {
    let len = program.len().try_into().map_err(|_| Errno::TOOBIG)?;
    let program = libc::sock_fprog {
        len,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel only reads `len` instructions from the slice.
    check(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    })
}

/// Adds a filter to this thread.
pub fn load(program: &[libc::sock_filter], flags: libc::c_ulong) -> Result<()> {
    set_filter(program, flags & !libc::SECCOMP_FILTER_FLAG_NEW_LISTENER).map(drop)
}

/// Adds a filter to this thread and returns the descriptor that its notifications go to.
pub fn load_with_listener(program: &[libc::sock_filter], flags: libc::c_ulong) -> Result<OwnedFd> {
    let fd = set_filter(program, flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
    let fd = RawFd::try_from(fd).map_err(|_| Errno::BADF)?;
    // SAFETY: with this flag the call returns a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Whether the kernel knows `flags`. It checks them before it finds that there is no program.
pub fn supports(flags: libc::c_ulong) -> bool {
    // SAFETY: a null program is refused with EFAULT, and nothing is loaded.
    let result = unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            0usize,
        )
    };
    check(result) == Err(Errno::FAULT)
}

/// Makes a call that only a seccomp listener answers: the kernel has no such `prctl` option.
pub fn call_listener(option: u32, data: &[u8]) -> Result<libc::c_long> {
    // SAFETY: the kernel refuses an unknown option. A listener only reads the slice.
    check(unsafe {
        libc::syscall(
            libc::SYS_prctl,
            option,
            data.as_ptr(),
            data.len(),
            0usize,
            0usize,
        )
    })
}

/// A call that is waiting for an answer.
#[derive(Clone, Copy, Debug)]
pub struct Notification {
    pub id: u64,
    /// The calling thread, as the reader's pid namespace numbers it.
    pub thread: u32,
    pub number: i32,
    pub args: [u64; 6],
}

/// The receiving end of a filter.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // Waking the other side on the same CPU is far cheaper. Linux before 6.6 cannot.
        // SAFETY: this request takes its flags by value.
        unsafe {
            libc::ioctl(
                fd.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        Self(fd)
    }

    /// # Safety
    /// `T` must be the type that `request` reads or writes.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<libc::c_int> {
        // SAFETY: the caller matched the type to the request.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }

    pub fn receive(&self) -> Result<Notification> {
        let data = libc::seccomp_data {
            nr: 0,
            arch: 0,
            instruction_pointer: 0,
            args: [0; 6],
        };
        let mut raw = libc::seccomp_notif {
            id: 0,
            pid: 0,
            flags: 0,
            data,
        };
        // SAFETY: this request fills a `seccomp_notif`. Its size is part of the request's number, so a
        // kernel with a larger one cannot overrun it.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut raw) }?;
        Ok(Notification {
            id: raw.id,
            thread: raw.pid,
            number: raw.data.nr,
            args: raw.data.args,
        })
    }

    /// Whether the caller still waits, so that what was read under its thread id was its own.
    pub fn is_waiting(&self, mut id: u64) -> bool {
        // SAFETY: this request reads a `u64`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.is_ok()
    }

    fn send(&self, id: u64, val: i64, error: i32, flags: u32) -> bool {
        let mut response = libc::seccomp_notif_resp {
            id,
            val,
            error,
            flags,
        };
        // SAFETY: this request reads a `seccomp_notif_resp`.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) }.is_ok()
    }

    /// Ends the call with `result`, and says whether the caller still waited.
    pub fn answer(&self, id: u64, result: Result<i64>) -> bool {
        match result {
            Ok(value) => self.send(id, value, 0, 0),
            Err(errno) => self.send(id, 0, -errno.raw_os_error(), 0),
        }
    }

    /// Lets the kernel run the call, with whatever its arguments point to by then.
    pub fn resume(&self, id: u64) {
        const CONTINUE: u32 = 1;
        self.send(id, 0, 0, CONTINUE);
    }

    /// Gives the caller a copy of `fd`, and returns its number there. The call is still to be answered.
    ///
    /// `SECCOMP_ADDFD_FLAG_SEND` would answer it too. But if this process is stopped or frozen just
    /// then, as by `pause`, many kernels withdraw the descriptor and let the call return 0.
    pub fn give(&self, id: u64, fd: BorrowedFd<'_>, options: AddFdOptions) -> Result<RawFd> {
        const SETFD: u32 = 1;
        let mut request = libc::seccomp_notif_addfd {
            id,
            flags: options.number.map_or(0, |_| SETFD),
            srcfd: fd.as_raw_fd().unsigned_abs(),
            newfd: options.number.unwrap_or(0),
            newfd_flags: if options.close_on_exec {
                libc::O_CLOEXEC.unsigned_abs()
            } else {
                0
            },
        };
        // SAFETY: this request reads a `seccomp_notif_addfd`.
        match unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) } {
            // The number lies above the caller's limit.
            Err(Errno::BADF) => Err(Errno::MFILE),
            other => other,
        }
    }
}

/// How a descriptor is put into the caller.
#[derive(Clone, Copy, Debug)]
pub struct AddFdOptions {
    pub close_on_exec: bool,
    /// Its number there. Without one it gets the lowest that is free.
    pub number: Option<u32>,
}

impl AddFdOptions {
    /// Under the lowest free number.
    pub fn new(close_on_exec: bool) -> Self {
        Self {
            close_on_exec,
            number: None,
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether this thread is under any filter.
pub fn is_filtered() -> bool {
    // SAFETY: this option takes no argument.
    unsafe { libc::prctl(libc::PR_GET_SECCOMP) != 0 }
}
