//! Holding namespaces, joining them, and making single ones.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxNamespace, LinuxNamespaceType as Kind};
use rustix::io::Errno;
use rustix::thread::{self, LinkNameSpaceType as Type, UnshareFlags};

/// Each kind, with its name under `/proc/PID/ns`.
const KINDS: [(Kind, Type, &str); 8] = [
    (Kind::User, Type::User, "user"),
    (Kind::Pid, Type::ProcessID, "pid"),
    (Kind::Network, Type::Network, "net"),
    (Kind::Ipc, Type::InterProcessCommunication, "ipc"),
    (Kind::Uts, Type::HostNameAndNISDomainName, "uts"),
    (Kind::Cgroup, Type::ControlGroup, "cgroup"),
    (Kind::Time, Type::Time, "time"),
    (Kind::Mount, Type::Mount, "mnt"),
];

fn describe(kind: Kind) -> (Type, &'static str) {
    let (_, typ, name) = KINDS
        .iter()
        .find(|(known, ..)| *known == kind)
        .unwrap_or(&KINDS[0]);
    (*typ, name)
}

/// Open namespaces, at most one of each kind.
#[derive(Debug, Default)]
pub struct Namespaces(Vec<(Kind, File)>);

impl Namespaces {
    /// Those of a spec that it names by path.
    pub fn named_in(listed: &[LinuxNamespace]) -> Result<Self> {
        let named = listed
            .iter()
            .filter_map(|one| Some((one.typ(), one.path().as_ref()?)));
        named
            .map(|(kind, path)| open(kind, path))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Those of a process, given as its name under `/proc`. A kernel may lack only time namespaces.
    pub fn of(process: impl std::fmt::Display) -> Result<Self> {
        let known = KINDS
            .iter()
            .filter(|(kind, ..)| *kind != Kind::Time || Path::new("/proc/self/ns/time").exists());
        let open = |(kind, _, name): &(Kind, _, _)| {
            open(*kind, format!("/proc/{process}/ns/{name}").as_ref())
        };
        known.map(open).collect::<Result<_>>().map(Self)
    }

    /// The reverse of [`Self::parts`], for the far end of a socket.
    pub fn from_parts((kinds, fds): (Vec<Kind>, Vec<OwnedFd>)) -> Result<Self> {
        ensure!(
            kinds.len() == fds.len(),
            "too many open files to receive the container's namespaces"
        );
        Ok(Self(
            kinds
                .into_iter()
                .zip(fds.into_iter().map(File::from))
                .collect(),
        ))
    }

    pub fn parts(&self) -> (Vec<Kind>, Vec<BorrowedFd<'_>>) {
        self.0
            .iter()
            .map(|(kind, file)| (*kind, file.as_fd()))
            .unzip()
    }

    pub fn get(&self, kind: Kind) -> Option<&File> {
        self.0
            .iter()
            .find(|(held, _)| *held == kind)
            .map(|(_, file)| file)
    }

    pub fn set(&mut self, kind: Kind, file: File) {
        self.0.retain(|(held, _)| *held != kind);
        self.0.push((kind, file));
    }

    /// Moves this process into them. A pid namespace is only for its children.
    pub fn join(&self) -> Result<()> {
        let mut rest: Vec<_> = self
            .0
            .iter()
            .filter(|(kind, file)| !is_own(*kind, file))
            .collect();
        // Some belong to a user namespace further out, and can be entered only before the
        // container's own. For an ordinary user, the others can be entered only after it.
        rest.retain(|(kind, file)| *kind == Kind::User || enter(*kind, file).is_err());
        rest.sort_by_key(|(kind, _)| *kind != Kind::User);
        for (kind, file) in rest {
            enter(*kind, file).with_context(|| format!("joining the {kind} namespace"))?;
        }
        Ok(())
    }
}

fn open(kind: Kind, path: &Path) -> Result<(Kind, File)> {
    let file = File::open(path)
        .with_context(|| format!("opening the {kind} namespace {}", path.display()))?;
    const NSFS: rustix::fs::FsWord = 0x6e73_6673;
    ensure!(
        rustix::fs::fstatfs(&file)?.f_type == NSFS,
        "{} is not a namespace",
        path.display()
    );
    Ok((kind, file))
}

pub fn enter(kind: Kind, namespace: &File) -> Result<(), Errno> {
    thread::move_into_link_name_space(namespace.as_fd(), Some(describe(kind).0))
}

/// Whether this thread is in that namespace.
pub fn is_own(kind: Kind, namespace: &File) -> bool {
    let own = fs::metadata(Path::new("/proc/thread-self/ns").join(describe(kind).1));
    own.is_ok_and(|own| {
        namespace
            .metadata()
            .is_ok_and(|other| other.ino() == own.ino())
    })
}

pub fn make(kind: Kind) -> Result<()> {
    let flag = UnshareFlags::from_bits_retain(describe(kind).0 as u32);
    srt_sys::process::unshare(flag).with_context(|| format!("making a {kind} namespace"))
}
