//! Relaying a container's terminal to the caller's, for a command that stays in the foreground.

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, OutputModes, Termios};
use srt_sys::poll::is_ready;

/// The master of a process's terminal.
#[derive(Debug)]
pub struct Terminal(File);

impl Terminal {
    pub fn receive(socket: &UnixStream) -> Result<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0; 64])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let master = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        let terminal = Self(master.context("the process sent no terminal")?.into());
        if termios::tcgetwinsize(&terminal.0).is_ok_and(|size| size.ws_row == 0) {
            terminal.resize();
        }
        if !termios::isatty(stdout()) {
            let mut modes = termios::tcgetattr(&terminal.0)?;
            modes.output_modes.remove(OutputModes::ONLCR);
            termios::tcsetattr(&terminal.0, OptionalActions::Now, &modes)?;
        }
        Ok(terminal)
    }

    pub fn resize(&self) {
        let size = termios::tcgetwinsize(stdin()).or_else(|_| termios::tcgetwinsize(stdout()));
        let _ = size.and_then(|size| termios::tcsetwinsize(&self.0, size));
    }

    /// Passes our input on, key by key.
    pub fn feed(&self) -> Result<Raw> {
        let before = termios::tcgetattr(stdin()).ok();
        if let Some(mut modes) = before.clone() {
            modes.make_raw();
            termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?;
        }
        let mut master = self.0.try_clone()?;
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = retry_on_intr(|| rustix::io::read(stdin(), &mut buffer)) {
                let _ = master.write_all(&buffer[..count]);
            }
        });
        Ok(Raw(before))
    }

    /// Passes some output on, and says whether more can come.
    pub fn show(&self) -> bool {
        let mut buffer = [0; 16 * 1024];
        let Ok(count @ 1..) = rustix::io::read(&self.0, &mut buffer) else {
            return false;
        };
        let mut output = std::io::stdout().lock();
        let _ = output
            .write_all(&buffer[..count])
            .and_then(|()| output.flush());
        true
    }

    /// Passes on what is left. A process in the background could add to it for ever.
    pub fn drain(&self) {
        let _ = (0..256).all(|_| is_ready(self) && self.show());
    }
}

impl AsFd for Terminal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Gives our terminal its modes back.
pub struct Raw(Option<Termios>);

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = self
            .0
            .as_ref()
            .map(|modes| termios::tcsetattr(stdin(), OptionalActions::Drain, modes));
    }
}
