//! The way out: resolve once, vet the addresses, and dial one that was vetted.

mod parent;
mod race;
mod resolver;
mod snapshot;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use config_translator::policy::network::UNLISTED;
use config_translator::policy::network::{HostName, Parent, ParentProtocol, Traffic};
pub use parent::{connect_request, login_header, read_token};
pub use resolver::Resolver;
pub use snapshot::NameFiles;
use tokio::time::timeout;

use super::failure::Failure;
use super::limits::DIAL;
use super::permit::ConnectionPermit;
use super::stream::Stream;

const UNCHECKED: &str = "That rule cannot be checked for a name that only the parent proxy can \
    resolve. Add the name to /etc/hosts, or move the rule to the parent proxy";

pub struct Far {
    pub stream: Stream,
    /// The parent at the other end, if it takes requests and not a tunnel.
    pub forwarder: Option<Parent>,
}

/// Connects to the host of `pass`.
pub async fn dial(permit: &ConnectionPermit, traffic: Traffic) -> Result<Far, Failure> {
    let (host, port) = (&permit.host, permit.port);
    let far = timeout(DIAL, route(permit, traffic))
        .await
        .unwrap_or_else(|elapsed| {
            Err(Failure::io(
                format_args!("Connecting to {host}:{port}"),
                &elapsed.into(),
            ))
        });
    let mut far = far.inspect_err(|failure| tracing::debug!("{}", failure.message))?;
    tracing::debug!("connected to {host}:{port}");
    far.stream.meter = Some(Arc::clone(&permit.meter));
    permit.connected.set(true);
    permit.review()?;
    Ok(far)
}

async fn route(permit: &ConnectionPermit, traffic: Traffic) -> Result<Far, Failure> {
    let gate = permit.client.gate();
    let parent = gate
        .policy()
        .parent(&gate.parents, &permit.host, permit.port, traffic);
    let Some(parent) = parent.map_err(Failure::upstream)? else {
        let stream = direct(permit).await?;
        let forwarder = None;
        return Ok(Far { stream, forwarder });
    };
    let pinned = Box::pin(pin(permit)).await?;
    permit.address.set(pinned.or(permit.host.address()));
    // Only a tunnel's port is ours to choose: many parents allow CONNECT to 443 alone. But a parent
    // that is given a request goes by the name in it.
    let forwards =
        traffic == Traffic::Http && parent.protocol != ParentProtocol::Socks && pinned.is_none();
    let target = pinned.map_or_else(|| permit.host.clone(), HostName::from);
    let stream = Box::pin(parent::dial(permit, &parent, &target, forwards)).await?;
    let forwarder = forwards.then_some(parent);
    Ok(Far { stream, forwarder })
}

/// Applies the address rules to a host that a parent will dial. Gives the address to ask it for,
/// where its own lookup of the name cannot be trusted.
async fn pin(permit: &ConnectionPermit) -> Result<Option<IpAddr>, Failure> {
    let (resolver, host) = (permit.client.resolver(), &permit.host);
    let rule = permit.client.gate().policy().address_rule(permit.port);
    let found = match &rule {
        Some(rule) => resolver.resolve(host).await.map_err(|failure| {
            let mut refusal = permit.refuse(rule);
            refusal.message += &format!("\n{}\n{UNCHECKED}", failure.message);
            refusal
        })?,
        // Behind a company's proxy, outside names often do not resolve at all.
        None => resolver.resolve_if_quick(host).await,
    };
    let count = found.len();
    let open = vetted(permit, found)?;
    // Otherwise the parent gets the name, by which it may filter or route.
    if host.address().is_some() || (rule.is_none() && open.len() == count) {
        return Ok(None);
    }
    // Whether the parent has IPv6 cannot be known.
    let address = open.into_iter().min_by_key(IpAddr::is_ipv6);
    let nothing = || Failure::upstream(format_args!("{host} has no address"));
    address.map(Some).ok_or_else(nothing)
}

/// Those of `addresses` that the host of `pass` may be dialled at. It refuses if none is left.
fn vetted(permit: &ConnectionPermit, mut addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>, Failure> {
    let gate = permit.client.gate();
    let (policy, own) = (gate.policy(), gate.resolver.own_addresses()?);
    let mut refusal = None;
    addresses.retain(|&address| {
        let closed = policy.vet(&permit.host, address, permit.port, &own).err();
        closed.map(|rule| refusal.get_or_insert(rule)).is_none()
    });
    match refusal.filter(|_| addresses.is_empty()) {
        Some(rule) => Err(permit.refuse(&rule)),
        None => Ok(addresses),
    }
}

async fn direct(permit: &ConnectionPermit) -> Result<Stream, Failure> {
    let (host, port) = (&permit.host, permit.port);
    let (addresses, full) = permit.client.resolver().resolve_fully(host).await?;
    if let Some(full) = full {
        // A short name must not get round a rule on the full one.
        let policy = permit.client.gate().policy();
        let denial = Some(policy.may_connect(&full, port))
            .filter(|verdict| !verdict.allowed && verdict.rule != UNLISTED);
        let skipped = || {
            policy
                .scrutiny(&full, port)
                .request_rule
                .filter(|rule| policy.scrutiny(host, port).request_rule.as_ref() != Some(rule))
        };
        if let Some(rule) = denial.map(|verdict| verdict.rule).or_else(skipped) {
            return Err(permit.refuse(&rule));
        }
    }
    let addresses = vetted(permit, addresses)?;
    let failed =
        |error: io::Error| Failure::io(format_args!("Connecting to {host}:{port}"), &error);
    let (socket, address) = race::connect(addresses, port).await.map_err(failed)?;
    permit.address.set(Some(address));
    Ok(socket.into())
}
