//! Reaching a host through a parent proxy.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use config_translator::policy::network::{HostName, Parent, ParentProtocol};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::race;
use crate::failure::Failure;
use crate::limits::HEAD_BYTES;
use crate::permit::ConnectionPermit;
use crate::stream::Stream;
use crate::{socks, tls};

/// The parent's status for a login or a host that it does not accept.
#[derive(Debug, thiserror::Error)]
#[error("it answered {0}")]
struct Refusal(u16);

/// Connects to `parent` and, unless it `forwards` requests, through it to `target`.
pub async fn dial(
    permit: &ConnectionPermit,
    parent: &Parent,
    target: &HostName,
    forwards: bool,
) -> Result<Stream, Failure> {
    let failed = |error: io::Error| {
        let is_refusal = error.get_ref().is_some_and(|cause| cause.is::<Refusal>());
        let failure = Failure::io(format_args!("The parent {parent:?}"), &error);
        failure.marked(if is_refusal {
            "parent_refused"
        } else {
            "parent_unavailable"
        })
    };
    let mut stream = match &parent.socket {
        Some(socket) => Stream::from(UnixStream::connect(socket).await.map_err(failed)?),
        None => {
            // Whoever wrote the settings chose this host, so its addresses are not vetted.
            let addresses = permit.client.resolver().resolve(&parent.host).await?;
            race::connect(addresses, parent.port)
                .await
                .map_err(failed)?
                .0
                .into()
        }
    };
    if parent.protocol == ParentProtocol::Https {
        stream = tls::connect(&permit.client.member, &parent.host, stream).await?;
    }
    let opened = match parent.protocol {
        _ if forwards => Ok(()),
        ParentProtocol::Socks => socks::open(&mut stream, parent, target, permit.port).await,
        _ => open_http(&mut stream, parent, target, permit.port).await,
    };
    opened.map(|()| stream).map_err(|error| {
        let mut failure = failed(error);
        if *target != permit.host {
            failure.message += "\nIt was asked for an address, so that the rules on addresses hold";
        }
        failure
    })
}

/// The value of `Proxy-Authorization`, if the parent wants one.
pub fn login_header(parent: &Parent) -> Option<String> {
    let (user, password) = parent.login.as_ref()?;
    let login = BASE64_STANDARD.encode([user, &b":"[..], password].concat());
    Some(format!("Basic {login}"))
}

/// The bearer token in `file`. An error never quotes the file.
pub fn read_token(file: &std::path::Path) -> io::Result<String> {
    let content = crate::credentials::read_file(file)?;
    match content.trim_ascii() {
        token @ [_, ..] if token.iter().all(u8::is_ascii_graphic) => {
            Ok(String::from_utf8_lossy(token).into_owned())
        }
        _ => Err(io::Error::other(
            "its token file does not hold one word of ASCII",
        )),
    }
}

pub fn connect_request(login: Option<String>, host: &HostName, port: u16) -> String {
    let login = login.map(|value| format!("Proxy-Authorization: {value}\r\n"));
    let login = login.unwrap_or_default();
    format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n{login}\r\n")
}

async fn open_http(
    stream: &mut Stream,
    parent: &Parent,
    host: &HostName,
    port: u16,
) -> io::Result<()> {
    let token = parent.token_file.as_deref().map(read_token).transpose()?;
    let login = token
        .map(|token| format!("Bearer {token}"))
        .or_else(|| login_header(parent));
    (stream.write_all(connect_request(login, host, port).as_bytes())).await?;
    stream.flush().await?;
    let mut answer = Vec::with_capacity(512);
    while answer.len() < HEAD_BYTES && stream.read_buf(&mut answer).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut headers);
        let parsed = response.parse(&answer).map_err(io::Error::other)?;
        let (httparse::Status::Complete(length), Some(status)) = (parsed, response.code) else {
            continue;
        };
        stream.unread(&answer[length..]);
        match status {
            100 | 102..200 => answer.clear(),
            200..300 => return Ok(()),
            401 | 403 | 407 => return Err(io::Error::other(Refusal(status))),
            _ => return Err(io::Error::other(format!("it answered {status}"))),
        }
    }
    Err(io::Error::other("it gave no answer"))
}
