//! The process that the flags of `exec` describe.

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{Capability, Process};
use serde_json::{Value, json};
use srt_oci::{Root, Tenant, process};
use srt_protocol::json::read_json;

use super::flags::Exec;

impl Exec {
    pub(super) fn run(&self, root: &Root) -> Result<u8> {
        let tenant = Tenant {
            attach: super::attach(&self.attachment, self.detach),
            cgroups: &self.cgroup,
            ignore_paused: self.ignore_paused,
        };
        tenant.run(&root.open(&self.words[0])?, |first| match &self.process {
            Some(file) => {
                let mut process: serde_json::Map<String, Value> = read_json(file)?;
                process.entry("user").or_insert(json!({"uid": 0, "gid": 0}));
                let mut process = process.into();
                process::respell(&mut process);
                serde_json::from_value(process)
                    .with_context(|| format!("reading {}", file.display()))
            }
            None => self.amend(first),
        })
    }

    fn amend(&self, mut process: Process) -> Result<Process> {
        let command = &self.words[1..];
        let command = command.strip_prefix(&["--".to_owned()]).unwrap_or(command);
        ensure!(
            !command.is_empty(),
            "name a command, or a file with --process"
        );
        process
            .set_args(Some(command.to_vec()))
            .set_terminal(Some(self.tty))
            .set_console_size(None);
        process
            .env_mut()
            .get_or_insert_default()
            .extend_from_slice(&self.env);
        process.set_cwd(self.cwd.clone().unwrap_or(process.cwd().clone()));
        process.set_no_new_privileges(self.no_new_privs.then_some(true));
        process
            .set_apparmor_profile(self.apparmor.clone())
            .set_selinux_label(self.process_label.clone());

        let mut user = process.user().clone();
        if let Some(text) = &self.user {
            let wrong = || format!("--user {text} is not of the form UID[:GID]");
            let (uid, gid) = text
                .split_once(':')
                .map_or((text.as_str(), None), |(uid, gid)| (uid, Some(gid)));
            user.set_uid(uid.parse().with_context(wrong)?);
            user.set_gid(gid.map_or(Ok(user.gid()), str::parse).with_context(wrong)?);
        }
        let groups = user
            .additional_gids()
            .iter()
            .flatten()
            .chain(&self.additional_gids)
            .copied()
            .collect();
        user.set_additional_gids(Some(groups));
        process.set_user(user);

        let mut sets = serde_json::to_value(process.capabilities())?;
        for name in &self.cap {
            let known = serde_json::from_value::<Capability>(json!(name)).ok();
            let capability = known.with_context(|| format!("--cap {name}: unknown capability"))?;
            let is_inheritable = sets["inheritable"]
                .as_array()
                .is_some_and(|held| held.contains(&json!(capability)));
            for set in ["bounding", "effective", "permitted"]
                .into_iter()
                .chain(is_inheritable.then_some("ambient"))
            {
                let held = sets[set].as_array().into_iter().flatten().cloned();
                sets[set] = held.chain([json!(capability)]).collect();
            }
        }
        process.set_capabilities(serde_json::from_value(sets)?);
        Ok(process)
    }
}
