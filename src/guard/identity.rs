//! Taking on the caller's user, groups, capabilities and umask.

use std::cell::{Cell, RefCell};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::fs::Mode;
use rustix::io::{Errno, Result};
use rustix::process::{getgid, getuid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid,
};

use super::caller::Caller;
use super::procfs::Status;

/// What the guard has beyond its workload's capabilities: the first to read the arguments of a
/// caller that has made itself undumpable, the second to inspect a folder that is closed.
pub const GUARDS_OWN: CapabilitySet =
    CapabilitySet::SYS_PTRACE.union(CapabilitySet::DAC_READ_SEARCH);

/// What the kernel checks a call against, and records as an owner or a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The effective id, and the one for files.
    user: [u32; 2],
    group: [u32; 2],
    groups: Vec<u32>,
    pub capabilities: u64,
}

impl Identity {
    pub fn of(status: &Status) -> Result<Self> {
        let ids = |name| match status.numbers(name).collect::<Vec<_>>()[..] {
            [_, effective, _, files] => Ok([effective, files]),
            _ => Err(Errno::SRCH),
        };
        Ok(Self {
            user: ids("Uid")?,
            group: ids("Gid")?,
            groups: status.numbers("Groups").collect(),
            capabilities: status.bits("CapEff"),
        })
    }
}

thread_local! {
    /// Unknown after a change that failed halfway.
    static ASSUMED: RefCell<Option<Identity>> = const { RefCell::new(None) };
    static UMASK: Cell<Option<Mode>> = const { Cell::new(None) };
}

/// The guard's own identity, and the one that each of its threads assumes.
#[derive(Clone)]
pub struct Identities {
    own: Identity,
    permitted: CapabilitySet,
    /// Every caller has our user and groups, and cannot get others.
    has_one_user: bool,
}

impl Identities {
    pub fn own(starts_as_one_user: bool) -> Self {
        let permitted = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted);
        let groups = rustix::process::getgroups().unwrap_or_default();
        let own = Identity {
            user: [rustix::process::geteuid().as_raw(); 2],
            group: [rustix::process::getegid().as_raw(); 2],
            groups: groups.iter().map(|group| group.as_raw()).collect(),
            capabilities: permitted.bits(),
        };
        ASSUMED.set(Some(own.clone()));
        let has_one_user = starts_as_one_user
            && !permitted.intersects(CapabilitySet::SETUID | CapabilitySet::SETGID)
            && (getuid().as_raw(), getgid().as_raw()) == (own.user[0], own.group[0]);
        Self {
            own,
            permitted,
            has_one_user,
        }
    }

    /// Whether callers can differ at all. With no capability there is only one user to be.
    pub fn vary(&self) -> bool {
        !self.permitted.difference(GUARDS_OWN).is_empty()
    }

    /// The caller's identity, if it can be had without its status in `/proc`, which is slow to read.
    pub fn without_status(&self, caller: Caller) -> Option<Identity> {
        let capabilities = match self.vary() {
            false => 0,
            true if self.has_one_user => capabilities(Some(caller.thread)).ok()?.effective.bits(),
            true => return None,
        };
        Some(Identity {
            capabilities,
            ..self.own.clone()
        })
    }

    pub fn assumed(&self) -> Option<Identity> {
        ASSUMED.with_borrow(Clone::clone)
    }

    /// Tells a new thread what the one that started it had assumed.
    pub fn inherit(&self, assumed: Option<Identity>) {
        ASSUMED.set(assumed);
    }

    pub fn restore(&self) {
        // If it fails, so does the next `assume`, and with it the call.
        let _ = self.assume(&self.own.clone());
    }

    /// The guard keeps CAP_SYS_PTRACE, without which it could not read the next argument. It
    /// gives no access to a file.
    pub fn assume(&self, wanted: &Identity) -> Result<()> {
        let mut wanted = wanted.clone();
        wanted.capabilities =
            (wanted.capabilities | CapabilitySet::SYS_PTRACE.bits()) & self.permitted.bits();
        if ASSUMED.with_borrow(|assumed| assumed.as_ref() == Some(&wanted)) {
            return Ok(());
        }
        let assumed = ASSUMED.take();
        let effective = |effective| {
            let sets = CapabilitySets {
                effective,
                permitted: self.permitted,
                inheritable: CapabilitySet::empty(),
            };
            set_capabilities(None, sets)
        };
        let same_ids =
            |assumed: &Identity| (assumed.user, assumed.group) == (wanted.user, wanted.group);
        let same_groups = assumed
            .as_ref()
            .is_some_and(|assumed| assumed.groups == wanted.groups);
        if !same_groups || !assumed.as_ref().is_some_and(same_ids) {
            let (same_user, same_group) = (Uid::from_raw(u32::MAX), Gid::from_raw(u32::MAX));
            effective(self.permitted)?;
            if !same_groups {
                let groups: Vec<_> = wanted
                    .groups
                    .iter()
                    .copied()
                    .map(rustix::fs::Gid::from_raw)
                    .collect();
                set_thread_groups(&groups).map_err(|_| Errno::ACCESS)?;
            }
            // The real and saved ids stay, so the permitted capabilities do, and no other user
            // gains the right to signal the guard.
            set_thread_res_gid(None, rustix::fs::Gid::from_raw(wanted.group[0]), None)
                .map_err(|_| Errno::ACCESS)?;
            set_thread_res_uid(None, rustix::fs::Uid::from_raw(wanted.user[0]), None)
                .map_err(|_| Errno::ACCESS)?;
            effective(self.permitted)?;
            setfsgid(wanted.group[1].into());
            setfsuid(wanted.user[1].into());
            // These two report failure only by what the next call returns.
            if (setfsuid(same_user).as_raw(), setfsgid(same_group).as_raw())
                != (wanted.user[1], wanted.group[1])
            {
                return Err(Errno::ACCESS);
            }
        }
        effective(CapabilitySet::from_bits_retain(wanted.capabilities))?;
        ASSUMED.set(Some(wanted));
        Ok(())
    }

    pub fn assume_umask(&self, status: &Status) -> Result<()> {
        let bits = u32::from_str_radix(status.field("Umask"), 8).map_err(|_| Errno::SRCH)?;
        let mask = Mode::from_raw_mode(bits);
        if UMASK.replace(Some(mask)) != Some(mask) {
            rustix::process::umask(mask);
        }
        Ok(())
    }
}
