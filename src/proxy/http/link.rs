//! The proxy's own HTTP connection to a host.

use std::rc::Rc;

use config_translator::policy::network::{HostName, Parent};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::{JoinHandle, spawn_local};

use super::body::RequestBody;
use crate::failure::Failure;
use crate::limits::HEAD_BYTES;
use crate::permit::ConnectionPermit;
use crate::stream::Stream;
use crate::tls;
use crate::upstream::Far;

/// Where a connection leads.
#[derive(Clone, PartialEq, Eq)]
pub struct Place {
    pub host: HostName,
    pub port: u16,
    /// The name that the server has to prove, if the connection is encrypted.
    pub tls_name: Option<HostName>,
}

pub struct Link {
    pub place: Place,
    pub permit: Rc<ConnectionPermit>,
    pub sender: SendRequest<RequestBody>,
    /// The parent that takes the requests.
    pub forwarder: Option<Parent>,
    driver: Driver,
}

/// The task that works the connection. It ends with the link, or when new rules deny it.
struct Driver(JoinHandle<Option<Stream>>);

impl Link {
    pub async fn new(
        place: Place,
        permit: Rc<ConnectionPermit>,
        far: Far,
    ) -> Result<Self, Failure> {
        let stream = match &place.tls_name {
            Some(name) => tls::connect(&permit.client.member, name, far.stream).await?,
            None => far.stream,
        };
        let mut builder = Builder::new();
        builder.max_header_size(HEAD_BYTES).max_buf_size(HEAD_BYTES);
        builder.preserve_header_case(true).title_case_headers(true);
        // The blanks are then not passed on (RFC 9112, section 5.1).
        builder.allow_spaces_after_header_name_in_responses(true);
        let handshake = builder.handshake(TokioIo::new(stream)).await;
        let (sender, connection) = handshake.map_err(Failure::upstream)?;
        let held = Rc::clone(&permit);
        let driver = spawn_local(async move {
            let parts = held
                .while_valid(connection.without_shutdown())
                .await?
                .ok()?;
            let mut stream = parts.io.into_inner();
            stream.unread(&parts.read_buf);
            Some(stream)
        });
        Ok(Self {
            place,
            permit,
            sender,
            forwarder: far.forwarder,
            driver: Driver(driver),
        })
    }

    /// The connection itself, after the host has switched protocols.
    pub async fn into_stream(mut self) -> Option<(Rc<ConnectionPermit>, Stream)> {
        let stream = (&mut self.driver.0).await.ok()??;
        Some((self.permit, stream))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.abort();
    }
}
