//! The workload's Landlock rules. They refuse every write that the guard does not perform, and
//! keep the workload from tracing any process outside them, the guard included.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use config_translator::policy::files::FilePolicy;
use landlock::{
    ABI, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    Scope, make_bitflags,
};
use rustix::fs::{FileType, Mode, OFlags, fcntl_getfl, fstat};

use super::terminal;

pub type Rights = BitFlags<AccessFs>;
pub const READ: Rights = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const WRITE: Rights = make_bitflags!(AccessFs::{WriteFile | Truncate});

pub fn every_change() -> Rights {
    AccessFs::from_write(ABI::V3)
}

pub fn scopes_signals() -> bool {
    srt_sys::landlock::abi() >= 6
}

/// A ruleset in the making. Rights that the kernel does not know are left out.
pub struct Rules(RulesetCreated, Rights);

impl Rules {
    pub fn new(handled: Rights, scopes_signals: bool) -> Result<Self> {
        let mut ruleset = Ruleset::default().handle_access(handled)?;
        if handled.contains(AccessFs::ResolveUnix) {
            ruleset = ruleset.scope(Scope::AbstractUnixSocket)?;
        }
        if scopes_signals {
            ruleset = ruleset.scope(Scope::Signal)?;
        }
        Ok(Self(
            ruleset.create().context("making a Landlock ruleset")?,
            handled,
        ))
    }

    /// A path that cannot be opened needs no grant.
    pub fn grant(&mut self, path: impl AsRef<Path>, rights: Rights) -> Result<()> {
        let path = path.as_ref();
        match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Ok(fd) => self
                .grant_to(fd.as_fd(), rights)
                .with_context(|| format!("granting access to {}", path.display())),
            Err(_) => Ok(()),
        }
    }

    fn grant_to(&mut self, fd: BorrowedFd<'_>, rights: Rights) -> Result<()> {
        let is_folder = FileType::from_raw_mode(fstat(fd)?.st_mode).is_dir();
        let rights = rights
            & self.1
            & if is_folder {
                Rights::all()
            } else {
                AccessFs::from_file(ABI::V9)
            };
        if !rights.is_empty() {
            (&mut self.0).add_rule(PathBeneath::new(fd, rights))?;
        }
        Ok(())
    }

    /// There is none on a kernel without Landlock.
    pub fn finish(self) -> Option<OwnedFd> {
        self.0.into()
    }
}

/// What the rules of one sandbox have to do.
pub struct LandlockOptions<'a> {
    pub files: &'a FilePolicy,
    /// The guard performs the allowed writes.
    pub refuses_writes: bool,
    /// Processes under different rulesets cannot then signal each other, so it does not suit a
    /// container that is entered later.
    pub scopes_signals: bool,
    /// Without mounts of its own: the devices that it may open. The rules then also hide paths.
    pub host_devices: Option<Vec<PathBuf>>,
    /// Only the guard reaches a Unix socket that was made outside.
    pub confines_sockets: bool,
    /// The workload gets this process's standard descriptors.
    pub has_stdio: bool,
}

/// Call it in the finished root, with the workload's stdio.
pub fn workload_ruleset(options: &LandlockOptions<'_>) -> Result<Option<OwnedFd>> {
    // The first version lets no file move between folders, which matters unless the guard moves them.
    if srt_sys::landlock::abi() < 2 - i32::from(options.refuses_writes) {
        return Ok(None);
    }
    let hides = options.host_devices.is_some();
    // With no guard these rules still stop what a read-only mount lets through, such as a FIFO.
    let roots = options
        .files
        .layers()
        .last()
        .filter(|layer| !options.refuses_writes && !layer.writes_by_default);
    let changes = if options.refuses_writes || roots.is_some() {
        every_change()
    } else {
        AccessFs::MakeBlock | AccessFs::Refer
    };
    let mut handled = if hides { changes | READ } else { changes };
    handled.set(AccessFs::ResolveUnix, options.confines_sockets);
    let mut rules = Rules::new(handled, options.scopes_signals)?;
    // So that a datagram can name a listed socket, as `logger` does.
    let listed = options
        .files
        .layers()
        .iter()
        .flat_map(|layer| &layer.sockets)
        .flat_map(|sockets| sockets.literals());
    for (socket, _) in listed.filter(|_| options.confines_sockets) {
        if socket
            .symlink_metadata()
            .is_ok_and(|status| status.file_type().is_socket())
            && options.files.may_connect_unix(socket).allowed
        {
            rules.grant(socket, AccessFs::ResolveUnix.into())?;
        }
    }
    if !options.refuses_writes {
        rules.grant("/", AccessFs::Refer.into())?;
    }
    for (root, _) in roots.iter().flat_map(|layer| layer.allow_write.literals()) {
        rules.grant(root, every_change())?;
    }
    for cache in options.files.caches().filter(|_| roots.is_some()) {
        if cache.is_mounted && cache.source().is_some() {
            rules.grant(&cache.path, every_change())?;
        }
    }
    let private = options
        .files
        .layers()
        .iter()
        .flat_map(|layer| layer.private.literals());
    for (folder, _) in private.filter(|(folder, _)| options.files.is_private(folder)) {
        rules.grant(folder, every_change() | READ)?;
    }
    match &options.host_devices {
        None => ["/dev", "/proc"]
            .iter()
            .try_for_each(|tree| rules.grant(tree, WRITE))?,
        Some(devices) => devices
            .iter()
            .try_for_each(|device| rules.grant(device, WRITE | READ))?,
    }
    // So that `/dev/stdout` can be opened. The kernel takes no rule for a pipe, and needs none.
    for fd in terminal::stdio().into_iter().filter(|_| options.has_stdio) {
        let _ = match fcntl_getfl(fd).map(|flags| flags & OFlags::RWMODE) {
            Ok(OFlags::RDWR) => rules.grant_to(fd, WRITE | AccessFs::ReadFile),
            Ok(OFlags::WRONLY) => rules.grant_to(fd, WRITE),
            _ => rules.grant_to(fd, AccessFs::ReadFile.into()),
        };
    }
    if hides {
        grant_reads(&mut rules, options.files)?;
    }
    Ok(rules.finish())
}

/// Landlock can only grant, so a path is hidden by granting all that lies beside the way to it.
fn grant_reads(rules: &mut Rules, files: &FilePolicy) -> Result<()> {
    let lists = files
        .layers()
        .iter()
        .flat_map(|layer| [&layer.deny_read, &layer.allow_read]);
    let mut turns: BTreeSet<&Path> = lists
        .flat_map(|list| list.literals())
        .map(|(path, _)| path)
        .collect();
    turns.retain(|path| {
        !path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
    });
    // The host's devices are closed too. The harmless ones have been granted by name.
    turns.insert(Path::new("/dev/shm"));
    let is_open = |path: &Path| {
        let is_device = path.parent() == Some(Path::new("/dev")) && !path.ends_with("shm");
        !is_device && files.may_read(path).allowed
    };
    let mut pending = vec![PathBuf::from("/")];
    while let Some(path) = pending.pop() {
        let beneath: Vec<&Path> = turns
            .range(path.as_path()..)
            .copied()
            .take_while(|turn| turn.starts_with(&path))
            .filter(|turn| *turn != path)
            .collect();
        if beneath.is_empty() {
            if is_open(&path) && !path.is_symlink() {
                rules.grant(&path, READ)?;
            }
            continue;
        }
        if is_open(&path) && beneath.iter().all(|turn| turn.is_file() || is_open(turn)) {
            rules.grant(&path, AccessFs::ReadDir.into())?;
        }
        let depth = path.components().count();
        let mut inside: BTreeSet<PathBuf> = beneath
            .iter()
            .map(|turn| turn.components().take(depth + 1).collect())
            .collect();
        inside.extend(
            fs::read_dir(&path)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path()),
        );
        pending.extend(inside);
    }
    Ok(())
}
