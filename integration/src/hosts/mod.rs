//! A small Internet for tests, in network namespaces of their own.
//!
//! Every name under `.test` resolves to [`SERVER`], except those that start with `absent`.
//!
//! | Port | Service |
//! |---|---|
//! | 7 | echoes |
//! | 8 | echoes one byte, and keeps the latest 5,000 connections open without a thread for each |
//! | 25 | speaks first, reads to the end, and then says how many bytes it got |
//! | 53 | DNS |
//! | 80, 443 | HTTP and HTTPS: see [`web`] for the paths |
//! | 1080, 3128, 3129 | SOCKS5, HTTP and HTTPS proxies that want [`PARENT_LOGIN`] |

mod dns;
mod git;
mod message;
mod namespaces;
mod parents;
mod tls;
pub mod web;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

pub use git::GIT_TOKEN;
pub use message::Request;
pub use parents::PARENT_LOGIN;
use rustix::net::Shutdown;
use tempfile::TempDir;

use crate::require;

/// The address of the machine on which the test runs.
pub const MACHINE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// Where the services are. They answer on the whole of its /24.
pub const SERVER: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 10);
/// The same over IPv6.
pub const SERVER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 2);
/// An address whose packets vanish.
pub const SILENT_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1);

/// Runs `test` on a thread that has a network and mounts of its own, as do its threads and
/// commands. There, `/etc/resolv.conf` names the mock DNS server. It needs root.
pub fn with_internet(test: impl FnOnce(&Internet) + Send) {
    if require(rustix::process::geteuid().is_root(), "root") {
        namespaces::on_new_thread(|| test(&Internet::new()));
    }
}

/// The mock hosts, and what they have seen.
pub struct Internet {
    /// The certificate of the CA that vouches for every name but `untrusted.test`.
    pub ca: PathBuf,
    /// What the web servers have under `/files/`.
    pub files: PathBuf,
    /// The file behind `/etc/hosts`.
    pub hosts_file: PathBuf,
    shared: Arc<Shared>,
    namespace: OwnedFd,
    sockets: Mutex<Vec<OwnedFd>>,
    _folder: TempDir,
}

struct Shared {
    folder: PathBuf,
    tls: Arc<rustls::ServerConfig>,
    names: Mutex<HashMap<String, Vec<IpAddr>>>,
    seen: Mutex<Seen>,
}

/// What reached the mock hosts.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// The names that were looked up.
    pub lookups: Vec<String>,
    /// The requests that the web servers got.
    pub requests: Vec<Request>,
    /// What the parent proxies were asked, as `PORT METHOD TARGET`.
    pub proxied: Vec<String>,
    /// How many bytes each finished connection to port 25 brought.
    pub deliveries: Vec<u64>,
}

impl Shared {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }
}

impl Internet {
    fn new() -> Self {
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix("srt-hosts-").tempdir_in("/tmp").unwrap();
        let path = folder.path();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        let internet = Self {
            ca: path.join("ca.pem"),
            files: path.join("files"),
            hosts_file: path.join("hosts"),
            namespace: namespaces::enter(path),
            shared: Arc::new(Shared {
                folder: path.to_owned(),
                tls: tls::server_config(&path.join("ca.pem")),
                names: Mutex::default(),
                seen: Mutex::default(),
            }),
            sockets: Mutex::default(),
            _folder: folder,
        };
        fs::create_dir(&internet.files).unwrap();
        internet.start_services();
        internet
    }

    fn start_services(&self) {
        let socket = self.out_there(|| UdpSocket::bind((SERVER, 53)).unwrap());
        (self.sockets.lock().unwrap()).push(socket.try_clone().unwrap().into());
        let shared = Arc::clone(&self.shared);
        thread::spawn(move || dns::serve(&shared, &socket));
        let listener = self.listen(8);
        (self.sockets.lock().unwrap()).push(listener.try_clone().unwrap().into());
        thread::spawn(move || keep_open(&listener));
        type Service = fn(&Shared, TcpStream) -> io::Result<()>;
        let services: [(u16, Service); 7] = [
            (7, |_, stream| web::echo(&mut &stream, &mut &stream)),
            (25, count),
            (80, web::serve),
            (443, |shared, stream| {
                web::serve(shared, tls::accept(shared, stream))
            }),
            (1080, parents::socks),
            (3128, |shared, stream| parents::http(shared, stream, 3128)),
            (3129, |shared, stream| {
                parents::http(shared, tls::accept(shared, stream), 3129)
            }),
        ];
        for (port, service) in services {
            let shared = Arc::clone(&self.shared);
            self.serve(port, move |stream| service(&shared, stream));
        }
    }

    /// Adds a service to the mock hosts. Each connection gets a thread.
    pub fn serve(
        &self,
        port: u16,
        service: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) {
        self.accept(self.listen(port), service);
    }

    /// Adds a service to the loopback of the test's own machine.
    pub fn serve_locally(
        &self,
        port: u16,
        service: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) {
        self.accept(TcpListener::bind(("127.0.0.1", port)).unwrap(), service);
    }

    /// Listens on a port of the mock hosts.
    pub fn listen(&self, port: u16) -> TcpListener {
        let listener = self.out_there(|| TcpListener::bind(("::", port)).unwrap());
        rustix::net::listen(&listener, 4096).unwrap();
        listener
    }

    /// Runs `act` in the namespace of the mock hosts, for example to start a real server there.
    pub fn out_there<T: Send>(&self, act: impl FnOnce() -> T + Send) -> T {
        namespaces::within(&self.namespace, act)
    }

    /// Sets what a name resolves to.
    pub fn point(&self, name: &str, addresses: &[IpAddr]) {
        let mut names = self.shared.names.lock().unwrap();
        names.insert(name.to_owned(), addresses.to_vec());
    }

    /// What has reached the mock hosts so far.
    pub fn seen(&self) -> Seen {
        self.shared.seen().clone()
    }

    /// The same, and forgets it.
    pub fn take_seen(&self) -> Seen {
        std::mem::take(&mut self.shared.seen())
    }

    /// Puts a file among [`Self::files`].
    pub fn publish(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.files.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Makes a bare repository with one commit on `main`, served at `/git/NAME`, and gives its path.
    pub fn repository(&self, name: &str) -> PathBuf {
        git::create(&self.shared.folder, name)
    }

    /// Adds a service on a listener that the test has made.
    pub fn accept(
        &self,
        listener: TcpListener,
        service: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) {
        (self.sockets.lock().unwrap()).push(listener.try_clone().unwrap().into());
        let service = Arc::new(service);
        thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                let _ = stream.set_nodelay(true);
                let service = Arc::clone(&service);
                thread::spawn(move || service(stream));
            }
        });
    }
}

/// Shutting a socket down ends the thread that waits on it.
impl Drop for Internet {
    fn drop(&mut self) {
        for socket in self.sockets.get_mut().unwrap() {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
    }
}

fn count(shared: &Shared, mut stream: TcpStream) -> io::Result<()> {
    stream.write_all(b"hello\n")?;
    let bytes = io::copy(&mut stream, &mut io::sink())?;
    shared.seen().deliveries.push(bytes);
    stream.write_all(format!("got {bytes}\n").as_bytes())
}

fn keep_open(listener: &TcpListener) {
    let (mut open, mut byte) = (VecDeque::new(), [0]);
    while let Ok((mut stream, _)) = listener.accept() {
        let _ = stream
            .read_exact(&mut byte)
            .and_then(|()| stream.write_all(&byte));
        open.push_front(stream);
        open.truncate(5000);
    }
}
