//! `network.publish`: ports outside that lead to a server inside.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::rc::Rc;

use anyhow::{Context, Result};
use config_translator::settings::Publish;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{AddressFamily, SocketType, sockopt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::gate::Gate;
use super::limits::DIAL;
use super::listeners::Published;
use super::stream::Stream;
use super::tunnel;

/// Binds the published ports on `address`. `::` takes IPv4 connections too.
pub fn publish(ports: &[Publish], address: IpAddr) -> Result<Vec<Published>> {
    let bind = |&ports: &Publish| {
        let port = ports.outside;
        let listener = match listen(SocketAddr::new(address, port)) {
            Err(Errno::AFNOSUPPORT) if address.is_unspecified() => {
                listen((Ipv4Addr::UNSPECIFIED, port).into())
            }
            outcome => outcome,
        };
        let listener = listener.map_err(io::Error::from).with_context(|| {
            let inside = ports.inside;
            format!(r#"network.publish: cannot listen on port {port} (choose another with "PORT:{inside}")"#)
        })?;
        Ok(Published { listener, ports })
    };
    ports.iter().map(bind).collect()
}

fn listen(address: SocketAddr) -> Result<TcpListener, Errno> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let socket = rustix::net::socket(family, SocketType::STREAM, None)?;
    fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket.into())
}

/// Joins a connection from outside to the server inside, for as long as the port is published.
pub fn enter(gate: &Rc<Gate>, socket: TcpStream, ports: Publish) {
    let gate = Rc::clone(gate);
    spawn_local(async move {
        let mut outer = Stream::from(socket);
        let Ok(_slot) = gate.limits.connection() else {
            return outer.abort();
        };
        let mut rules = gate.rules.clone();
        let carrying = async {
            let mut inner = Stream::from(connect_inside(&gate, ports.inside).await?);
            tunnel::join(&mut inner, &mut outer, gate.limits.unsent()).await;
            Some(())
        };
        let carried = tokio::select! {
            biased;
            _ = rules.wait_for(|policy| !policy.published().contains(&ports)) => None,
            carried = carrying => carried,
        };
        if carried.is_none() {
            outer.abort();
        }
    });
}

/// Opens `port` on the outer loopback, which in a Pod only `kubectl port-forward` reaches.
pub fn forward(gate: &Rc<Gate>, port: u16) {
    const MAX_FORWARDED: usize = 256;
    let bind = || {
        let listener = listen((Ipv4Addr::LOCALHOST, port).into()).ok()?;
        listener.set_nonblocking(true).ok()?;
        tokio::net::TcpListener::from_std(listener).ok()
    };
    let has_room = gate.forwarded.borrow().len() < MAX_FORWARDED;
    let Some(listener) = has_room.then(bind).flatten() else {
        return;
    };
    gate.forwarded.borrow_mut().insert(port);
    let gate = Rc::clone(gate);
    spawn_local(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let gate = Rc::clone(&gate);
            spawn_local(async move {
                let mut outer = Stream::from(socket);
                match gate
                    .limits
                    .connection()
                    .ok()
                    .zip(connect_inside(&gate, port).await)
                {
                    Some((_slot, inner)) => {
                        tunnel::join(&mut Stream::from(inner), &mut outer, gate.limits.unsent())
                            .await
                    }
                    None => outer.abort(),
                }
            });
        }
        gate.forwarded.borrow_mut().remove(&port);
    });
}

/// A server that binds `localhost` gets one of its two addresses.
async fn connect_inside(gate: &Gate, port: u16) -> Option<TcpStream> {
    for ip in [IpAddr::V4(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        let socket = std::net::TcpStream::from(gate.relay.inner_socket(ip.is_ipv6()).await?);
        socket.set_nonblocking(true).ok()?;
        socket.set_nodelay(true).ok()?;
        let connecting = TcpSocket::from_std_stream(socket).connect((ip, port).into());
        if let Ok(Ok(connected)) = timeout(DIAL, connecting).await {
            return Some(connected);
        }
    }
    None
}
