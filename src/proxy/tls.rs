//! Both halves of an opened TLS connection: ours with the workload, and ours with the real server.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use config_translator::policy::network::HostName;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::client::Member;
use super::failure::Failure;
use super::limits::DIAL;
use super::stream::Stream;
use crate::credentials;
use crate::credentials::Signer;

pub const HTTP_1_1: &[u8] = b"http/1.1";
const MAX_CERTIFICATES: usize = 256;

/// What one workload's TLS needs, each part made when it is first used.
#[derive(Default)]
pub struct Certificates {
    signer: OnceCell<Option<Signer>>,
    servers: RefCell<HashMap<HostName, Arc<ServerConfig>>>,
    client: OnceCell<Result<Arc<ClientConfig>, rustls::Error>>,
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum keys, but builds with a bare C compiler"
)]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Answers the workload's handshake as `host`.
pub async fn accept(member: &Member, host: &HostName, near: Stream) -> Result<Stream> {
    let config = server_config(member, host)?;
    Ok(Stream::tls(TlsAcceptor::from(config).accept(near).await?))
}

/// Shakes hands with a server, which has to prove that it is `host`.
pub async fn connect(member: &Member, host: &HostName, far: Stream) -> Result<Stream, Failure> {
    let handshake = async {
        let config = member
            .certificates
            .client
            .get_or_init(|| client_config(member));
        let connector = TlsConnector::from(config.clone().map_err(io::Error::other)?);
        let name = match host.address() {
            Some(address) => address.into(),
            None => ServerName::try_from(host.to_string()).map_err(io::Error::other)?,
        };
        timeout(DIAL, connector.connect(name, far)).await?
    };
    let stream = Box::pin(handshake).await;
    let stream = stream.map_err(|error| Failure::io(format_args!("TLS with {host}"), &error))?;
    Ok(Stream::tls(stream))
}

fn server_config(member: &Member, host: &HostName) -> Result<Arc<ServerConfig>> {
    let mut servers = member.certificates.servers.borrow_mut();
    if let Some(config) = servers.get(host) {
        return Ok(Arc::clone(config));
    }
    let signer = || member.secrets.authority.as_ref()?.signer().ok();
    let signer = member.certificates.signer.get_or_init(signer).as_ref();
    let (chain, key) = signer.context("the sandbox has no CA")?.sign(host)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![HTTP_1_1.to_vec()];
    // Sessions would grow with the workload's handshakes, and save nothing on loopback.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    if servers.len() >= MAX_CERTIFICATES {
        servers.clear();
    }
    Ok(Arc::clone(
        servers.entry(host.clone()).or_insert(config.into()),
    ))
}

fn client_config(member: &Member) -> Result<Arc<ClientConfig>, rustls::Error> {
    let pem = match &member.secrets.authority {
        Some(authority) => &authority.roots,
        None => &credentials::host_roots(),
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1_1.to_vec()];
    Ok(config.into())
}
