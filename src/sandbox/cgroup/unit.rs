//! A scope with the properties that `org.systemd.property.NAME` annotations give, as CRI-O sends them.
//!
//! libcgroups takes none, and some cannot be set later, so such a scope is started through `busctl`.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Cgroup;
use super::hierarchy::{MOUNT, UNIFIED, folder_of};

const PREFIX: &str = "org.systemd.property.";

/// One property in `busctl`'s words. `value` is in GVariant's text form.
fn words(name: &str, value: &str) -> Option<Vec<String>> {
    let text = |word: &str| {
        ['\'', '"'].into_iter().find_map(|quote| {
            Some(
                word.trim()
                    .strip_prefix(quote)?
                    .strip_suffix(quote)?
                    .to_owned(),
            )
        })
    };
    let (kind, number) = value.split_once(' ').unwrap_or(("int32", value));
    let kind = [
        ("int32", "i"),
        ("uint32", "u"),
        ("int64", "x"),
        ("uint64", "t"),
        ("double", "d"),
    ]
    .into_iter()
    .find(|(own, _)| *own == kind);
    name.bytes()
        .all(|byte| byte.is_ascii_alphabetic())
        .then_some(())?;
    // As in runc, seconds stand for the property in microseconds.
    if let Some(stem) = name
        .strip_suffix("Sec")
        .filter(|stem| stem.ends_with(char::is_lowercase))
    {
        let time = Duration::try_from_secs_f64(number.parse().ok()?).ok()?;
        return Some(vec![
            format!("{stem}USec"),
            "t".into(),
            time.as_micros().to_string(),
        ]);
    }
    let typed = match (
        value,
        value
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']')),
    ) {
        ("true" | "false", _) => vec!["b".into(), value.into()],
        (_, Some(list)) => {
            let items: Vec<_> = list
                .split_terminator(',')
                .map(text)
                .collect::<Option<_>>()?;
            ["as".into(), items.len().to_string()]
                .into_iter()
                .chain(items)
                .collect()
        }
        _ if number.parse::<f64>().is_ok() => vec![kind?.1.into(), number.into()],
        _ => vec!["s".into(), text(value)?],
    };
    Some([vec![name.to_owned()], typed].concat())
}

impl Cgroup {
    pub fn with_properties<'a>(
        mut self,
        annotations: impl Iterator<Item = (&'a String, &'a String)>,
    ) -> Result<Self> {
        for (name, value) in
            annotations.filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value)))
        {
            self.properties
                .push(words(name, value.trim()).with_context(|| {
                format!(
                    "{PREFIX}{name}: {value:?} is not a number, a text in quotes or a list of texts"
                )
            })?);
        }
        Ok(self)
    }

    /// The unit is named as libcgroups expects.
    pub(super) fn start_unit(&self, pid: i32) -> Result<()> {
        let (name, is_users) = (self.name.to_string_lossy(), srt_sys::procfs::is_rootless());
        let [slice, prefix, name] = Vec::from_iter(name.split(':'))[..] else {
            anyhow::bail!("it is not of the form slice:prefix:name")
        };
        let slice = if !slice.is_empty() {
            slice
        } else if is_users {
            "user.slice"
        } else {
            "system.slice"
        };
        let unit = format!("{prefix}-{name}.scope");
        let mut command = Command::new("busctl");
        command.args(is_users.then_some("--user")).args([
            "--",
            "call",
            "org.freedesktop.systemd1",
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ]);
        command.args([
            "StartTransientUnit",
            "ssa(sv)a(sa(sv))",
            &unit,
            "replace",
            &(self.properties.len() + 4).to_string(),
        ]);
        command.args([
            "Slice",
            "s",
            slice,
            "Delegate",
            "b",
            "true",
            "DefaultDependencies",
            "b",
            "false",
            "PIDs",
            "au",
            "1",
            &pid.to_string(),
        ]);
        let output = command
            .args(self.properties.concat())
            .arg("0")
            .output()
            .context("running busctl")?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        let began = Instant::now();
        while !folder_of(pid, UNIFIED, MOUNT.as_ref()).is_some_and(|folder| folder.ends_with(&unit))
        {
            ensure!(
                began.elapsed() < Duration::from_secs(30),
                "it has not started the unit"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_value_that_cri_o_and_runc_use_is_read() {
        for (name, value, words) in [
            (
                "CollectMode",
                "'inactive-or-failed'",
                "CollectMode s inactive-or-failed",
            ),
            ("TimeoutStopUSec", "uint64 30", "TimeoutStopUSec t 30"),
            ("TimeoutStopSec", "1.5", "TimeoutStopUSec t 1500000"),
            ("DefaultDependencies", "true", "DefaultDependencies b true"),
            (
                "After",
                "['crio.service', \"a\"]",
                "After as 2 crio.service a",
            ),
            ("After", "crio.service", ""),
            ("-H", "1", ""),
        ] {
            assert_eq!(
                super::words(name, value).unwrap_or_default().join(" "),
                words
            );
        }
    }
}
