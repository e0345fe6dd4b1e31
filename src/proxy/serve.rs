//! The proxy's thread, and the loops that accept at its listeners.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use config_translator::policy::network::NetworkPolicy;
use rustix::net::{SendFlags, sockopt};
use srt_protocol::events::Reporter;
use srt_sys::channel::Channel;
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::client::{Client, Member};
use super::gate::Gate;
use super::limits::IDLE;
use super::listeners::Listeners;
use super::{Options, dns, http, publish, relay, socks};
use crate::credentials::Secrets;
use crate::listeners::Published;

/// One workload's listeners, on their way to the thread.
pub struct Entrance {
    pub listeners: Listeners,
    pub reporter: Reporter,
    pub secrets: Secrets,
}

pub fn runtime() -> io::Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    builder.enable_io().enable_time().thread_name("resolver");
    builder.build()
}

/// Serves until `entrances` closes.
pub fn run(
    runtime: Runtime,
    rules: watch::Receiver<NetworkPolicy>,
    options: Options,
    mut entrances: mpsc::UnboundedReceiver<Entrance>,
    ports: Option<mpsc::UnboundedReceiver<Published>>,
) {
    LocalSet::new().block_on(&runtime, async {
        let gate = Rc::new(Gate::new(rules, options));
        if let Some(mut ports) = ports {
            let gate = Rc::clone(&gate);
            spawn_local(async move {
                while let Some(port) = ports.recv().await {
                    let _ = open_port(&gate, port)
                        .inspect_err(|error| tracing::error!("cannot publish a port: {error}"));
                }
            });
        }
        while let Some(entrance) = entrances.recv().await {
            if let Err(error) = open(&gate, entrance) {
                tracing::error!("the proxy cannot serve the sandbox: {error}");
            }
        }
        gate.limits.all_sent().await;
    });
    // A lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
}

fn open(gate: &Rc<Gate>, entrance: Entrance) -> io::Result<()> {
    let listeners = entrance.listeners;
    let member = Member::new(
        Rc::clone(gate),
        entrance.reporter,
        entrance.secrets,
        listeners.names,
    );
    for listener in listeners.proxy {
        (gate.relay.own_listeners.borrow_mut()).push(listener.local_addr()?);
        let member = Rc::clone(&member);
        accept(listener, move |socket| {
            match Client::new(&member, None, 0) {
                Ok(client) => drop(spawn_local(greet(client, socket))),
                Err(busy) => drop(rustix::net::send(socket, &busy.wire(), SendFlags::empty())),
            }
        })?;
    }
    for listener in listeners.relay {
        let gate = Rc::clone(gate);
        accept(listener, move |socket| relay::arrive(&gate, socket))?;
    }
    for port in listeners.published {
        open_port(gate, port)?;
    }
    if let Some(channel) = listeners.refreshed {
        refresh_secrets(Rc::clone(&member), channel)?;
    }
    if let Some(socket) = listeners.dns {
        dns::serve(Rc::clone(&member), socket)?;
    }
    listeners
        .guard
        .map_or(Ok(()), |guard| relay::serve(member, guard))
}

/// Its listener closes with its rule.
fn open_port(gate: &Rc<Gate>, port: Published) -> io::Result<()> {
    let (gate, mut rules) = (Rc::clone(gate), gate.rules.clone());
    let accepting = accept(port.listener, move |socket| {
        publish::enter(&gate, socket, port.ports)
    })?;
    spawn_local(async move {
        let _ = rules
            .wait_for(|policy| !policy.published().contains(&port.ports))
            .await;
        accepting.abort();
    });
    Ok(())
}

fn refresh_secrets(member: Rc<Member>, channel: Channel) -> io::Result<()> {
    let ready = relay::readiness(&channel)?;
    spawn_local(async move {
        let receive = || channel.receive::<()>();
        while let Ok(Some(((), files))) = ready.async_io(Interest::READABLE, receive).await {
            for file in files.into_iter().map(File::from) {
                if let Err(error) = member.secrets.import(file) {
                    tracing::error!("the proxy cannot read a refreshed secret: {error}");
                }
            }
        }
    });
    Ok(())
}

fn accept(
    listener: std::net::TcpListener,
    each: impl Fn(TcpStream) + 'static,
) -> io::Result<tokio::task::JoinHandle<()>> {
    listener.set_nonblocking(true)?;
    // Accepted sockets inherit it. The sender has already chosen what to put into one packet.
    sockopt::set_tcp_nodelay(&listener, true)?;
    let listener = TcpListener::from_std(listener)?;
    Ok(spawn_local(async move {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => each(socket),
                Err(error) => {
                    tracing::debug!("accepting a connection: {error}");
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }))
}

/// Serves a client that knows that it talks to a proxy.
pub async fn greet(client: Rc<Client>, socket: TcpStream) {
    let mut first = [0];
    if !matches!(timeout(IDLE, socket.peek(&mut first)).await, Ok(Ok(1))) {
        return;
    }
    match first {
        [socks::VERSION] => Box::pin(socks::serve(client, socket.into())).await,
        _ => http::serve_proxy(client, socket.into()).await,
    }
}
