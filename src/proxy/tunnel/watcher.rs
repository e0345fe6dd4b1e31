//! Watching what a client sends through a tunnel for the hosts that it names.
//!
//! Bytes are passed on as they come. Only those that would complete a name are held back until it
//! is judged, so no protocol is kept waiting and no way of splitting the bytes hides a name.

use super::hello;
use super::hello::Hello;
use super::requests::Requests;
use crate::failure::Failure;

/// Hears of each TLS hello, request line and Host header, with the host that it names.
pub type Judge<'a> = dyn FnMut(Option<&[u8]>) -> Result<(), Failure> + 'a;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tls,
    Http,
    Other,
}

#[derive(Default)]
pub struct Watcher(Phase);

#[derive(Default)]
enum Phase {
    #[default]
    Silent,
    Greeting(Vec<u8>),
    Encrypted {
        offers_http: bool,
    },
    Text(Requests),
    Opaque,
}

impl Watcher {
    /// Takes the next bytes, and says how many may pass: these, and perhaps some that follow.
    /// Those are then not to be fed.
    pub fn feed(&mut self, bytes: &[u8], judge: &mut Judge<'_>) -> Result<u64, Failure> {
        if let Phase::Silent = self.0 {
            self.0 = match bytes.first() {
                Some(hello::CHANGE_CIPHER..=hello::HANDSHAKE) => Phase::Greeting(Vec::new()),
                _ => Phase::Text(Requests::default()),
            };
        }
        match &mut self.0 {
            Phase::Text(requests) => return requests.feed(bytes, judge),
            Phase::Greeting(seen) => {
                seen.extend_from_slice(bytes);
                self.0 = match hello::read(seen).map_err(Failure::bad_request)? {
                    hello::Progress::Incomplete => return Ok(bytes.len() as u64),
                    hello::Progress::NotTls => Phase::Opaque,
                    hello::Progress::Complete(Hello { name, offers_http }) => {
                        judge(name.as_deref())?;
                        Phase::Encrypted { offers_http }
                    }
                };
            }
            _ => {}
        }
        Ok(u64::MAX)
    }

    /// What the client speaks, as far as one can tell yet.
    pub fn protocol(&self) -> Option<Protocol> {
        match &self.0 {
            Phase::Silent => None,
            Phase::Greeting(seen) if seen.len() < 6 && seen.get(1) != Some(&3) => None,
            Phase::Greeting(_) | Phase::Encrypted { .. } => Some(Protocol::Tls),
            Phase::Text(requests) => requests.protocol(),
            Phase::Opaque => Some(Protocol::Other),
        }
    }

    /// Whether the protocol is known, and for TLS its whole hello.
    pub fn has_introduction(&self) -> bool {
        self.protocol().is_some() && !self.holds_bytes()
    }

    /// Whether part of a hello is being kept.
    pub fn holds_bytes(&self) -> bool {
        matches!(self.0, Phase::Greeting(_))
    }

    /// Whether the client would speak HTTP/1.1 inside its TLS.
    pub fn offers_http(&self) -> bool {
        matches!(self.0, Phase::Encrypted { offers_http: true })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::hello::tests::real_hello;
    use super::*;

    /// The names in `bytes`, fed in pieces of `size` and skipping what is cleared ahead.
    fn names(mut bytes: &[u8], size: usize) -> Result<Vec<String>, String> {
        let (mut watcher, mut names) = (Watcher::default(), Vec::new());
        while !bytes.is_empty() {
            let piece = &bytes[..size.min(bytes.len())];
            let cleared = watcher.feed(piece, &mut |name| {
                names.extend(name.map(|name| String::from_utf8_lossy(name).into_owned()));
                Ok(())
            });
            let cleared = usize::try_from(cleared.map_err(|failure| failure.message)?).unwrap();
            assert!(cleared >= piece.len());
            bytes = bytes.get(cleared..).unwrap_or_default();
        }
        Ok(names)
    }

    const CONVERSATION: &str = "\r\nGET / HTTP/1.1\r\nhOsT: a.test\r\n\r\n\
        POST http://me@b.test:81/x HTTP/1.1\r\nHost: c.test\r\nContent-Length: 17\r\n\r\n\
        Host: body.test\r\n\
        PUT / HTTP/1.1\nTransfer-Encoding: gzip, Chunked\nHost:d.test \n\n\
        11;x=y\r\nHost: body.test\r\n\r\n0\r\nDigest: 1\r\n\r\n\
        GET / HTTP/1.1\r\nHost: e.test\r\nUpgrade: h2c\r\n\r\n\
        CONNECT f.test:1 HTTP/1.1\r\n\r\n\x01Host: g.test\r\n";

    #[test]
    fn other_protocols_pass_untouched() {
        let long = "x".repeat(100_000);
        for text in [
            "SSH-2.0-x\r\nHost: a\r\n",
            "GET key\r\n",
            "\0\0\0\x08",
            "\x16\x01",
            &long,
        ] {
            assert_eq!(names(text.as_bytes(), 7), Ok(Vec::new()), "{text:.20}");
        }
        assert_eq!(
            names(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 99),
            Ok(Vec::new())
        );
    }

    #[test]
    fn a_request_that_servers_read_in_different_ways_is_refused() {
        let padded = format!("Host:{}a.test\r\n", " ".repeat(600));
        for lines in [
            "Host : a.test\r\n",
            "Host: a.test\r\n .b.test\r\n",
            "X: y\rHost: a.test\r\n",
            "Content-Length: 1\r\nContent-Length: 2\r\n",
            "Content-Length: +1\r\n",
            "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n",
            "Transfer-Encoding: gzip\r\n",
            "Transfer-Encoding: chunked\r\n\r\n-1",
            "Transfer-Encoding: chunked\r\n\r\n1;x\ny",
            "Transfer-Encoding: chunked\r\n\r\n1\r\ny\n0",
            "\r\nPUT / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n",
            "\r\nnot a request",
            &padded,
        ] {
            let request = format!("POST / HTTP/1.1\r\n{lines}\r\n");
            assert!(names(request.as_bytes(), 1000).is_err(), "{lines:?}");
        }
    }

    #[test]
    fn a_long_or_loose_request_line_does_not_hide_the_host() {
        let long = format!("GET /{} HTTP/1.1", "a".repeat(100_000));
        for line in [
            &long,
            "A-METHOD-OF-MORE-THAN-THIRTY-TWO-BYTES / HTTP/1.1",
            "get  /a b  http/1.1 ",
            "GET\t/\tHTTP/1.1",
            " GET / HTTP/2.0",
        ] {
            let request = format!("{line}\r\nHost: a.test\r\n\r\n");
            assert_eq!(
                names(request.as_bytes(), 999).unwrap(),
                ["a.test"],
                "{line:.30}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_name_is_seen_however_the_bytes_are_split(size in 1..400usize) {
            let expected = ["a.test", "b.test:81", "c.test", "d.test", "e.test", "f.test:1"];
            prop_assert_eq!(names(CONVERSATION.as_bytes(), size).unwrap(), expected);
            prop_assert_eq!(names(&real_hello("a.test", &[]), size).unwrap(), ["a.test"]);
        }

        #[test]
        fn damage_has_the_same_outcome_however_the_bytes_are_split(
            damage in prop::collection::vec((0..CONVERSATION.len(), any::<u8>()), 1..4),
            size in 1..40usize,
        ) {
            let mut bytes = CONVERSATION.as_bytes().to_vec();
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            prop_assert_eq!(names(&bytes, size), names(&bytes, bytes.len()));
        }
    }
}
