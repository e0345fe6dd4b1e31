//! The process that stays outside for what the confined sidecar cannot do: it opens login pages, says
//! what the run has changed, and removes the run's folder.

use std::ffi::OsStr;
use std::io::{BufRead, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use config_translator::policy::files::{FilePolicy, resolve};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use srt_protocol::control::{Access, Grant, Registry, Request};
use srt_workspace::RunFolder;

pub const SOCKET: &str = "browser";
const MAX_URL: u64 = 8192;
/// In one run, so that a workload cannot bury the user in windows.
const MAX_OPENED: usize = 8;

pub struct Companion(Child);

#[derive(Serialize, Deserialize)]
struct Brief {
    folder: PathBuf,
    login_urls: Vec<String>,
    browser: Browser,
    /// That whose changes are told of at the end.
    project: Option<PathBuf>,
    /// The newest run in its record so far.
    last_run: u64,
}

impl Companion {
    pub fn start(
        folder: &RunFolder,
        (login_urls, browser): (&[String], Browser),
        project: &Path,
        is_quiet: bool,
    ) -> Result<Self> {
        let listener = UnixListener::bind(folder.path().join(SOCKET))?;
        let mut command = Command::new(std::env::current_exe()?);
        // In a session of its own it would lose the terminal, and in our group it would get Ctrl-C.
        command
            .args([super::TOOL, "companion"])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(OwnedFd::from(listener));
        let mut child = command.spawn().context("cannot start srt again")?;

        let brief = Brief {
            folder: folder.path().to_owned(),
            login_urls: login_urls.to_vec(),
            browser,
            project: (!is_quiet && project.to_str().is_some()).then(|| project.to_owned()),
            last_run: super::changes::last_run(project),
        };
        writeln!(
            child.stdin.as_mut().context("no pipe")?,
            "{}",
            serde_json::to_string(&brief)?
        )?;
        Ok(Self(child))
    }

    /// Closing its input tells it that the run is over, as our death would.
    pub fn finish(mut self) {
        let _ = self.0.wait();
    }
}

/// What `xdg-open` does inside.
pub fn ask_to_open(folder: &Path, url: &OsStr) -> Result<()> {
    let (mut stream, mut refusal) = (UnixStream::connect(folder.join(SOCKET))?, String::new());
    stream.write_all(url.as_encoded_bytes())?;
    stream.shutdown(std::net::Shutdown::Write)?;
    stream.read_to_string(&mut refusal)?;
    ensure!(refusal.is_empty(), "{refusal}");
    Ok(())
}

pub fn main() -> Result<()> {
    let mut lines = std::io::stdin().lock().lines();
    let brief: Brief = serde_json::from_str(&lines.next().context("no brief")??)?;
    let listener = UnixListener::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    let (urls, browser, sandbox) = (
        brief.login_urls,
        brief.browser,
        std::os::unix::process::parent_id(),
    );
    std::thread::spawn(move || {
        let mut opened = 0;
        for mut stream in listener.incoming().flatten() {
            let served = read_login(&stream, &urls).and_then(|(url, port)| {
                opened += 1;
                ensure!(
                    opened <= MAX_OPENED,
                    "the sandbox has opened {MAX_OPENED} pages already"
                );
                port.map(|port| publish(sandbox, &port))
                    .transpose()
                    .context("the login cannot come back")?;
                browser.open(&url)
            });
            let _ = served.or_else(|error| write!(stream, "{error:#}"));
        }
    });
    lines.for_each(drop);
    let _ = std::fs::remove_dir_all(brief.folder);
    // The terminal may stop a process in the background that writes to it.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGTTOU).thread_block();
    brief.project.map_or(Ok(()), |project| {
        super::changes::tell(&project, brief.last_run)
    })
}

/// The host's browser, and a PATH for it, with nothing in either that the sandbox can write.
#[derive(Serialize, Deserialize)]
pub struct Browser {
    program: Option<PathBuf>,
    search: Vec<PathBuf>,
}

impl Browser {
    pub fn find(files: &FilePolicy) -> Self {
        let is_safe = |path: &Path| {
            let found = resolve(path);
            path.is_absolute()
                && found
                    .links
                    .iter()
                    .chain([&found.path])
                    .all(|part| !files.may_change(part, &|_| true).allowed)
        };
        let search = std::env::var("PATH").unwrap_or_default();
        let search = Vec::from_iter(
            std::env::split_paths(&search).filter(|folder| is_safe(&folder.join("any"))),
        );
        let usual = if cfg!(target_os = "macos") {
            "open"
        } else {
            "xdg-open"
        };
        let named = std::env::var("BROWSER").unwrap_or_default();
        let name = named
            .split(':')
            .next()
            .filter(|name| !name.is_empty())
            .unwrap_or(usual);
        Self {
            program: search
                .iter()
                .map(|folder| folder.join(name))
                .find(|path| path.is_file() && is_safe(path)),
            search,
        }
    }

    fn open(&self, url: &str) -> Result<()> {
        let mut command = Command::new(self.program.as_ref().context("there is no browser")?);
        command
            .arg(url)
            .env("PATH", std::env::join_paths(&self.search)?)
            .current_dir("/");
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
            .spawn()
            .map(drop)
            .context("no browser can be started")
    }
}

/// Gives the URL, if it is one of `login_urls` with more parameters, and the port that it calls back at.
fn read_login(stream: &UnixStream, login_urls: &[String]) -> Result<(String, Option<String>)> {
    let mut url = String::new();
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.take(MAX_URL).read_to_string(&mut url)?;
    let (page, query) = url.split_once('?').unwrap_or((&url, ""));
    let pairs = Vec::from_iter(
        query
            .split('&')
            .map(|pair| pair.split_once('=').unwrap_or((pair, ""))),
    );
    let is_plain = |(at, (key, _)): (usize, &(&str, &str))| {
        key.bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte == b'_')
            && pairs[..at].iter().all(|(own, _)| own != key)
    };
    let is_it = |own: &String| {
        own.split(['?', '&']).enumerate().all(|(at, part)| {
            if at == 0 {
                part == page
            } else {
                query.split('&').any(|pair| pair == part)
            }
        })
    };
    let back = pairs
        .iter()
        .find(|(key, _)| *key == "redirect_uri")
        .map(|(_, url)| {
            super::compose::authority(&percent_decode_str(url).decode_utf8_lossy())
                .unwrap_or_default()
        });
    let port = back.as_deref().and_then(|back| {
        back.strip_prefix("localhost:")
            .or(back.strip_prefix("127.0.0.1:"))
    });
    let is_clean = url
        .bytes()
        .all(|byte| byte.is_ascii_graphic() && byte != b'#')
        && pairs.iter().enumerate().all(is_plain);
    ensure!(
        is_clean && login_urls.iter().any(is_it) && back.is_some() == port.is_some(),
        "the sandbox opens only the agent's login page; ask the user to open this one"
    );
    let port = port.map(str::to_owned);
    Ok((url, port))
}

/// Lets the browser reach the port on which the agent waits for it. On macOS it can already.
fn publish(sandbox: u32, port: &str) -> Result<()> {
    if cfg!(target_os = "macos") {
        return Ok(());
    }
    let registry = Registry::new(&srt_workspace::sources::state_root()?);
    let mut clients = registry
        .names()
        .into_iter()
        .filter_map(|name| registry.connect(&name).ok());
    let client = clients.find_map(|mut client| {
        client
            .describe()
            .is_ok_and(|own| own.pid == sandbox)
            .then_some(client)
    });
    let grant = Grant {
        access: Access::Publish,
        target: port.to_owned(),
    };
    Ok(client
        .context("the sandbox has no control socket")?
        .call(&Request::Grant(grant))
        .map(drop)?)
}
