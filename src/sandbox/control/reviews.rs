//! Requests that wait for the owner: for the program that created the sandbox if it decides on them,
//! or else, where a person can answer, as questions.

use std::collections::HashMap;
use std::sync::Arc;

use config_translator::settings::YesLasts;
use srt_protocol::control::{
    About, Access, Decision, Purpose, Question, Responded, Response, Review, Sender,
};
use srt_proxy::Reviewer;

use super::{Session, lock};

/// Past so many that wait, one more is refused.
const MAX_WAITING: usize = 4096;

type Waiter = Box<dyn FnOnce(Decision) + Send>;

#[derive(Default)]
pub(super) enum Reviews {
    #[default]
    AsQuestions,
    ByProgram(Sender, HashMap<u64, Waiter>),
    /// The program has gone.
    Refused,
}

struct Desk(Arc<Session>);

impl Reviewer for Desk {
    fn review(&self, review: Review, reply: Waiter) {
        let mut reviews = lock(&self.0.reviews);
        match &mut *reviews {
            Reviews::ByProgram(sender, waiting) if waiting.len() < MAX_WAITING => {
                waiting.insert(review.id, reply);
                let sender = sender.clone();
                drop(reviews);
                let _ = sender.send(&Response::Review(Box::new(review)));
            }
            Reviews::AsQuestions => {
                drop(reviews);
                if let Some(question) = self.question(review) {
                    self.0.ask(
                        question,
                        Box::new(move |is_allowed| {
                            reply(if is_allowed {
                                Decision::ALLOW
                            } else {
                                Decision::DENY
                            })
                        }),
                    );
                }
            }
            Reviews::ByProgram(..) | Reviews::Refused => {}
        }
    }

    fn responded(&self, response: Responded) {
        let Reviews::ByProgram(sender, _) = &*lock(&self.0.reviews) else {
            return;
        };
        let _ = sender.send(&Response::Responded(response));
    }
}

impl Desk {
    /// What no ask rule names is asked about only under `--ask`.
    fn question(&self, review: Review) -> Option<Question> {
        let Purpose::Ask {
            about,
            entry,
            reason,
            yes_lasts,
        } = review.purpose
        else {
            return None;
        };
        let (host, port) = (review.host, review.port);
        let target = match (review.request, about) {
            (Some(request), _) => {
                format!("{} {}{}", request.method, request.origin, request.target)
            }
            (None, About::Tunnel) => format!("anything, unread, to {host}:{port}"),
            (None, _) => format!("anything to {host}:{port}"),
        };
        let mut question = Question::new(Access::Request, target, None, review.program);
        (question.reason, question.once_only) = (reason, yes_lasts == Some(YesLasts::Request));
        (entry.is_some() || self.0.asks.contains(&Access::Connect)).then_some(question)
    }
}

impl Session {
    pub fn reviewer(self: &Arc<Self>) -> Arc<dyn Reviewer> {
        Arc::new(Desk(Arc::clone(self)))
    }

    /// From now on `program` decides on requests.
    pub fn review_by(&self, program: Sender) {
        *lock(&self.reviews) = Reviews::ByProgram(program, HashMap::new());
    }

    pub(super) fn lose_reviewer(&self) {
        let mut reviews = lock(&self.reviews);
        if matches!(*reviews, Reviews::ByProgram(..)) {
            *reviews = Reviews::Refused;
        }
    }

    pub(super) fn settle_review(&self, id: u64, decision: Decision) {
        if let Reviews::ByProgram(_, waiting) = &mut *lock(&self.reviews)
            && let Some(reply) = waiting.remove(&id)
        {
            reply(decision);
        }
    }
}
