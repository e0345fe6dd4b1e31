//! The file rules of one settings file, with their paths resolved.

use std::path::{Path, PathBuf};

use super::expand::{Sense, expand};
use super::glob::{Glob, has_wildcard};
use super::names::{GIT_CONFIG, GIT_HOOKS, Names};
use super::resolve::{Resolved, resolve};
use super::set::PathSet;
use super::{PRIVATE_FOLDER, PROTECTED_NAME, SETTINGS_FILE, is_kernels, key};
use crate::policy::{Context, Error, Rule, Verdict, git};
use crate::settings::{CredentialMode, Filesystem, PathEntry, Settings};

/// `PATH_MAX`.
const MAX_ENTRY_BYTES: usize = 4096;
const MAX_PATTERN_BYTES: usize = 512;

/// One layer of a [`super::FilePolicy`].
#[derive(Clone, Debug, Default)]
pub struct Layer {
    /// What is hidden.
    pub deny_read: PathSet,
    /// What is reopened: `allowRead`, and write roots that lie inside a hidden folder.
    pub allow_read: PathSet,
    /// What can be written.
    pub allow_write: PathSet,
    /// What cannot, whatever allows it.
    pub deny_write: PathSet,
    /// The symlinks on the way to a denied path.
    pub pinned: PathSet,
    /// The symlinks on the way to an allowed path.
    pub approaches: Vec<PathBuf>,
    /// The folders that only this sandbox sees.
    pub private: PathSet,
    /// The host's Unix sockets that can be reached. `None` opens them all.
    pub sockets: Option<PathSet>,
    /// A path that no list names can be written.
    pub writes_by_default: bool,
    /// Where names are protected, unless none is.
    pub names: Option<Names>,
    /// git's hooks are guarded.
    pub guards_hooks: bool,
    /// git's configuration is guarded.
    pub guards_config: bool,
    /// The denials, as a filesystem that ignores letter case sees them.
    pub(super) folded: PathSet,
    pub(super) warnings: Vec<String>,
}

/// An entry with its symlinks followed as far as its first wildcard.
struct Placed {
    at: Resolved,
    pattern: Option<String>,
    rule: Rule,
}

fn place(entry: &PathEntry, key: &'static str, context: &Context) -> Result<Vec<Placed>, Error> {
    let fault = |problem: &str| Error::new(key, &entry.path, problem);
    if entry.path.len() > MAX_ENTRY_BYTES || entry.path.contains('\0') {
        return Err(fault("a path has at most 4096 bytes, and none is NUL"));
    }
    let (start, mut rest) = context
        .anchor(&entry.path)
        .ok_or_else(|| fault("HOME is not set, so ~ means nothing"))?;
    let placed = |path: &str, pattern: Option<&str>| Placed {
        at: resolve(&start.join(path)),
        pattern: pattern.map(str::to_owned),
        rule: Rule::entry(key, entry.path.as_str()),
    };
    if !entry.literal {
        // A rule covers what is inside its path anyway.
        rest = if rest == "**" {
            ""
        } else {
            rest.trim_end_matches("/**")
        };
    }
    let names: Vec<&str> = rest
        .split('/')
        .filter(|name| !matches!(*name, "" | "."))
        .collect();
    let first = names
        .iter()
        .position(|name| !entry.literal && has_wildcard(name));
    let Some((base, pattern)) = first.map(|first| names.split_at(first)) else {
        return Ok(vec![placed(rest, None)]);
    };
    if pattern.contains(&"..") || pattern.join("/").len() > MAX_PATTERN_BYTES {
        return Err(fault(
            "after its first wildcard a pattern has at most 512 bytes, and no \"..\"",
        ));
    }
    let mut all = vec![placed(&base.join("/"), Some(&pattern.join("/")))];
    // Whoever writes `app/[id]` for a folder of that name means that folder.
    let bracketed = names
        .iter()
        .rposition(|name| name.contains('[') && !name.contains(['*', '?']));
    if let Some((base, pattern)) = bracketed.map(|last| names.split_at(last + 1))
        && start.join(base.join("/")).symlink_metadata().is_ok()
    {
        let pattern = pattern.join("/");
        all.push(match has_wildcard(&pattern) {
            true => placed(&base.join("/"), Some(&pattern)),
            false => placed(rest, None),
        });
    }
    Ok(all)
}

fn place_all(
    entries: &[PathEntry],
    key: &'static str,
    context: &Context,
) -> Result<Vec<Placed>, Error> {
    let mut all = Vec::new();
    for entry in entries {
        all.extend(place(entry, key, context)?);
    }
    Ok(all)
}

impl Placed {
    fn literal(path: &Path, rule: Rule) -> Self {
        Self {
            at: resolve(path),
            pattern: None,
            rule,
        }
    }

    fn allow(self, set: &mut PathSet) {
        match self.pattern {
            Some(pattern) => set
                .globs
                .push((Glob::new(self.at.path, &pattern), self.rule)),
            None => set.insert(self.at.path, self.rule),
        }
    }

    fn deny(mut self, set: &mut PathSet, pinned: &mut PathSet) {
        for link in self.at.links.drain(..) {
            pinned.insert(link, self.rule.clone());
        }
        self.allow(set);
    }
}

impl Layer {
    pub(super) fn new(
        settings: &Settings,
        context: &Context,
        hides_sources: bool,
    ) -> Result<Self, Error> {
        let nothing = Filesystem::default();
        let files = settings.filesystem.as_ref();
        let off = files.map_or(context.container, |files| files.disabled);
        let files = files.filter(|_| !off).unwrap_or(&nothing);
        let mut layer = Self {
            writes_by_default: off || settings.writes_by_default(),
            ..Self::default()
        };
        for folder in &context.private {
            layer
                .private
                .insert(folder.clone(), Rule::bare(PRIVATE_FOLDER));
        }
        layer.add_denials(settings, files, context)?;
        for source in context.sources.iter().filter(|_| !off || hides_sources) {
            let set = if hides_sources {
                &mut layer.deny_read
            } else {
                &mut layer.deny_write
            };
            Placed::literal(&context.cwd.join(source), Rule::bare(SETTINGS_FILE))
                .deny(set, &mut layer.pinned);
        }
        layer.add_grants(settings, files, context)?;
        let mut names = Names::new(
            resolve(&context.cwd).path,
            settings.search_depth(),
            &files.unprotect,
        )?;
        if !layer.writes_by_default {
            let own = [Some(&context.cwd), context.home.as_ref()]
                .into_iter()
                .flatten();
            let roots = layer
                .allow_write
                .literals()
                .map(|(path, _)| path.to_owned());
            for top in own.map(|folder| resolve(folder).path).chain(roots) {
                let rule = Rule::entry(PROTECTED_NAME, top.to_string_lossy());
                names.add_top(top, rule);
            }
            // A container's variables are not this process's.
            let variable = |name: &str| std::env::var_os(name).filter(|_| !context.container);
            names.set_home(context.home.as_deref(), variable);
            layer.guards_hooks = !names.lifts(GIT_HOOKS);
            layer.guards_config = !names.lifts(GIT_CONFIG) && !files.allow_git_config;
            layer.names = Some(names);
            for (at, rule) in super::hidden_git::targets(&layer, context.home.as_deref())? {
                Placed {
                    at,
                    pattern: None,
                    rule,
                }
                .deny(&mut layer.deny_write, &mut layer.pinned);
            }
        }
        layer.folded.add_folded(&layer.deny_write);
        Ok(layer)
    }

    fn add_denials(
        &mut self,
        settings: &Settings,
        files: &Filesystem,
        context: &Context,
    ) -> Result<(), Error> {
        let mut hidden = place_all(&files.deny_read, key::DENY_READ, context)?;
        let mut frozen = place_all(&files.deny_write, key::DENY_WRITE, context)?;
        for file in &settings.credentials.files {
            let placed = place(&file.path.as_str().into(), "credentials.files", context)?;
            match file.mode {
                CredentialMode::Deny => hidden.extend(placed),
                CredentialMode::Mask => frozen.extend(placed),
            }
        }
        let tls = settings.network.tls_terminate.as_ref();
        if let Some(path) = tls.and_then(|tls| tls.ca_key_path.as_ref()) {
            hidden.extend(place(
                &PathEntry::literal(path),
                "network.tlsTerminate.caKeyPath",
                context,
            )?);
        }
        let secrets = context.hidden.iter();
        hidden.extend(secrets.map(|path| Placed::literal(path, Rule::bare("credentials.files"))));
        for placed in hidden {
            placed.deny(&mut self.deny_read, &mut self.pinned);
        }
        for placed in frozen {
            placed.deny(&mut self.deny_write, &mut self.pinned);
        }
        Ok(())
    }

    fn add_grants(
        &mut self,
        settings: &Settings,
        files: &Filesystem,
        context: &Context,
    ) -> Result<(), Error> {
        let mut writes = place_all(&files.allow_write, key::ALLOW_WRITE, context)?;
        writes.retain(|placed| !is_kernels(&placed.at.path));
        if settings.git.allow_repository {
            let rule = Rule::bare("git.allowRepository");
            match git::repository_of(&resolve(&context.cwd).path) {
                Ok(folder) => writes.extend(folder.map(|folder| Placed::literal(&folder, rule))),
                Err(problem) => self
                    .warnings
                    .push(format!("{rule} opens nothing: {problem}")),
            }
        }
        // A workload could have planted a symlink in these, in this project or in an earlier run.
        let mut untrusted: Vec<PathBuf> =
            writes.iter().map(|placed| placed.at.path.clone()).collect();
        if !context
            .home
            .as_ref()
            .is_some_and(|home| home.starts_with(&context.cwd))
        {
            untrusted.push(resolve(&context.cwd).path);
        }
        untrusted.retain(|folder| folder.parent().is_some());
        // Any link in a container may be its image's.
        untrusted.extend(context.container.then(|| PathBuf::from("/")));
        let sockets = &settings.network.allow_unix_sockets;
        let sockets: Vec<PathEntry> = sockets.iter().map(|path| path.as_str().into()).collect();
        let mut listed = PathSet::default();
        for (entries, set) in [
            (writes, &mut self.allow_write),
            (
                place_all(&files.allow_read, key::ALLOW_READ, context)?,
                &mut self.allow_read,
            ),
            (place_all(&sockets, key::SOCKETS, context)?, &mut listed),
        ] {
            for placed in entries {
                let planted =
                    |link: &&PathBuf| untrusted.iter().any(|folder| link.starts_with(folder));
                match placed.at.links.iter().find(planted) {
                    None => {
                        self.approaches.extend_from_slice(&placed.at.links);
                        placed.allow(set);
                    }
                    Some(link) => self.warnings.push(format!(
                        "{} is left out: a command could have planted the symlink {link:?}. List {:?} instead if you mean it",
                        placed.rule, placed.at.path,
                    )),
                }
            }
        }
        self.sockets = (!settings.network.allow_all_unix_sockets).then_some(listed);
        for (root, rule) in self.allow_write.literals() {
            let closest = self.deny_read.closest(root);
            if closest.is_some_and(|((depth, _), _)| depth < root.components().count()) {
                self.allow_read.insert(root.to_owned(), rule.clone());
            }
        }
        Ok(())
    }

    /// Replaces the read patterns by the paths that they match now.
    pub(super) fn expand_reads(&mut self) -> Result<(), Error> {
        let denied = expand(&std::mem::take(&mut self.deny_read.globs), Sense::Denies)?;
        let allowed = expand(&std::mem::take(&mut self.allow_read.globs), Sense::Allows)?;
        for (at, rule) in allowed {
            // At equal depth a literal outranks a pattern.
            if self.deny_read.exactly(&at.path).is_none() {
                self.allow_read.insert(at.path, rule);
            }
        }
        for (at, rule) in denied {
            Placed {
                at,
                pattern: None,
                rule,
            }
            .deny(&mut self.deny_read, &mut self.pinned);
        }
        Ok(())
    }

    /// Replaces the write patterns and the protected names likewise.
    pub(super) fn expand_writes(&mut self) -> Result<(), Error> {
        for (at, rule) in expand(&std::mem::take(&mut self.allow_write.globs), Sense::Allows)? {
            self.allow_write.insert(at.path, rule);
        }
        let mut denied = expand(&std::mem::take(&mut self.deny_write.globs), Sense::Denies)?;
        denied.extend(super::existing::protected(self));
        for (at, rule) in denied {
            Placed {
                at,
                pattern: None,
                rule,
            }
            .deny(&mut self.deny_write, &mut self.pinned);
        }
        Ok(())
    }

    pub(super) fn may_read(&self, path: &Path) -> Verdict {
        let Some((denial, rule)) = self.deny_read.closest(path) else {
            return Verdict::allow(Rule::bare(key::DENY_READ));
        };
        match self.allow_read.closest(path) {
            Some((grant, rule)) if grant >= denial => Verdict::allow(rule.clone()),
            // No mount hides these along with the root: nothing would run.
            _ if denial.0 == 1 && is_kernels(path) => Verdict::allow(Rule::bare(key::DENY_READ)),
            _ => match self.private.closest(path) {
                Some((own, rule)) if own > denial => Verdict::allow(rule.clone()),
                _ => Verdict::deny(rule.clone()),
            },
        }
    }

    /// Whether this layer opens the socket at `path`.
    pub fn may_connect_unix(&self, path: &Path) -> Verdict {
        let reading = self.may_read(path);
        match self.sockets.as_ref().map(|listed| listed.covering(path)) {
            _ if !reading.allowed => reading,
            None => Verdict::allow(Rule::bare("network.allowAllUnixSockets")),
            Some(Some(rule)) => Verdict::allow(rule.clone()),
            Some(None) => Verdict::deny(Rule::bare(key::SOCKETS)),
        }
    }

    pub(super) fn may_change(&self, path: &Path, is_old: &dyn Fn(&Path) -> bool) -> Verdict {
        if let Some(rule) = self
            .deny_write
            .covering(path)
            .or_else(|| self.pinned.exactly(path))
        {
            return Verdict::deny(rule.clone());
        }
        let reading = self.may_read(path);
        if !reading.allowed {
            return reading;
        }
        if let Some(rule) = self.private.covering(path) {
            return Verdict::allow(rule.clone());
        }
        if let Some(rule) = self
            .names
            .as_ref()
            .and_then(|names| names.protecting(path, is_old))
        {
            return Verdict::deny(rule);
        }
        match self.allow_write.covering(path) {
            _ if is_kernels(path) => Verdict::deny(super::UNLISTED),
            Some(rule) => Verdict::allow(rule.clone()),
            None if self.writes_by_default => Verdict::allow(Rule::bare("filesystem.default")),
            None => Verdict::deny(super::UNLISTED),
        }
    }
}
