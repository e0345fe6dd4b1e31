//! Capabilities and descriptor limits of the processes inside.

use anyhow::{Context, Result};
use oci_spec::runtime::{Capabilities, Spec};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_no_new_privs,
};
use srt_guard::GUARDS_OWN;

pub fn bits(set: &Option<Capabilities>) -> CapabilitySet {
    let each = set
        .iter()
        .flatten()
        .filter_map(|capability| CapabilitySet::from_name(&capability.to_string()));
    each.collect()
}

/// The capabilities that the workload of a spec from `host_spec` keeps.
pub fn kept(spec: &Spec) -> CapabilitySet {
    let sets = spec
        .process()
        .as_ref()
        .and_then(|process| process.capabilities().as_ref());
    sets.map_or(CapabilitySet::empty(), |sets| bits(sets.effective()))
}

/// It takes CAP_SETPCAP.
pub fn limit_bounding_set(keep: CapabilitySet) -> Result<()> {
    let each = (0..u64::BITS).map(|number| CapabilitySet::from_bits_retain(1 << number));
    for capability in each.filter(|&capability| !keep.contains(capability)) {
        match remove_capability_from_bounding_set(capability) {
            // The kernel knows no further capability.
            Err(Errno::INVAL) => break,
            result => result.context("dropping capabilities")?,
        }
    }
    Ok(())
}

/// Drops every other capability for good, and sets no_new_privs.
pub fn keep_only(kept: CapabilitySet) -> Result<()> {
    let held = capabilities(None)?;
    if held.effective.contains(CapabilitySet::SETPCAP) {
        // A security module may refuse this. Under no_new_privs the set grants nothing anyway.
        let _ = limit_bounding_set(kept.difference(GUARDS_OWN));
    }
    let kept = kept & held.permitted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, sets)
        .and_then(|()| set_no_new_privs(true))
        .context("dropping privileges")
}

/// Lets this process hold as many descriptors as it may, and returns the limit that it had.
pub fn raise_descriptor_limit() -> Rlimit {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
    limit
}
