//! The socket at which the `srt` of a wrapped command line finds the sandbox that made it.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use srt_protocol::control::Registry;

use super::{Sandbox, Shared};

pub(super) struct Owner {
    pub path: PathBuf,
    registry: Registry,
    name: String,
}

impl Owner {
    pub fn listen(sandbox: &Sandbox) -> io::Result<Self> {
        let registry =
            Registry::new(&srt_workspace::sources::state_root().map_err(io::Error::other)?);
        let name = format!(".owner-{}", srt_sys::random::random_hex()?);
        let (claim, shared): (_, Weak<Shared>) = (
            registry.claim(&name).map_err(io::Error::other)?,
            Arc::downgrade(&sandbox.0),
        );
        let accept = move || {
            for socket in claim.listener.incoming().flatten() {
                let Some(shared) = shared.upgrade() else {
                    return;
                };
                #[cfg(target_os = "linux")]
                if srt_sys::mark::is_workload(&socket) {
                    continue;
                }
                // An `srt` that is sent nothing runs nothing.
                let _ = Sandbox(shared).create(socket, Default::default());
            }
        };
        std::thread::Builder::new()
            .name("srt-owner".into())
            .spawn(accept)?;
        Ok(Self {
            path: registry.folder().join(&name),
            registry,
            name,
        })
    }
}

impl Drop for Owner {
    /// Wakes the thread, which finds the sandbox gone.
    fn drop(&mut self) {
        let _ = self.registry.dial(&self.name);
        let _ = std::fs::remove_file(&self.path);
    }
}
