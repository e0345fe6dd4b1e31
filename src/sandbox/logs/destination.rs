//! Opening what a log's path names: a file, a named pipe, or a descriptor of the caller's.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use srt_sys::blocking::Blocking;
use srt_sys::descriptor::names_descriptor;

/// How long a named pipe may be without a reader, which its caller often starts at the same moment.
const READER_PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(5);

pub(super) fn open(path: &Path) -> io::Result<Blocking> {
    open_within(path, READER_PATIENCE).map(Blocking)
}

fn open_within(path: &Path, patience: Duration) -> io::Result<File> {
    // An earlier workload could have left a link here, to get text of its choice appended to a
    // shell's start-up file. The links to our own descriptors are the kernel's.
    let links = match names_descriptor(path) {
        true => 0,
        false => libc::O_NOFOLLOW,
    };
    let mut options = OpenOptions::new();
    options.append(true).create(true).mode(0o600);
    options.custom_flags(links | libc::O_NONBLOCK | libc::O_NOCTTY);
    let deadline = Instant::now() + patience;
    loop {
        let error = match options.open(path) {
            Ok(file) => return Ok(file),
            Err(error) => error,
        };
        let is_pipe = path
            .metadata()
            .is_ok_and(|found| found.file_type().is_fifo());
        let problem = match error.raw_os_error() {
            Some(libc::ENXIO) if is_pipe && Instant::now() < deadline => {
                std::thread::sleep(RETRY);
                continue;
            }
            Some(libc::ENXIO) if is_pipe => "nothing reads this named pipe; start its reader first",
            Some(libc::ELOOP) => "it is a symbolic link; name the file itself",
            // Linux will not open a socket again, which is what Node and systemd pass for a pipe,
            // nor a pipe that another user made.
            Some(libc::ENXIO | libc::EACCES) => {
                return inherited(path).map(File::from).ok_or(error);
            }
            _ => return Err(error),
        };
        return Err(io::Error::new(error.kind(), problem));
    }
}

/// The descriptor that `path` stands for, if it can be written.
fn inherited(path: &Path) -> Option<OwnedFd> {
    let folder = path.parent()?.to_str()?;
    let descriptor = match (folder, path.file_name()?.to_str()?) {
        ("/dev", "stdout") | ("/dev/fd" | "/proc/self/fd", "1") => {
            io::stdout().as_fd().try_clone_to_owned().ok()?
        }
        ("/dev", "stderr") | ("/dev/fd" | "/proc/self/fd", "2") => {
            io::stderr().as_fd().try_clone_to_owned().ok()?
        }
        ("/dev/fd" | "/proc/self/fd", number) => {
            srt_sys::descriptor::adopt(number.parse().ok()?).ok()?
        }
        _ => return None,
    };
    let mode = rustix::fs::fcntl_getfl(&descriptor).ok()? & rustix::fs::OFlags::ACCMODE;
    (mode != rustix::fs::OFlags::RDONLY).then_some(descriptor)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use nix::sys::stat::Mode;

    use super::*;

    #[test]
    fn a_named_pipe_waits_for_its_reader_but_not_for_ever() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pipe");
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        let error = open_within(&path, RETRY * 3).unwrap_err();
        assert!(error.to_string().starts_with("nothing reads"), "{error}");

        // More than a pipe holds, so that the writer has to wait.
        let sent = vec![b'a'; 1 << 20];
        std::thread::scope(|threads| {
            threads.spawn(|| {
                let file = open_within(&path, Duration::from_secs(120)).unwrap();
                Blocking(file).write_all(&sent).unwrap();
            });
            let mut received = Vec::new();
            let mut reader = File::open(&path).unwrap();
            reader.read_to_end(&mut received).unwrap();
            assert!(received == sent);
        });
    }
}
