//! A throw-away machine on which engines and containers can run, beside the mock hosts.

mod bundle;
mod cluster;
mod containerd;
mod image;
mod machine;

pub use bundle::Bundle;
pub use cluster::Cluster;
pub use image::IMAGE;
pub use machine::{Cgroups, Machine, with_machine, with_machine_on};
