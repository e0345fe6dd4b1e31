//! Only a guard has a channel, and only Linux has a guard. Elsewhere none can exist.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

#[derive(Debug)]
pub enum Channel {}

impl Channel {
    pub fn send<T>(&self, _: &T, _: &[BorrowedFd<'_>]) -> io::Result<()> {
        match *self {}
    }

    pub fn receive<T>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        match *self {}
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}
