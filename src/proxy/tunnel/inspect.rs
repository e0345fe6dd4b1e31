//! Tunnels that a rule or a secret makes the proxy read: it waits for the first bytes, and then
//! opens TLS, serves HTTP, or lets go of what is neither.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use config_translator::policy::network::TlsLimits;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::farewell;
use super::watcher::{Protocol, Watcher};
use crate::client::Claim;
use crate::failure::{Failure, TOO_MANY_TUNNELS};
use crate::gate::Gate;
use crate::limits::{GREETING, HEAD_BYTES, Slot, Unsent};
use crate::permit::{ConnectionPermit, Usage};
use crate::stream::Stream;
use crate::{http, tls};

/// How long a few letters may stay the possible start of a request. After that they are passed on
/// unread if the rules allow it, since their sender may be waiting for an answer.
const HESITATION: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct Needs {
    tls: Option<TlsLimits>,
    plain_http: bool,
    /// Nothing may pass unread.
    everything: bool,
}

impl Needs {
    pub fn of(permit: &ConnectionPermit) -> Self {
        let secrets = &permit.client.member.secrets;
        let scrutiny = permit
            .client
            .gate()
            .policy()
            .scrutiny(&permit.host, permit.port);
        let everything = scrutiny.opaque_rule.is_some();
        let injects = secrets.go_plainly_to(&permit.host, permit.port);
        Self {
            tls: scrutiny.tls.filter(|_| secrets.authority.is_some()),
            plain_http: everything || scrutiny.strips_headers || scrutiny.filters || injects,
            everything,
        }
    }

    pub fn any(self) -> bool {
        self.tls.is_some() || self.plain_http
    }

    fn patience(self) -> Duration {
        self.tls.map_or(GREETING, |limits| limits.handshake)
    }
}

/// Serves the tunnel, or gives it back to be passed through.
pub async fn inspect(
    permit: &Rc<ConnectionPermit>,
    needs: Needs,
    mut near: Stream,
    mut far: Stream,
    unsent: Unsent,
) -> Option<(Stream, Stream, Unsent)> {
    let (mut watcher, mut reader) = (Watcher::default(), None);
    let listening = first_bytes(
        permit,
        needs,
        &mut watcher,
        &mut reader,
        &mut near,
        &mut far,
    );
    let Some(outcome) = permit.while_valid(listening).await else {
        near.abort();
        return None;
    };
    let failure = match (outcome, watcher.protocol(), needs.tls) {
        (Err(failure), ..) => failure,
        (Ok(name), Some(Protocol::Tls), Some(limits)) if watcher.offers_http() => {
            match Opened::count(permit.client.gate(), limits) {
                Some(_opened) => {
                    drop((unsent, reader));
                    open_tls(permit, name, limits, near, far).await;
                    return None;
                }
                None => permit.refuse(&TOO_MANY_TUNNELS),
            }
        }
        (Ok(_), Some(Protocol::Http), _) if needs.plain_http => {
            drop(unsent);
            http::serve_tunnel(permit, None, near, far).await;
            return None;
        }
        (Ok(_), protocol, _) => {
            let judged = permit.ask_to_hide().await.and_then(|()| match protocol {
                Some(Protocol::Tls) => permit.put_to(Usage::Opaque { web: true }, None),
                _ => Ok(()),
            });
            match judged {
                Err(refusal) => refusal,
                Ok(()) => {
                    near.charge(reader);
                    return Some((near, far, unsent));
                }
            }
        }
    };
    drop((far, unsent));
    near.charge(reader);
    let farewell = farewell(watcher, &failure);
    near.close(&farewell).await;
    None
}

/// Reads until the protocol is plain to see, and puts the bytes back. It gives the TLS server name.
///
/// `reader` is taken with the first bytes. It is the caller's to keep for as long as they are.
async fn first_bytes(
    permit: &ConnectionPermit,
    needs: Needs,
    watcher: &mut Watcher,
    reader: &mut Option<Slot>,
    near: &mut Stream,
    far: &mut Stream,
) -> Result<Option<Claim>, Failure> {
    let (mut seen, mut greeting) = (Vec::new(), [0]);
    let mut deadline = needs.everything.then(|| Instant::now() + needs.patience());
    let mut name = None;
    while !watcher.has_introduction() && seen.len() < HEAD_BYTES {
        let start = seen.len();
        seen.reserve(512);
        let expiry = async {
            match deadline {
                Some(deadline) => sleep_until(deadline).await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            read = near.read_buf(&mut seen) => if !matches!(read, Ok(1..)) { break },
            read = far.read(&mut greeting) => {
                far.unread(&greeting[..read.unwrap_or(0)]);
                break;
            }
            () = expiry => break,
        }
        if reader.is_none() {
            *reader = Some(permit.client.gate().limits.reader().await?);
        }
        let mut claimed = None;
        let fed = watcher.feed(&seen[start..], &mut |text| {
            claimed = text.map(<[u8]>::to_vec);
            Ok(())
        });
        let is_tls = watcher.protocol() == Some(Protocol::Tls);
        // Requests are judged by whoever reads them next.
        if is_tls {
            fed?;
            name = claimed
                .map(|text| permit.client.read_claim(&text))
                .transpose()?;
        }
        let patience = if is_tls { needs.patience() } else { HESITATION };
        deadline.get_or_insert(Instant::now() + patience);
    }
    near.unread(&seen);
    if watcher.protocol() == Some(Protocol::Tls) && !watcher.has_introduction() {
        return Err(Failure::bad_request("The TLS hello did not arrive in time"));
    }
    permit.put_to(Usage::Unknown, name.clone())?;
    Ok(name)
}

async fn open_tls(
    permit: &Rc<ConnectionPermit>,
    name: Option<Claim>,
    limits: TlsLimits,
    near: Stream,
    far: Stream,
) {
    let name = name.map_or_else(|| permit.host.clone(), |claim| claim.host);
    let handshake = tls::accept(&permit.client.member, &name, near);
    let handshake = timeout_at(Instant::now() + limits.handshake, handshake).await;
    match handshake.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(near) => http::serve_tunnel(permit, Some(name), near, far).await,
        Err(error) => tracing::debug!("TLS with the command, as {name}: {error:#}"),
    }
}

/// One of `maxTunnels`.
pub(crate) struct Opened<'a>(&'a Gate);

impl<'a> Opened<'a> {
    pub fn count(gate: &'a Gate, limits: TlsLimits) -> Option<Self> {
        (gate.opened.get() < limits.tunnels).then(|| {
            gate.opened.update(|count| count + 1);
            Self(gate)
        })
    }
}

impl Drop for Opened<'_> {
    fn drop(&mut self) {
        self.0.opened.update(|count| count - 1);
    }
}
