//! The proxy's half of a plain `connect`: the guard announces it, and brings it to the relay.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use config_translator::policy::network::{HostName, PROXY_ADDRESS, Traffic};
use rustix::io::Errno;
use srt_protocol::relay::{FromGuard, Ticket, ToGuard};
use srt_sys::channel::Channel;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpSocket, TcpStream, UnixDatagram};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::client::{Client, Member};
use super::gate::Gate;
use super::limits::GREETING;
use super::stream::Stream;
use super::{serve, tunnel, upstream};

/// How many connections that nobody announced may wait on the relay.
const MAX_STRANGERS: usize = 64;
/// How long a non-blocking `connect` is held for the true outcome, which a program that waits for
/// its database goes by.
const HOLD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Relay {
    /// Where the proxy's own listeners listen. The guard announces connections to those too.
    pub own_listeners: RefCell<Vec<SocketAddr>>,
    /// Connections that were announced and have not arrived.
    expected: RefCell<HashMap<Ticket, oneshot::Sender<TcpStream>>>,
    /// Connections that have arrived and not yet shown a ticket.
    arriving: Cell<usize>,
    guards: RefCell<Vec<Rc<Guard>>>,
}

struct Guard {
    outbox: mpsc::UnboundedSender<ToGuard>,
    /// Those who wait for a socket, in the order in which they asked.
    wanting: RefCell<VecDeque<oneshot::Sender<OwnedFd>>>,
}

impl Relay {
    /// An unconnected socket of the sandbox's namespace.
    pub async fn inner_socket(&self, ipv6: bool) -> Option<OwnedFd> {
        let (sender, socket) = oneshot::channel();
        let guard = self.guards.borrow().last().cloned()?;
        guard.wanting.borrow_mut().push_back(sender);
        guard.outbox.send(ToGuard::WantSocket { ipv6 }).ok()?;
        drop(guard);
        timeout(GREETING, socket).await.ok()?.ok()
    }
}

/// Listens to one guard until it ends.
pub fn serve(member: Rc<Member>, channel: Channel) -> io::Result<()> {
    let ready = readiness(&channel)?;
    let (outbox, mut outgoing) = mpsc::unbounded_channel();
    let wanting = RefCell::default();
    let guard = Rc::new(Guard { outbox, wanting });
    (member.gate.relay.guards.borrow_mut()).push(Rc::clone(&guard));
    spawn_local(async move {
        // Reading never waits for writing, so a guard that blocks in a send always gets on.
        let writing = async {
            while let Some(message) = outgoing.recv().await {
                let send = || channel.send(&message, &[]);
                let _ = ready.async_io(Interest::WRITABLE, send).await;
            }
        };
        let reading = async {
            let receive = || channel.receive::<FromGuard>();
            while let Ok(Some((message, fds))) = ready.async_io(Interest::READABLE, receive).await {
                guard.hear(&member, message, fds);
            }
        };
        tokio::select! { biased; () = reading => {}, () = writing => {} }
        guard.wanting.borrow_mut().clear();
        (member.gate.relay.guards.borrow_mut()).retain(|other| !Rc::ptr_eq(other, &guard));
    });
    Ok(())
}

/// Makes `channel` non-blocking, and gives what tells when it is ready: any kind of socket will do.
pub fn readiness(channel: &Channel) -> io::Result<UnixDatagram> {
    rustix::io::ioctl_fionbio(channel.as_fd(), true)?;
    UnixDatagram::from_std(channel.as_fd().try_clone_to_owned()?.into())
}

/// Hands a connection on the relay to the request whose ticket it shows.
pub fn arrive(gate: &Rc<Gate>, mut socket: TcpStream) {
    let announced = gate.relay.expected.borrow().len();
    if gate.relay.arriving.get() >= announced + MAX_STRANGERS {
        return;
    }
    gate.relay.arriving.update(|count| count + 1);
    let gate = Rc::clone(gate);
    spawn_local(async move {
        let mut ticket = Ticket::default();
        let shown = timeout(GREETING, socket.read_exact(&mut ticket)).await;
        gate.relay.arriving.update(|count| count - 1);
        if let Ok(Ok(_)) = shown
            && let Some(request) = gate.relay.expected.borrow_mut().remove(&ticket)
        {
            let _ = request.send(socket);
        }
    });
}

impl Guard {
    fn hear(self: &Rc<Self>, member: &Rc<Member>, message: FromGuard, mut fds: Vec<OwnedFd>) {
        match message {
            FromGuard::Dial {
                ticket,
                address,
                blocking,
                program,
                command,
            } => match Client::new(member, program, command) {
                Ok(client) => {
                    let guard = Rc::clone(self);
                    spawn_local(async move {
                        if let Err(errno) = guard.connect(client, ticket, address, blocking).await {
                            guard.answer(ticket, errno.raw_os_error());
                        }
                    });
                }
                Err(busy) => self.answer(ticket, busy.errno.raw_os_error()),
            },
            FromGuard::Listening(port) => crate::publish::forward(&member.gate, port),
            FromGuard::Socket => {
                let asker = self.wanting.borrow_mut().pop_front();
                if let Some((asker, socket)) = asker.zip(fds.pop()) {
                    let _ = asker.send(socket);
                }
            }
        }
    }

    fn answer(&self, ticket: Ticket, errno: i32) {
        let _ = self.outbox.send(ToGuard::Answer { ticket, errno });
    }

    /// Carries one connection to its end. After an error, the guard is still to be answered.
    async fn connect(
        &self,
        client: Rc<Client>,
        ticket: Ticket,
        address: SocketAddr,
        blocking: bool,
    ) -> Result<(), Errno> {
        let gate = client.gate();
        let (ip, port) = (destination(address.ip()), address.port());
        // Where nothing listens at the proxy's usual address, as in a pod, this is the only way to it.
        let address = SocketAddr::new(ip, port);
        if address == PROXY_ADDRESS || gate.relay.own_listeners.borrow().contains(&address) {
            if let Some(socket) = self.welcome(gate, ticket).await {
                serve::greet(client, socket).await;
            }
            return Ok(());
        }
        let local = ip.is_loopback();
        if port == 0 || local && is_only_closed(gate, ip, port) {
            return Err(Errno::CONNREFUSED);
        }
        let permit = client.admit(ip.into(), port).await;
        let permit = permit.map_err(|refusal| {
            if local {
                Errno::CONNREFUSED
            } else {
                refusal.errno
            }
        })?;
        let mut dial = Box::pin(upstream::dial(&permit, Traffic::Stream));
        let outcome = match port {
            _ if blocking || local => Some(dial.as_mut().await),
            // Web clients open many at once from one thread, and take a reset for a failed request.
            80 | 443 => None,
            _ => timeout(HOLD, &mut dial).await.ok(),
        };
        let dialled = outcome.transpose().map_err(|failure| failure.errno)?;
        let unsent = gate.limits.unsent();
        // A caller that has waited enough is told that it is connected, and reset if the dial fails.
        let (socket, far) = tokio::join!(self.welcome(gate, ticket), async move {
            match dialled {
                Some(far) => Ok(far),
                None => dial.await,
            }
        });
        match (socket.map(Stream::from), far) {
            (Some(near), Ok(far)) => tunnel::carry(Rc::new(permit), near, far.stream, unsent).await,
            (Some(near), Err(_)) => near.abort(),
            (None, _) => {}
        }
        Ok(())
    }

    /// Tells the guard to go ahead, and waits for the connection.
    async fn welcome(&self, gate: &Gate, ticket: Ticket) -> Option<TcpStream> {
        let (sender, socket) = oneshot::channel();
        gate.relay.expected.borrow_mut().insert(ticket, sender);
        self.answer(ticket, 0);
        let socket = timeout(GREETING, socket).await;
        gate.relay.expected.borrow_mut().remove(&ticket);
        socket.ok()?.ok()
    }
}

/// The kernel takes the unspecified address for loopback.
fn destination(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        any if any.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        other => other,
    }
}

/// Whether a loopback port is simply one on which nothing listens yet. A program that waits for its
/// own server must find that port closed, and has not been refused anything.
fn is_only_closed(gate: &Gate, ip: IpAddr, port: u16) -> bool {
    let policy = gate.policy();
    if policy.published().iter().any(|ports| ports.outside == port) {
        return true;
    }
    if policy.may_connect(&HostName::from(ip), port).allowed {
        return false;
    }
    // Binding tells whether the host listens there, and sends nothing to a port that is denied.
    let probe = match ip {
        IpAddr::V4(_) => TcpSocket::new_v4(),
        IpAddr::V6(_) => TcpSocket::new_v6(),
    };
    let bind = |probe: TcpSocket| {
        probe.set_reuseaddr(true)?;
        probe.bind(SocketAddr::new(ip, port))
    };
    probe.and_then(bind).is_ok()
}
