//! The agent on each node of a cluster. `docs/kubernetes.md` says what it does for an operator.

mod crds;
mod install;
mod metrics;
mod node;
mod pods;
mod policies;
mod refusals;

use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use kube::Client;

/// The API group of the policies, and the prefix of the labels.
const GROUP: &str = "srt.io";

#[derive(Parser)]
#[command(version, about)]
enum Verb {
    /// Put the runtime on the node and register it. It needs the node's pid namespace and every right
    Install(install::Options),
    /// Label the node, keep its Pods' policies, and report their refusals
    Run {
        #[arg(long, env = "NODE_NAME")]
        node: String,
        /// Where Prometheus' metrics are served
        #[arg(long, default_value = "[::]:9464")]
        metrics: std::net::SocketAddr,
        /// Only take the label off, and wait to be ended
        #[arg(long, env = "SRT_RETIRED")]
        retired: bool,
    },
    /// Have each agent of a DaemonSet uninstall the runtime, and wait until all have
    Retire { daemon_set: String },
    /// Print the custom resource definitions
    Crds,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Verb::parse() {
        Verb::Install(options) if !options.retired => install::install(&options),
        Verb::Install(options) => install::uninstall(&options),
        Verb::Crds => Ok(std::io::Write::write_all(
            &mut std::io::stdout(),
            crds::text().as_bytes(),
        )?),
        Verb::Retire { daemon_set } => {
            node::retire(Client::try_default().await?, &daemon_set).await
        }
        Verb::Run {
            node,
            metrics,
            retired,
        } => {
            // A container's first process has no default action for it.
            let mut ending =
                tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
            tokio::select! {
                _ = ending.recv() => Ok(()),
                ended = run(&node, metrics, retired) => ended,
            }
        }
    }
}

async fn run(node: &str, address: std::net::SocketAddr, is_retired: bool) -> Result<()> {
    let (client, counts) = (
        Client::try_default().await?,
        Arc::new(metrics::Metrics::default()),
    );
    if is_retired {
        node::label(&client, node, false).await?;
        return metrics::serve(address, &counts).await;
    }
    let (socket, notices) = (
        refusals::listen()?,
        refusals::Notices::start(client.clone(), node),
    );
    node::label(&client, node, install::has_passed()).await?;
    tokio::select! {
        ended = pods::keep(client, node, &counts, &notices) => ended,
        ended = refusals::report(&socket, &counts, &notices) => ended,
        ended = metrics::serve(address, &counts) => ended,
    }
}
