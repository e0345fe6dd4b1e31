//! One thread's way through a call.

use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use srt_sys::seccomp::Notification;

use crate::calls::Call;
use crate::files::{HostFolders, Plain};
use crate::identity::Identities;
use crate::procfs::Procfs;
use crate::request::{Outcome, Request, Word};
use crate::threads::Shared;
use crate::{Source, State};

/// The filesystems on which a call waits for another program or machine, by how their names start.
const REMOTE: [&str; 9] = [
    "fuse", "nfs", "cifs", "smb", "9p", "virtiofs", "ceph", "afs", "lustre",
];

/// What a thread uses without holding the guard's state.
pub struct Worker {
    pub procfs: Procfs,
    pub identities: Identities,
    pub host_folders: HostFolders,
    /// The device of the temporary space.
    pub scratch: Option<u64>,
    /// Otherwise each change has to be recorded or reported in order.
    has_plain_calls: bool,
    pub may_use_threads: bool,
    pub has_remote_mounts: bool,
}

impl Worker {
    pub fn new(state: &State) -> std::io::Result<Self> {
        let has_plain_calls = state.recording.is_none()
            && state.audited.is_none()
            && !(state.identities.vary() && state.calls.user_namespaces);
        // In an outer `/proc` the threads could not be told from the workload's.
        let may_use_threads =
            has_plain_calls && state.calls.may_use_threads && !state.procfs.foreign;
        let has_remote_mounts = || {
            let mounts = std::fs::read("/proc/self/mounts").unwrap_or_default();
            let mounts = String::from_utf8_lossy(&mounts);
            let mut kinds = mounts.lines().filter_map(|line| line.split(' ').nth(2));
            kinds
                .any(|kind| kind != "fusectl" && REMOTE.iter().any(|start| kind.starts_with(start)))
        };
        Ok(Self {
            procfs: state.procfs.try_clone()?,
            identities: state.identities.clone(),
            host_folders: HostFolders::default(),
            scratch: state.files.scratch,
            has_plain_calls,
            may_use_threads,
            has_remote_mounts: may_use_threads && has_remote_mounts(),
        })
    }

    /// The same for another thread.
    pub fn try_clone(&self) -> std::io::Result<Self> {
        Ok(Self {
            procfs: self.procfs.try_clone()?,
            identities: self.identities.clone(),
            host_folders: HostFolders::default(),
            ..*self
        })
    }

    pub fn serve(&self, shared: &Shared, source: &Arc<Source>, notification: Notification) {
        let call = Call::decode(notification.number, notification.args);
        if let Some(call) = call.filter(|_| self.has_plain_calls && !source.can_lose_results()) {
            if let Some(reply) = Plain::serve(&shared.order, source, &notification, call, self) {
                source.send(notification.id, reply);
                return;
            }
            if self.has_remote_mounts {
                self.sound(notification.thread, call);
            }
        }
        let word = &Word::default();
        Self::serve_alone(shared, source, notification, word, self.has_remote_mounts);
    }

    /// `word` is what the owner has said of the call so far.
    pub fn serve_alone(
        shared: &Shared,
        source: &Arc<Source>,
        notification: Notification,
        word: &Word,
        has_remote_mounts: bool,
    ) {
        while !Self::try_alone(shared, source, notification, word, has_remote_mounts) {}
    }

    /// Asks the filesystems of a call's files about them, so that one which does not answer holds up
    /// only this thread.
    fn sound(&self, thread: u32, call: Call) -> Option<()> {
        let caller = self.procfs.caller(thread).ok()?;
        let flags = AtFlags::STATX_FORCE_SYNC | AtFlags::EMPTY_PATH;
        for at in call.files() {
            let text = caller.read_path(at.path).unwrap_or_default();
            let start = (!text.starts_with(b"/")).then(|| self.procfs.start(caller, at.fd));
            let _ = match start.transpose().ok()? {
                Some(start) => statx(start, text, flags, StatxFlags::MODE),
                None => statx(CWD, text, flags, StatxFlags::MODE),
            };
        }
        Some(())
    }

    /// Says whether the call was served. If not, it could have raced a slow act, and one has ended.
    fn try_alone(
        shared: &Shared,
        source: &Arc<Source>,
        notification: Notification,
        word: &Word,
        has_remote_mounts: bool,
    ) -> bool {
        let (id, state) = (notification.id, shared.order.alone());
        let (newest, caller) = (state.nest.newest, state.procfs.caller(notification.thread));
        let request = caller.and_then(|caller| Request::new(source, id, caller, state));
        let Ok(mut request) = request.map_err(|errno| source.listener.answer(id, Err(errno)))
        else {
            return true;
        };
        request.has_remote_mounts = has_remote_mounts;
        let outcome = request.serve(source, notification, word);
        let (mut state, has_written) = (request.state, request.has_written);
        let mut has_news = state.nest.newest != newest;
        match outcome {
            Outcome::Behind => {
                state.await_an_act();
                return false;
            }
            Outcome::Ended => {}
            Outcome::Parked(parked) if parked.is_act() => {
                // It may have put a copy in the place of a file that is linked from outside.
                state.end(has_written);
                if let Some(parked) = parked.act() {
                    shared.order.state().parked.push(parked);
                    has_news = true;
                }
            }
            Outcome::Parked(parked) => {
                state.parked.push(*parked);
                has_news = true;
            }
        }
        if has_news && shared.has_threads() {
            shared.nudge();
        }
        true
    }
}
