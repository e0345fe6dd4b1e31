//! The changes to a request's headers with which another program allows it.

use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::failure::Failure;

const FRAMING: [&str; 9] = [
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Debug, Default)]
pub struct HeaderEdits {
    pub remove: Vec<HeaderName>,
    pub set: Vec<(HeaderName, HeaderValue)>,
}

/// Gateways treat `-`, `_` and `.` in a header's name alike.
pub fn folded(name: &HeaderName) -> String {
    name.as_str().replace(['_', '.'], "-")
}

/// Whether the header says where a request goes or ends, which no edit may change.
pub fn is_framing(name: &HeaderName) -> bool {
    FRAMING.contains(&folded(name).as_str())
}

impl HeaderEdits {
    /// Removes each spelling of the names, and then sets the values. Without `may_set`, edits that
    /// set a header refuse the request, since it must not go out without one that it relied on.
    pub fn apply(mut self, headers: &mut HeaderMap, may_set: bool) -> Result<(), Failure> {
        if !may_set && !self.set.is_empty() {
            let message = "Headers are set on plain HTTP only with allowPlaintextHeaderSet";
            return Err(Failure::denied(
                StatusCode::FORBIDDEN,
                "plaintext_header_set",
                message,
            ));
        }
        self.set.retain(|(name, _)| !is_framing(name));
        let named = self
            .remove
            .iter()
            .chain(self.set.iter().map(|(name, _)| name));
        let named: Vec<_> = named.filter(|name| !is_framing(name)).map(folded).collect();
        let sent = headers.keys().filter(|name| named.contains(&folded(name)));
        for name in sent.cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for (name, value) in self.set {
            headers
                .try_append(name, value)
                .map_err(Failure::bad_request)?;
        }
        Ok(())
    }
}
