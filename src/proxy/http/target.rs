//! Where a request is meant to go (RFC 9112, section 3.2).

use config_translator::policy::network::HostName;
use hyper::header::{HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Uri, Version};

use super::link::Place;
use crate::client::{Claim, Client};
use crate::failure::Failure;

pub struct Target {
    pub place: Place,
    /// The host that the request names to its server, and the Host header that does so.
    pub claim: Claim,
    pub host_header: HeaderValue,
    /// What the client's own Host header said, if that is to be replaced.
    pub overruled: Option<Claim>,
}

pub fn of_connect(client: &Client, uri: &Uri) -> Result<(HostName, u16), Failure> {
    let authority = uri.authority().filter(|_| uri.scheme().is_none());
    let claim = authority.map(|authority| client.read_claim(authority.as_str().as_bytes()));
    let place = claim.transpose()?.and_then(|c| Some((c.host, c.port?)));
    place.ok_or_else(|| Failure::bad_request("CONNECT takes a host and a port"))
}

impl Target {
    /// The host of the connection, of its certificate and of the Host header. A secret goes only
    /// where all of them may have it.
    pub fn hosts(&self) -> [&HostName; 3] {
        let Place { host, tls_name, .. } = &self.place;
        [host, tls_name.as_ref().unwrap_or(host), &self.claim.host]
    }

    /// `fixed` is the destination of the tunnel in which the request came.
    pub fn of(client: &Client, request: &Parts, fixed: Option<&Place>) -> Result<Self, Failure> {
        let mut headers = request.headers.get_all(HOST).iter();
        let header = match (headers.next(), headers.next()) {
            (None, _) if request.version == Version::HTTP_10 => None,
            (Some(header), None) => Some(header).filter(|header| !header.is_empty()),
            _ => return Err(Failure::bad_request("A request has one Host header")),
        };
        if request.uri.path() == "*" && request.method != Method::OPTIONS {
            return Err(Failure::bad_request("Only OPTIONS takes * as its target"));
        }
        let authority = request.uri.authority().map(|authority| {
            let host = authority.as_str().rsplit('@').next().unwrap_or_default();
            HeaderValue::from_str(host)
        });
        let implied = || fixed.map(|place| format!("{}:{}", place.host, place.port).try_into());
        let host_header = authority.or(header.cloned().map(Ok)).or_else(implied);
        let mut host_header = host_header.and_then(Result::ok).ok_or_else(needs_url)?;
        let claim = client.read_claim(host_header.as_bytes())?;
        let overruled = header.filter(|header| **header != host_header);
        let overruled = overruled.map(|header| client.read_claim(header.as_bytes()));
        if claim.by_placeholder {
            let port = claim.port.map_or(String::new(), |port| format!(":{port}"));
            host_header = format!("{}{port}", claim.host)
                .try_into()
                .map_err(Failure::bad_request)?;
        }
        let place = match (fixed, request.uri.scheme_str()) {
            (Some(place), Some("http" | "https")) => place.clone(),
            (Some(place), None) if request.uri.authority().is_none() => place.clone(),
            (None, Some(scheme @ ("http" | "https"))) => Place {
                host: claim.host.clone(),
                port: claim
                    .port
                    .unwrap_or(if scheme == "http" { 80 } else { 443 }),
                tls_name: (scheme == "https").then(|| claim.host.clone()),
            },
            _ => return Err(needs_url()),
        };
        Ok(Self {
            place,
            claim,
            host_header,
            overruled: overruled.transpose()?,
        })
    }
}

fn needs_url() -> Failure {
    Failure::bad_request("A request to a proxy names a whole http or https URL")
}
