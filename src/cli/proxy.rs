//! The `srt proxy` command.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use config_translator::policy::network::{HostName, Parent, ParentProtocol};
use srt_proxy::decider::Standalone;
use srt_sys::blocking::Blocking;

const FAILURE: u8 = 2;
const MAX_CA_BYTES: u64 = 1 << 20;

/// Run only the HTTP proxy. Another program, the decider, gives a verdict on each request.
#[derive(Debug, Parser)]
#[command(name = "srt-proxy", bin_name = "srt proxy", version)]
struct Arguments {
    /// Accept connections on this inherited TCP or Unix socket
    #[arg(
        long,
        value_name = "FD",
        required_unless_present = "listen",
        conflicts_with = "listen"
    )]
    listen_fd: Option<RawFd>,
    /// Listen on this loopback address
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Let --listen take any address. Whoever can reach it can use the proxy
    #[arg(long)]
    listen_any_interface: bool,
    /// A socket to the decider
    #[arg(
        long,
        value_name = "FD",
        required_unless_present = "decider_in",
        conflicts_with = "decider_in"
    )]
    decider_fd: Option<RawFd>,
    /// A stream from the decider
    #[arg(long, value_name = "FD", requires = "decider_out")]
    decider_in: Option<RawFd>,
    /// A stream to the decider
    #[arg(long, value_name = "FD", requires = "decider_in")]
    decider_out: Option<RawFd>,
    /// End when this stream does
    #[arg(long, value_name = "FD")]
    lifeline_fd: Option<RawFd>,
    /// Read the CA's certificate and key from here, as PEM. Without them, CONNECT is refused
    #[arg(long, value_name = "FD")]
    ca_fd: Option<RawFd>,
    /// Response headers to remove
    #[arg(long, value_name = "NAME", num_args = 1..)]
    strip_response_header: Vec<String>,
    /// Let a verdict set headers on plain HTTP too
    #[arg(long)]
    plaintext_header_set: bool,
    /// Send every allowed request through this HTTP or HTTPS proxy
    #[arg(long, value_name = "URL")]
    parent_proxy: Option<String>,
    /// A file with a bearer token for that proxy, read for each connection
    #[arg(long, value_name = "PATH", requires = "parent_proxy")]
    parent_proxy_token_file: Option<PathBuf>,
    /// Say on stderr what becomes of each connection
    #[arg(short, long)]
    debug: bool,
}

/// Runs a command line that starts with `proxy`.
pub fn main(line: &[OsString]) -> ExitCode {
    let arguments = Arguments::parse_from(line);
    if arguments.debug {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        log.with_writer(std::io::stderr).without_time().init();
    }
    match arguments.open().and_then(Standalone::run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("srt proxy: {error:#}");
            ExitCode::from(FAILURE)
        }
    }
}

impl Arguments {
    fn open(self) -> Result<Standalone> {
        let (from_decider, to_decider) = match adopt("--decider-fd", self.decider_fd)? {
            Some(socket) => (Some(socket.try_clone()?), Some(socket)),
            None => (
                adopt("--decider-in", self.decider_in)?,
                adopt("--decider-out", self.decider_out)?,
            ),
        };
        let (from_decider, to_decider) = from_decider.zip(to_decider).context("no decider")?;
        let read = |fd| std::io::read_to_string(Blocking(File::from(fd)).take(MAX_CA_BYTES));
        Ok(Standalone {
            lifeline: adopt("--lifeline-fd", self.lifeline_fd)?,
            ca: adopt("--ca-fd", self.ca_fd)?
                .map(read)
                .transpose()
                .context("--ca-fd")?,
            listener: adopt("--listen-fd", self.listen_fd)?.map_or_else(|| self.bind(), Ok)?,
            parent: self.parent()?,
            from_decider,
            to_decider,
            strip_response_headers: self.strip_response_header,
            plaintext_header_set: self.plaintext_header_set,
        })
    }

    fn bind(&self) -> Result<OwnedFd> {
        let place = self.listen.as_deref().unwrap_or_default();
        let doing = || format!("--listen {place}");
        let (host, port) = place
            .rsplit_once(':')
            .context("expected HOST:PORT")
            .with_context(doing)?;
        let address: IpAddr = match host {
            "" => Ipv4Addr::UNSPECIFIED.into(),
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            _ => HostName::parse(host)
                .ok()
                .and_then(|host| host.address())
                .context("expected an address or localhost")
                .with_context(doing)?,
        };
        if !address.is_loopback() {
            ensure!(
                self.listen_any_interface,
                "--listen {place}: that is not a loopback address; add --listen-any-interface if you mean it"
            );
            eprintln!("srt proxy: whoever can reach {place} can use this proxy");
        }
        Ok(
            TcpListener::bind((address, port.parse().with_context(doing)?))
                .with_context(doing)?
                .into(),
        )
    }

    fn parent(&self) -> Result<Option<Parent>> {
        let Some(url) = &self.parent_proxy else {
            return Ok(None);
        };
        let parent = Parent::parse("--parent-proxy", url)?;
        ensure!(
            parent.protocol != ParentProtocol::Socks,
            "--parent-proxy: the scheme is not http or https"
        );
        ensure!(
            parent.login.is_none(),
            "--parent-proxy: every process can read a command line, so use --parent-proxy-token-file"
        );
        Ok(Some(Parent {
            token_file: self.parent_proxy_token_file.clone(),
            ..parent
        }))
    }
}

/// A decider may well be on stdin and stdout.
fn adopt(flag: &str, number: Option<RawFd>) -> Result<Option<OwnedFd>> {
    let take = |number| {
        match number {
            0 => rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3),
            1 => rustix::io::fcntl_dupfd_cloexec(std::io::stdout(), 3),
            _ => srt_sys::descriptor::adopt(number),
        }
        .with_context(|| format!("{flag} {number}: the caller did not leave that descriptor open"))
    };
    number.map(take).transpose()
}
