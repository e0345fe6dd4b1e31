//! The file rules of one settings file, with their paths resolved.

use std::path::{Path, PathBuf};

use super::denials::Effect;
use super::expand::{Sense, expand};
use super::names::{GIT_CONFIG, GIT_HOOKS, Names};
use super::placement::{Placed, place, place_all};
use super::resolve::resolve;
use super::set::PathSet;
use super::{PRIVATE_FOLDER, PROTECTED_NAME, SETTINGS_FILE, is_kernels, key};
use crate::policy::{Context, Error, Rule, Verdict, git};
use crate::settings::{CredentialMode, Filesystem, PathEntry, Settings};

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
    /// What the owner is asked about before it is written.
    pub ask_write: PathSet,
    /// What changes only in a private copy.
    pub hold: PathSet,
    /// What the undo record leaves out.
    pub unrecorded: PathSet,
    /// What the owner has granted and revoked since the start.
    pub changes: super::Changes,
    /// The files that are shown with placeholders for their secrets.
    pub masked: PathSet,
    /// The symlinks on the way to a denied path.
    pub pinned: PathSet,
    /// The symlinks on the way to an allowed path.
    pub approaches: Vec<PathBuf>,
    /// The folders that only this sandbox sees.
    pub private: PathSet,
    /// The project's own caches.
    pub caches: Vec<crate::policy::caches::Cache>,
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
    /// What the settings hide or mask, and the symlinks on the way there.
    pub(super) concealed: PathSet,
    /// The places at which the kubelet prepares the next version of a concealed file.
    pub(super) versions: PathSet,
    /// The entries that deny, kept so that their symlinks can be followed again.
    pub(super) denials: Vec<(Placed, Effect)>,
    pub(super) warnings: Vec<String>,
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
            let effect = if hides_sources {
                Effect::Hide
            } else {
                Effect::Freeze
            };
            let rule = Rule::bare(SETTINGS_FILE);
            layer.add_denial(Placed::literal(&context.cwd.join(source), rule), effect);
        }
        for program in context.programs.iter().filter(|_| !off) {
            let placed = Placed::literal(program, Rule::bare(super::OWN_PROGRAM));
            layer.add_denial(placed, Effect::Freeze);
        }
        layer.add_grants(settings, files, context)?;
        if !off {
            layer.add_caches(settings, context)?;
        }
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
                names.add_protected_root(top, rule);
            }
            // A container's variables are not this process's.
            let variable = |name: &str| std::env::var_os(name).filter(|_| !context.container);
            names.set_home(context.home.as_deref(), variable);
            layer.guards_hooks = !names.lifts(GIT_HOOKS);
            layer.guards_config = !names.lifts(GIT_CONFIG) && !files.allow_git_config;
            layer.names = Some(names);
            for (at, rule) in super::hidden_git::targets(&layer, context)? {
                layer.deny_found(at, rule, Effect::Freeze);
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
        let asked = place_all(&files.ask_write, key::ASK_WRITE, context)?;
        let held = place_all(&files.hold, key::HOLD, context)?;
        for placed in place_all(&settings.history.exclude, "history.exclude", context)? {
            placed.add_to(&mut self.unrecorded);
        }
        // Seatbelt can neither park a call nor mount a copy.
        if cfg!(target_os = "macos") {
            frozen.extend(asked.into_iter().chain(held))
        } else {
            for placed in held {
                placed.add_to(&mut self.hold);
                placed
                    .at
                    .links
                    .iter()
                    .for_each(|link| self.pinned.insert(link.clone(), placed.rule.clone()));
            }
            asked
                .iter()
                .for_each(|placed| placed.add_to(&mut self.ask_write))
        }
        let mut masked = Vec::new();
        for file in &settings.credentials.files {
            let placed = place(&file.path.as_str().into(), "credentials.files", context)?;
            match file.mode {
                CredentialMode::Deny => hidden.extend(placed),
                CredentialMode::Mask => masked.extend(placed),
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
        let asked = place_all(&files.ask_read, key::ASK_READ, context)?;
        // A symlink in its place would lead the proxy to any other socket.
        if let Some(mitm) = &settings.network.mitm_proxy {
            hidden.push(Placed::literal(
                mitm.socket_path.as_ref(),
                Rule::bare("network.mitmProxy.socketPath"),
            ));
        }
        let secrets = context.hidden.iter();
        hidden.extend(secrets.map(|path| Placed::literal(path, Rule::bare("credentials.files"))));
        hidden.extend(asked);
        for (entries, effect) in [
            (hidden, Effect::Hide),
            (masked, Effect::Mask),
            (frozen, Effect::Freeze),
        ] {
            entries
                .into_iter()
                .for_each(|placed| self.add_denial(placed, effect));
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
            let rule = git::REPOSITORY;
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
                        placed.add_to(set);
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

    /// Replaces the write patterns and the protected names by the paths that they match now.
    pub(super) fn expand_writes(&mut self) -> Result<(), Error> {
        for (at, rule) in expand(self.allow_write.take_globs(), Sense::Allows)? {
            self.allow_write.insert(at.path, rule);
        }
        let mut denied = expand(self.deny_write.take_globs(), Sense::Denies)?;
        denied.extend(super::existing::protected(self));
        denied.extend(expand(self.hold.take_globs(), Sense::Denies)?);
        denied.extend(
            self.hold
                .literals()
                .map(|(path, rule)| (resolve(path), rule.clone())),
        );
        for (at, rule) in denied {
            self.deny_found(at, rule, Effect::Freeze);
        }
        Ok(())
    }

    pub(super) fn may_read(&self, path: &Path) -> Verdict {
        self.changed_reading(path, self.reading_by_settings(path))
    }

    /// No answer opens what is denied or masked.
    fn reading_by_settings(&self, path: &Path) -> Verdict {
        let verdict = self.reading_by(path, |_| true);
        if verdict.rule.key != key::ASK_READ {
            return verdict;
        }
        let unasked = self.reading_by(path, |rule| rule.key != key::ASK_READ);
        let masked = self.masked.covering(path).cloned().map(Verdict::deny);
        Some(unasked)
            .filter(|unasked| !unasked.allowed)
            .or(masked)
            .unwrap_or(verdict)
    }

    fn reading_by(&self, path: &Path, counts: impl Fn(&Rule) -> bool) -> Verdict {
        if let Some(rule) = self.hiding_copy(path) {
            return Verdict::deny(rule.clone());
        }
        let Some((denial, rule)) = self.deny_read.closest_of(path, counts) else {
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
        self.changing(path, Some(is_old))
    }

    /// Whether `allowWrite` names a part of what is held.
    fn is_exempt_from_hold(&self, path: &Path) -> bool {
        let depth = |list: &PathSet| list.closest(path).map(|((depth, _), _)| depth);
        depth(&self.allow_write) > depth(&self.hold)
    }

    /// Without `is_old` the change is to a private copy, so no name is protected.
    pub(super) fn changing(&self, path: &Path, is_old: Option<&dyn Fn(&Path) -> bool>) -> Verdict {
        let changed = self.changes.at(path, true);
        let unlifted = |list: &'_ PathSet| {
            let ((depth, _), rule) = list.closest(path)?;
            (!changed.is_some_and(|changed| changed.lifts(depth, rule))).then(|| rule.clone())
        };
        let revoked = || {
            changed
                .filter(|changed| !changed.allows())
                .map(|changed| changed.rule.clone())
        };
        if let Some(rule) = unlifted(&self.deny_write)
            .or_else(|| self.pinned.exactly(path).cloned())
            .or_else(revoked)
        {
            return Verdict::deny(rule);
        }
        let reading = self.may_read(path);
        if !reading.allowed {
            return reading;
        }
        if let Some(rule) = self.private.covering(path) {
            return Verdict::allow(rule.clone());
        }
        if let Some(verdict) = self.caches.iter().find_map(|cache| cache.may_change(path)) {
            return verdict;
        }
        if let Some(rule) = unlifted(&self.hold).filter(|_| !self.is_exempt_from_hold(path)) {
            return Verdict {
                allowed: is_old.is_none(),
                rule,
            };
        }
        let protecting = |path: &Path| self.names.as_ref()?.protecting(path, is_old?);
        let is_granted = |rule: &Rule| {
            changed.is_some_and(|changed| protecting(changed.root(path)).as_ref() == Some(rule))
        };
        if let Some(rule) = protecting(path)
            .filter(|rule| !is_granted(rule))
            .or_else(|| unlifted(&self.ask_write))
        {
            return Verdict::deny(rule);
        }
        match self
            .allow_write
            .covering(path)
            .or(changed.map(|changed| changed.rule))
        {
            _ if is_kernels(path) => Verdict::deny(super::UNLISTED),
            Some(rule) => Verdict::allow(rule.clone()),
            None if self.writes_by_default => Verdict::allow(Rule::bare("filesystem.default")),
            None => Verdict::deny(super::UNLISTED),
        }
    }
}
