//! Why a connection or request goes no further, in the terms of each listener.

use std::fmt::Display;
use std::io;

use bytes::Bytes;
use config_translator::policy::Rule;
use config_translator::policy::network::SPECIAL_ADDRESS;
use http_body_util::Full;
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue, PROXY_AUTHENTICATE};
use hyper::{Response, StatusCode};
use rustix::io::Errno;

pub const HOST_MISMATCH: Rule = Rule::bare("network.requireHostMatch");
pub const AMBIGUOUS_TARGET: Rule = Rule::bare("network.ambiguousRequestTarget");
pub const TOO_MANY_TUNNELS: Rule = Rule::bare("network.tlsTerminate.maxTunnels");

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    /// The value of `X-Proxy-Error`.
    code: &'static str,
    /// The value of `X-Deny-Reason`, which `srt proxy` sends.
    pub mark: Option<&'static str>,
    pub message: String,
    /// What `connect` fails with.
    pub errno: Errno,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self {
            status,
            code,
            mark: None,
            message: message.to_string(),
            errno: Errno::HOSTUNREACH,
        }
    }

    /// `reason` is the text that the settings give for the rule.
    pub fn refused(rule: &Rule, reason: Option<&str>) -> Self {
        let (status, code) = match rule.key {
            "network.allowedDomains" | "network.deniedDomains" => {
                (StatusCode::FORBIDDEN, "blocked-by-allowlist")
            }
            _ if *rule == HOST_MISMATCH => (StatusCode::MISDIRECTED_REQUEST, "host-mismatch"),
            _ if *rule == AMBIGUOUS_TARGET => (StatusCode::BAD_REQUEST, "ambiguous-request-target"),
            _ if *rule == TOO_MANY_TUNNELS => (StatusCode::SERVICE_UNAVAILABLE, "too-many-tunnels"),
            _ => (StatusCode::FORBIDDEN, "blocked-by-sandbox-runtime"),
        };
        let mut message = match (code, rule.key) {
            ("blocked-by-allowlist", _) => "Connection blocked by network allowlist".to_owned(),
            (_, SPECIAL_ADDRESS) => format!("Connection blocked: it leads to a {rule}"),
            _ => format!("Blocked by {rule}"),
        };
        message.extend(reason.map(|reason| format!("\n{reason}")));
        let mark = match (code, rule.key) {
            ("blocked-by-allowlist", _) => "host_not_allowed",
            ("host-mismatch", _) => "misdirected",
            ("too-many-tunnels", _) => "too_many_tunnels",
            (_, SPECIAL_ADDRESS | "network.deniedResolvedAddresses") => "address_not_allowed",
            _ => "denied",
        };
        Self::new(status, code, message)
            .with(Errno::ACCESS)
            .marked(mark)
    }

    /// A refusal that no rule of the settings words.
    pub fn denied(status: StatusCode, mark: &'static str, message: impl Display) -> Self {
        Self::new(status, "blocked-by-sandbox-runtime", message).marked(mark)
    }

    pub fn marked(self, mark: &'static str) -> Self {
        Self {
            mark: Some(mark),
            ..self
        }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::unfit(StatusCode::BAD_REQUEST, message)
    }

    /// The request is at fault, in a way that has a status of its own.
    pub fn unfit(status: StatusCode, message: impl Display) -> Self {
        Self::new(status, "bad-request", message).marked("bad_request")
    }

    pub fn busy(code: &'static str) -> Self {
        let message = "The sandbox has too many connections open";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message).with(Errno::NOBUFS)
    }

    pub fn upstream(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "upstream-failed", message)
    }

    /// `doing` failed with `error`.
    pub fn io(doing: impl Display, error: &io::Error) -> Self {
        let message = format!("{doing}: {error}");
        if error.kind() == io::ErrorKind::TimedOut {
            let failure = Self::new(StatusCode::GATEWAY_TIMEOUT, "upstream-timeout", message);
            return failure.with(Errno::TIMEDOUT);
        }
        Self::upstream(message).with(Errno::from_io_error(error).unwrap_or(Errno::HOSTUNREACH))
    }

    fn with(self, errno: Errno) -> Self {
        Self { errno, ..self }
    }

    /// The connection closes after it, since what follows may be a body or a tunnel's first bytes.
    pub fn response(self) -> Response<Full<Bytes>> {
        let mut response = Response::new(Full::from(self.message));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert("x-proxy-error", HeaderValue::from_static(self.code));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        if self.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            let challenge = HeaderValue::from_static(r#"Basic realm="srt""#);
            headers.insert(PROXY_AUTHENTICATE, challenge);
        }
        response
    }

    /// The same response, for a connection that no HTTP server reads.
    pub fn wire(&self) -> Vec<u8> {
        let (status, code, message) = (self.status, self.code, &self.message);
        let length = message.len();
        format!(
            "HTTP/1.1 {status}\r\nX-Proxy-Error: {code}\r\nContent-Type: text/plain\r\n\
             Connection: close\r\nContent-Length: {length}\r\n\r\n{message}"
        )
        .into_bytes()
    }
}
