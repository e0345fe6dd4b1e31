//! A seeded sequence of file calls over a few names, so that they collide.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use libc::*;

use crate::call::{syscall, text, words};

struct Dice(u64);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        usize::try_from(self.0 >> 33).unwrap() % count
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }

    fn number(&mut self, from: &[i32]) -> String {
        self.pick(from).to_string()
    }

    fn path(&mut self) -> String {
        let start = self.pick(&["", "", "", "", "", "./", "/proc/self/cwd/"]);
        let names: Vec<_> = (0..self.pick(&[1, 1, 1, 2, 2, 3]))
            .map(|_| self.pick(&["a", "b", "c", "d", "e"]))
            .collect();
        let end = self.pick(&["", "", "", "", "", "", "", "", "", "", "", "", "/", "/."]);
        if self.below(60) == 0 {
            String::new()
        } else {
            format!("{start}{}{end}", names.join("/"))
        }
    }

    fn mode(&mut self) -> String {
        self.number(&[
            0o777, 0o777, 0o777, 0o755, 0o666, 0o644, 0o2775, 0o4755, 0o500, 0o300,
        ])
    }

    fn flags(&mut self) -> i32 {
        let extras = [
            O_CREAT,
            O_CREAT,
            O_CREAT,
            O_EXCL,
            O_TRUNC,
            O_APPEND,
            O_NOFOLLOW,
            O_CLOEXEC,
            O_DIRECTORY,
        ];
        let flags = (0..self.below(4)).fold(O_NONBLOCK, |all, _| all | self.pick(&extras));
        let access = self.pick(&[O_RDONLY, O_WRONLY, O_RDWR]);
        if self.below(15) == 0 {
            O_TMPFILE | O_RDWR
        } else {
            flags | access
        }
    }
}

/// The name, number and arguments of one call.
fn choose(dice: &mut Dice, open: &[i32]) -> (&'static str, c_long, Vec<String>) {
    let fd = dice.number(open);
    let at = |dice: &mut Dice| {
        let from = if dice.below(5) == 0 {
            dice.pick(open)
        } else {
            AT_FDCWD
        };
        vec![from.to_string(), dice.path()]
    };
    let (first, second) = (at(dice), at(dice));
    let with = |rest: &[String]| [&first[..], rest].concat();
    let owner = [dice.number(&[-1, -1, 0]), dice.number(&[-1, 65534])];
    match dice.below(24) {
        0..=4 => (
            "openat",
            SYS_openat,
            with(&[dice.flags().to_string(), dice.mode()]),
        ),
        5..=7 => ("mkdirat", SYS_mkdirat, with(&[dice.mode()])),
        8 => (
            "mknodat",
            SYS_mknodat,
            with(&[dice.number(&[0o10644, 0o100600, 0o644, 0o140700])]),
        ),
        9 => (
            "symlinkat",
            SYS_symlinkat,
            [vec![dice.path()], first].concat(),
        ),
        10 => (
            "linkat",
            SYS_linkat,
            [first, second, vec![dice.number(&[0, AT_SYMLINK_FOLLOW])]].concat(),
        ),
        11 => {
            let source = vec![AT_FDCWD.to_string(), format!("/proc/self/fd/{fd}")];
            (
                "linkat",
                SYS_linkat,
                [source, second, vec![AT_SYMLINK_FOLLOW.to_string()]].concat(),
            )
        }
        12..=14 => (
            "unlinkat",
            SYS_unlinkat,
            with(&[dice.number(&[0, 0, AT_REMOVEDIR])]),
        ),
        15..=17 => (
            "renameat2",
            SYS_renameat2,
            [first, second, vec![dice.number(&[0, 0, 1, 2])]].concat(),
        ),
        18 => ("fchmodat", SYS_fchmodat, with(&[dice.mode()])),
        19 => ("fchmod", SYS_fchmod, vec![fd, dice.mode()]),
        20 => (
            "fchownat",
            SYS_fchownat,
            with(&[&owner[..], &[dice.number(&[0, AT_SYMLINK_NOFOLLOW])]].concat()),
        ),
        21 => (
            "truncate",
            SYS_truncate,
            vec![dice.path(), dice.number(&[0, 3, 100])],
        ),
        22 => (
            "setxattr",
            SYS_setxattr,
            vec![
                dice.path(),
                "user.a".into(),
                "v".into(),
                "1".into(),
                dice.number(&[0, 1, 2]),
            ],
        ),
        _ => ("umask", SYS_umask, vec![dice.number(&[0, 0o22, 0o77, 0o2])]),
    }
}

pub fn run(seed: u64, count: usize) -> io::Result<()> {
    let mut dice = Dice(seed);
    let mut open = vec![999];
    for _ in 0..count {
        let (name, mut number, mut line) = choose(&mut dice, &open);
        // An ordinary user's namespace has no other owner to name.
        if name == "fchownat" && !rustix::process::geteuid().is_root() {
            line[2] = "-1".into();
            line[3] = rustix::process::getegid().to_string();
        }
        let mut values: Vec<i64> = line
            .iter()
            .map(|word| word.parse().unwrap_or_else(|_| text(word)))
            .collect();
        if name == "openat" && dice.below(5) == 0 {
            let makes = values[2] & i64::from(O_CREAT | O_TMPFILE & !O_DIRECTORY) != 0;
            values[2] = words(vec![values[2], if makes { values[3] } else { 0 }]);
            (number, values[3]) = (SYS_openat2, 24);
            // Where it is refused, programs fall back.
            if syscall(number, &[0, 0, 0, 0])
                .is_err_and(|error| error.raw_os_error() == Some(ENOSYS))
            {
                (number, values[2], values[3]) = (
                    SYS_openat,
                    line[2].parse().unwrap(),
                    line[3].parse().unwrap(),
                );
            }
        }
        let result = syscall(number, &values).map_err(|error| error.to_string());
        println!("{name}{line:?} = {result:?}");
        if let (Ok(fd), "openat") = (result, name) {
            let control = |command: c_int| syscall(SYS_fcntl, &[fd, command.into()]).unwrap();
            let flags = control(F_GETFL) & i64::from(O_ACCMODE | O_APPEND | O_NONBLOCK);
            let written = syscall(SYS_write, &[fd, text("data"), 4]).is_ok();
            println!("  {flags:o} {} {written}", control(F_GETFD));
            open.push(fd.try_into().unwrap());
            if open.len() > 5 {
                syscall(SYS_close, &[open.remove(1).into()])?;
            }
        }
    }
    list(Path::new("."));
    Ok(())
}

fn list(folder: &Path) {
    let mut paths: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    for path in paths {
        let Ok(found) = path.symlink_metadata() else {
            continue;
        };
        let size = if found.is_dir() { 0 } else { found.len() };
        // Only the first user namespace's root keeps a file's set-id bits when it writes.
        let kept = if found.is_file() && found.uid() == 0 {
            !0o6000
        } else {
            !0
        };
        println!(
            "{path:?} {:o} {}:{} {} {size}",
            found.mode() & kept,
            found.uid(),
            found.gid(),
            found.nlink()
        );
        if found.is_dir() {
            list(&path);
        }
    }
}
