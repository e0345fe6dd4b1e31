//! One connection from a workload, and the decisions on where it may go.

use std::rc::Rc;

use config_translator::policy::network::{HostName, NetworkPolicy};
use config_translator::policy::{Rule, Verdict};
use ring::digest::{SHA256, digest};
use srt_protocol::control::{Access, Question};
use srt_protocol::events::{AuditRecord, Operation, Reporter};

use super::failure::{Failure, HOST_MISMATCH};
use super::gate::Gate;
use super::limits::Slot;
use super::permit::ConnectionPermit;
use super::tls::Certificates;
use super::upstream::Resolver;
use crate::credentials::Secrets;

pub const ASKED: Rule = Rule::bare("callback");

/// One workload behind the proxy: a sandbox, or a container of a pod.
pub struct Member {
    pub gate: Rc<Gate>,
    pub reporter: Reporter,
    pub secrets: Secrets,
    pub certificates: Certificates,
    /// In place of the gate's.
    pub resolver: Option<Resolver>,
}

impl Member {
    pub fn new(
        gate: Rc<Gate>,
        reporter: Reporter,
        secrets: Secrets,
        names: Option<crate::NameFiles>,
    ) -> Rc<Self> {
        Rc::new(Self {
            gate,
            reporter,
            secrets,
            certificates: Certificates::default(),
            resolver: names.map(|files| Resolver::new(Some(files))),
        })
    }
}

pub struct Client {
    pub member: Rc<Member>,
    pub program: Option<String>,
    /// As in an audit record.
    pub command: u32,
    _slot: Slot,
}

impl Client {
    pub fn new(
        member: &Rc<Member>,
        program: Option<String>,
        command: u32,
    ) -> Result<Rc<Self>, Failure> {
        Ok(Rc::new(Self {
            _slot: member.gate.limits.connection()?,
            member: Rc::clone(member),
            program,
            command,
        }))
    }

    pub fn resolver(&self) -> &Resolver {
        let own = self.member.resolver.as_ref();
        own.unwrap_or(&self.gate().resolver)
    }

    pub fn gate(&self) -> &Gate {
        &self.member.gate
    }

    /// Decides on a destination. Every way out starts here, and nothing is looked up before.
    pub async fn admit(
        self: &Rc<Self>,
        host: HostName,
        port: u16,
    ) -> Result<ConnectionPermit, Failure> {
        let host = self.gate().reveal(host);
        let mut rules = self.gate().rules.clone();
        let policy = rules.borrow_and_update().clone();
        let mut verdict = policy.may_connect(&host, port);
        // No answer opens a special address, so nobody is asked about one.
        let closed = |address| policy.vet(&host, address, port, &[]).is_err();
        let is_special = || host.is_loopback() || host.address().is_some_and(closed);
        let question = || {
            Question::new(
                Access::Connect,
                format!("{host}:{port}"),
                Some(host.to_string()),
                self.program.clone(),
            )
        };
        if policy.may_ask(&verdict) && !is_special() && self.gate().ask(question()).await {
            verdict = Verdict::allow(ASKED);
        } else if !verdict.allowed
            && verdict.rule.key == config_translator::policy::network::ASK_READ
        {
            Box::pin(self.ask_about(
                srt_protocol::control::About::Address,
                (&host, port),
                &verdict.rule,
            ))
            .await?;
            verdict = Verdict::allow(ASKED);
        }
        if !verdict.allowed {
            return Err(self.refuse(&host, port, &verdict.rule));
        }
        let permit = ConnectionPermit::new(Rc::clone(self), host, port, verdict, rules);
        // An answer can take minutes, in which the rules may have changed.
        permit.review()?;
        Ok(permit)
    }

    /// Reports a refusal, and words it for the workload.
    pub fn refuse(&self, host: &HostName, port: u16, rule: &Rule) -> Failure {
        tracing::debug!("refused {host}:{port} by {rule}");
        self.report(host, port, &Verdict::deny(rule.clone()), None);
        Failure::refused(rule, self.gate().policy().reason(rule))
    }

    pub fn report(&self, host: &HostName, port: u16, verdict: &Verdict, bytes: Option<(u64, u64)>) {
        let act = AuditRecord::new(
            Operation::NetworkOutbound,
            format!("{host}:{port}"),
            verdict,
        );
        (self.member.reporter)(AuditRecord {
            program: self.program.clone(),
            command: self.command,
            bytes,
            ..act
        });
    }

    /// Whether the proxy wants no password, or wants this one.
    pub fn knows_password(&self, given: Option<&[u8]>) -> bool {
        let Some(wanted) = &self.member.secrets.password else {
            return true;
        };
        // Comparing digests takes a time that says nothing about the password.
        let hash = |bytes| digest(&SHA256, bytes);
        given.is_some_and(|given| hash(given).as_ref() == hash(wanted.as_bytes()).as_ref())
    }

    /// Judges the host that a server name or a Host header claims, on a connection to `host`.
    pub fn check_claim(
        &self,
        policy: &NetworkPolicy,
        (host, port): (&HostName, u16),
        claim: &Claim,
    ) -> Result<(), Failure> {
        let same_port = claim.port.is_none_or(|claimed| claimed == port);
        let is_same = claim.host == *host || self.gate().qualify(claim.host.clone()) == *host;
        if !is_same {
            let verdict = policy.may_connect(&claim.host, port);
            if !verdict.allowed {
                return Err(self.refuse(&claim.host, port, &verdict.rule));
            }
        }
        let same_host = is_same || (claim.host.is_loopback() && host.is_loopback());
        if !(same_host && same_port) && policy.scrutiny(host, port).require_host_match {
            return Err(self.refuse(&claim.host, port, &HOST_MISMATCH));
        }
        Ok(())
    }

    pub fn read_claim(&self, text: &[u8]) -> Result<Claim, Failure> {
        let text = String::from_utf8_lossy(text);
        let (host, port) = HostName::parse_with_port(&text)
            .map_err(|error| Failure::bad_request(format_args!("Bad host: {error}")))?;
        let name = self.gate().reveal(host.clone());
        Ok(Claim {
            by_placeholder: name != host,
            host: name,
            port,
        })
    }
}

/// A host, and perhaps a port, as a client wrote them into a request or a TLS hello.
#[derive(Clone, PartialEq, Eq)]
pub struct Claim {
    pub host: HostName,
    pub port: Option<u16>,
    /// The client wrote the host's placeholder address, which means nothing to a server.
    pub by_placeholder: bool,
}
