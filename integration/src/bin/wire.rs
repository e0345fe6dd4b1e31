//! A network client for tests and benchmarks, which runs inside a sandbox.
//!
//! A LISTENER is `connect` or `socks` through the proxy, or `tcp` with no regard for it.
//!
//! | Arguments | What it does |
//! |---|---|
//! | `LISTENER HOST PORT` | joins the connection to stdin and stdout |
//! | `hold N LISTENER HOST PORT` | opens up to N connections to an echo server, and says how many |
//! | `heads N` | leaves N large requests to the proxy unfinished |
//! | `names N SUFFIX` | asks the DNS listener for N long names, and says how many it knew |
//! | `serve ADDRESS TEXT` | says `ready`, and sends TEXT to whoever connects |
//!
//! `hold` and `heads` keep their connections until stdin ends.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::process::ExitCode;
use std::{env, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("wire: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        ["hold", count, listener, host, port] => hold(count.parse()?, || {
            let mut stream = open(listener, host, port.parse()?)?;
            stream.write_all(b"\0")?;
            stream.read_exact(&mut [0])?;
            Ok(stream)
        }),
        ["heads", count] => hold(count.parse()?, || {
            let mut stream = proxy()?;
            let head = format!("GET http://a.test/ HTTP/1.1\r\nX: {}", "x".repeat(60_000));
            stream.set_nonblocking(true)?;
            let _ = stream.write(head.as_bytes());
            Ok(stream)
        }),
        ["names", count, suffix] => names(count.parse()?, suffix),
        ["serve", address, text] => serve(address, text),
        [listener, host, port] => join(open(listener, host, port.parse()?)?),
        _ => Err("unknown arguments".into()),
    }
}

fn proxy() -> Result<TcpStream> {
    let url = env::var("HTTP_PROXY")?;
    Ok(TcpStream::connect(url.trim_start_matches("http://"))?)
}

fn open(listener: &str, host: &str, port: u16) -> Result<TcpStream> {
    match listener {
        "connect" => tunnel(host, port),
        "socks" => socks(host, port),
        "tcp" => Ok(TcpStream::connect((host.trim_matches(['[', ']']), port))?),
        _ => Err("unknown listener".into()),
    }
}

fn tunnel(host: &str, port: u16) -> Result<TcpStream> {
    let mut stream = proxy()?;
    stream
        .write_all(format!("CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())?;
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    if !head.starts_with("HTTP/1.1 200") {
        let _ = stream.read_to_string(&mut head);
        return Err(head.into());
    }
    Ok(stream)
}

fn socks(host: &str, port: u16) -> Result<TcpStream> {
    let mut stream = proxy()?;
    let start = [5, 1, 0, 5, 1, 0, 3, host.len().try_into()?];
    stream.write_all(&[&start, host.as_bytes(), &port.to_be_bytes()].concat())?;
    let mut replies = [0; 12];
    stream.read_exact(&mut replies)?;
    match replies[3] {
        0 => Ok(stream),
        code => Err(format!("SOCKS reply {code}").into()),
    }
}

fn join(stream: TcpStream) -> Result<()> {
    let mut outward = stream.try_clone()?;
    thread::spawn(move || {
        let _ = copy(&mut io::stdin(), &mut outward);
        outward.shutdown(Shutdown::Write)
    });
    Ok(copy(&mut &stream, &mut io::stdout())?)
}

/// Passes each read on at once, which `io::copy` does not promise.
fn copy(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 64 * 1024];
    while let length @ 1.. = from.read(&mut bytes)? {
        to.write_all(&bytes[..length])?;
        to.flush()?;
    }
    Ok(())
}

fn hold(count: usize, open: impl Fn() -> Result<TcpStream>) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..limit })?;
    let one = |_| open().inspect_err(|error| eprintln!("wire: {error}")).ok();
    let streams: Vec<_> = (0..count).map_while(one).collect();
    println!("{}", streams.len());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn names(count: usize, suffix: &str) -> Result<()> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.connect("127.0.0.1:53")?;
    let padding = ["x".repeat(60).as_str(); 3].join(".");
    let (mut known, mut answer) = (0, [0; 512]);
    for number in 0..count {
        let mut query = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in format!("n{number}.{padding}.{suffix}.").split('.') {
            query.push(label.len().try_into()?);
            query.extend(label.bytes());
        }
        socket.send(&[&query[..], &[0, 1, 0, 1]].concat())?;
        socket.recv(&mut answer)?;
        known += usize::from(answer[7]);
    }
    println!("{known}");
    Ok(())
}

fn serve(address: &str, text: &str) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("ready");
    loop {
        let _ = writeln!(listener.accept()?.0, "{text}");
    }
}
