//! `srt-runtime` as a container runtime: called directly, and by real engines.
#![cfg(target_os = "linux")]

mod authors;
mod containerd;
mod escapes;
mod faults;
mod fleet;
mod formats;
mod host;
mod kubernetes;
mod lifecycle;
mod like_runc;
mod packages;
mod podman;
mod pods;
mod policy;
mod promises;
mod specs;

use integration::engines::{Machine, with_machine};
use serde_json::json;

/// A machine on which a container with no annotation runs as under runc.
fn unconfined(test: impl FnOnce(&Machine<'_>) + Send) {
    with_machine(&[], |machine| {
        machine.configure(json!({"defaultProfile": "unconfined"}));
        test(machine);
    });
}
