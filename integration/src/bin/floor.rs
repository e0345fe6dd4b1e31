//! `floor THREADS COMMAND...`: the least that any guard can cost. It performs each of the command's
//! calls that make or remove a name, and decides nothing. It is no sandbox.

#[cfg(target_os = "linux")]
mod listener {
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
    use rustix::io::Result;
    use rustix::process::{Pid, WaitOptions, waitpid};
    use srt_sys::channel::Channel;
    use srt_sys::filter::{Filter, Test};
    use srt_sys::seccomp::{AddFdOptions, Listener, Notification};

    const AT_CALLS: &str = "mkdirat unlinkat linkat symlinkat renameat renameat2 fchmodat fchmod";

    #[allow(clippy::cast_possible_truncation)]
    fn perform(listener: &Listener, call: &Notification) -> Result<i64> {
        let ([a, b, c, d, e, _], thread) = (call.args, call.thread);
        let here = i64::from(libc::AT_FDCWD).cast_unsigned();
        let text = |address| {
            let mut bytes = vec![0; 1024];
            srt_sys::process::read_memory(
                Pid::from_raw(thread.cast_signed()).unwrap(),
                address,
                &mut bytes,
            )?;
            bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(0));
            Ok(bytes)
        };
        let held = |fd: u64| {
            if fd as i32 == libc::AT_FDCWD {
                format!("/proc/{thread}/cwd")
            } else {
                format!("/proc/{thread}/fd/{}", fd as i32)
            }
        };
        let at = |fd, address| {
            text(address).map(|path: Vec<u8>| {
                if path.starts_with(b"/") {
                    path
                } else {
                    [held(fd).as_bytes(), b"/", &path].concat()
                }
            })
        };
        let (mode, flags) = (
            |bits: u64| Mode::from_raw_mode(bits as u32),
            |bits: u64| AtFlags::from_bits_retain(bits as u32),
        );
        let give = |file: OwnedFd| {
            listener
                .give(call.id, file.as_fd(), AddFdOptions::new(true))
                .map(i64::from)
        };
        match syscalls::Sysno::from(call.number).name() {
            "openat" => {
                return give(fs::open(
                    at(a, b)?,
                    OFlags::from_bits_retain(c as u32),
                    mode(d),
                )?);
            }
            "mkdir" => fs::mkdir(at(here, a)?, mode(b)),
            "mkdirat" => fs::mkdir(at(a, b)?, mode(c)),
            "unlink" => fs::unlink(at(here, a)?),
            "rmdir" => fs::rmdir(at(here, a)?),
            "unlinkat" => fs::unlinkat(fs::CWD, at(a, b)?, flags(c)),
            "link" => fs::link(at(here, a)?, at(here, b)?),
            "linkat" => fs::linkat(fs::CWD, at(a, b)?, fs::CWD, at(c, d)?, flags(e)),
            "symlink" => fs::symlink(text(a)?, at(here, b)?),
            "symlinkat" => fs::symlink(text(a)?, at(b, c)?),
            "rename" => fs::rename(at(here, a)?, at(here, b)?),
            "renameat" => fs::rename(at(a, b)?, at(c, d)?),
            "renameat2" => fs::renameat_with(
                fs::CWD,
                at(a, b)?,
                fs::CWD,
                at(c, d)?,
                RenameFlags::from_bits_retain(e as u32),
            ),
            "chmod" => fs::chmod(at(here, a)?, mode(b)),
            "fchmodat" => fs::chmod(at(a, b)?, mode(c)),
            _ => fs::chmod(held(a), mode(b)),
        }
        .map(|()| 0)
    }

    pub fn run() -> i32 {
        let words: Vec<_> = std::env::args().skip(1).collect();
        let (ours, theirs) = Channel::pair().unwrap();
        let start = || {
            let mut filter = Filter::default();
            filter.add(AT_CALLS, &[], libc::SECCOMP_RET_USER_NOTIF).add(
                "mkdir unlink rmdir link symlink rename chmod",
                &[],
                libc::SECCOMP_RET_USER_NOTIF,
            );
            filter.add(
                "openat",
                &[(2, Test::any_bit(OFlags::CREATE.bits()))],
                libc::SECCOMP_RET_USER_NOTIF,
            );
            rustix::thread::set_no_new_privs(true).unwrap();
            theirs
                .send(
                    &(),
                    &[filter.compile().load_with_listener().unwrap().as_fd()],
                )
                .unwrap();
            panic!("{}", Command::new(&words[1]).args(&words[2..]).exec())
        };
        let child = srt_sys::process::fork(rustix::thread::UnshareFlags::empty(), start).unwrap();
        let listener = &*Box::leak(Box::new(Listener::new(
            ours.receive::<()>().unwrap().unwrap().1.remove(0),
        )));
        for _ in 0..words[0].parse().unwrap() {
            std::thread::spawn(move || {
                loop {
                    if let Ok(call) = listener.receive() {
                        listener.answer(call.id, perform(listener, &call));
                    }
                }
            });
        }
        waitpid(Some(child), WaitOptions::empty())
            .unwrap()
            .unwrap()
            .1
            .exit_status()
            .unwrap_or(1)
    }
}

fn main() {
    #[cfg(target_os = "linux")]
    std::process::exit(listener::run());
}
