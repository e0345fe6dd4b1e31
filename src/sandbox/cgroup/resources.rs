//! `linux.resources`: what is asked for, and putting it in force.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use config_translator::settings;
use libcgroups::common::{CgroupManager, ControllerOpt};
use oci_spec::runtime::{LinuxDeviceCgroup, LinuxResources};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Cgroup, Driver, is_unified, write};

/// Engines send 0 for these to mean "not set".
const UNSET_AT_ZERO: [&str; 13] = [
    "limit",
    "reservation",
    "swap",
    "kernel",
    "kernelTCP",
    "shares",
    "quota",
    "period",
    "realtimeRuntime",
    "realtimePeriod",
    "weight",
    "leafWeight",
    "classID",
];

/// Held as JSON, so that an update is a merge. Only what asks for something is kept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Resources(Map<String, Value>);

impl Resources {
    pub fn new(asked: &Value) -> Result<Self> {
        let mut resources = Self::default().with(asked)?;
        let rules = asked.get("devices").filter(|rules| !rules.is_null());
        resources
            .0
            .insert("devices".to_owned(), rules.cloned().unwrap_or(json!([])));
        Ok(resources)
    }

    /// Lowers each limit to that of the settings.
    pub fn narrowed(self, limits: &settings::Resources) -> Result<Self> {
        const PERIOD: u64 = 100_000;
        let lower = |section, key, most: u64| {
            self.get(section, key)
                .and_then(Value::as_u64)
                .map_or(most, |own| own.min(most))
        };
        let mut changes = json!({});
        // A file in `unified` is written last, so each is lowered too. The kubelet always sets that of swap.
        for (file, most) in [
            ("memory.max", limits.memory),
            ("memory.swap.max", limits.memory.and(Some(0))),
            ("pids.max", limits.pids.map(u64::from)),
        ] {
            if let Some((own, most)) = self.get("unified", file).and_then(Value::as_str).zip(most) {
                changes["unified"][file] = json!(
                    own.trim()
                        .parse()
                        .map_or(most, |own: u64| own.min(most))
                        .to_string()
                );
            }
        }
        ensure!(
            limits.cpus.is_none() || self.get("unified", "cpu.max").is_none(),
            "linux.resources.unified: cpu.max would override the policy's resources"
        );
        if let Some(bytes) = limits.memory {
            changes["memory"]["limit"] = json!(lower("memory", "limit", bytes));
            // Otherwise the excess would only be swapped out.
            if fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1) {
                changes["memory"]["swap"] = json!(lower("memory", "swap", bytes));
            }
        }
        if let Some(cpus) = limits.cpus {
            let period = self
                .get("cpu", "period")
                .and_then(Value::as_u64)
                .unwrap_or(PERIOD);
            let quota =
                Duration::try_from_secs_f64(Duration::from_micros(period).as_secs_f64() * cpus);
            let quota = u64::try_from(quota.context("resources.cpus")?.as_micros())?;
            changes["cpu"] = json!({"period": period, "quota": lower("cpu", "quota", quota)});
        }
        if let Some(count) = limits.pids {
            changes["pids"]["limit"] = json!(lower("pids", "limit", count.into()));
        }
        self.with(&changes)
    }

    /// These with `changes` on top. Device rules stay as they are, as in runc.
    pub fn with(&self, changes: &Value) -> Result<Self> {
        let mut merged = self.0.clone();
        for (section, values) in changes.as_object().into_iter().flatten() {
            let section = if section == "CPU" { "cpu" } else { section };
            match values {
                _ if section == "devices" => {}
                Value::Null => {}
                Value::Object(values) => {
                    for (key, value) in values.iter().filter(|(key, value)| asks(key, value)) {
                        merged.entry(section).or_insert(json!({}))[key] = value.clone();
                    }
                }
                Value::Array(list) if section == "hugepageLimits" => drop(
                    (!list.is_empty()).then(|| merged.insert(section.to_owned(), values.clone())),
                ),
                _ => bail!("linux.resources.{section} must be an object"),
            }
        }
        // Memory and swap are limited together, so lifting the one lifts the other.
        if changes["memory"]["limit"] == -1 && !asks("swap", &changes["memory"]["swap"]) {
            merged["memory"]["swap"] = json!(-1);
        }
        // An idle cgroup has no weight, and the kernel refuses one.
        if let Some(Value::Object(cpu)) = merged
            .get_mut("cpu")
            .filter(|cpu| cpu["idle"] == 1 || changes["cpu"]["idle"] == 0)
        {
            cpu.retain(|key, _| key != "shares" || asks(key, &changes["cpu"]["shares"]));
        }
        let resources = Self(merged);
        resources.typed()?;
        Ok(resources)
    }

    /// libcgroups knows no `max` in `unified`, and tells systemd a quota as if it were for a second.
    fn for_systemd(&self) -> Result<Self> {
        let mut own = self.clone();
        let Some(Value::Object(files)) = own.0.get_mut("unified") else {
            return Ok(own);
        };
        let bandwidth = files.remove("cpu.max");
        // It would convert this as if it were version 1's shares. A delegated scope keeps what is written.
        files.remove("cpu.weight");
        for value in files
            .values_mut()
            .filter(|value| value.as_str().map(str::trim) == Some("max"))
        {
            *value = u64::MAX.to_string().into();
        }
        let mut words = bandwidth
            .iter()
            .filter_map(Value::as_str)
            .flat_map(str::split_whitespace)
            .map(|word| word.parse::<i64>().unwrap_or(-1));
        match words.next() {
            Some(quota) => own
                .with(&json!({"cpu": {"quota": quota, "period": words.next().unwrap_or(100_000)}})),
            None => Ok(own),
        }
    }

    fn typed(&self) -> Result<LinuxResources> {
        serde_json::from_value(Value::Object(self.0.clone())).context("linux.resources")
    }

    pub fn shares(&self) -> Option<u64> {
        self.get("cpu", "shares")?.as_u64()
    }

    /// The first section that needs a cgroup. An ordinary user's devices are limited by file modes.
    pub fn first_limit(&self) -> Option<&str> {
        self.0
            .keys()
            .map(String::as_str)
            .find(|&section| section != "devices")
    }

    pub(super) fn devices(&self) -> Result<Option<Vec<LinuxDeviceCgroup>>> {
        Ok(self.typed()?.devices().clone())
    }

    pub(super) fn get(&self, section: &str, key: &str) -> Option<&Value> {
        self.0.get(section)?.get(key)
    }

    /// Refuses what libcgroups would pass over.
    fn check(&self) -> Result<()> {
        ensure!(
            !self.0.contains_key("rdma"),
            "linux.resources.rdma is not supported"
        );
        if !is_unified() {
            ensure!(
                !self.0.contains_key("unified"),
                "linux.resources.unified needs cgroup v2"
            );
            return Ok(());
        }
        ensure!(
            !self.0.contains_key("network"),
            "linux.resources.network needs cgroup v1"
        );
        for key in ["kernel", "kernelTCP", "swappiness", "disableOOMKiller"] {
            ensure!(
                self.get("memory", key).is_none(),
                "linux.resources.memory.{key} needs cgroup v1"
            );
        }
        let outside = |key: &&String| key.contains('/');
        if let Some(key) = self
            .0
            .get("unified")
            .and_then(Value::as_object)
            .and_then(|files| files.keys().find(outside))
        {
            bail!("linux.resources.unified: {key:?} is not the name of a file");
        }
        Ok(())
    }

    pub(super) fn check_against_usage(&self, cgroup: &Cgroup) -> Result<()> {
        if is_unified() && self.get("memory", "checkBeforeUpdate").is_some() {
            let used = cgroup.files()?.stats()?.memory.memory.usage;
            for (key, name) in [("swap", "memory+swap"), ("limit", "memory")] {
                let limit = self
                    .get("memory", key)
                    .and_then(Value::as_u64)
                    .unwrap_or(u64::MAX);
                ensure!(
                    limit > used,
                    "rejecting {name} limit {limit} <= usage {used}"
                );
            }
        }
        Ok(())
    }

    pub(super) fn apply(&self, cgroup: &Cgroup) -> Result<()> {
        self.check()?;
        if cgroup.driver == Driver::Nested && !is_unified() {
            return cgroup.limit_nested(self);
        }
        let systemd = (cgroup.is_scope() && self.first_limit().is_some())
            .then(|| cgroup.manager())
            .transpose()?;
        let mut files = None;
        // A section at a time, so that a failure names it.
        for (section, values) in self.0.iter().filter(|(section, _)| *section != "devices") {
            let mut apply = || {
                let part = Self([(section.clone(), values.clone())].into_iter().collect());
                let most = part.get("pids", "limit").and_then(Value::as_i64);
                let options = ControllerOpt {
                    resources: &part.typed()?,
                    disable_oom_killer: part.get("memory", "disableOOMKiller").is_some(),
                    oom_score_adj: None,
                    freezer_state: None,
                };
                // systemd must know, or it would undo the limit when it reloads. It says nothing of a
                // controller that it lacks, so the files are written as well.
                if let Some(manager) = &systemd {
                    manager.apply(&ControllerOpt {
                        resources: &part.for_systemd()?.typed()?,
                        ..options.clone()
                    })?;
                }
                // Most containers have this limit alone, and a version 1 manager is slow to make.
                if let Some(most) = most {
                    let folder = cgroup
                        .folder("pids")
                        .context("there is no pids controller")?;
                    let text = if most < 0 {
                        "max".to_owned()
                    } else {
                        most.to_string()
                    };
                    return write(&folder.join("pids.max"), text)
                        .with_context(|| format!("writing pids.max in {}", folder.display()));
                }
                let manager = match &mut files {
                    Some(manager) => manager,
                    none => none.insert(cgroup.files()?),
                };
                // A shorter period is refused while the old quota would then exceed the parent's.
                manager.apply(&options).or_else(|error| {
                    let quota = part.get("cpu", "quota").zip(cgroup.legacy("cpu"));
                    let lowered = quota.is_some_and(|(quota, folder)| {
                        write(&folder.join("cpu.cfs_quota_us"), quota).is_ok()
                    });
                    if lowered {
                        manager.apply(&options)
                    } else {
                        Err(error)
                    }
                })?;
                // libcgroups takes a difference of 0 for none.
                let swap = part
                    .get("memory", "swap")
                    .filter(|swap| swap.is_u64() && Some(*swap) == part.get("memory", "limit"));
                if let Some(file) = cgroup
                    .folder("memory")
                    .map(|folder| folder.join("memory.swap.max"))
                    .filter(|file| swap.is_some() && file.exists())
                {
                    write(&file, 0)?;
                }
                anyhow::Ok(())
            };
            apply().with_context(|| format!("linux.resources.{section}"))?;
        }
        Ok(())
    }
}

fn asks(key: &str, value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(list) => !list.is_empty(),
        Value::String(text) => !text.is_empty(),
        Value::Number(_) => *value != 0 || !UNSET_AT_ZERO.contains(&key),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_sections_that_engines_send_ask_for_nothing() {
        let sent = json!({"devices": [{"allow": false}], "memory": {"disableOOMKiller": false, "limit": 0},
            "cpu": {"shares": 0, "cpus": ""}, "blockIO": {"weightDevice": []}, "hugepageLimits": []});
        assert_eq!(Resources::new(&sent).unwrap().first_limit(), None);
        assert_eq!(
            Resources::new(&json!({"cpu": {"burst": 0}}))
                .unwrap()
                .first_limit(),
            Some("cpu")
        );
    }

    #[test]
    fn an_update_keeps_what_it_does_not_name() {
        let before = Resources::new(
            &json!({"cpu": {"quota": 5, "period": 9}, "memory": {"limit": 1, "swap": 2}}),
        );
        let after = before
            .unwrap()
            .with(&json!({"cpu": {"period": 7, "quota": 0}, "memory": {"limit": -1}}));
        let wanted = json!({"cpu": {"quota": 5, "period": 7}, "memory": {"limit": -1, "swap": -1}, "devices": []});
        assert_eq!(Value::Object(after.unwrap().0), wanted);
    }

    #[test]
    fn a_limit_in_unified_is_lowered_to_the_policys() {
        let limits = settings::Resources {
            memory: Some(1000),
            pids: Some(9),
            ..Default::default()
        };
        let asked =
            json!({"unified": {"memory.swap.max": "max", "memory.max": "500", "pids.max": "20"}});
        let narrowed = Resources::new(&asked).unwrap().narrowed(&limits).unwrap();
        assert_eq!(
            narrowed.0["unified"],
            json!({"memory.swap.max": "0", "memory.max": "500", "pids.max": "9"})
        );
    }
}
