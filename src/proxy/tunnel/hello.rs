//! Reading a TLS ClientHello (RFC 8446, section 4.1.2) for its server name and its protocols.
//!
//! rustls reads only hellos that it could answer, and a tunnel also carries those of older clients.

use crate::tls::HTTP_1_1;

pub const CHANGE_CIPHER: u8 = 20;
const ALERT: u8 = 21;
pub const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: usize = 0;
const PROTOCOLS: usize = 16;
const HOST_NAME: usize = 0;

/// A hello with post-quantum keys has about 2 KiB.
const MAX_BYTES: usize = 32 * 1024;
const MAX_RECORDS: usize = 256;
const MALFORMED: &str = "The TLS hello is malformed";
const TOO_LARGE: &str = "The TLS hello is too large";

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    pub name: Option<Vec<u8>>,
    /// It offers HTTP/1.1, or names no protocol.
    pub offers_http: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Incomplete,
    NotTls,
    Complete(Hello),
}

/// Reads the first bytes of a connection. A hello may be spread over many records.
pub fn read(bytes: &[u8]) -> Result<Progress, &'static str> {
    // Other protocols start with a length, which may happen to look like the type of a record.
    // Go's servers take any version below 0x1000, and skip a warning that comes before the hello.
    match bytes {
        [HANDSHAKE, 3, ..] | [HANDSHAKE, ..16, _, _, _, CLIENT_HELLO, ..] => {}
        [CHANGE_CIPHER | ALERT, 1..16, _, 0, 1 | 2, ..] => return Err(MALFORMED),
        [_] | [_, ..16, ..] if bytes.len() < 6 => return Ok(Progress::Incomplete),
        _ => return Ok(Progress::NotTls),
    }
    let (mut records, mut message) = (Cursor(&bytes[..bytes.len().min(MAX_BYTES)]), Vec::new());
    for _ in 0..MAX_RECORDS {
        let Some(([kind, ..], fragment)) = records.take(3).zip(records.vector(2)) else {
            return (bytes.len() < MAX_BYTES)
                .then_some(Progress::Incomplete)
                .ok_or(TOO_LARGE);
        };
        message.extend_from_slice(fragment.0);
        if *kind != HANDSHAKE || message.first() != Some(&CLIENT_HELLO) {
            return Err(MALFORMED);
        }
        if let Some(body) = Cursor(&message[1..]).vector(3) {
            return hello(body).map(Progress::Complete).ok_or(MALFORMED);
        }
    }
    Err(TOO_LARGE)
}

fn hello(mut body: Cursor<'_>) -> Option<Hello> {
    // The version and the random bytes, then the session, the ciphers and the compressions.
    body.take(2 + 32)?;
    for width in [1, 2, 1] {
        body.vector(width)?;
    }
    let mut extensions = match body.0 {
        [] => body,
        _ => body.last_vector(2)?,
    };
    let (mut name, mut offers_http) = (None, None);
    while !extensions.0.is_empty() {
        let repeated = match (extensions.number(2)?, extensions.vector(2)?) {
            // Of two names, the server might go by the one that was not judged (RFC 6066, section 3).
            (SERVER_NAME, data) => {
                let mut names = data.last_vector(2)?;
                names.number(1).filter(|&kind| kind == HOST_NAME)?;
                name.replace(names.last_vector(2)?.0.to_vec()).is_some()
            }
            (PROTOCOLS, data) => {
                let mut list = data.last_vector(2)?;
                let mut protocols = std::iter::from_fn(|| list.vector(1));
                let offered = protocols.any(|protocol| protocol.0 == HTTP_1_1);
                offers_http.replace(offered).is_some()
            }
            _ => false,
        };
        if repeated {
            return None;
        }
    }
    let offers_http = offers_http.unwrap_or(true);
    Some(Hello { name, offers_http })
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        let bytes = self.take(width)?.iter();
        Some(bytes.fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their own length, which is `width` bytes wide.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let length = self.number(width)?;
        self.take(length).map(Self)
    }

    /// The same, if nothing follows them.
    fn last_vector(mut self, width: usize) -> Option<Self> {
        self.vector(width).filter(|_| self.0.is_empty())
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    pub fn real_hello(name: &str, protocols: &[&str]) -> Vec<u8> {
        let mut config = ClientConfig::builder_with_provider(crate::tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
        let name = name.to_owned().try_into().unwrap();
        let mut bytes = Vec::new();
        let mut connection = ClientConnection::new(config.into(), name).unwrap();
        connection.write_tls(&mut bytes).unwrap();
        bytes
    }

    fn complete(name: Option<&str>, offers_http: bool) -> Result<Progress, &'static str> {
        let name = name.map(Vec::from);
        Ok(Progress::Complete(Hello { name, offers_http }))
    }

    #[test]
    fn the_name_and_the_protocols_are_read() {
        let both = real_hello("a.test", &["h2", "http/1.1"]);
        assert_eq!(read(&both), complete(Some("a.test"), true));
        assert_eq!(
            read(&real_hello("192.0.2.1", &["h2"])),
            complete(None, false)
        );
    }

    #[test]
    fn a_warning_first_or_an_odd_version_does_not_hide_the_name() {
        let mut bytes = real_hello("a.test", &[]);
        let warned = [&[ALERT, 3, 1, 0, 2, 1, 90], &bytes[..]].concat();
        assert_eq!(read(&warned), Err(MALFORMED));
        bytes[1] = 1;
        assert_eq!(read(&bytes), complete(Some("a.test"), true));
    }

    fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
        [&(bytes.len() as u64).to_be_bytes()[8 - width..], bytes].concat()
    }

    fn extension(kind: u8, list: &[u8]) -> Vec<u8> {
        [vec![0, kind], sized(2, &sized(2, list))].concat()
    }

    /// Reads a hello that has these extensions, and then `rest`.
    fn read_with(extensions: &[&[u8]], rest: &[u8]) -> Result<Progress, &'static str> {
        let body = [&[0; 38], &sized(2, &extensions.concat())[..], rest].concat();
        let message = [vec![CLIENT_HELLO], sized(3, &body)].concat();
        let record = |part| [vec![HANDSHAKE, 3, 1], sized(2, part)].concat();
        read(&message.chunks(0x4000).flat_map(record).collect::<Vec<_>>())
    }

    #[test]
    fn a_hello_that_servers_read_in_different_ways_is_refused() {
        let entry = |kind: u8| [vec![kind], sized(2, b"a.test")].concat();
        let (name, protocols) = (extension(0, &entry(0)), extension(16, b"\x02h2"));
        let plain = read_with(&[&name, &protocols], &[]);
        assert_eq!(plain, complete(Some("a.test"), false));
        for odd in [
            read_with(&[&name, &name], &[]),
            read_with(&[&protocols, &protocols], &[]),
            read_with(&[&extension(0, &entry(0).repeat(2))], &[]),
            read_with(&[&extension(0, &entry(1))], &[]),
            read_with(&[&protocols], &name),
        ] {
            assert_eq!(odd, Err(MALFORMED));
        }
    }

    #[test]
    fn the_limit_holds_for_a_hello_that_comes_in_one_piece() {
        let padded = |length| read_with(&[&extension(21, &vec![0; length])], &[]);
        assert_eq!(padded(MAX_BYTES - 100), complete(None, true));
        assert_eq!(padded(MAX_BYTES), Err(TOO_LARGE));
    }

    #[test]
    fn a_hello_without_an_end_is_refused() {
        let endless = [&[HANDSHAKE, 3, 1, 0x40, 0][..], &[CLIENT_HELLO; 0x4000]].concat();
        assert_eq!(read(&endless), Ok(Progress::Incomplete));
        assert_eq!(read(&endless.repeat(3)), Err(TOO_LARGE));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn small_records_do_not_hide_the_name(size in 2..=255u8) {
            let record = |part: &[u8]| {
                [&[HANDSHAKE, 3, 1, 0, part.len().try_into().unwrap()], part].concat()
            };
            let whole = real_hello("a.test", &[]);
            let bytes: Vec<_> = whole[5..].chunks(size.into()).flat_map(record).collect();
            prop_assert_eq!(read(&bytes[..bytes.len() - 1]), Ok(Progress::Incomplete));
            prop_assert_eq!(read(&bytes), complete(Some("a.test"), true));
        }

        #[test]
        fn a_damaged_hello_is_never_taken_for_another_protocol(
            damage in prop::collection::vec((2..200usize, any::<u8>()), 1..6),
        ) {
            let mut bytes = real_hello("a.test", &[]);
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            prop_assert_ne!(read(&bytes), Ok(Progress::NotTls));
        }
    }
}
