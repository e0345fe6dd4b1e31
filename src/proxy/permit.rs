//! Permission to connect to one host. It is revoked when a rule update denies that host.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use config_translator::policy::network::{
    ASK_READ, Access, Consent, HostName, NetworkPolicy, Objection, RequestPath,
};
use config_translator::policy::{Rule, Verdict};
use srt_protocol::control::About;
use tokio::sync::watch;

use super::client::{ASKED, Claim, Client};
use super::failure::{Failure, HOST_MISMATCH};
use super::stream::Meter;

const STRIPS: Rule = Rule::bare("network.stripResponseHeaders");

/// What a connection is being used for.
#[derive(Default)]
pub enum Usage {
    #[default]
    Unknown,
    /// The proxy passes its bytes on unread. `web` says that they were seen to be HTTP or TLS.
    Opaque { web: bool },
    /// It carries this request, or its answer.
    Request(Access, RequestPath, Consent),
}

pub struct ConnectionPermit {
    pub client: Rc<Client>,
    pub host: HostName,
    pub port: u16,
    pub meter: Arc<Meter>,
    /// The address that was dialled, unless a parent proxy chose it.
    pub address: Cell<Option<IpAddr>>,
    pub connected: Cell<bool>,
    /// The owner has let it hide its requests.
    may_hide: Cell<bool>,
    verdict: Verdict,
    /// Marked as seen at the version under which the permit was given.
    rules: watch::Receiver<NetworkPolicy>,
    current: RefCell<(Usage, Option<Claim>)>,
}

impl ConnectionPermit {
    pub fn new(
        client: Rc<Client>,
        host: HostName,
        port: u16,
        verdict: Verdict,
        rules: watch::Receiver<NetworkPolicy>,
    ) -> Self {
        Self {
            client,
            host,
            port,
            meter: Arc::default(),
            address: Cell::new(None),
            connected: Cell::new(false),
            may_hide: Cell::new(false),
            verdict,
            rules,
            current: RefCell::default(),
        }
    }

    pub fn refuse(&self, rule: &Rule) -> Failure {
        self.client.refuse(&self.host, self.port, rule)
    }

    /// Asks whether the connection may hide its requests, if a yes would let it.
    pub async fn ask_to_hide(&self) -> Result<(), Failure> {
        let policy = self.client.gate().policy();
        if let Some(rule) = policy.scrutiny(&self.host, self.port).request_rule
            && policy.may_ask_about_tunnel(&self.host, self.port)
        {
            self.client
                .ask_about(About::Tunnel, (&self.host, self.port), &rule)
                .await?;
            self.may_hide.set(true);
        }
        Ok(())
    }

    /// Judges a use of the connection, and keeps it for when the rules change.
    pub fn put_to(&self, usage: Usage, claim: Option<Claim>) -> Result<(), Failure> {
        self.judge(&self.client.gate().policy(), &usage, claim.as_ref())?;
        self.current.replace((usage, claim));
        Ok(())
    }

    /// Judges the connection and its latest use again, if the rules have changed.
    pub fn review(&self) -> Result<(), Failure> {
        if !self.rules.has_changed().unwrap_or(true) {
            return Ok(());
        }
        let (gate, host, port) = (self.client.gate(), &self.host, self.port);
        let policy = gate.policy();
        let verdict = policy.may_connect(host, port);
        let was_asked = self.verdict.rule == ASKED;
        if !(verdict.allowed
            || was_asked && (policy.may_ask(&verdict) || verdict.rule.key == ASK_READ))
        {
            return Err(self.refuse(&verdict.rule));
        }
        if let Some(address) = self.address.get() {
            let vetted = policy.vet(host, address, port, &gate.resolver.own_addresses()?);
            vetted.map_err(|rule| self.refuse(&rule))?;
        } else if let Some(rule) = policy.address_rule(port).filter(|_| self.connected.get()) {
            return Err(self.refuse(&rule));
        }
        let (usage, claim) = &*self.current.borrow();
        self.judge(&policy, usage, claim.as_ref())
    }

    /// Runs `work`, unless new rules deny the connection first.
    pub async fn while_valid<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut rules = self.rules.clone();
        let revoked = async { while rules.changed().await.is_ok() && self.review().is_ok() {} };
        tokio::select! {
            biased;
            () = revoked => None,
            outcome = work => Some(outcome),
        }
    }

    /// A server that answers for both hosts may go by either, so the rules of both apply.
    fn judge(
        &self,
        policy: &NetworkPolicy,
        usage: &Usage,
        claim: Option<&Claim>,
    ) -> Result<(), Failure> {
        if let Some(claim) = claim {
            (self.client).check_claim(policy, (&self.host, self.port), claim)?;
        }
        let other = claim.map(|claim| &claim.host).filter(|h| **h != self.host);
        for host in [&self.host].into_iter().chain(other) {
            let refusal = match usage {
                Usage::Unknown => None,
                Usage::Opaque { web } => {
                    let scrutiny = policy.scrutiny(host, self.port);
                    let strips = (*web && scrutiny.strips_headers).then_some(STRIPS);
                    let astray =
                        scrutiny.require_host_match && claim.is_some_and(|c| c.by_placeholder);
                    let is_approved = self.may_hide.get()
                        && *host == self.host
                        && policy.may_ask_about_tunnel(host, self.port);
                    scrutiny
                        .opaque_rule
                        .filter(|_| !is_approved)
                        .or(strips)
                        .or(astray.then_some(HOST_MISMATCH))
                }
                Usage::Request(access, path, consent) => policy
                    .examine_request(host, self.port, *access, path, consent)
                    .err()
                    .map(Objection::into_rule),
            };
            if let Some(rule) = refusal {
                return Err(self.client.refuse(host, self.port, &rule));
            }
        }
        Ok(())
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if self.connected.get() {
            let bytes = Some(self.meter.read());
            (self.client).report(&self.host, self.port, &self.verdict, bytes);
        }
    }
}
