//! The file rules that come with a project's caches.

use std::path::Path;

use super::{FilePolicy, Layer, PathSet, is_kernels, resolve};
use crate::policy::caches::{CACHE_STORE, Cache, HOST_CACHE, Location, PROJECT_CACHE, locate};
use crate::policy::{Context, Error, Rule};
use crate::settings::{CacheKind, Settings};

impl FilePolicy {
    /// The project's caches, of every layer.
    pub fn caches(&self) -> impl Iterator<Item = &Cache> {
        self.layers().iter().flat_map(|layer| &layer.caches)
    }
}

impl Layer {
    /// Call it once the settings' own lists are in.
    pub(super) fn add_caches(
        &mut self,
        settings: &Settings,
        context: &Context,
    ) -> Result<(), Error> {
        let has_presets = crate::policy::caches::has_any(settings);
        let stores: Vec<_> = context.caches.stores.iter().map(|s| resolve(s)).collect();
        if let Some(project) = context.caches.project.as_ref().filter(|_| has_presets) {
            let (project, cwd) = (resolve(project).path, resolve(&context.cwd).path);
            let home = context.home.as_ref().map(|home| resolve(home).path);
            let cwd_holds_home = home.is_some_and(|home| home.starts_with(&cwd));
            let all = locate(settings, context)?;
            let by_variables = context.caches.by_variables;
            // One variable moves all of cargo's, and must stay if the user has opened one of them.
            let is_opened = |found: &&Location| {
                self.allow_write
                    .exactly(&resolve(&found.path).path)
                    .is_some()
            };
            let opened = all.iter().filter(|_| by_variables).filter(is_opened);
            let staying: Vec<_> = opened
                .flat_map(|found| found.tool.variables)
                .map(|(name, _)| name)
                .collect();
            for found in &all {
                let path = resolve(&found.path).path;
                if found
                    .tool
                    .variables
                    .iter()
                    .any(|(name, _)| staying.contains(&name))
                {
                    if self.allow_write.exactly(&path).is_none() {
                        self.deny_write
                            .insert(path, Rule::entry(HOST_CACHE, found.name.as_str()));
                    }
                    continue;
                }
                // A cache that was put into the project is the project's own already.
                let is_own = found.is_chosen && path.starts_with(&cwd) && !cwd_holds_home;
                let mut needed = stores.iter().map(|store| &store.path).chain([&cwd]);
                if !is_own && !is_kernels(&path) && !needed.any(|one| one.starts_with(&path)) {
                    self.add_cache(found, &project, !by_variables);
                }
            }
        }
        for store in stores {
            // Hiding has a price, which a user of no preset is spared.
            let list = match has_presets || store.path.exists() {
                true => &mut self.deny_read,
                false => &mut self.deny_write,
            };
            list.insert(store.path, Rule::bare(CACHE_STORE));
            pin(&mut self.pinned, &store.links, &Rule::bare(CACHE_STORE));
        }
        Ok(())
    }

    fn add_cache(&mut self, found: &Location, project: &Path, is_mounted: bool) {
        let (tool, at) = (found.tool, resolve(&found.path));
        let path = &at.path;
        let denial = self.deny_read.closest(path);
        let is_hidden = denial.is_some_and(|((depth, _), _)| depth == path.components().count());
        let is_denied = is_hidden || self.deny_write.covering(path).is_some();
        let overlaps = |cache: &Cache| is_mounted && path.starts_with(&cache.path);
        if is_denied || self.caches.iter().any(overlaps) {
            return;
        }
        if self.allow_write.exactly(path).is_some() {
            return;
        }
        let roots = self.allow_write.literals().map(|(root, _)| root.to_owned());
        let cache = Cache {
            tool,
            path: path.clone(),
            kept: project.join(&found.name),
            name: found.name.clone(),
            is_mounted,
            may_warm: self.may_read(path).allowed,
            shared: roots.filter(|root| root.starts_with(path)).collect(),
            made: Default::default(),
        };
        let host = Rule::entry(HOST_CACHE, found.name.as_str());
        pin(&mut self.pinned, &at.links, &host);
        if tool.kind == CacheKind::Ledger || (!is_mounted && cache.shared.is_empty()) {
            self.deny_write.insert(path.clone(), host);
        }
        if tool.kind == CacheKind::Ledger {
            return;
        }
        let own = Rule::entry(PROJECT_CACHE, found.name.as_str());
        let seen = if is_mounted { path } else { &cache.kept };
        if tool.kind == CacheKind::Folder {
            // Neither it nor a folder above it can then be swapped for another.
            self.pinned.insert(seen.clone(), own.clone());
        }
        if !is_mounted {
            self.allow_write.insert(seen.clone(), own.clone());
            for sibling in tool.siblings {
                let link = seen.with_file_name(sibling);
                self.allow_read.insert(link.clone(), own.clone());
                self.deny_write.insert(link, own.clone());
            }
        }
        if !is_mounted || !cache.may_warm {
            self.allow_read.insert(seen.clone(), own);
            self.approaches.extend(at.links);
        }
        self.caches.push(cache);
    }
}

fn pin(pinned: &mut PathSet, links: &[std::path::PathBuf], rule: &Rule) {
    for link in links {
        pinned.insert(link.clone(), rule.clone());
    }
}
