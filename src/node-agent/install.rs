//! Putting the runtime on a node, registering it with the engine by a drop-in, and undoing both.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use srt_protocol::cluster::{FOLDER, MARKER};
use toml::{Table, Value};

/// In the agent's folder, while the node's last check has passed.
const PASSED: &str = "passed";
const CRI_O: &str = "/etc/crio/crio.conf.d/90-srt.conf";
/// Ends each line of ours in containerd's own file.
const OURS: &str = " # srt-node-agent\n";

#[derive(clap::Args)]
pub struct Options {
    /// Where the runtime goes on the node
    #[arg(long, default_value = "/usr/local/bin/srt-runtime")]
    binary: PathBuf,
    #[arg(long, default_value = "/etc/containerd/config.toml")]
    containerd_config: PathBuf,
    /// The shell command that has the engine read its configuration [default: with systemctl]
    #[arg(long)]
    restart: Option<String>,
    /// Take it off instead
    #[arg(long, env = "SRT_RETIRED")]
    pub retired: bool,
}

pub fn has_passed() -> bool {
    Path::new(FOLDER).join(PASSED).exists()
}

fn enter_node() -> Result<()> {
    rustix::process::chroot("/proc/1/root")
        .and_then(|()| rustix::process::chdir("/"))
        .context("entering the node, which needs hostPID and privilege")
}

fn runs(program: &str) -> bool {
    let mut processes = Path::new("/proc")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    processes.any(|process| {
        fs::read_to_string(process.path().join("comm")).is_ok_and(|name| name.trim_end() == program)
    })
}

/// In one step, so that a program which runs from there goes on. Says whether it has changed.
fn put(path: &Path, content: &[u8], mode: u32) -> Result<bool> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(false);
    }
    let draft = path.with_extension("srt-draft");
    let write = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&draft, content)?;
        fs::set_permissions(&draft, PermissionsExt::from_mode(mode))?;
        fs::rename(&draft, path)
    };
    write()
        .map(|()| true)
        .with_context(|| format!("writing {}", path.display()))
}

impl Options {
    fn drop_in(&self) -> PathBuf {
        self.containerd_config
            .with_file_name("conf.d")
            .join("srt.toml")
    }

    fn restart(&self, engine: &str) -> Result<()> {
        let line = self
            .restart
            .clone()
            .unwrap_or(format!("systemctl restart {engine}"));
        ensure!(
            shell(&line).status()?.success(),
            "`{line}` failed; set the chart's restartCommand"
        );
        Ok(())
    }

    /// containerd's own file, and its mode.
    fn config(&self) -> Result<(String, u32)> {
        match fs::read_to_string(&self.containerd_config) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Ok((String::new(), 0o644))
            }
            read => read
                .and_then(|text| {
                    Ok((
                        text,
                        self.containerd_config.metadata()?.permissions().mode(),
                    ))
                })
                .with_context(|| self.containerd_config.display().to_string()),
        }
    }

    /// `text` without what we have added.
    fn without_ours(&self, text: &str) -> String {
        let kept = text
            .split_inclusive('\n')
            .filter(|line| !line.ends_with(OURS));
        kept.collect::<String>()
            .replace(&format!("{:?}, ", self.drop_in()), "")
    }

    fn imports_drop_in(&self, text: &str) -> bool {
        text.contains(&*self.drop_in().to_string_lossy())
    }

    fn register_with_containerd(&self) -> Result<bool> {
        let (text, mode) = self.config()?;
        let text = self.without_ours(&text);
        let (main, drop_in) = containerd_files(
            &text,
            &self.drop_in(),
            &self.binary,
            Path::new("/run/systemd/system").exists(),
        )
        .with_context(|| self.containerd_config.display().to_string())?;
        // Another tool may have written the file anew, with our import in its own spelling.
        let main = if self.imports_drop_in(&text) {
            text
        } else {
            main
        };
        let has_changed = put(&self.drop_in(), drop_in.as_bytes(), 0o600)?
            | put(&self.containerd_config, main.as_bytes(), mode)?;
        let dump = shell(r#"containerd --config "$0" config dump"#)
            .arg(&self.containerd_config)
            .output()?;
        let (is_absent, has_handler) = (
            dump.status.code() == Some(127),
            String::from_utf8_lossy(&dump.stdout).contains("runtimes.srt"),
        );
        ensure!(
            is_absent || has_handler,
            "containerd does not take {}, perhaps since another import replaces its section: {}",
            self.drop_in().display(),
            String::from_utf8_lossy(&dump.stderr)
        );
        Ok(has_changed)
    }

    fn register(&self) -> Result<()> {
        let (engine, has_changed) = match runs("crio") {
            true => {
                let text = include_str!("../../deploy/crio.conf")
                    .replace("/usr/local/bin/srt-runtime", &self.binary.to_string_lossy());
                ("crio", put(CRI_O.as_ref(), text.as_bytes(), 0o644)?)
            }
            false => ("containerd", self.register_with_containerd()?),
        };
        // An earlier try may have been killed between the two.
        let pending = Path::new(FOLDER).join("restart");
        if has_changed || pending.exists() {
            put(&pending, b"", 0o600)?;
            self.restart(engine)?;
            fs::remove_file(pending)?;
        }
        Ok(())
    }

    fn unregister(&self) -> Result<()> {
        if fs::remove_file(CRI_O).is_ok() {
            self.restart("crio")?;
        }
        if self.drop_in().exists() {
            let (text, mode) = self.config()?;
            let text = self.without_ours(&text);
            put(&self.containerd_config, text.as_bytes(), mode)?;
            // containerd does not start without a file that it imports.
            match self.imports_drop_in(&text) {
                true => {
                    let version = text
                        .parse::<Table>()?
                        .get("version")
                        .and_then(Value::as_integer)
                        .unwrap_or(2);
                    put(
                        &self.drop_in(),
                        format!("version = {version}\n").as_bytes(),
                        0o600,
                    )
                    .map(drop)?
                }
                false => fs::remove_file(self.drop_in())?,
            }
            self.restart("containerd")?;
        }
        Ok(())
    }
}

fn shell(line: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", line])
        .env("SYSTEMD_IGNORE_CHROOT", "1")
        .env(
            "PATH",
            "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        );
    command
}

/// containerd's configuration with an import of the drop-in, and the drop-in.
fn containerd_files(
    text: &str,
    drop_in: &Path,
    binary: &Path,
    has_systemd: bool,
) -> Result<(String, String)> {
    let config: Table = text.parse()?;
    let version = config
        .get("version")
        .and_then(Value::as_integer)
        .or(config.is_empty().then_some(2))
        .filter(|version| *version > 1);
    let version = version
        .context("it has the format of version 1; convert it with `containerd config migrate`")?;
    let name = if version == 2 {
        "io.containerd.grpc.v1.cri"
    } else {
        "io.containerd.cri.v1.runtime"
    };
    // Before containerd 2.1 an imported section takes the place of the whole one, so it has a copy.
    let mut section = config
        .get("plugins")
        .and_then(|plugins| plugins.get(name))
        .cloned()
        .unwrap_or(Table::new().into());
    let runtimes = ["containerd", "runtimes"]
        .into_iter()
        .try_fold(&mut section, |table, key| {
            Some(
                table
                    .as_table_mut()?
                    .entry(key)
                    .or_insert(Table::new().into()),
            )
        });
    let runtimes = runtimes
        .and_then(Value::as_table_mut)
        .context("its runtimes are not a table")?;
    // runc's setting is the one that agrees with the kubelet's.
    let runcs = runtimes.get("runc").map(|runc| {
        runc.get("options")
            .and_then(|options| options.get("SystemdCgroup")?.as_bool())
            == Some(true)
    });
    let (binary, is_systemds) = (
        binary.display().to_string(),
        runcs == Some(true) && has_systemd,
    );
    runtimes
        .entry("runc")
        .or_insert(toml::toml! { runtime_type = "io.containerd.runc.v2" }.into());
    runtimes.insert(
        "srt".into(),
        toml::toml! {
            runtime_type = "io.containerd.runc.v2"
            pod_annotations = ["io.srt.*"]
            [options]
            BinaryName = binary
            SystemdCgroup = is_systemds
        }
        .into(),
    );
    let ours = Table::from_iter([
        ("version".to_owned(), version.into()),
        (
            "plugins".to_owned(),
            Table::from_iter([(name.to_owned(), section)]).into(),
        ),
    ]);
    let mut main = text.to_owned();
    match text.match_indices("imports").find(|(at, _)| {
        text[..*at]
            .trim_end_matches([' ', '\t'])
            .rsplit('\n')
            .next()
            == Some("")
    }) {
        Some((at, _)) => main.insert_str(
            at + text[at..].find('[').context("imports is not a list")? + 1,
            &format!("{drop_in:?}, "),
        ),
        None => main.insert_str(
            0,
            &format!(
                "imports = [{drop_in:?}]{OURS}{}",
                if config.is_empty() {
                    format!("version = 2{OURS}")
                } else {
                    String::new()
                }
            ),
        ),
    }
    main.parse::<Table>()?;
    Ok((main, ours.to_string()))
}

pub fn install(options: &Options) -> Result<()> {
    let runtime = fs::read(std::env::current_exe()?.with_file_name("srt-runtime"))
        .context("reading the image's srt-runtime")?;
    enter_node()?;
    let (passed, trial) = (
        Path::new(FOLDER).join(PASSED),
        options.binary.with_file_name(".srt-runtime-new"),
    );
    // A release that cannot work here must not replace one that does.
    put(&trial, &runtime, 0o755)?;
    let report = Command::new(&trial).args(["doctor", "--json"]).output();
    let report = report
        .ok()
        .and_then(|output| serde_json::from_slice::<serde_json::Value>(&output.stdout).ok())
        .unwrap_or_default();
    let check = report["checks"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|check| check["name"] == "containers");
    if check.is_none_or(|check| check["ok"] != true) {
        eprintln!(
            "This node gets no sandboxed Pods: {}",
            check
                .and_then(|check| check["detail"].as_str())
                .unwrap_or("the runtime does not start here")
        );
        let _ = fs::remove_file(passed);
        return Ok(fs::remove_file(trial)?);
    }
    fs::rename(trial, &options.binary)?;
    put(
        MARKER.as_ref(),
        b"While this file exists, each Pod goes by the cluster's policies.\n",
        0o644,
    )?;
    // An engine that did not come back could not start this container again.
    options.register().inspect_err(|_| {
        let _ = fs::remove_file(&passed);
        if !runs("srt-guard") {
            let _ = options.unregister();
        }
    })?;
    put(&passed, b"", 0o600).map(drop)
}

pub fn uninstall(options: &Options) -> Result<()> {
    enter_node()?;
    let _ = fs::remove_file(Path::new(FOLDER).join(PASSED));
    if runs("srt-guard") {
        eprintln!(
            "Sandboxed Pods still run here, and the engine needs the runtime to end them, so it stays."
        );
        return Ok(());
    }
    options.unregister()?;
    for file in [MARKER.as_ref(), &*options.binary] {
        let _ = fs::remove_file(file);
    }
    let _ = fs::remove_dir_all(FOLDER);
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_drop_in_keeps_the_nodes_settings_and_is_imported_beside_any_others() {
        let text = "version = 3\nimports = [\n 'a.toml',\n]\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\nSystemdCgroup = true\n";
        let (main, ours) =
            super::containerd_files(text, "/srt.toml".as_ref(), "/srt".as_ref(), true).unwrap();
        assert_eq!(main, text.replace("= [", "= [\"/srt.toml\", "));
        assert_eq!(ours.matches("SystemdCgroup = true").count(), 2, "{ours}");
        assert!(
            super::containerd_files("[plugins.cri]", "/a".as_ref(), "/b".as_ref(), true).is_err()
        );
    }
}
