//! Idmapped mounts.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxNamespaceType as Kind, Mount};
use srt_sandbox::launch::helper::{end, fork};

use super::options::take;
use crate::bundle::Bundle;
use crate::namespaces;

pub struct Mapping {
    /// A user namespace with the mount's ids.
    pub namespace: File,
    pub is_recursive: bool,
}

impl Mapping {
    /// It takes `idmap` and `ridmap` from `options`. A mount that has those and no ids of its own gets the container's.
    pub fn of(mount: &Mount, options: &mut Vec<String>, bundle: &Bundle) -> Result<Option<Self>> {
        let is_recursive = take(options, &["ridmap"]);
        let has_own = mount
            .uid_mappings()
            .iter()
            .chain(mount.gid_mappings())
            .flatten()
            .next()
            .is_some();
        if !(take(options, &["idmap"]) || is_recursive || has_own) {
            return Ok(None);
        }
        let containers = bundle.namespace(Kind::User);
        ensure!(
            has_own || containers.is_some(),
            "idmap needs uidMappings, or a container with a user namespace"
        );
        if let Some(path) = containers
            .and_then(|namespace| namespace.path().as_ref())
            .filter(|_| !has_own)
        {
            return Ok(Some(Self {
                namespace: File::open(path)?,
                is_recursive,
            }));
        }
        let mut ids = bundle.linux.clone();
        if has_own {
            ids.set_uid_mappings(mount.uid_mappings().clone())
                .set_gid_mappings(mount.gid_mappings().clone());
        }
        let (pid, link) = fork(c"srt-idmap", None, &[], |link| {
            namespaces::make(Kind::User)?;
            link.release().and_then(|()| link.wait())
        })?;
        let namespace = link
            .wait()
            .and_then(|()| namespaces::map_ids(pid, &ids))
            .and_then(|()| Ok(File::open(format!("/proc/{pid}/ns/user"))?));
        end(pid);
        Ok(Some(Self {
            namespace: namespace.context("idmap")?,
            is_recursive,
        }))
    }
}
