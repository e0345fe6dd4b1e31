//! Mock parent proxies. They dial nothing: the mock web server answers whatever they are asked for.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::message::{Request, respond};
use super::{Shared, web};

/// The user and password that the parent proxies want.
pub const PARENT_LOGIN: &str = "user:parent-password";
/// SOCKS5's type of address.
const IPV4: u8 = 1;

pub fn http(shared: &Shared, stream: impl Read + Write, port: u16) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let wanted = format!("Basic {}", BASE64_STANDARD.encode(PARENT_LOGIN));
    loop {
        let mut request = Request::read(&mut stream)?;
        if request.header("proxy-authorization") != wanted {
            return respond(stream.get_mut(), "407 Login Required", "", b"");
        }
        let asked = format!("{port} {} {}", request.method, request.target);
        shared.seen().proxied.push(asked);
        if request.method == "CONNECT" {
            stream.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            return web::serve(shared, stream.into_inner());
        }
        request.target = format!("/{}", request.target.splitn(4, '/').last().unwrap());
        web::route(shared, &request, stream.get_mut())?;
    }
}

pub fn socks(shared: &Shared, mut stream: TcpStream) -> io::Result<()> {
    field(&mut stream, 1)?;
    stream.write_all(&[5, 2])?;
    let login = [field(&mut stream, 1)?, field(&mut stream, 0)?].join(":");
    if login != PARENT_LOGIN {
        return stream.write_all(&[1, 1]);
    }
    stream.write_all(&[1, 0])?;
    let (mut head, mut port) = ([0; 4], [0; 2]);
    stream.read_exact(&mut head)?;
    let name = if head[3] == IPV4 {
        stream.read_exact(&mut head)?;
        Ipv4Addr::from(head).to_string()
    } else {
        field(&mut stream, 0)?
    };
    stream.read_exact(&mut port)?;
    let asked = format!("1080 CONNECT {name}:{}", u16::from_be_bytes(port));
    shared.seen().proxied.push(asked);
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    web::serve(shared, stream)
}

/// Skips some bytes, and reads a length and that many more.
fn field(stream: &mut TcpStream, skipped: usize) -> io::Result<String> {
    let mut head = vec![0; skipped + 1];
    stream.read_exact(&mut head)?;
    io::read_to_string(stream.take(head[skipped].into()))
}
