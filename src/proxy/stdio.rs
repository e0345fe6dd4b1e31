//! `srt --proxy-connect HOST PORT`: a tunnel on stdin and stdout, as ssh's `ProxyCommand` wants it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use anyhow::{Context, Result, bail};
use config_translator::policy::network::{HostName, PROXY_ADDRESS, Parent};

use super::limits::HEAD_BYTES;
use super::upstream::{connect_request, login_header};

/// Runs inside the sandbox, and returns when the host closes the connection.
pub fn connect_stdio(host: &str, port: u16) -> Result<()> {
    let host = HostName::parse(host).with_context(|| format!("cannot connect to {host:?}"))?;
    let url = std::env::var("HTTPS_PROXY").unwrap_or_else(|_| PROXY_ADDRESS.to_string());
    let proxy = Parent::parse("HTTPS_PROXY", &url)?;
    let place = format!("{}:{}", proxy.host, proxy.port);
    let mut socket = TcpStream::connect(&place)
        .with_context(|| format!("no proxy answers at {place}; run this inside the sandbox"))?;
    socket.set_nodelay(true)?;
    socket.write_all(connect_request(login_header(&proxy), &host, port).as_bytes())?;
    let mut incoming = BufReader::new(socket.try_clone()?);
    read_answer(&mut incoming).with_context(|| format!("cannot connect to {host}:{port}"))?;
    std::thread::spawn(move || {
        let _ = pass_on(io::stdin(), &socket);
        let _ = socket.shutdown(Shutdown::Write);
    });
    pass_on(incoming, io::stdout()).with_context(|| format!("reading from {host}:{port}"))
}

/// `io::copy` would splice, which keeps a pipe locked against its reader while the socket is silent.
fn pass_on(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 64 * 1024];
    while let length @ 1.. = from.read(&mut bytes)? {
        to.write_all(&bytes[..length])?;
        to.flush()?;
    }
    Ok(())
}

fn read_answer(incoming: &mut impl BufRead) -> Result<()> {
    let mut answer = incoming.take(HEAD_BYTES as u64);
    let mut lines = answer.by_ref().lines();
    let status = lines.next().context("the proxy closed the connection")??;
    while !lines.next().transpose()?.unwrap_or_default().is_empty() {}
    if status.split(' ').nth(1) != Some("200") {
        bail!("{}", io::read_to_string(answer)?);
    }
    Ok(())
}
