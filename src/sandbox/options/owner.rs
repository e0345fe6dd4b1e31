//! The connection to a client that creates a sandbox.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use srt_protocol::control::{
    Access, Connection, Create, Hello, LINK_VARIABLE, Registry, Request, Response,
};

use super::Flags;
use crate::control::greet;

/// The connection that the client has left open for `srt --linked`.
pub fn linked() -> Result<Connection> {
    let number = std::env::var(LINK_VARIABLE)
        .ok()
        .and_then(|text| text.parse().ok());
    let number =
        number.with_context(|| format!("--linked: {LINK_VARIABLE} names no descriptor"))?;
    let socket = UnixStream::from(super::adopt(LINK_VARIABLE, number)?);
    socket.set_nonblocking(false)?;
    Ok(Connection::new(socket))
}

pub(super) fn open(flags: &Flags) -> Result<Option<(Connection, Create)>> {
    if flags.linked {
        return hear(linked()?).map(Some);
    }
    // A wrapped command line outlives its owner, and then goes by its own settings.
    let dial = |path: &std::path::Path| {
        Registry::new(path.parent()?.parent()?)
            .dial(path.file_name()?.to_str()?)
            .ok()
    };
    if let Some(path) = &flags.client {
        let client = Connection::new(
            dial(path).context("the program that made this command line has ended")?,
        );
        client.send(&Response::Hello(Hello {
            label: flags.label.clone(),
            ..Hello::own()
        }))?;
        let decides = |what: &str| flags.decides.iter().any(|own| own == what);
        return Ok(Some((
            client,
            Create {
                asks: Vec::from_iter(decides("hosts").then_some(Access::Connect)),
                reviews: decides("requests"),
                ..Create::default()
            },
        )));
    }
    flags
        .owner
        .as_deref()
        .and_then(dial)
        .map(|socket| hear(Connection::new(socket)))
        .transpose()
}

fn hear(mut owner: Connection) -> Result<(Connection, Create)> {
    greet(&mut owner)?;
    match owner
        .receive()
        .context("cannot read the client's settings")?
    {
        Some(Request::Create(create)) => Ok((owner, create)),
        _ => bail!("the client sent no settings"),
    }
}
