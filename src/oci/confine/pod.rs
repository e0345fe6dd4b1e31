//! The members of a pod, and recognising the network namespace that each arrives with.
//!
//! The engine names the namespace of the pod's first container, which by then is an inner one. A
//! link in the state root leads from its inode to that container, so no annotation is trusted.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::handover::Request;
use super::{Plan, handover};
use crate::node::Layers;
use crate::state::{Container, Root};

pub struct Pod {
    pub owner: String,
    pub layers: Layers,
    /// The network rules that the owner started with.
    pub rules: Value,
    pub outer: File,
}

/// Members with equal rules can share a namespace, since neither gains by the other's proxy.
pub fn rules(layers: &Layers) -> Value {
    if layers.cluster.is_some() {
        // The whole Pod follows one policy.
        return "cluster".into();
    }
    // Which is the profile matters too, since `update` replaces only the other.
    json!([&layers.profile, &layers.own].map(|layer| layer.as_ref().map(|layer| &layer.network)))
}

fn link(root: &Path, inode: u64) -> PathBuf {
    root.join(format!(".network-{inode}"))
}

pub fn remember(container: &Container, inode: u64) -> Result<()> {
    let link = link(container.folder.root(), inode);
    // The inode may have been that of a namespace which has ended.
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(&container.record.id, &link)
        .with_context(|| format!("making {}", link.display()))
}

/// The containers that have joined one namespace of the engine's, each as a file with its id.
pub struct Siblings {
    folder: PathBuf,
    /// Held while one of them starts.
    _lock: File,
}

impl Siblings {
    pub fn lock(container: &Container, outer: u64) -> Result<Self> {
        let folder = container.folder.root().join(format!(".members-{outer}"));
        fs::create_dir_all(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock()?;
        fs::write(folder.join(&container.record.id), "")?;
        Ok(Self {
            folder,
            _lock: lock,
        })
    }

    /// The inner namespace of one that runs under the rules of `plan`. Each has a proxy of its own there, so
    /// that none depends on another.
    pub fn inner(&self, plan: &Plan) -> Option<File> {
        let root = Root::new(Some(&plan.state_root)).ok()?;
        fs::read_dir(&self.folder)
            .ok()?
            .flatten()
            .find_map(|entry| {
                let other = root.find(entry.file_name().to_str()?).ok()??;
                let theirs = Plan::of(&other).ok().filter(|theirs| {
                    theirs.outer == plan.outer && rules(&theirs.layers) == rules(&plan.layers)
                });
                theirs
                    .and(other.record.inner_network)
                    .and(other.init().ok()?)?;
                let entry = srt_sandbox::launch::entry::Entry::receive(
                    &handover::ask(&other, &Request::Enter, &[]).ok()?,
                )
                .ok()?;
                entry
                    .namespaces
                    .get(oci_spec::runtime::LinuxNamespaceType::Network)?
                    .try_clone()
                    .ok()
            })
    }
}

pub fn forget(container: &Container) {
    if let Some(outer) = container
        .record
        .confined
        .then(|| Plan::of(container).ok()?.outer)
        .flatten()
    {
        let folder = container.folder.root().join(format!(".members-{outer}"));
        let _ = fs::remove_file(folder.join(&container.record.id))
            .and_then(|()| fs::remove_dir(folder));
    }
    srt_protocol::control::Registry::new(container.folder.root()).forget(&container.control_name());
    let link = container
        .record
        .inner_network
        .map(|inode| link(container.folder.root(), inode));
    if let Some(link) = link
        .filter(|link| fs::read_link(link).is_ok_and(|id| id == Path::new(&container.record.id)))
    {
        let _ = fs::remove_file(link);
    }
}

/// A namespace that is not recognised serves as an outer one. If it is an inner one after all, it
/// leads nowhere.
pub fn find(root: &Root, namespace: &File) -> Result<Option<Pod>> {
    let inode = namespace.metadata()?.ino();
    let Ok(id) = fs::read_link(link(root.path(), inode)) else {
        return Ok(None);
    };
    let Some(owner) = root.find(&id.to_string_lossy())? else {
        return Ok(None);
    };
    // A sidecar that is running holds its inner namespace, so the inode has not been reused.
    if owner.record.inner_network != Some(inode) || owner.init()?.is_none() {
        return Ok(None);
    }
    let (rules, fds) = handover::ask(&owner, &Request::Network, &[])?.receive()?;
    let outer = fds
        .into_iter()
        .next()
        .context("the pod's sidecar sent no namespace")?
        .into();
    Ok(Some(Pod {
        layers: Plan::of(&owner)?.layers,
        owner: owner.record.id,
        rules,
        outer,
    }))
}

/// A pause container has the least weight that there is, so a busy member would starve its proxy.
pub fn lend_weight(member: &Container, owner: &mut Container) -> Result<()> {
    let shares = |container: &Container| container.cgroup().ok()?.resources().shares();
    let lent = match (shares(member), shares(owner)) {
        (Some(more), Some(own)) if more > own => {
            owner.set_limits(&serde_json::json!({"cpu": {"shares": more}}))
        }
        _ => Ok(()),
    };
    owner.unlock();
    lent
}
