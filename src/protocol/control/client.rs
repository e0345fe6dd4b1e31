//! The asking side of a connection, one request at a time.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::{Connection, Description, ErrorKind, Hello, Request, Response};

/// How long a sandbox may take over its greeting. Only one that is stopped comes near it.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no sandbox named {0:?}; `srt-runtime sandboxes` lists those that run")]
    Unknown(String),
    #[error("the sandbox has ended")]
    Ended,
    #[error("{message}")]
    Refused { kind: ErrorKind, message: String },
    #[error("cannot reach the sandbox")]
    Io(#[from] io::Error),
}

pub struct Client {
    pub connection: Connection,
}

impl Client {
    pub fn greet(socket: UnixStream) -> Result<Self, Error> {
        let timed = socket.try_clone()?;
        timed.set_read_timeout(Some(PATIENCE))?;
        let mut client = Self {
            connection: Connection::new(socket),
        };
        let refusal = |message| Error::Refused {
            kind: ErrorKind::Protocol,
            message,
        };
        // A sandbox that refuses us has hung up, and says why.
        let _ = client.connection.send(&Request::Hello(Hello::own()));
        match client.next() {
            Ok(Response::Hello(hello)) => hello.check().map_err(refusal)?,
            Ok(_) => return Err(refusal("the sandbox did not greet".to_owned())),
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(refusal(
                    "the sandbox does not answer; is it stopped or paused?".to_owned(),
                ));
            }
            Err(error) => return Err(error),
        }
        timed.set_read_timeout(None)?;
        Ok(client)
    }

    /// The next message. An error among them comes as one.
    #[allow(clippy::should_implement_trait)]
    pub fn next(&mut self) -> Result<Response, Error> {
        match self.connection.receive()?.ok_or(Error::Ended)? {
            Response::Error { kind, message } => Err(Error::Refused { kind, message }),
            response => Ok(response),
        }
    }

    /// Has `request` carried out. Gives the keys of an update that cannot change.
    pub fn call(&mut self, request: &Request) -> Result<Vec<String>, Error> {
        self.connection.send(request)?;
        loop {
            if let Response::Done { fixed } = self.next()? {
                return Ok(fixed);
            }
        }
    }

    pub fn describe(&mut self) -> Result<Description, Error> {
        self.connection.send(&Request::Describe)?;
        loop {
            if let Response::Description(description) = self.next()? {
                return Ok(description);
            }
        }
    }

    /// Ends the sandbox, and waits until it is gone.
    pub fn close(mut self) -> Result<(), Error> {
        self.connection.send(&Request::Close)?;
        loop {
            match self.next() {
                Err(Error::Ended) => return Ok(()),
                other => drop(other?),
            }
        }
    }
}
