//! The last steps inside a container: becoming its user, and then its program.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use oci_spec::runtime::Process;
use rustix::fs::{self, Access, AtFlags, FileType, Gid, Uid};
use rustix::io::{Errno, FdFlags};
use rustix::process::{self, DumpableBehavior};
use rustix::termios::{self, Winsize};
use rustix::thread;
use srt_sandbox::launch::{privileges, terminal};
use srt_sys::filter;
use srt_sys::link::Cause;

use super::account;
use super::capabilities::Sets;
use super::seccomp_agent::SeccompAgent;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Program<'a> {
    pub process: Process,
    /// The bundle's seccomp profile.
    pub filter: Option<&'a filter::Program>,
    pub agent: Option<&'a SeccompAgent>,
    /// Descriptors that the program inherits.
    pub preserved: &'a [OwnedFd],
}

impl<'a> Program<'a> {
    pub fn variables(&self) -> &[String] {
        self.process.env().as_deref().unwrap_or_default()
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables()
            .iter()
            .rev()
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Fills in what depends on the container's files, hands its stdio to its user, and names its label.
    pub fn settle(&mut self) -> Result<()> {
        // Not later: until `execve` this process has the runtime's label, which the guard may not inspect.
        super::selinux::set("exec", &self.process)?;
        let uid = self.process.user().uid();
        if self.variable("HOME").is_none_or(str::is_empty) {
            let home = account::find(uid)
                .map(|account| account.home)
                .filter(|home| !home.is_empty());
            let home = format!("HOME={}", home.as_deref().unwrap_or("/"));
            self.process.env_mut().get_or_insert_default().push(home);
        }
        let terminal = self.process.terminal() == Some(true);
        if let Some(size) = self.process.console_size().filter(|_| terminal) {
            let [ws_row, ws_col] =
                [size.height(), size.width()].map(|n| n.try_into().unwrap_or(u16::MAX));
            termios::tcsetwinsize(
                rustix::stdio::stdin(),
                Winsize {
                    ws_row,
                    ws_col,
                    ws_xpixel: 0,
                    ws_ypixel: 0,
                },
            )?;
        }
        // Opening /dev/stdout checks the owner. The caller's own files and devices are left alone.
        for stream in terminal::stdio() {
            let is_pipe =
                fs::fstat(stream).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo());
            if terminal || is_pipe {
                let _ = fs::fchown(stream, Some(Uid::from_raw(uid)), None);
            }
        }
        Ok(())
    }

    /// Enters the working directory, and finds the program. Engines read these errors' words.
    pub fn locate(&self) -> Result<PathBuf> {
        let cwd = self.process.cwd();
        process::chdir(cwd)
            .with_context(|| format!("chdir to cwd ({cwd:?}) set in config.json failed"))?;
        // A descriptor under /proc can name a folder of the host (CVE-2024-21626).
        let inside =
            process::getcwd(Vec::new()).is_ok_and(|path| path.to_bytes().starts_with(b"/"));
        ensure!(
            inside,
            "the working directory {cwd:?} is outside the container"
        );
        let name = self
            .process
            .args()
            .iter()
            .flatten()
            .next()
            .context("process.args is empty")?;
        if name.contains('/') {
            let cause = |errno| {
                if errno == Errno::ACCESS {
                    Cause::NotRunnable
                } else {
                    Cause::NotFound
                }
            };
            let refusal = |errno| cause(errno).error(format!("exec: {name:?}: {}", words(errno)));
            return runnable(name.as_ref())
                .map(|()| name.into())
                .map_err(refusal);
        }
        let folders = self.variable("PATH").unwrap_or(DEFAULT_PATH).split(':');
        match folders
            .map(|folder| Path::new(folder).join(name))
            .find(|path| runnable(path).is_ok())
        {
            Some(path) => Ok(path),
            None => Err(Cause::NotFound.error(format!(
                "exec: {name:?}: executable file not found in $PATH"
            ))),
        }
    }

    /// Gives up every right that the process is not to have, and finds the program.
    pub fn drop_rights(&self) -> Result<PathBuf> {
        // As in runc, a folder that only the runtime may enter can still be the working directory.
        let located = self.locate();
        if self.process.no_new_privileges() == Some(true) {
            thread::set_no_new_privs(true)?;
        } else if let Some(filter) = self.filter {
            // Without no_new_privs, loading takes CAP_SYS_ADMIN.
            self.load(filter)?;
        }
        let wanted = Sets::of(&self.process);
        privileges::limit_bounding_set(wanted.bounding)?;
        self.become_user()?;
        wanted.assume()?;
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        located.or_else(|_| self.locate())
    }

    fn load(&self, filter: &filter::Program) -> Result<()> {
        self.agent
            .map_or_else(|| filter.load(), |agent| agent.load(filter))
    }

    /// What must stay open until the program runs.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'a>> + use<'a> {
        self.preserved
            .iter()
            .map(AsFd::as_fd)
            .chain(self.agent.into_iter().flat_map(SeccompAgent::descriptors))
    }

    fn become_user(&self) -> Result<()> {
        let user = self.process.user();
        let (uid, gid) = (Uid::from_raw(user.uid()), Gid::from_raw(user.gid()));
        let groups = groups(&self.process);
        match thread::set_thread_groups(&groups) {
            // An ordinary user's namespace cannot change its groups.
            Err(Errno::PERM) if groups.iter().all(|&group| group == gid) => {}
            result => result.context("process.user.additionalGids")?,
        }
        thread::set_keep_capabilities(true)?;
        thread::set_thread_res_gid(gid, gid, gid)
            .with_context(|| format!("becoming group {}", user.gid()))?;
        thread::set_thread_res_uid(uid, uid, uid)
            .with_context(|| format!("becoming user {}", user.uid()))
    }

    /// Loads the profile if [`Self::drop_rights`] could leave it until now, so that it need not
    /// allow our own calls.
    pub fn finish(&self) -> Result<()> {
        for fd in self.preserved {
            rustix::io::fcntl_setfd(fd, FdFlags::empty())?;
        }
        srt_sys::signal::reset(Signal::SIGPIPE);
        SigSet::empty().thread_set_mask()?;
        match self.filter {
            Some(filter) if self.process.no_new_privileges() == Some(true) => self.load(filter),
            _ => Ok(()),
        }
    }

    /// Becomes the program. By now a failure is the workload's own, and goes to its stderr.
    pub fn execute(&self, path: &Path) -> ! {
        let text = |word: &String| CString::new(word.as_str()).unwrap_or_default();
        let arguments: Vec<_> = self.process.args().iter().flatten().map(text).collect();
        let mut seen = std::collections::HashSet::new();
        let last_of_each = self
            .variables()
            .iter()
            .rev()
            .filter(|entry| seen.insert(entry.split('=').next()));
        let mut variables: Vec<_> = last_of_each.map(text).collect();
        variables.reverse();
        let file = CString::new(path.as_os_str().as_encoded_bytes()).unwrap_or_default();
        let Err(errno) = nix::unistd::execve(&file, &arguments, &variables);
        let line = format!("exec {}: {}\n", path.display(), errno.desc().to_lowercase());
        let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
        srt_sys::process::exit(255)
    }
}

fn runnable(path: &Path) -> Result<(), Errno> {
    if FileType::from_raw_mode(fs::stat(path)?.st_mode).is_dir() {
        return Err(Errno::ACCESS);
    }
    fs::accessat(fs::CWD, path, Access::EXEC_OK, AtFlags::empty())
}

fn words(errno: Errno) -> String {
    nix::errno::Errno::from_raw(errno.raw_os_error())
        .desc()
        .to_lowercase()
}

pub fn groups(process: &Process) -> Vec<Gid> {
    process
        .user()
        .additional_gids()
        .iter()
        .flatten()
        .copied()
        .map(Gid::from_raw)
        .collect()
}
