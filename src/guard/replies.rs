//! Ending a call, so that it takes effect once.
//!
//! Before Linux 5.19 a signal ends the caller's wait even after the guard has begun the call. The kernel
//! or the program then repeats it, and that gets the result which was lost.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard};

use rustix::io::{Errno, Result};
use srt_sys::seccomp::{Listener, Notification};

use crate::caller::Caller;
use crate::calls::Call;
use crate::parked::Wait;
use crate::request::Reply;

/// Past this many threads that never came back, all are forgotten.
const MAX_THREADS: usize = 1024;

/// The listener of one process tree.
pub struct Source {
    pub listener: Listener,
    /// The spawned command that the tree began with, or 0.
    pub command: u32,
    pub pool: crate::threads::Pool,
    /// Each thread's latest call, where a result can be lost.
    latest: Option<Mutex<HashMap<u32, Latest>>>,
}

struct Latest {
    id: u64,
    /// Its arguments and its paths.
    call: (String, Vec<Vec<u8>>),
    lost: Option<Reply>,
}

impl Source {
    pub fn new(listener: OwnedFd, command: u32) -> Self {
        Self {
            listener: Listener::new(listener),
            command,
            pool: Default::default(),
            latest: (!srt_sys::filter::waits_through_signals()).then(Mutex::default),
        }
    }

    pub fn can_lose_results(&self) -> bool {
        self.latest.is_some()
    }

    fn latest(&self) -> Option<MutexGuard<'_, HashMap<u32, Latest>>> {
        self.latest.as_ref().map(crate::lock)
    }

    /// Comes before a call is performed. Gives its result, if it has been performed already.
    pub fn begin(&self, notification: &Notification, caller: Caller, call: Call) -> Option<Reply> {
        let mut latest = self.latest()?;
        // A register that the call does not use may hold anything when the program repeats it.
        let arguments = format!("{call:?}");
        let paths = call
            .paths()
            .map(|path| caller.read_path(path).unwrap_or_default());
        let own = Latest {
            id: notification.id,
            call: (arguments, paths.collect()),
            lost: None,
        };
        let earlier = latest
            .remove(&notification.thread)
            .filter(|earlier| earlier.call == own.call);
        if latest.len() >= MAX_THREADS {
            latest.clear();
        }
        latest.insert(notification.thread, own);
        earlier?.lost
    }

    /// Ends the call, unless it has to wait.
    pub fn send(&self, id: u64, reply: Result<Reply>) -> Option<Wait> {
        let listener = &self.listener;
        let result = match reply {
            Ok(Reply::Value(value)) => Ok(value),
            Ok(
                Reply::File(ref file, options)
                | Reply::Emptied(ref file, options)
                | Reply::Made(ref file, options, _),
            ) => match listener.give(id, file.as_fd(), options) {
                Err(Errno::NOENT | Errno::SRCH) => return self.keep(id, reply.ok()?),
                // A file that the guard still had open for writing could not be run, so it is dropped here.
                given => reply.and_then(|reply| reply.complete(given)),
            },
            Ok(Reply::Resume) => {
                listener.resume(id);
                return None;
            }
            Ok(Reply::Later(wait)) => return Some(wait),
            Err(errno) => Err(errno),
        };
        match listener.answer(id, result) {
            true => None,
            false => self.keep(id, Reply::Value(result.ok()?)),
        }
    }

    fn keep(&self, id: u64, reply: Reply) -> Option<Wait> {
        self.latest()?
            .values_mut()
            .find(|latest| latest.id == id)?
            .lost = Some(reply);
        None
    }
}
