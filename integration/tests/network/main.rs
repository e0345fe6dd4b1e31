//! The network as a workload sees it, against mock hosts.
#![cfg(target_os = "linux")]

mod asking;
mod clients;
mod credentials;
mod decisions;
mod http;
mod limits;
mod live;
mod loopback;
mod parents;
mod presets;
mod project;
mod refresh;
mod requests;
mod rig;
mod tls;
mod tunnels;
