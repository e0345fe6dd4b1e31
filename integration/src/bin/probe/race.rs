//! One thread acts while another changes what the act means. The test then looks at what the
//! host has.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{io, thread};

use libc::*;
use rustix::fs::{CWD, Mode, OFlags, RenameFlags, openat, renameat_with};
use rustix::net::{AddressFamily, SocketType};

use crate::call::{address, syscall};

/// Of each outcome.
const ENOUGH: usize = 150;
const MOST_TRIES: usize = 100_000;
/// On a slow machine a race ends after this long, but only once each outcome has been seen.
const LONG_ENOUGH: Duration = Duration::from_secs(20);

fn race(mut act: impl FnMut() -> bool, flip: impl Fn(bool) + Sync) {
    let (done, mut counts) = (AtomicBool::new(false), [0, 0]);
    let began = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            [true, false]
                .into_iter()
                .cycle()
                .take_while(|_| !done.load(Relaxed))
                .for_each(&flip)
        });
        while counts.iter().any(|count| *count < ENOUGH)
            && counts.iter().sum::<usize>() < MOST_TRIES
            && (counts.contains(&0) || began.elapsed() < LONG_ENOUGH)
        {
            counts[usize::from(!act())] += 1;
        }
        done.store(true, Relaxed);
    });
    println!("{} {}", counts[0], counts[1]);
}

/// Races a call whose one string of at most eight bytes flips between two values.
fn flipping(good: &[u8; 8], bad: &[u8; 8], act: impl Fn(i64) -> bool) {
    let name = [good, &[0; 8]].map(|bytes| AtomicU64::new(u64::from_ne_bytes(*bytes)));
    let flip = |is_bad| {
        name[0].store(
            u64::from_ne_bytes(*if is_bad { bad } else { good }),
            Relaxed,
        )
    };
    race(|| act(address(name.as_ptr())), flip);
}

fn create(name: i64) -> bool {
    let opened = syscall(
        SYS_openat,
        &[AT_FDCWD.into(), name, (O_CREAT | O_WRONLY).into(), 0o644],
    );
    opened.and_then(|fd| syscall(SYS_close, &[fd])).is_ok()
}

pub fn run(kind: &str) -> io::Result<()> {
    match kind {
        "open" => flipping(b"allowed\0", b".bashrc\0", create),
        // The guard hands a device's open back to the kernel.
        "device" => {
            symlink("/dev/null", "device")?;
            flipping(b"device\0\0", b".bashrc\0", create);
        }
        "chmod" => {
            fs::write("allowed", "")?;
            flipping(b"allowed\0", b".zshrc\0\0", |name| {
                syscall(SYS_fchmodat, &[AT_FDCWD.into(), name, 0o777]).is_ok()
            });
        }
        "symlink" => {
            fs::create_dir("open")?;
            symlink("open", "way")?;
            symlink(".", "other")?;
            let swap = |_| renameat_with(CWD, "way", CWD, "other", RenameFlags::EXCHANGE).unwrap();
            race(|| fs::write("way/.bashrc", "").is_ok(), swap);
        }
        "parent" => {
            fs::create_dir("open")?;
            let folder = File::open("open")?;
            let act = || {
                let made = openat(
                    &folder,
                    "settings.json",
                    OFlags::CREATE | OFlags::WRONLY,
                    Mode::RWXU,
                )
                .is_ok();
                assert!(!Path::new(".claude/settings.json").exists(), "got through");
                made && fs::remove_file("open/settings.json").is_ok()
            };
            race(act, |back| {
                drop(if back {
                    fs::rename(".claude", "open")
                } else {
                    fs::rename("open", ".claude")
                })
            });
        }
        "config" => {
            let draft = File::create("draft")?;
            let act = || {
                fs::hard_link("draft", ".git/config.lock").unwrap();
                let installed = fs::rename(".git/config.lock", ".git/config").is_ok();
                assert!(
                    !fs::read_to_string(".git/config").unwrap().contains("pager"),
                    "got through"
                );
                installed || fs::remove_file(".git/config.lock").is_err()
            };
            race(act, |bad| {
                draft
                    .write_all_at(
                        if bad {
                            b"[core]\npager = x\n"
                        } else {
                            b"[user]\nemail = x\n"
                        },
                        0,
                    )
                    .unwrap()
            });
        }
        "connect" => {
            let listener = UnixListener::bind("inside")?;
            thread::spawn(move || listener.incoming().for_each(drop));
            flipping(b"\x01\0inside", b"\x01\0hosts\0", |name| {
                let socket =
                    rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
                syscall(SYS_connect, &[socket.as_raw_fd().into(), name, 9]).is_ok()
            });
        }
        other => panic!("no race is named {other}"),
    }
    Ok(())
}
