//! SOCKS5 (RFC 1928) with passwords (RFC 1929): our listener, and our way through a parent.

use std::io;
use std::net::IpAddr;
use std::rc::Rc;

use config_translator::policy::network::{HostName, Parent, Traffic};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::client::Client;
use super::failure::Failure;
use super::limits::GREETING;
use super::stream::Stream;
use super::tunnel;

pub const VERSION: u8 = 5;
const CONNECT: u8 = 1;

const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const NO_METHOD: u8 = 0xff;
const LOGIN_VERSION: u8 = 1;

const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;
const NOT_ALLOWED: u8 = 2;
const NETWORK_UNREACHABLE: u8 = 3;
const HOST_UNREACHABLE: u8 = 4;
const REFUSED: u8 = 5;
const BAD_COMMAND: u8 = 7;
const BAD_ADDRESS_TYPE: u8 = 8;

/// A request or a reply, which have one shape.
#[derive(Debug, PartialEq, Eq)]
pub struct Message {
    /// The command, or the outcome.
    pub code: u8,
    /// The destination, or the reply that a bad one earns.
    pub place: Result<(HostName, u16), u8>,
}

impl Message {
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let [VERSION, code, _, kind] = read_array(from).await? else {
            return Err(io::Error::other("it does not speak SOCKS5"));
        };
        let host = match kind {
            IPV4 => Some(IpAddr::from(read_array::<4>(from).await?).into()),
            IPV6 => Some(IpAddr::from(read_array::<16>(from).await?).into()),
            NAME => {
                let name = String::from_utf8(read_counted(from).await?).ok();
                name.and_then(|name| HostName::parse(&name).ok())
            }
            _ => {
                let place = Err(BAD_ADDRESS_TYPE);
                return Ok(Self { code, place });
            }
        };
        let port = Some(from.read_u16().await?).filter(|&port| port != 0);
        let place = host.zip(port).ok_or(NOT_ALLOWED);
        Ok(Self { code, place })
    }

    pub fn encode(code: u8, host: &HostName, port: u16) -> Vec<u8> {
        let address = match host.address() {
            Some(IpAddr::V4(address)) => [&[IPV4], &address.octets()[..]].concat(),
            Some(IpAddr::V6(address)) => [&[IPV6], &address.octets()[..]].concat(),
            None => [vec![NAME], counted(host.to_string().as_bytes())].concat(),
        };
        [&[VERSION, code, 0], &address[..], &port.to_be_bytes()].concat()
    }
}

pub async fn serve(client: Rc<Client>, mut near: Stream) {
    let Ok(Ok(request)) = timeout(GREETING, greet(&client, &mut near)).await else {
        return;
    };
    let (host, port) = match request {
        Ok(place) => place,
        Err(farewell) => return near.close(&farewell).await,
    };
    match tunnel::open(&client, host, port, Traffic::Stream).await {
        Ok((permit, far)) => {
            let unsent = client.gate().limits.unsent();
            if near.write_all(&reply(SUCCEEDED)).await.is_ok() {
                spawn_local(tunnel::carry(permit, near, far, unsent));
            }
        }
        Err(failure) => near.close(&reply(outcome(&failure))).await,
    }
}

/// Where the client wants to go, or else what to tell it.
async fn greet(client: &Client, near: &mut Stream) -> io::Result<Result<(HostName, u16), Vec<u8>>> {
    near.read_u8().await?;
    let offered = read_counted(near).await?;
    if client.knows_password(None) && offered.contains(&NO_LOGIN) {
        near.write_all(&[VERSION, NO_LOGIN]).await?;
    } else if offered.contains(&PASSWORD) {
        near.write_all(&[VERSION, PASSWORD]).await?;
        if near.read_u8().await? != LOGIN_VERSION {
            return Ok(Err(vec![LOGIN_VERSION, FAILED]));
        }
        let (_user, password) = (read_counted(near).await?, read_counted(near).await?);
        if !client.knows_password(Some(&password)) {
            return Ok(Err(vec![LOGIN_VERSION, FAILED]));
        }
        near.write_all(&[LOGIN_VERSION, SUCCEEDED]).await?;
    } else {
        return Ok(Err(vec![VERSION, NO_METHOD]));
    }
    let request = Message::read(near).await?;
    Ok(match request.code {
        CONNECT => request.place.map_err(reply),
        _ => Err(reply(BAD_COMMAND)),
    })
}

/// Asks `parent`, at the other end of `stream`, for a tunnel.
pub async fn open(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    parent: &Parent,
    host: &HostName,
    port: u16,
) -> io::Result<()> {
    let methods: &[u8] = match parent.login {
        Some(_) => &[VERSION, 2, NO_LOGIN, PASSWORD],
        None => &[VERSION, 1, NO_LOGIN],
    };
    stream.write_all(methods).await?;
    match (read_array(stream).await?, &parent.login) {
        ([VERSION, NO_LOGIN], _) => {}
        ([VERSION, PASSWORD], Some((user, password))) => {
            let login = [vec![LOGIN_VERSION], counted(user), counted(password)];
            stream.write_all(&login.concat()).await?;
            // Some servers answer with the version of SOCKS in place of the login's.
            if !matches!(read_array(stream).await?, [_, SUCCEEDED]) {
                return Err(io::Error::other("it refused the login"));
            }
        }
        _ => return Err(io::Error::other("it wants another kind of login")),
    }
    (stream.write_all(&Message::encode(CONNECT, host, port))).await?;
    let Message { code, place } = Message::read(stream).await?;
    match (code, place) {
        // Nobody can tell where such a reply ends and the host's bytes begin.
        (SUCCEEDED, Err(BAD_ADDRESS_TYPE)) => Err(io::Error::other("its reply is malformed")),
        (SUCCEEDED, _) => Ok(()),
        _ => Err(io::Error::other(format!("it answered with code {code}"))),
    }
}

/// The bound address is left empty: the host's addresses are none of the workload's business.
fn reply(code: u8) -> Vec<u8> {
    Message::encode(code, &IpAddr::from([0; 4]).into(), 0)
}

fn outcome(failure: &Failure) -> u8 {
    match failure.errno {
        Errno::ACCESS => NOT_ALLOWED,
        Errno::NETUNREACH => NETWORK_UNREACHABLE,
        Errno::HOSTUNREACH | Errno::TIMEDOUT => HOST_UNREACHABLE,
        Errno::CONNREFUSED => REFUSED,
        _ => FAILED,
    }
}

async fn read_array<const N: usize>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_counted(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; from.read_u8().await?.into()];
    from.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// The length, then the bytes. Neither a host name nor a login is parsed with more than 255.
fn counted(bytes: &[u8]) -> Vec<u8> {
    let length = u8::try_from(bytes.len()).unwrap_or(u8::MAX);
    [&[length], &bytes[..length.into()]].concat()
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(mut bytes: &[u8]) -> io::Result<Message> {
        let reading = std::pin::pin!(Message::read(&mut bytes));
        match reading.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(message) => message,
            Poll::Pending => unreachable!("a slice is always ready"),
        }
    }

    #[tokio::test]
    async fn a_parent_gets_the_login_and_has_to_answer_in_form() {
        let parent = Parent::parse("test", "socks5://me:word@p.test").unwrap();
        let host = HostName::parse("a.test").unwrap();
        let ask = async |answers: &[u8]| {
            let mut stream = tokio::io::join(answers, Vec::new());
            let opened = open(&mut stream, &parent, &host, 80).await;
            opened
                .map(|()| stream.into_inner().1)
                .map_err(|error| error.to_string())
        };
        assert_eq!(
            ask(b"\x05\x02\x01\x00\x05\0\0\x01\0\0\0\0\0\0")
                .await
                .unwrap(),
            b"\x05\x02\0\x02\x01\x02me\x04word\x05\x01\0\x03\x06a.test\0\x50"
        );
        for (answers, problem) in [
            (&b"\x05\xff"[..], "it wants another kind of login"),
            (b"\x05\x02\x01\xff", "it refused the login"),
            (b"\x05\0\x05\0\0\x09\0\0", "its reply is malformed"),
            (
                b"\x05\0\x05\x02\0\x01\0\0\0\0\0\0",
                "it answered with code 2",
            ),
        ] {
            assert_eq!(ask(answers).await.unwrap_err(), problem);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_destination_survives_encoding(
            host in r"[a-z]{1,63}\.test|192\.0\.2\.[1-9]|2001:db8::[a-f]",
            port in 1u16..,
        ) {
            let host = HostName::parse(&host).unwrap();
            let message = read(&Message::encode(CONNECT, &host, port)).unwrap();
            prop_assert_eq!(message.place, Ok((host, port)));
        }

        #[test]
        fn a_name_with_an_odd_byte_is_never_a_destination(odd: u8, at in 0..6usize) {
            prop_assume!(!odd.is_ascii_alphanumeric() && !b"-_.".contains(&odd));
            let mut name = b"a.test".to_vec();
            name.insert(at, odd);
            let request = [&[VERSION, CONNECT, 0, NAME], &counted(&name)[..], &[0, 80]].concat();
            prop_assert_eq!(read(&request).unwrap().place, Err(NOT_ALLOWED));
        }

        #[test]
        fn any_bytes_are_read_or_refused(kind in 0..5u8, rest: Vec<u8>) {
            let message = read(&[&[VERSION, CONNECT, 0, kind], &rest[..]].concat());
            if let Ok(Message { place: Ok((host, _)), .. }) = message {
                prop_assert_eq!(HostName::parse(&host.to_string()), Ok(host));
            }
        }
    }
}
