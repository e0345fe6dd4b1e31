//! What ties a container's process to the command that made it: terminal, descriptors and signals.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{self, Pid, WaitOptions};
use srt_sandbox::launch::status;
use srt_sys::identity::Process;

use super::console::Terminal;

/// What the caller asked for.
#[derive(Clone, Copy, Debug)]
pub struct AttachOptions<'a> {
    pub pidfd_socket: Option<&'a Path>,
    pub console_socket: Option<&'a Path>,
    pub pid_file: Option<&'a Path>,
    pub preserve_fds: u16,
    /// The command returns while the process runs on.
    pub detach: bool,
}

#[derive(Debug)]
pub struct Attachment {
    /// Where the process sends its terminal's master.
    console: Option<OwnedFd>,
    pub preserved: Vec<OwnedFd>,
    pid_file: Option<PathBuf>,
    pidfd_socket: Option<UnixStream>,
    /// Our end of `console`, when we are the ones who relay the terminal.
    own_console: Option<UnixStream>,
    signals: Option<SignalFd>,
}

impl Attachment {
    pub fn new(attach: &AttachOptions<'_>, terminal: bool) -> Result<Self> {
        let adopt = |number| {
            srt_sys::descriptor::adopt(number)
                .with_context(|| format!("--preserve-fds: descriptor {number}"))
        };
        let preserved = (3..3 + i32::from(attach.preserve_fds))
            .map(adopt)
            .collect::<Result<_>>()?;
        let (console, own_console) = match (attach.console_socket, terminal, attach.detach) {
            (None, false, _) => (None, None),
            (None, true, false) => UnixStream::pair().map(|(far, near)| (Some(far), Some(near)))?,
            (Some(path), true, true) => (
                Some(
                    connect(path)
                        .with_context(|| format!("--console-socket {}", path.display()))?,
                ),
                None,
            ),
            (None, true, true) => {
                bail!("a detached process with a terminal needs --console-socket")
            }
            (Some(_), ..) => {
                bail!("--console-socket is only for a detached process with a terminal")
            }
        };
        // An ignored SIGCHLD is inherited, and would have the kernel reap our children.
        srt_sys::signal::reset(Signal::SIGCHLD);
        Ok(Self {
            console: console.map(OwnedFd::from),
            preserved,
            pid_file: attach.pid_file.map(std::path::absolute).transpose()?,
            own_console,
            signals: None,
            pidfd_socket: attach
                .pidfd_socket
                .map(connect)
                .transpose()
                .context("--pidfd-socket")?,
        })
    }

    /// A copy of `console` for libcontainer, which closes it.
    pub fn lend_console(&self) -> Result<Option<OwnedFd>> {
        Ok(self.console.as_ref().map(OwnedFd::try_clone).transpose()?)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.console.iter().chain(&self.preserved).map(AsFd::as_fd)
    }

    /// `kind` is runc's word for the process: `standard` for a container's first, and else `setns`.
    pub fn announce(&self, pid: Pid, kind: &str) -> Result<()> {
        if let Some(socket) = &self.pidfd_socket {
            let pidfd = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
            send_with(socket, kind.as_bytes(), pidfd.as_fd()).context("--pidfd-socket")?;
        }
        let Some(file) = &self.pid_file else {
            return Ok(());
        };
        let draft = file.with_file_name(format!(".{}.pid", std::process::id()));
        let written = File::create_new(&draft)
            .and_then(|mut draft| write!(draft, "{}", pid.as_raw_nonzero()));
        written
            .and_then(|()| std::fs::rename(&draft, file))
            .with_context(|| {
                let _ = std::fs::remove_file(&draft);
                format!("--pid-file {}", file.display())
            })
    }

    /// From now on signals are kept for the process, which [`Self::follow`] passes them to.
    pub fn hold_signals(&mut self) -> Result<()> {
        SigSet::all().thread_block()?;
        self.signals = Some(SignalFd::with_flags(
            &SigSet::all(),
            SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
        )?);
        Ok(())
    }

    /// Takes the terminal that the process has made, if it is ours to relay.
    pub fn take_terminal(&mut self) -> Result<Option<Terminal>> {
        self.console = None;
        self.own_console
            .take()
            .map(|socket| Terminal::receive(&socket))
            .transpose()
    }

    /// Stays with our child `pid` to its end, and gives its status as a shell would.
    pub fn follow(&mut self, pid: Pid, mut terminal: Option<Terminal>) -> Result<u8> {
        self.preserved.clear();
        let signals = self.signals.as_ref().context("signals are not held")?;
        let child = Process::open(pid.as_raw_nonzero().get())?.context("the process is gone")?;
        let _raw = terminal.as_ref().map(Terminal::feed).transpose()?;
        loop {
            // Any child: a pid namespace cannot end while one of its processes is not reaped.
            while let Ok(Some((ended, status))) = process::wait(WaitOptions::NOHANG) {
                if ended == pid {
                    terminal.iter().for_each(Terminal::drain);
                    return Ok(status::of(status));
                }
            }
            let sources = [signals.as_fd()]
                .into_iter()
                .chain(terminal.iter().map(AsFd::as_fd));
            let has_output = srt_sys::poll::wait(sources, None)?
                .get(1)
                .is_some_and(|master| !master.is_empty());
            if has_output && terminal.as_ref().is_some_and(|terminal| !terminal.show()) {
                // Kept open, since closing the master would hang the process up.
                std::mem::forget(terminal.take());
            }
            while let Some(signal) = signals.read_signal()? {
                match (i32::try_from(signal.ssi_signo)?, &terminal) {
                    (libc::SIGCHLD | libc::SIGPIPE, _) => {}
                    (libc::SIGWINCH, Some(terminal)) => terminal.resize(),
                    (signal, _) => child.signal(signal)?,
                }
            }
        }
    }
}

/// Connects through a descriptor, since an engine's path can be too long for an address.
pub fn connect(path: &Path) -> Result<UnixStream> {
    let socket = rustix::fs::open(
        path,
        rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC,
        rustix::fs::Mode::empty(),
    )?;
    Ok(UnixStream::connect(format!(
        "/proc/self/fd/{}",
        socket.as_raw_fd()
    ))?)
}

pub fn send_with(socket: &UnixStream, bytes: &[u8], fd: BorrowedFd<'_>) -> Result<()> {
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
    let parts = [std::io::IoSlice::new(bytes)];
    sendmsg::<()>(
        socket.as_raw_fd(),
        &parts,
        &[ControlMessage::ScmRights(&[fd.as_raw_fd()])],
        MsgFlags::MSG_NOSIGNAL,
        None,
    )?;
    Ok(())
}
