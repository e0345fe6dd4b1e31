//! The mounts that put a project's caches where the tools look for the host's.

use std::path::Path;

use oci_spec::runtime::Mount;

use super::{MountPlan, mount};
use crate::policy::caches::Cache;
use crate::policy::files::{FilePolicy, resolve};

const WRITABLE: &str = "rbind rw nosuid nodev";

impl MountPlan {
    /// This plan with the caches of `files` in it.
    pub(super) fn with_caches(mut self, files: &FilePolicy, guarded: bool) -> Self {
        for cache in files.caches().filter(|cache| cache.is_mounted) {
            if let Some(source) = cache.source() {
                self.mounts.retain_mut(|mount| suit(mount, cache));
                self.add_cache(cache, source, guarded);
            } else {
                // The host's stays in view, so what is hidden in it keeps its mask.
                self.mounts
                    .retain(|mount| !(cache.replaces(mount.destination()) && has(mount, "rw")));
            }
            self.mounts
                .sort_by(|a, b| a.destination().cmp(b.destination()));
        }
        self
    }

    fn add_cache(&mut self, cache: &Cache, source: &Path, guarded: bool) {
        let path = &cache.path;
        let mut mounts = self.mounts.iter_mut();
        let above = mounts.rfind(|mount| path.starts_with(mount.destination()));
        match above {
            // The way to it is made inside the hidden folder.
            Some(hidden) if hidden.typ().as_deref() == Some("tmpfs") => {
                let options = hidden.options_mut().iter_mut().flatten();
                for mode in options.filter(|option| *option == "mode=000") {
                    *mode = "mode=111".to_owned();
                }
            }
            // The host has removed its own, or put a symlink there.
            _ if !path.exists() || resolve(path).path != *path => return,
            above if !guarded => {
                let top = above.as_ref().map(|above| above.destination().clone());
                let top = top.unwrap_or_else(|| "/".into());
                if above.map_or(self.root_is_writable, |above| has(above, "rw")) {
                    // A mount point cannot be renamed, so no other folder can take this path.
                    let between = path.ancestors().skip(1).take_while(|at| *at != top);
                    self.mounts
                        .extend(between.map(|pin| mount("bind", pin, pin, WRITABLE)));
                }
            }
            _ => {}
        }
        self.mounts.push(mount("bind", source, path, WRITABLE));
        for shared in cache.shared.iter().filter(|shared| shared.exists()) {
            if !self.mounts.iter().any(|one| one.destination() == shared) {
                self.mounts.push(mount("bind", shared, shared, WRITABLE));
            }
        }
    }
}

/// Turns a mount that was planned for the host's cache to the project's. Says whether to keep it.
fn suit(mount: &mut Mount, cache: &Cache) -> bool {
    let at = mount.destination();
    let Ok(inside) = at.strip_prefix(&cache.path) else {
        return true;
    };
    if inside.as_os_str().is_empty() {
        return false;
    }
    if cache.shared.iter().any(|shared| at.starts_with(shared)) {
        return true;
    }
    let own = cache.source().map(|source| source.join(inside));
    let Some(own) = own.filter(|own| own.exists() && resolve(own).path == *own) else {
        return false;
    };
    if mount.source().as_ref() == Some(at) {
        mount.set_source(Some(own));
    }
    true
}

fn has(mount: &Mount, option: &str) -> bool {
    mount.options().iter().flatten().any(|own| own == option)
}
