//! A connection whose destination is settled, from CONNECT, SOCKS5 or a plain `connect`. The proxy
//! reads as much of it as the rules need, and no more.

pub mod hello;
mod inspect;
mod pump;
mod requests;
#[cfg(target_os = "linux")]
mod splice;
pub mod watcher;

use std::rc::Rc;

use config_translator::policy::network::{HostName, Traffic};
pub(crate) use inspect::Opened;
pub use pump::join;
use watcher::{Protocol, Watcher};

use super::client::Client;
use super::failure::{Failure, TOO_MANY_TUNNELS};
use super::limits::Unsent;
use super::permit::{ConnectionPermit, Usage};
use super::stream::Stream;
use super::upstream;

/// A fatal `access_denied` alert (RFC 8446, section 6).
const TLS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
const HTTPS: u16 = 443;

/// Decides on a tunnel and dials it, for a client that waits to hear the outcome.
pub async fn open(
    client: &Rc<Client>,
    host: HostName,
    port: u16,
    traffic: Traffic,
) -> Result<(Rc<ConnectionPermit>, Stream), Failure> {
    let permit = client.admit(host, port).await?;
    // What the first bytes would lead to is said now, while there is a way to say why.
    match client.gate().policy().scrutiny(&permit.host, port).tls {
        _ if port != HTTPS => {}
        Some(limits) if client.gate().opened.get() >= limits.tunnels => {
            return Err(permit.refuse(&TOO_MANY_TUNNELS));
        }
        Some(_) => {}
        None => permit.put_to(Usage::Opaque { web: true }, None)?,
    }
    let far = upstream::dial(&permit, traffic).await?;
    Ok((Rc::new(permit), far.stream))
}

/// Carries a tunnel to its end.
pub async fn carry(permit: Rc<ConnectionPermit>, near: Stream, far: Stream, unsent: Unsent) {
    let needs = inspect::Needs::of(&permit);
    let unread = if needs.any() {
        Box::pin(inspect::inspect(&permit, needs, near, far, unsent)).await
    } else {
        Some((near, far, unsent))
    };
    if let Some((near, far, unsent)) = unread {
        pass_through(&permit, near, far, unsent).await;
    }
}

/// Moves the bytes as they are, and only watches for the names of other hosts.
async fn pass_through(
    permit: &ConnectionPermit,
    mut near: Stream,
    mut far: Stream,
    unsent: Unsent,
) {
    if permit.put_to(Usage::Opaque { web: false }, None).is_err() {
        return near.abort();
    }
    let mut watcher = Watcher::default();
    let mut buffer_permit = None;
    let check = |bytes: &[u8]| {
        let cleared = watcher.feed(bytes, &mut |name| {
            let claim = name
                .map(|name| permit.client.read_claim(name))
                .transpose()?;
            permit.put_to(Usage::Opaque { web: true }, claim)
        })?;
        buffer_permit = match buffer_permit.take() {
            _ if !watcher.holds_bytes() => None,
            None => Some(permit.client.gate().limits.reader_now()?),
            held => held,
        };
        Ok(cleared)
    };
    let pumping = pump::both_ways(&mut near, &mut far, check, unsent);
    match permit.while_valid(pumping).await {
        Some(Ok(())) => {}
        Some(Err(failure)) => {
            far.abort();
            drop(far);
            near.close(&farewell(watcher, &failure)).await;
        }
        None => {
            far.abort();
            near.abort();
        }
    }
}

/// A refusal in the protocol that the client speaks. It takes the watcher, whose buffer must not
/// last while the connection closes.
fn farewell(watcher: Watcher, failure: &Failure) -> Vec<u8> {
    tracing::debug!("closing a tunnel: {}", failure.message);
    match watcher.protocol() {
        Some(Protocol::Tls) => TLS_DENIED.to_vec(),
        _ => failure.wire(),
    }
}
