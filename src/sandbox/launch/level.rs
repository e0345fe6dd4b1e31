//! Which protections this host allows, and whether the settings accept fewer than all.

use anyhow::{Result, bail, ensure};
use config_translator::settings::{Fallback, Settings};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use rustix::thread::{UnshareFlags, set_no_new_privs};
use srt_guard::nested;
use srt_sys::filter::Filter;

pub const WEAKER: &str = r#"set "enableWeakerNestedSandbox": true"#;

const NO_LANDLOCK: &str = "Landlock is off, or not in this kernel";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Namespaces and the guard.
    Full,
    /// Namespaces alone, so mounts protect only what exists.
    Unguarded,
    /// Landlock, seccomp and the guard, in the host's namespaces.
    Bare,
    /// The same inside another sandbox, whose guard serves both.
    Nested,
}

impl Level {
    /// The level to try first. Only trying shows whether namespaces work.
    pub fn best(settings: &Settings) -> Result<Self> {
        refuse_lenient(settings)?;
        if nested::is_guarded() {
            return Ok(Self::Nested);
        }
        ensure!(
            srt_sys::landlock::abi() > 0 || srt_sys::mount::has_setattr(),
            "this kernel has neither Landlock nor mount_setattr, so no mode works; use Linux 5.14 or later"
        );
        match guard_obstacle() {
            None => Ok(Self::Full),
            Some(NO_LANDLOCK) if settings.enable_weaker_nested_sandbox => Ok(Self::Full),
            Some(NO_LANDLOCK) => bail!(
                "{NO_LANDLOCK}, so only the guard and mounts could hold the command. To run so, {WEAKER}. `srt-runtime doctor` tells more"
            ),
            Some(_) if settings.enable_weaker_nested_sandbox => Ok(Self::Unguarded),
            Some(obstacle) => bail!(
                "the guard cannot run: {obstacle}. To run with mounts that protect only the files \
                 that exist now, {WEAKER}. `srt-runtime doctor` tells more"
            ),
        }
    }

    pub fn without_namespaces(self, settings: &Settings, cause: &anyhow::Error) -> Result<Self> {
        ensure!(
            self == Self::Full && guard_obstacle().is_none(),
            "neither Landlock with the guard nor user namespaces work here ({cause}); see `srt-runtime doctor`"
        );
        ensure!(
            settings.enable_weaker_nested_sandbox,
            "user namespaces do not work here ({cause}). Where AppArmor restricts them, as on Ubuntu, \
             install our AppArmor profile. To run without them, {WEAKER}. `srt-runtime doctor` tells more"
        );
        Ok(Self::Bare)
    }

    pub fn has_own_guard(self) -> bool {
        matches!(self, Self::Full | Self::Bare)
    }

    pub fn has_namespaces(self) -> bool {
        matches!(self, Self::Full | Self::Unguarded)
    }
}

/// Only Seatbelt can start from a profile that allows everything.
pub fn refuse_lenient(settings: &Settings) -> Result<()> {
    ensure!(
        settings.default != Some(Fallback::Allow),
        r#"default: "allow" works on macOS only; to allow every write, set filesystem.default to "allow""#
    );
    Ok(())
}

/// Why a process started from this one could not have a guard.
pub fn guard_obstacle() -> Option<&'static str> {
    if !srt_sys::seccomp::supports(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER) {
        Some("the kernel has no seccomp notification")
    } else if srt_sys::seccomp::is_filtered() && try_listening().is_err() {
        Some("another program already listens to this process's seccomp filters")
    } else if srt_sys::landlock::abi() == 0 {
        Some(NO_LANDLOCK)
    } else {
        None
    }
}

/// Loads a filter that has a listener. That cannot be undone, so a child does it.
pub fn try_listening() -> rustix::io::Result<()> {
    srt_sys::process::attempt(UnshareFlags::empty(), || {
        set_no_new_privs(true)?;
        Filter::default().compile().load_with_listener().map(drop)
    })
}

/// Whether the guard will be able to take a copy of a caller's descriptor.
pub fn can_copy_descriptors() -> bool {
    let own = || pidfd_open(getpid(), PidfdFlags::empty());
    !srt_sys::seccomp::is_filtered()
        || own()
            .and_then(|own| pidfd_getfd(own, 0, PidfdGetfdFlags::empty()))
            .is_ok()
}
