//! One call, from its notification to its answer.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use config_translator::policy::{Rule, Verdict};
use rustix::fs::{OFlags, fstat};
use rustix::io::{Errno, Result};
use srt_protocol::events::{AuditRecord, Operation};
use srt_sys::seccomp::{AddFdOptions, Listener, Notification};

use super::caller::Caller;
use super::calls::Call;
use super::domain::Domain;
use super::identity::{GUARDS_OWN, Identity};
use super::lookup::{Entry, same_file};
use super::order::Turn;
use super::parked::{self, Parked, Wait};
use super::procfs::{HANDLE, Status};

/// How a call ends, unless it fails.
pub enum Reply {
    Value(i64),
    /// It returns this file as a new descriptor.
    File(OwnedFd, AddFdOptions),
    /// The same, and the file is emptied once the caller is known to have room for it.
    Emptied(OwnedFd, AddFdOptions),
    /// The same for a new file, which is removed if the caller has no room.
    Made(OwnedFd, AddFdOptions, Entry),
    /// The kernel runs it. That is no decision: the caller can still change what its arguments
    /// point to, so Landlock must be able to refuse whatever they could become.
    Resume,
    Later(Wait),
}

impl Reply {
    /// Gives the call's result, now that its file has been `given` to the caller or not.
    pub fn complete(self, given: Result<i32>) -> Result<i64> {
        match (self, given) {
            (Self::Emptied(file, _), Ok(_)) => rustix::fs::ftruncate(file, 0)?,
            // The kernel would have found that out before it made the file.
            (Self::Made(file, _, entry), Err(Errno::MFILE)) => {
                let (named, own) = (entry.status()?, fstat(file)?);
                if named.is_some_and(|named| same_file(&named, &own)) && own.st_size == 0 {
                    rustix::fs::unlinkat(&entry.folder, &entry.name, rustix::fs::AtFlags::empty())?;
                }
            }
            _ => {}
        }
        given.map(i64::from)
    }
}

pub const DONE: Reply = Reply::Value(0);

use std::cell::Cell;
use std::path::PathBuf;

use srt_protocol::control::Question;
use srt_protocol::relay::Report;

use crate::Source;
use crate::parked::Asking;

pub struct Request<'a> {
    pub listener: &'a Listener,
    pub command: u32,
    pub id: u64,
    pub caller: Caller,
    pub domain: Arc<Domain>,
    pub(crate) state: Turn<'a>,
    status: Option<Status>,
    /// The paths that the owner has opened for this one call.
    pub approved: Vec<PathBuf>,
    pub may_ask: bool,
    /// The paths whose old state has been kept for this call.
    pub touched: Vec<PathBuf>,
    /// The guard itself has written one of those.
    pub has_written: bool,
    /// How many writing descriptors of the last of those it has put into the caller, beside its reply.
    pub given: u32,
    /// Set by a refusal that is the owner's to overturn.
    pub question: Cell<Option<Question>>,
    /// A refusal that a private copy may yet get round.
    pub unreported: Cell<Option<(PathBuf, Rule)>>,
    /// That is being tried.
    pub is_holding: bool,
    /// A refusal is not reported, since the call will be judged again.
    pub is_silent: bool,
    /// The path that was last judged lies at or in a protected name below the top.
    pub is_in_protected_name: bool,
    /// It has to be served afresh after the slow acts.
    pub is_behind: bool,
    /// Its act may follow once the state has been let go.
    may_defer: bool,
    pub has_remote_mounts: bool,
}

/// What has become of a call.
pub enum Outcome {
    Ended,
    Parked(Box<Parked>),
    /// Nothing, since it could race a slow act.
    Behind,
}

/// What the owner has said of one call.
#[derive(Clone, Default)]
pub struct Word {
    pub approved: Vec<PathBuf>,
    pub is_refused: bool,
}

impl<'a> Request<'a> {
    pub(crate) fn new(
        source: &'a Source,
        id: u64,
        caller: Caller,
        state: Turn<'a>,
    ) -> Result<Self> {
        Ok(Self {
            listener: &source.listener,
            command: source.command,
            id,
            caller,
            domain: state.nest.domain_of(caller, &state.procfs)?,
            state,
            status: None,
            approved: Vec::new(),
            may_ask: false,
            question: Cell::new(None),
            unreported: Cell::new(None),
            is_holding: false,
            is_silent: false,
            is_in_protected_name: false,
            is_behind: false,
            may_defer: false,
            has_remote_mounts: false,
            touched: Vec::new(),
            has_written: false,
            given: 0,
        })
    }

    /// `word` is what the owner has said of this call so far.
    pub(crate) fn serve(
        &mut self,
        source: &Arc<Source>,
        notification: Notification,
        word: &Word,
    ) -> Outcome {
        let (id, has_room) = (notification.id, self.state.parked.len() < parked::MAX);
        let Some(call) = Call::decode(notification.number, notification.args) else {
            source.listener.answer(id, Err(Errno::NOSYS));
            return Outcome::Ended;
        };
        // Such a file is one that git reads.
        if matches!(call, Call::Mediated(..)) && !self.state.acts.under_way.is_empty() {
            return Outcome::Behind;
        }
        if let Some(lost) = source.begin(&notification, self.caller, call) {
            source.send(id, Ok(lost));
            return Outcome::Ended;
        }
        (self.approved, self.may_ask) = (word.approved.clone(), has_room && !word.is_refused);
        self.may_defer = has_room && self.state.recording.is_none();
        let mut reply = self
            .perform(call)
            .or_else(|errno| self.perform_held(call, errno));
        if self.is_behind {
            return Outcome::Behind;
        }
        self.note_results(&reply);
        if let Some(question) = self.question.take().filter(|_| reply.is_err()) {
            let approved = std::mem::take(&mut self.approved);
            reply = self
                .ask_owner(question, notification, approved)
                .map(Reply::Later);
        }
        match source.send(id, reply) {
            Some(wait) if has_room => {
                return Outcome::Parked(Parked::new(Arc::clone(source), self, wait).into());
            }
            Some(_) => drop(source.send(id, Err(Errno::AGAIN))),
            None => {}
        }
        Outcome::Ended
    }

    pub fn may_defer(&self) -> bool {
        self.may_defer && !self.is_holding
    }

    /// Ends the call with an `act` on a file that the guard holds. Nothing that happens to the file's name
    /// bears on that, so other calls need not wait for it.
    pub fn finish_with(
        &self,
        act: impl FnOnce() -> Result<Reply> + Send + 'static,
    ) -> Result<Reply> {
        self.confirm()?;
        match self.may_defer() {
            true => Ok(Reply::Later(Wait::Act(Box::new(act)))),
            false => act(),
        }
    }

    fn ask_owner(
        &mut self,
        mut question: Question,
        notification: Notification,
        approved: Vec<PathBuf>,
    ) -> Result<Wait> {
        self.state.questions += 1;
        question.id = self.state.questions;
        let asking = Asking {
            id: question.id,
            path: question.target.clone().into(),
            notification,
            approved,
        };
        self.domain
            .events
            .send(&Report::Question(question), &[])
            .map_err(|_| Errno::ACCESS)?;
        Ok(Wait::Answer(asking))
    }

    fn perform(&mut self, call: Call) -> Result<Reply> {
        let identity = self.identity()?;
        self.state.identities.assume(&identity)?;
        match call {
            Call::Open { at, flags, mode } => self.open(at, flags, mode, 0),
            Call::OpenHow { at, how, size } => self.open_how(at, how, size),
            Call::MakeFolder { at, mode } => self.make_folder(at, mode),
            Call::MakeNode { at, mode, device } => self.make_node(at, mode, device),
            Call::Symlink { target, at } => self.symlink(target, at),
            Call::Link { from, to, flags } => self.link(from, to, flags),
            Call::Remove { at, flags } => self.remove(at, flags),
            Call::Rename { from, to, flags } => self.rename(from, to, flags),
            Call::Change(subject, attribute) => self.change(subject, attribute),
            Call::Mediated(name, arguments) => self.serve_mediated(name, arguments),
            Call::Exec(at) => Ok(self.note_exec(at)),
            Call::Socket {
                family,
                kind,
                protocol,
            } => self.socket(family, kind, protocol),
            Call::SocketPair { kind, into } => self.socket_pair(kind, into),
            Call::Connect {
                fd,
                address,
                length,
            } => self.connect(fd, address, length),
            Call::Bind {
                fd,
                address,
                length,
            } => self.bind(fd, address, length),
            Call::Listen { fd, backlog } => self.listen(fd, backlog),
            Call::LimitProcess(pid) => self.limit_process(pid),
            Call::SignalGroup(signal) => self.signal_group(signal),
            Call::SetForeground { fd, group } => self.set_foreground(fd, group),
            Call::Register { data, length } => self.register(data, length),
        }
    }

    fn identity(&mut self) -> Result<Identity> {
        let mut identity = match self.state.identities.without_status(self.caller) {
            Some(identity) => identity,
            None => Identity::of(self.status()?)?,
        };
        // Capabilities held in a user namespace of its own are worth nothing here.
        if identity.capabilities != 0 && self.state.calls.user_namespaces {
            let theirs = fstat(self.state.procfs.entry(self.caller, "ns/user", HANDLE)?)?;
            if theirs.st_ino != rustix::fs::stat("/proc/self/ns/user")?.st_ino {
                identity.capabilities = 0;
            }
        }
        Ok(identity)
    }

    /// Runs `look` able to list and search folders that are closed to the caller.
    pub fn inspecting<T>(&mut self, look: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let assumed = self.state.identities.assumed().ok_or(Errno::ACCESS)?;
        let mut raised = assumed.clone();
        raised.capabilities |= GUARDS_OWN.bits();
        self.state.identities.assume(&raised)?;
        let found = look(self);
        self.state.identities.assume(&assumed).and(found)
    }

    pub fn status(&mut self) -> Result<&Status> {
        match &mut self.status {
            Some(status) => Ok(status),
            empty => Ok(empty.insert(self.state.procfs.status(self.caller)?)),
        }
    }

    /// Comes before every act. All that was read under the caller's thread id was the caller's
    /// only if it still waits.
    pub fn confirm(&self) -> Result<()> {
        if !self.is_behind && self.listener.is_waiting(self.id) {
            Ok(())
        } else {
            Err(Errno::SRCH)
        }
    }

    /// The same for an act that makes a file.
    pub fn confirm_with_umask(&mut self) -> Result<()> {
        self.status()?;
        if let Some(status) = &self.status {
            self.state.identities.assume_umask(status)?;
        }
        self.confirm()
    }

    /// Ends a call by putting what `make` gives into the caller's memory.
    pub fn write_back(
        &self,
        address: u64,
        make: impl FnOnce(&Self) -> Result<Vec<u8>>,
    ) -> Result<Reply> {
        let memory =
            match self
                .state
                .procfs
                .entry(self.caller, "mem", OFlags::WRONLY | OFlags::CLOEXEC)
            {
                // An undumpable caller's is closed. Only among the sandbox's own processes is it harmless
                // that a thread id can pass to another.
                Err(_) if !self.state.calls.shares_namespaces => None,
                opened => Some(opened?),
            };
        self.confirm()?;
        let bytes = make(self)?;
        let written = match memory {
            Some(memory) => rustix::io::pwrite(memory, &bytes, address),
            None => srt_sys::process::write_memory(self.caller.thread, address, &bytes),
        };
        if written == Ok(bytes.len()) {
            Ok(DONE)
        } else {
            Err(Errno::FAULT)
        }
    }

    pub fn report(&self, operation: Operation, target: &Path, verdict: &Verdict) {
        self.domain
            .report(self.record_of(operation, target, verdict));
    }

    pub fn record_of(&self, operation: Operation, target: &Path, verdict: &Verdict) -> AuditRecord {
        let mut act = AuditRecord::new(operation, target.to_string_lossy().into_owned(), verdict);
        act.program = self.state.procfs.program(self.caller);
        act.command = self.command;
        act
    }
}
