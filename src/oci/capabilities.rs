//! The capabilities that a container's process asks for, and those that it gets.

use anyhow::{Context, Result};
use libcontainer::capabilities::CapabilityExt;
use oci_spec::runtime::{Capabilities, Linux, LinuxCapabilities, LinuxNamespaceType, Process};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use srt_sandbox::launch::privileges::bits;

/// The capabilities that cannot undo a policy. A container loses the others.
const HARMLESS: CapabilitySet = CapabilitySet::AUDIT_WRITE
    .union(CapabilitySet::CHOWN)
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::IPC_LOCK)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SYS_NICE);

/// The five sets of a process.
#[derive(Clone, Copy, Debug)]
pub struct Sets {
    pub bounding: CapabilitySet,
    effective: CapabilitySet,
    permitted: CapabilitySet,
    inheritable: CapabilitySet,
    ambient: CapabilitySet,
}

impl Sets {
    /// A set that is left out is empty.
    pub fn of(process: &Process) -> Self {
        let asked = process.capabilities().as_ref();
        let set = |get: fn(&LinuxCapabilities) -> &Option<Capabilities>| {
            asked.map_or(CapabilitySet::empty(), |asked| bits(get(asked)))
        };
        Self {
            bounding: set(LinuxCapabilities::bounding),
            effective: set(LinuxCapabilities::effective),
            permitted: set(LinuxCapabilities::permitted),
            inheritable: set(LinuxCapabilities::inheritable),
            ambient: set(LinuxCapabilities::ambient),
        }
    }

    /// As much of them as the kernel grants to a thread that holds `held`.
    fn within(self, held: CapabilitySet) -> Self {
        let (bounding, permitted) = (self.bounding & held, self.permitted & held);
        let inheritable = self.inheritable & bounding;
        Self {
            bounding,
            effective: self.effective & permitted,
            permitted,
            inheritable,
            ambient: self.ambient & permitted & inheritable,
        }
    }

    /// Gives this thread what it can of each set but the bounding one.
    pub fn assume(self) -> Result<()> {
        let granted = self.within(thread::capabilities(None)?.permitted);
        let sets = CapabilitySets {
            effective: granted.effective,
            permitted: granted.permitted,
            inheritable: granted.inheritable,
        };
        thread::set_capabilities(None, sets).context("process.capabilities")?;
        thread::clear_ambient_capability_set()?;
        for capability in granted.ambient.iter() {
            thread::configure_capability_in_ambient_set(capability, true)?;
        }
        Ok(())
    }
}

/// The specification has a runtime go on without what it cannot grant, and say so.
pub fn warn_of_missing(process: &Process, container: &Linux) -> Result<()> {
    let mut namespaces = container.namespaces().iter().flatten();
    let held = match namespaces.any(|namespace| namespace.typ() == LinuxNamespaceType::User) {
        true => CapabilitySet::all(),
        false => thread::capabilities(None)?.permitted,
    };
    let asked = Sets::of(process);
    let granted = asked.within(held);
    for (set, missing) in [
        ("bounding", asked.bounding - granted.bounding),
        ("effective", asked.effective - granted.effective),
        ("permitted", asked.permitted - granted.permitted),
        ("inheritable", asked.inheritable - granted.inheritable),
        ("ambient", asked.ambient - granted.ambient),
    ] {
        if !missing.is_empty() {
            let names: Vec<_> = missing
                .iter_names()
                .map(|(name, _)| format!("CAP_{name}"))
                .collect();
            tracing::warn!(
                "process.capabilities.{set}: {} cannot be granted",
                names.join(", ")
            );
        }
    }
    Ok(())
}

/// What its program will have. Any user but root keeps only the ambient set.
pub fn running(process: &Process) -> CapabilitySet {
    let sets = Sets::of(process);
    if process.user().uid() == 0 {
        sets.effective
    } else {
        sets.ambient
    }
}

/// The most that any process of a container with a policy may have, given its first.
pub fn ceiling(first: &Process) -> CapabilitySet {
    let sets = Sets::of(first);
    (sets.bounding | sets.permitted) & HARMLESS
}

/// Takes from `process` the rights that no process of the container may have.
pub fn limit(process: &mut Process, ceiling: CapabilitySet) {
    retain(process, ceiling);
    process.set_no_new_privileges(Some(true));
}

fn retain(process: &mut Process, kept: CapabilitySet) {
    let Some(mut sets) = process.capabilities().clone() else {
        return;
    };
    let keep = |set: &Option<Capabilities>| {
        let listed = set.iter().flatten().copied();
        Some(
            listed
                .filter(|one| kept.bits() & one.to_cap().bitmask() != 0)
                .collect(),
        )
    };
    sets.set_bounding(keep(sets.bounding()));
    sets.set_effective(keep(sets.effective()));
    sets.set_permitted(keep(sets.permitted()));
    sets.set_inheritable(keep(sets.inheritable()));
    sets.set_ambient(keep(sets.ambient()));
    process.set_capabilities(Some(sets));
}
