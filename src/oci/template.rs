//! What `exec` needs of the bundle. It is kept because the bundle may change, or be writable from
//! inside.

use anyhow::{Context, Result};
use oci_spec::runtime::{Linux, Process};
use serde::{Deserialize, Serialize};
use srt_sys::filter;

use super::state::Container;

const FILE: &str = "template.json";

#[derive(Debug, Serialize, Deserialize)]
pub struct Template {
    pub process: Process,
    pub linux: Linux,
}

impl Template {
    pub fn of(container: &Container) -> Result<Self> {
        container
            .folder
            .read(FILE)?
            .context("the container is being deleted")
    }

    pub fn save(&self, container: &Container) -> Result<()> {
        container.folder.write(FILE, self)
    }

    /// What a process leaves unsaid about its confinement is as for the container's first.
    pub fn complete(&self, mut process: Process) -> Process {
        let first = &self.process;
        let profile = process
            .apparmor_profile()
            .clone()
            .filter(|name| !name.is_empty());
        process.set_apparmor_profile(profile.or(first.apparmor_profile().clone()));
        let label = super::selinux::label_of(&process)
            .or(super::selinux::label_of(first))
            .map(str::to_owned);
        process.set_selinux_label(label);
        process.set_capabilities(
            process
                .capabilities()
                .clone()
                .or(first.capabilities().clone()),
        );
        process.set_rlimits(process.rlimits().clone().or(first.rlimits().clone()));
        process.set_oom_score_adj(process.oom_score_adj().or(first.oom_score_adj()));
        process.set_exec_cpu_affinity(
            process
                .exec_cpu_affinity()
                .clone()
                .or(first.exec_cpu_affinity().clone()),
        );
        let umask = process.user().umask().or(first.user().umask());
        process.user_mut().set_umask(umask);
        process.set_no_new_privileges(process.no_new_privileges().max(first.no_new_privileges()));
        process
    }

    pub fn filter(&self) -> Result<Option<filter::Program>> {
        self.linux
            .seccomp()
            .as_ref()
            .map(filter::compile)
            .transpose()
    }
}
