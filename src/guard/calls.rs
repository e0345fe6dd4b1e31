//! What the arguments of each call mean.

use rustix::fs::OFlags;
use syscalls::Sysno;

/// A path in the caller's memory, and the descriptor that it starts from.
#[derive(Clone, Copy, Debug)]
pub struct At {
    pub fd: i32,
    pub path: u64,
}

/// The file whose attributes a call changes.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    /// With the call's `AT_*` flags.
    Path(At, u32),
    Descriptor(i32),
}

#[derive(Clone, Copy, Debug)]
pub enum Attribute {
    Mode(u32),
    Owner(u32, u32),
    Length(u64),
    SetExtended {
        name: u64,
        value: u64,
        size: u64,
        flags: u32,
    },
    RemoveExtended {
        name: u64,
    },
}

/// A call, with its older and newer forms made one.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Open {
        at: At,
        flags: u32,
        mode: u32,
    },
    OpenHow {
        at: At,
        how: u64,
        size: u64,
    },
    MakeFolder {
        at: At,
        mode: u32,
    },
    MakeNode {
        at: At,
        mode: u32,
        device: u32,
    },
    Symlink {
        target: u64,
        at: At,
    },
    Link {
        from: At,
        to: At,
        flags: u32,
    },
    Remove {
        at: At,
        flags: u32,
    },
    Rename {
        from: At,
        to: At,
        flags: u32,
    },
    Change(Subject, Attribute),
    /// A call on the number of a mediated write.
    Mediated(&'static str, [u64; 6]),
    Exec(At),
    Socket {
        family: u32,
        kind: u32,
        protocol: u32,
    },
    SocketPair {
        kind: u32,
        into: u64,
    },
    Connect {
        fd: i32,
        address: u64,
        length: u32,
    },
    Bind {
        fd: i32,
        address: u64,
        length: u32,
    },
    Listen {
        fd: i32,
        backlog: i32,
    },
    SignalGroup(i32),
    LimitProcess(i32),
    SetForeground {
        fd: i32,
        group: u64,
    },
    Register {
        data: u64,
        length: u64,
    },
}

/// The kernel reads only the lower half of an `int`.
#[expect(clippy::cast_possible_truncation)]
pub const fn low(argument: u64) -> u32 {
    argument as u32
}

impl Call {
    /// The addresses of its paths.
    pub fn paths(self) -> impl Iterator<Item = u64> {
        let target = match self {
            Self::Symlink { target, .. } => Some(target),
            _ => None,
        };
        self.files().map(|at| at.path).chain(target)
    }

    /// The files that it names. One that it gives by descriptor has no path.
    pub fn files(self) -> impl Iterator<Item = At> {
        let files = match self {
            Self::Open { at, .. }
            | Self::OpenHow { at, .. }
            | Self::MakeFolder { at, .. }
            | Self::MakeNode { at, .. }
            | Self::Remove { at, .. }
            | Self::Symlink { at, .. }
            | Self::Change(Subject::Path(at, _), _) => [Some(at), None],
            Self::Change(Subject::Descriptor(fd), _) => [Some(At { fd, path: 0 }), None],
            Self::Link { from, to, .. } | Self::Rename { from, to, .. } => [from, to].map(Some),
            _ => [None; 2],
        };
        files.into_iter().flatten()
    }

    pub fn decode(number: i32, arguments: [u64; 6]) -> Option<Self> {
        let [a, b, c, d, e, _] = arguments;
        const NOFOLLOW: u32 = libc::AT_SYMLINK_NOFOLLOW.unsigned_abs();
        let int = |argument| low(argument).cast_signed();
        let at = |fd, path| At { fd: int(fd), path };
        let here = |path| At {
            fd: libc::AT_FDCWD,
            path,
        };
        let (named, linked, opened) = (
            Subject::Path(here(a), 0),
            Subject::Path(here(a), NOFOLLOW),
            Subject::Descriptor(int(a)),
        );
        let owner = |user, group| Attribute::Owner(low(user), low(group));
        let set = Attribute::SetExtended {
            name: b,
            value: c,
            size: d,
            flags: low(e),
        };
        let unset = Attribute::RemoveExtended { name: b };
        // By name, since not every architecture has the older calls.
        Some(match Sysno::new(number.try_into().ok()?)?.name() {
            "open" => Self::Open {
                at: here(a),
                flags: low(b),
                mode: low(c),
            },
            "openat" => Self::Open {
                at: at(a, b),
                flags: low(c),
                mode: low(d),
            },
            "creat" => Self::Open {
                at: here(a),
                flags: (OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC).bits(),
                mode: low(b),
            },
            "openat2" => Self::OpenHow {
                at: at(a, b),
                how: c,
                size: d,
            },
            "mkdir" => Self::MakeFolder {
                at: here(a),
                mode: low(b),
            },
            "mkdirat" => Self::MakeFolder {
                at: at(a, b),
                mode: low(c),
            },
            "mknod" => Self::MakeNode {
                at: here(a),
                mode: low(b),
                device: low(c),
            },
            "mknodat" => Self::MakeNode {
                at: at(a, b),
                mode: low(c),
                device: low(d),
            },
            "symlink" => Self::Symlink {
                target: a,
                at: here(b),
            },
            "symlinkat" => Self::Symlink {
                target: a,
                at: at(b, c),
            },
            "link" => Self::Link {
                from: here(a),
                to: here(b),
                flags: 0,
            },
            "linkat" => Self::Link {
                from: at(a, b),
                to: at(c, d),
                flags: low(e),
            },
            "unlink" => Self::Remove {
                at: here(a),
                flags: 0,
            },
            "rmdir" => Self::Remove {
                at: here(a),
                flags: libc::AT_REMOVEDIR.unsigned_abs(),
            },
            "unlinkat" => Self::Remove {
                at: at(a, b),
                flags: low(c),
            },
            "rename" => Self::Rename {
                from: here(a),
                to: here(b),
                flags: 0,
            },
            "renameat" => Self::Rename {
                from: at(a, b),
                to: at(c, d),
                flags: 0,
            },
            "renameat2" => Self::Rename {
                from: at(a, b),
                to: at(c, d),
                flags: low(e),
            },
            "truncate" => Self::Change(named, Attribute::Length(b)),
            "chmod" => Self::Change(named, Attribute::Mode(low(b))),
            "fchmod" => Self::Change(opened, Attribute::Mode(low(b))),
            "fchmodat" => Self::Change(Subject::Path(at(a, b), 0), Attribute::Mode(low(c))),
            "fchmodat2" => Self::Change(Subject::Path(at(a, b), low(d)), Attribute::Mode(low(c))),
            "chown" => Self::Change(named, owner(b, c)),
            "lchown" => Self::Change(linked, owner(b, c)),
            "fchown" => Self::Change(opened, owner(b, c)),
            "fchownat" => Self::Change(Subject::Path(at(a, b), low(e)), owner(c, d)),
            "setxattr" => Self::Change(named, set),
            "lsetxattr" => Self::Change(linked, set),
            "fsetxattr" => Self::Change(opened, set),
            "removexattr" => Self::Change(named, unset),
            "lremovexattr" => Self::Change(linked, unset),
            "fremovexattr" => Self::Change(opened, unset),
            "execve" => Self::Exec(here(a)),
            "execveat" => Self::Exec(at(a, b)),
            "socket" => Self::Socket {
                family: low(a),
                kind: low(b),
                protocol: low(c),
            },
            "socketpair" => Self::SocketPair {
                kind: low(b),
                into: d,
            },
            "connect" => Self::Connect {
                fd: int(a),
                address: b,
                length: low(c),
            },
            "bind" => Self::Bind {
                fd: int(a),
                address: b,
                length: low(c),
            },
            "listen" => Self::Listen {
                fd: int(a),
                backlog: int(b),
            },
            "prlimit64" => Self::LimitProcess(int(a)),
            "kill" => Self::SignalGroup(int(b)),
            "ioctl" => Self::SetForeground {
                fd: int(a),
                group: c,
            },
            "prctl" => Self::Register { data: b, length: c },
            name => Self::Mediated(name, arguments),
        })
    }
}
