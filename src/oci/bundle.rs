//! Reading a bundle, and refusing what this runtime cannot honour.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libcontainer::validator::Validator;
use oci_spec::runtime::{Linux, LinuxNamespace, LinuxNamespaceType as Kind, Process, Spec};
use serde_json::Value;
use srt_protocol::json::read_json;

use super::{hooks, process};

#[derive(Debug)]
pub struct Bundle {
    pub folder: PathBuf,
    pub rootfs: PathBuf,
    /// Without its `process` and `linux`, which every bundle has and so are held beside it.
    pub spec: Spec,
    pub process: Process,
    pub linux: Linux,
}

impl Bundle {
    pub fn load(folder: &Path) -> Result<Self> {
        let folder = folder
            .canonicalize()
            .with_context(|| format!("opening the bundle {}", folder.display()))?;
        let file = folder.join("config.json");
        // Opening a FIFO would wait for ever.
        ensure!(
            file.is_file() || !file.exists(),
            "{} is not a regular file",
            file.display()
        );
        let spec = read_json(&file).or_else(|error| {
            let mut document: Value = read_json(&file)?;
            match document.get_mut("process").is_some_and(process::respell) {
                true => serde_json::from_value(document)
                    .with_context(|| format!("reading {}", file.display())),
                false => Err(error),
            }
        })?;
        Self::check(folder, spec).with_context(|| file.display().to_string())
    }

    fn check(folder: PathBuf, mut spec: Spec) -> Result<Self> {
        let version = spec.version();
        ensure!(
            version.starts_with("1."),
            "ociVersion is {version:?}, and only 1.x is supported"
        );
        for (key, present) in [
            ("windows", spec.windows().is_some()),
            ("solaris", spec.solaris().is_some()),
            ("vm", spec.vm().is_some()),
            ("zos", spec.zos().is_some()),
        ] {
            ensure!(!present, "{key} is not supported");
        }
        let hostname = spec.hostname().clone().filter(|name| !name.is_empty());
        spec.set_hostname(hostname);
        for namespace in spec
            .linux_mut()
            .iter_mut()
            .flat_map(Linux::namespaces_mut)
            .flatten()
        {
            let path = namespace
                .path()
                .clone()
                .filter(|path| !path.as_os_str().is_empty());
            namespace.set_path(path);
        }
        Validator::validate_spec(&spec)?;
        let root = folder.join(spec.root().as_ref().context("root is missing")?.path());
        let bundle = Self {
            rootfs: root
                .canonicalize()
                .with_context(|| format!("root.path {}", root.display()))?,
            process: spec.process_mut().take().context("process is missing")?,
            linux: spec.linux_mut().take().context("linux is missing")?,
            folder,
            spec,
        };
        process::check(&bundle.process)?;
        bundle.spec.hooks().iter().try_for_each(hooks::check)?;
        bundle.check_linux()?;
        Ok(bundle)
    }

    fn check_linux(&self) -> Result<()> {
        let linux = &self.linux;
        for (at, namespace) in self.namespaces().iter().enumerate() {
            let kind = namespace.typ();
            let again = self.namespaces()[..at]
                .iter()
                .any(|earlier| earlier.typ() == kind);
            ensure!(!again, "linux.namespaces names the {kind} namespace twice");
            if let Some(path) = namespace.path() {
                absolute("linux.namespaces", path)?;
            }
        }
        for (key, paths) in [
            ("linux.maskedPaths", linux.masked_paths()),
            ("linux.readonlyPaths", linux.readonly_paths()),
        ] {
            for path in paths.iter().flatten() {
                absolute(key, path.as_ref())?;
            }
        }
        ensure!(
            self.namespace(Kind::Mount)
                .is_none_or(|namespace| namespace.path().is_none()),
            "linux.namespaces: another container's mount namespace cannot be joined"
        );
        ensure!(
            linux.intel_rdt().is_none(),
            "linux.intelRdt is not supported"
        );
        let moves_devices = linux.net_devices().iter().flatten().next().is_some();
        ensure!(
            !moves_devices || self.namespace(Kind::Network).is_some(),
            "linux.netDevices: unable to move network devices without a NET namespace"
        );
        ensure!(
            !moves_devices || !srt_sys::procfs::is_rootless(),
            "linux.netDevices: network devices are not supported for rootless containers"
        );
        super::seccomp_agent::is_wanted(linux)?;
        Ok(())
    }

    /// Whether the container's root is the host's own, as in the bundles that `bundle` writes.
    pub fn is_host(&self) -> bool {
        self.rootfs == Path::new("/")
    }

    /// The SELinux label of what is mounted for it. Ask on the host: inside, SELinux seems to be off.
    pub fn mount_label(&self) -> Option<&str> {
        self.linux
            .mount_label()
            .as_deref()
            .filter(|label| !label.is_empty() && super::selinux::is_enabled())
    }

    pub fn origin(&self) -> Option<srt_protocol::cluster::Origin> {
        srt_protocol::cluster::Origin::of(|key| self.spec.annotations().as_ref()?.get(key))
    }

    pub fn whole_spec(&self) -> Spec {
        let mut spec = self.spec.clone();
        spec.set_process(Some(self.process.clone()))
            .set_linux(Some(self.linux.clone()));
        spec
    }

    pub fn namespaces(&self) -> &[LinuxNamespace] {
        self.linux.namespaces().as_deref().unwrap_or_default()
    }

    pub fn namespace(&self, kind: Kind) -> Option<&LinuxNamespace> {
        self.namespaces()
            .iter()
            .find(|namespace| namespace.typ() == kind)
    }

    /// Whether the container gets a new namespace of this kind.
    pub fn makes(&self, kind: Kind) -> bool {
        self.namespace(kind)
            .is_some_and(|namespace| namespace.path().is_none())
    }
}

fn absolute(key: &str, path: &Path) -> Result<()> {
    ensure!(
        path.is_absolute(),
        "{key}: {path:?} is not an absolute path"
    );
    Ok(())
}
