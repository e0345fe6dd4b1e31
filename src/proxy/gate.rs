//! What all connections of one proxy share.

use std::cell::{Cell, RefCell};

use config_translator::policy::network::{HostName, NetworkPolicy, Parents};
use srt_protocol::control::Question;
use tokio::sync::{oneshot, watch};

use super::Options;
use super::dns::PlaceholderAddresses;
use super::limits::Limits;
use super::relay::Relay;
use super::upstream::Resolver;
use crate::Asker;

pub struct Gate {
    pub rules: watch::Receiver<NetworkPolicy>,
    pub parents: Parents,
    pub resolver: Resolver,
    pub placeholders: RefCell<PlaceholderAddresses>,
    pub relay: Relay,
    pub limits: Limits,
    /// Under `srt proxy`, the program that decides on each request.
    pub decider: Option<std::rc::Rc<crate::decider::Decider>>,
    /// How many connections have their TLS opened.
    pub opened: Cell<u32>,
    ask: Option<Asker>,
    pub reviewer: Option<std::sync::Arc<dyn crate::Reviewer>>,
    /// How many reviews there have been.
    pub reviews: Cell<u64>,
    /// The ports that are open on the outer loopback.
    pub forwarded: RefCell<std::collections::HashSet<u16>>,
    services: Option<String>,
}

impl Gate {
    pub fn new(rules: watch::Receiver<NetworkPolicy>, options: Options) -> Self {
        Self {
            parents: options.parents,
            services: options
                .names
                .iter()
                .flat_map(|names| names.resolv_conf.lines())
                .find_map(|line| {
                    Some(
                        line.strip_prefix("search ")?
                            .split_whitespace()
                            .next()
                            .filter(|domain| domain.split('.').nth(1) == Some("svc"))?
                            .to_owned(),
                    )
                }),
            forwarded: RefCell::default(),
            resolver: Resolver::new(options.names),
            placeholders: RefCell::default(),
            relay: Relay::default(),
            limits: Limits::new(),
            decider: None,
            opened: Cell::new(0),
            ask: options.ask,
            reviewer: options.reviewer,
            reviews: Cell::new(0),
            rules,
        }
    }

    pub fn policy(&self) -> NetworkPolicy {
        self.rules.borrow().clone()
    }

    /// The name that `host` stands in for, or else `host`.
    pub fn reveal(&self, host: HostName) -> HostName {
        let name = host
            .address()
            .and_then(|a| self.placeholders.borrow().name(a));
        name.unwrap_or_else(|| self.qualify(host))
    }

    /// In a Pod, the full name of the Service that `web`, `web.NAMESPACE` or `web.ANY.svc` stands for,
    /// unless a rule names the short one. Any other name could be one on the internet.
    pub fn qualify(&self, host: HostName) -> HostName {
        let full = || {
            let (namespace, domain) = self.services.as_ref()?.split_once(".svc.")?;
            let verdict = self.policy().may_resolve(&host);
            let name = host.name().filter(|_| {
                !host.is_loopback()
                    && !verdict.allowed
                    && verdict.rule.key == "network.allowedDomains"
            })?;
            let short = match Vec::from_iter(name.split('.'))[..] {
                [service] => format!("{service}.{namespace}"),
                [service, own] if own == namespace => format!("{service}.{own}"),
                [service, any, "svc"] => format!("{service}.{any}"),
                _ => return None,
            };
            HostName::parse(&format!("{short}.svc.{domain}")).ok()
        };
        full().unwrap_or(host)
    }

    pub fn can_ask(&self) -> bool {
        self.ask.is_some()
    }

    /// Waits for the owner's word. With nobody to ask it is no.
    pub async fn ask(&self, question: Question) -> bool {
        let Some(ask) = &self.ask else { return false };
        let (reply, answer) = oneshot::channel();
        ask(
            question,
            Box::new(move |is_allowed| _ = reply.send(is_allowed)),
        );
        answer.await.unwrap_or(false)
    }
}
