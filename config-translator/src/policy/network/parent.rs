//! Proxies through which ours reaches the network, and which destination goes through which.

use std::ffi::OsString;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

use super::Error;
use super::host::HostName;
use super::patterns::{HostSet, Hosts, Pattern};
use crate::settings::Network;

/// How a parent proxy is spoken to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentProtocol {
    /// HTTP, with CONNECT for tunnels.
    Http,
    /// The same inside TLS.
    Https,
    /// SOCKS5.
    Socks,
}

/// A proxy that dials for ours.
#[derive(Clone, PartialEq, Eq)]
pub struct Parent {
    /// What it speaks.
    pub protocol: ParentProtocol,
    /// Where it is.
    pub host: HostName,
    /// Its port.
    pub port: u16,
    /// The user and password that it wants.
    pub login: Option<(Vec<u8>, Vec<u8>)>,
    /// A file with a bearer token that it wants, to be read for each connection.
    pub token_file: Option<PathBuf>,
    /// Its Unix socket, in place of the host and port.
    pub socket: Option<PathBuf>,
}

impl Parent {
    /// Reads `[scheme://][user:password@]host[:port]`. The error does not repeat the password.
    pub fn parse(key: &'static str, url: &str) -> Result<Self, Error> {
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let refuse = |problem: String| Error::new(key, place, problem);
        let (protocol, usual_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (ParentProtocol::Http, 80),
            "https" => (ParentProtocol::Https, 443),
            // GNOME writes the first into ALL_PROXY.
            "socks" | "socks5" | "socks5h" => (ParentProtocol::Socks, 1080),
            _ => return Err(refuse("the scheme is not http, https or socks5".into())),
        };
        let authority = place.split('/').next().unwrap_or(place);
        let (host, port) =
            HostName::parse_with_port(authority).map_err(|error| refuse(error.to_string()))?;
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let [user, password] =
            [user, password].map(|text| Vec::from_iter(percent_decode_str(text)));
        if protocol == ParentProtocol::Socks && user.len().max(password.len()) > 255 {
            return Err(refuse(
                "SOCKS5 takes a user and a password of at most 255 bytes".into(),
            ));
        }
        Ok(Self {
            protocol,
            host,
            port: port.unwrap_or(usual_port),
            login: (!login.is_empty()).then_some((user, password)),
            token_file: None,
            socket: None,
        })
    }

    fn on_loopback(protocol: ParentProtocol, port: u16) -> Self {
        Self {
            protocol,
            host: IpAddr::V4(Ipv4Addr::LOCALHOST).into(),
            port,
            login: None,
            token_file: None,
            socket: None,
        }
    }
}

impl fmt::Debug for Parent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.socket {
            Some(socket) => write!(f, "proxy at {}", socket.display()),
            None => write!(f, "{:?} proxy {}:{}", self.protocol, self.host, self.port),
        }
    }
}

/// What a connection carries, as far as the choice of a parent goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Plain HTTP requests.
    Http,
    /// A CONNECT tunnel, or HTTPS.
    Tunnel,
    /// SOCKS5 or plain TCP.
    Stream,
}

/// The parents that settings or variables name. What one leaves unsaid is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parents {
    sole: Option<Parent>,
    mitm: Option<(Parent, HostSet)>,
    own_http: Option<Parent>,
    own_socks: Option<Parent>,
    http: Option<Result<Parent, Error>>,
    https: Option<Result<Parent, Error>>,
    all: Option<Result<Parent, Error>>,
    bypass: Option<HostSet>,
}

impl Parents {
    pub(super) fn from_settings(network: &Network) -> Result<Self, Error> {
        let named = network.parent_proxy.clone().unwrap_or_default();
        let parse = |key, url: Option<String>| url.map(|url| Parent::parse(key, &url)).transpose();
        let own = |protocol, port: Option<u16>| port.map(|p| Parent::on_loopback(protocol, p));
        let mitm = network.mitm_proxy.as_ref().map(|mitm| {
            let parent = Parent {
                socket: Some(mitm.socket_path.clone().into()),
                ..Parent::on_loopback(ParentProtocol::Http, 0)
            };
            HostSet::new("network.mitmProxy.domains", &mitm.domains).map(|hosts| (parent, hosts))
        });
        Ok(Self {
            sole: None,
            mitm: mitm.transpose()?,
            own_http: own(ParentProtocol::Http, network.http_proxy_port),
            own_socks: own(ParentProtocol::Socks, network.socks_proxy_port),
            http: parse("network.parentProxy.http", named.http)?.map(Ok),
            https: parse("network.parentProxy.https", named.https)?.map(Ok),
            all: None,
            bypass: named.no_proxy.as_deref().map(bypass_list),
        })
    }

    /// Reads `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, in either case. A bad URL
    /// fails only the connections that would use it.
    pub fn from_variables(variables: &[(OsString, OsString)]) -> Self {
        let get = |name: &str| {
            let named = |name: String| {
                let (_, value) = variables.iter().find(|(own, _)| *own == *name)?;
                (!value.is_empty()).then(|| value.to_string_lossy())
            };
            named(name.to_owned()).or_else(|| named(name.to_ascii_lowercase()))
        };
        let parent = |name| get(name).map(|url| Parent::parse(name, &url));
        Self {
            http: parent("HTTP_PROXY"),
            https: parent("HTTPS_PROXY"),
            all: parent("ALL_PROXY"),
            bypass: get("NO_PROXY").as_deref().map(bypass_list),
            ..Self::default()
        }
    }

    /// One parent for every host, loopback included.
    pub fn only(parent: Parent) -> Self {
        Self {
            sole: Some(parent),
            ..Self::default()
        }
    }

    pub(super) fn mitm_socket(&self) -> Option<&Path> {
        self.mitm.as_ref()?.0.socket.as_deref()
    }

    pub(super) fn have_login(&self) -> bool {
        let mut parents = [&self.http, &self.https].into_iter().flatten().flatten();
        parents.any(|parent| parent.login.is_some())
    }

    /// The parent for a connection, with `fallback` saying what `self` does not.
    pub(super) fn choose(
        &self,
        fallback: &Self,
        host: &HostName,
        port: u16,
        traffic: Traffic,
    ) -> Result<Option<Parent>, Error> {
        let mitm = self
            .mitm
            .as_ref()
            .filter(|(_, hosts)| hosts.contains(host, port));
        if let Some(parent) = mitm.map(|(parent, _)| parent).or(fallback.sole.as_ref()) {
            return Ok(Some(parent.clone()));
        }
        if host.is_loopback() {
            return Ok(None);
        }
        let own = match traffic {
            Traffic::Stream => self.own_socks.as_ref().or(self.own_http.as_ref()),
            _ => self.own_http.as_ref().or(self.own_socks.as_ref()),
        };
        if own.is_some() {
            return Ok(own.cloned());
        }
        let bypass = self.bypass.as_ref().or(fallback.bypass.as_ref());
        if bypass.is_some_and(|hosts| hosts.contains(host, port)) {
            return Ok(None);
        }
        let choices: &[_] = match traffic {
            Traffic::Http => &[&self.http, &fallback.http, &fallback.all],
            _ => &[
                &self.https,
                &self.http,
                &fallback.https,
                &fallback.http,
                &fallback.all,
            ],
        };
        let chosen = choices.iter().find_map(|choice| (*choice).clone());
        chosen.transpose()
    }
}

/// Reads a `NO_PROXY` list. Other programs share it, so entries that we cannot read are left out.
fn bypass_list(list: &str) -> HostSet {
    let mut set = HostSet::default();
    for entry in list.split([',', ' ']) {
        let entry = entry.trim_start_matches("*.").trim_start_matches('.');
        let pattern = Pattern::parse("NO_PROXY", entry)
            .or_else(|_| Pattern::parse("NO_PROXY", &format!("[{entry}]")));
        let Ok(pattern) = pattern else { continue };
        if let Hosts::Name(name) = &pattern.hosts {
            let hosts = Hosts::Below(name.clone());
            set.insert(Pattern {
                hosts,
                ..pattern.clone()
            });
        }
        set.insert(pattern);
    }
    set
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port_for(parents: &Parents, caller: &Parents, host: &str, traffic: Traffic) -> Option<u16> {
        let chosen = parents.choose(caller, &HostName::parse(host).unwrap(), 443, traffic);
        chosen.unwrap().map(|parent| parent.port)
    }

    fn variables(pairs: &[(&str, &str)]) -> Parents {
        let pairs: Vec<_> = pairs.iter().map(|(n, v)| (n.into(), v.into())).collect();
        Parents::from_variables(&pairs)
    }

    #[test]
    fn no_proxy_and_loopback_are_dialled_directly() {
        let caller = variables(&[
            ("https_proxy", "p.test:1"),
            ("NO_PROXY", ".in.test, 192.0.2.0/24,2001:db8::1,<local>"),
        ]);
        let port = |host| port_for(&Parents::default(), &caller, host, Traffic::Tunnel);
        for host in ["in.test", "a.in.test", "192.0.2.4", "2001:db8::1", "::1"] {
            assert_eq!(port(host), None, "{host}");
        }
        assert_eq!(port("bin.test"), Some(1));
    }

    #[test]
    fn settings_come_before_the_callers_variables() {
        let caller = variables(&[("HTTP_PROXY", "p.test:1"), ("HTTPS_PROXY", "p.test:2")]);
        let parents = |json| Parents::from_settings(&serde_json::from_str(json).unwrap()).unwrap();
        let ports = |json| {
            [Traffic::Http, Traffic::Tunnel, Traffic::Stream]
                .map(|traffic| port_for(&parents(json), &caller, "a.test", traffic).unwrap())
        };
        assert_eq!(ports("{}"), [1, 2, 2]);
        assert_eq!(ports(r#"{"parentProxy":{"http":"q.test:3"}}"#), [3, 3, 3]);
        assert_eq!(
            ports(r#"{"httpProxyPort":4,"socksProxyPort":5}"#),
            [4, 4, 5]
        );
    }

    #[test]
    fn all_proxy_serves_what_no_other_variable_names() {
        for name in ["ALL_PROXY", "all_proxy"] {
            let caller = variables(&[
                (name, "socks://p.test:1/"),
                ("HTTPS_PROXY", "p.test:2"),
                ("NO_PROXY", "near.test"),
            ]);
            let port = |host, traffic| port_for(&Parents::default(), &caller, host, traffic);
            assert_eq!(port("a.test", Traffic::Http), Some(1));
            assert_eq!(port("a.test", Traffic::Tunnel), Some(2));
            assert_eq!(port("near.test", Traffic::Http), None);
        }
    }

    #[test]
    fn a_login_that_socks_cannot_carry_is_refused() {
        let parse = |scheme, length| {
            Parent::parse(
                "key",
                &format!("{scheme}://me:{}@p.test", "x".repeat(length)),
            )
        };
        assert!(parse("socks5", 255).is_ok() && parse("http", 256).is_ok());
        assert!(parse("socks5", 256).unwrap_err().problem.contains("255"));
    }

    #[test]
    fn a_password_is_decoded_and_never_shown() {
        let parent = Parent::parse("key", "http://me:p%40ss@p.test:3128/").unwrap();
        assert_eq!(parent.login, Some((b"me".to_vec(), b"p@ss".to_vec())));
        assert_eq!(format!("{parent:?}"), "Http proxy p.test:3128");
        let error = Parent::parse("key", "ftp://me:secret@p.test").unwrap_err();
        assert!(!error.to_string().contains("secret"), "{error}");
    }
}
