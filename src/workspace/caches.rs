//! Making a project's caches ready for a run.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use config_translator::policy::Context;
use config_translator::policy::caches::Cache;
use config_translator::policy::files::{FilePolicy, resolve};
use config_translator::settings::CacheKind;
use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat};

use super::store::{GUARDED, Project, UNGUARDED};
use super::{tree, warm};

/// How one launch gets its caches.
pub struct Provision<'a> {
    pub files: &'a FilePolicy,
    pub context: &'a Context,
    /// Where the folder of the project's caches will be when they are mounted, if not at its path.
    pub staged_at: Option<&'a Path>,
}

impl Provision<'_> {
    /// Chooses the caches that hold no hard link, for a sandbox in which nothing would copy a
    /// linked file before it is written.
    pub fn without_guard(context: &mut Context) {
        if let Some(folder) = &mut context.caches.project {
            folder.set_file_name(UNGUARDED);
        }
    }

    /// Makes what is missing, and gives what to tell the user. A cache that cannot be made is not
    /// writable in this run.
    pub fn make(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let wanted = self.context.caches.project.as_ref();
        let Some(set) = wanted.filter(|_| self.files.caches().next().is_some()) else {
            return notes;
        };
        let set = resolve(set).path;
        let folder = set.parent().unwrap_or(&set);
        let project = Project::open(folder, &self.context.cwd).inspect_err(|error| {
            notes.push(format!("no cache can be written: {folder:?}: {error:#}"));
        });
        let mut failure = None;
        for cache in self.files.caches() {
            let made = project.as_ref().ok().and_then(|project| {
                let made = self.make_one(cache, project, set.ends_with(GUARDED), &mut notes);
                let path = &cache.path;
                let note = |error| format!("the cache {path:?} cannot be written: {error:#}");
                made.map_err(|error| _ = failure.get_or_insert(note(error)))
                    .ok()
            });
            let source = self.staged_at.unwrap_or(&set).join(&cache.name);
            cache.settle(made.as_ref().map(|status| (source, status)));
        }
        notes.extend(failure);
        notes
    }

    fn make_one(
        &self,
        cache: &Cache,
        project: &Project,
        may_link: bool,
        notes: &mut Vec<String>,
    ) -> Result<Metadata> {
        let kind = cache.tool.kind;
        if !cache.kept.exists() {
            let _lock = project.lock()?;
            if kind == CacheKind::Lock {
                make_empty(&cache.kept, kind)?;
            } else if !cache.kept.exists() {
                // Nobody sees a cache that is half filled.
                let draft = project.folder.join("draft");
                tree::remove(&draft)?;
                fs::create_dir(&draft)?;
                if cache.may_warm && !warm::warm(cache, &draft, self.files, may_link) {
                    notes.push(format!(
                        "this project's cache starts with part of {:?}: at most {} files, of which {} MiB are copied",
                        cache.path,
                        warm::MAX_FILES,
                        warm::MAX_COPIED >> 20
                    ));
                }
                fs::create_dir_all(cache.kept.parent().unwrap_or(&project.folder))?;
                fs::rename(&draft, &cache.kept)?;
            }
        }
        let status = cache.kept.symlink_metadata()?;
        ensure!(
            is_a(&status, kind),
            "the project's is damaged; clear it with `srt-runtime cache clear`"
        );
        if !cache.is_mounted {
            link_configuration(cache)?;
            return Ok(status);
        }
        let point = cache.path.symlink_metadata();
        let point = point.or_else(|_| make_empty(&cache.path, kind));
        ensure!(
            is_a(&point.context("making its mount point")?, kind),
            "the host has something else there"
        );
        for shared in &cache.shared {
            make_shared_point(cache, shared).with_context(|| format!("opening {shared:?}"))?;
        }
        Ok(status)
    }
}

/// Tells a policy that was made afresh of the caches that [`Provision::make`] has made.
pub fn recall_caches(files: &FilePolicy) {
    for cache in files.caches() {
        let status = cache.kept.symlink_metadata().ok();
        let status = status.filter(|status| is_a(status, cache.tool.kind));
        cache.settle(status.as_ref().map(|status| (cache.kept.clone(), status)));
    }
}

fn is_a(status: &Metadata, kind: CacheKind) -> bool {
    match kind {
        CacheKind::Folder => status.is_dir(),
        CacheKind::Lock | CacheKind::Ledger => status.is_file(),
    }
}

fn make_empty(path: &Path, kind: CacheKind) -> io::Result<Metadata> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    unless_present(match kind {
        CacheKind::Folder => fs::create_dir(path),
        CacheKind::Lock | CacheKind::Ledger => File::create_new(path).map(drop),
    })?;
    path.symlink_metadata()
}

fn unless_present(made: io::Result<()>) -> io::Result<()> {
    match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

/// Makes the place in the project's cache at which a part of the host's will be mounted.
fn make_shared_point(cache: &Cache, shared: &Path) -> Result<()> {
    if !shared.exists() {
        fs::create_dir_all(shared)?;
    }
    let mut folder = tree::enter(CWD, &cache.kept)?;
    let mut names = shared.strip_prefix(&cache.path)?.iter().peekable();
    while let Some(name) = names.next() {
        if names.peek().is_none() && !shared.is_dir() {
            let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            openat(&folder, name, flags, Mode::RUSR | Mode::WUSR)?;
        } else {
            unless_present(mkdirat(&folder, name, Mode::RWXU).map_err(Into::into))?;
            folder = tree::enter(&folder, name)?;
        }
    }
    Ok(())
}

/// A tool whose whole home folder moves must still find the user's configuration.
fn link_configuration(cache: &Cache) -> io::Result<()> {
    for name in cache.tool.siblings {
        let (target, link) = (
            cache.path.with_file_name(name),
            cache.kept.with_file_name(name),
        );
        if target.exists() {
            unless_present(symlink(target, link))?;
        }
    }
    Ok(())
}

/// Sets the variables that lead the tools to caches that are not mounted.
pub fn point_tools(files: &FilePolicy, environment: &mut Vec<(OsString, OsString)>) {
    let is_ready = |cache: &&Cache| !cache.is_mounted && cache.source().is_some();
    for cache in files.caches().filter(is_ready) {
        let variables = cache.tool.variables;
        for (index, (name, rest)) in variables.iter().enumerate() {
            let steps = Path::new(rest).iter().count();
            let value: PathBuf = cache
                .kept
                .ancestors()
                .nth(steps)
                .unwrap_or(&cache.kept)
                .into();
            match environment.iter_mut().find(|(own, _)| own == name) {
                Some((_, old)) => *old = value.into(),
                None if index + 1 == variables.len() => {
                    environment.push((name.into(), value.into()))
                }
                None => {}
            }
        }
        if let Some((name, option)) = cache.tool.option {
            let mut option = OsString::from(option);
            option.push(&cache.kept);
            match environment.iter_mut().find(|(own, _)| own == name) {
                Some((_, options)) => options.extend([" ".as_ref(), option.as_os_str()]),
                None => environment.push((name.into(), option)),
            }
        }
    }
}

/// pnpm chooses its store by making a folder beside it, which a sandbox may not. It would then move the
/// store into the project, and refuse what was installed outside. So it is told what it would have chosen.
pub fn pin_pnpm_store(
    files: &FilePolicy,
    context: &Context,
    environment: &mut Vec<(OsString, OsString)>,
) {
    let Some(cache) = files.caches().find(|cache| {
        cache.tool.name == "pnpm/store" && cache.is_mounted && cache.source().is_some()
    }) else {
        return;
    };
    let configs = [".npmrc", "pnpm-workspace.yaml"]
        .map(|name| context.cwd.join(name))
        .into_iter();
    let homes = context.home.iter().flat_map(|home| {
        [".npmrc", ".config/pnpm/rc", ".config/pnpm/config.yaml"].map(|name| home.join(name))
    });
    let names_store = |text: Vec<u8>| {
        ["store-dir", "storeDir"]
            .iter()
            .any(|key| String::from_utf8_lossy(&text).contains(key))
    };
    let device = |path: &Path| {
        path.metadata()
            .map(|status| std::os::unix::fs::MetadataExt::dev(&status))
            .ok()
    };
    if device(&cache.path) != device(&context.cwd)
        || configs.chain(homes).any(|config| {
            config_translator::policy::git::read_small(&config).is_ok_and(names_store)
        })
    {
        return;
    }
    // pnpm 10 reads the second, about which npm warns.
    let names = ["pnpm_config_store_dir"].into_iter().chain(
        context
            .cwd
            .join("pnpm-lock.yaml")
            .exists()
            .then_some("npm_config_store_dir"),
    );
    for name in names {
        if !environment.iter().any(|(own, _)| own == name) {
            environment.push((name.into(), cache.path.clone().into()));
        }
    }
}
