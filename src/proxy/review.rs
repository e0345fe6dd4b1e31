//! Putting a connection or a request to the sandbox's owner.

use config_translator::policy::Rule;
use config_translator::policy::network::HostName;
use hyper::StatusCode;
use srt_protocol::control::{About, Decision, HttpRequest, Purpose, Responded, Review};
use tokio::sync::oneshot;

use crate::client::Client;
use crate::failure::Failure;

/// Who decides where a rule on requests leaves it to the owner.
pub trait Reviewer: Send + Sync {
    /// `reply` gets the decision, perhaps at once. If it is dropped, the request is refused.
    fn review(&self, review: Review, reply: Box<dyn FnOnce(Decision) + Send>);
    /// Tells of the response to a request that was to be observed.
    fn responded(&self, response: Responded);
}

impl Client {
    pub(crate) fn review(
        &self,
        purpose: Purpose,
        (host, port): (&HostName, u16),
        request: Option<HttpRequest>,
    ) -> Review {
        let count = &self.gate().reviews;
        count.set(count.get() + 1);
        Review {
            id: count.get(),
            purpose,
            host: host.to_string(),
            port,
            program: self.program.clone(),
            request,
        }
    }

    pub(crate) async fn decision(&self, review: Review) -> Decision {
        let Some(reviewer) = &self.gate().reviewer else {
            return Decision::Fail;
        };
        let (reply, decision) = oneshot::channel();
        reviewer.review(review, Box::new(move |decision| _ = reply.send(decision)));
        decision.await.unwrap_or(Decision::Fail)
    }

    pub(crate) fn question(&self, about: About, rule: &Rule) -> Purpose {
        let policy = self.gate().policy();
        let entry = rule.entry.as_deref().filter(|_| rule.key.contains(".ask"));
        Purpose::Ask {
            about,
            entry: entry.map(str::to_owned),
            reason: policy.reason(rule).map(str::to_owned),
            yes_lasts: policy.yes_lasts(rule),
        }
    }

    /// Asks about a whole connection, which `rule` refuses without a yes.
    pub(crate) async fn ask_about(
        &self,
        about: About,
        (host, port): (&HostName, u16),
        rule: &Rule,
    ) -> Result<(), Failure> {
        match self
            .decision(self.review(self.question(about, rule), (host, port), None))
            .await
        {
            Decision::Allow { .. } => Ok(()),
            other => Err(self.refuse_as(other, (host, port), rule)),
        }
    }

    /// Reports a refusal, and words it as the owner has.
    pub(crate) fn refuse_as(
        &self,
        decision: Decision,
        (host, port): (&HostName, u16),
        rule: &Rule,
    ) -> Failure {
        let mut failure = self.refuse(host, port, rule);
        if let Decision::Deny { reason, status } = decision {
            let status = status
                .filter(|status| (400..600).contains(status))
                .and_then(|status| StatusCode::from_u16(status).ok());
            failure.status = status.unwrap_or(failure.status);
            failure.message = reason.unwrap_or(failure.message);
        }
        failure
    }
}
