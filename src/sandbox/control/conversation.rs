//! One connection's requests, in turn.

use anyhow::{Result, anyhow, bail};
use config_translator::settings::Settings;
use srt_protocol::control::{Connection, Description, ErrorKind, Hello, Request, Response};

use super::{Session, lock};

/// Exchanges greetings with a client.
pub fn greet(connection: &mut Connection) -> Result<()> {
    let checked = match connection.receive() {
        Ok(Some(Request::Hello(hello))) => hello.check(),
        _ => Err("the first message must be a hello".to_owned()),
    };
    let response = match checked.clone() {
        Ok(()) => Response::Hello(Hello::own()),
        Err(message) => Response::Error {
            kind: ErrorKind::Protocol,
            message,
        },
    };
    connection.send(&response)?;
    checked.map_err(|message| anyhow!(message))
}

/// What a connection has asked to be told of, by the keys under which that is ended.
#[derive(Default)]
struct Subscriptions {
    events: Option<u64>,
    questions: Option<u64>,
}

impl Session {
    /// Serves until the client goes, or sends what is not JSON.
    pub(super) fn converse(&self, mut connection: Connection) {
        let mut subscriptions = Subscriptions::default();
        loop {
            let request = match connection.receive() {
                Ok(Some(request)) => request,
                Ok(None) => break,
                Err(error) => {
                    let message = format!("{:.300}", error.to_string());
                    let _ = connection.send(&Response::Error {
                        kind: ErrorKind::Protocol,
                        message,
                    });
                    // A whole line that only has a wrong field must not end the client's sandbox.
                    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
                    if !cause.is_some_and(serde_json::Error::is_data) {
                        break;
                    }
                    connection.take_fds();
                    continue;
                }
            };
            let is_last = matches!(request, Request::Lend);
            let outcome = self.carry_out(request, &mut connection, &mut subscriptions);
            let response = outcome.unwrap_or_else(|error| Some(Response::failure(&error)));
            if response.is_some_and(|response| connection.send(&response).is_err()) || is_last {
                break;
            }
        }
        subscriptions
            .events
            .into_iter()
            .for_each(|key| self.audience.leave(key));
        subscriptions
            .questions
            .into_iter()
            .for_each(|key| self.questions.unwatch(key));
    }

    fn carry_out(
        &self,
        request: Request,
        connection: &mut Connection,
        subscriptions: &mut Subscriptions,
    ) -> Result<Option<Response>> {
        let done = |()| Some(Response::DONE);
        match request {
            Request::Describe => Ok(Some(Response::Description(self.describe()))),
            Request::Spawn(spawn) => self
                .run(spawn, connection)
                .map(|exit| Some(Response::Exited(exit))),
            Request::Lend => {
                let id = lock(&self.lent).keep(connection)?;
                Ok(Some(Response::Lent { id }))
            }
            Request::Update { settings } => {
                let fixed = self.update(Settings::parse(
                    settings.to_string().as_bytes(),
                    "settings",
                )?)?;
                Ok(Some(Response::Done { fixed }))
            }
            Request::Grant(grant) => self.decide(&grant, true).map(done),
            Request::Revoke(grant) => self.decide(&grant, false).map(done),
            Request::Watch { events, questions } => {
                connection.send(&Response::DONE)?;
                let sender = || connection.sender.clone();
                if events {
                    subscriptions.events.get_or_insert_with(|| {
                        self.audience.join(&self.settings, "", None, sender())
                    });
                }
                if questions {
                    subscriptions
                        .questions
                        .get_or_insert_with(|| self.questions.watch(sender(), false));
                }
                Ok(None)
            }
            Request::Answer(reply) => self.answer(reply).map(done),
            Request::Decide { id, decision } => {
                self.settle_review(id, decision);
                Ok(None)
            }
            Request::Close => {
                (self.backend()?.close)();
                Ok(None)
            }
            // Its command has just ended.
            Request::Signal { .. } => Ok(None),
            Request::Hello(_) | Request::Create(_) => bail!("the sandbox has already been created"),
        }
    }

    pub fn describe(&self) -> Description {
        Description {
            questions: self.questions.waiting(),
            ..self.description.clone()
        }
    }
}
