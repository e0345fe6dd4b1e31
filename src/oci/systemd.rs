//! Being a systemd service: the sockets that activated it, and saying when it is ready.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use srt_guard::sockets::NOTIFY_SOCKET;

use super::bundle::Bundle;
use super::state::Container;

const FOLDER: &str = "notify";

fn manager() -> Option<String> {
    std::env::var("NOTIFY_SOCKET")
        .ok()
        .filter(|path| !path.is_empty())
}

/// Tells the container of the sockets that were passed to this process, and gives their number.
pub fn pass_sockets(bundle: &mut Bundle) -> u16 {
    let variable = |name| std::env::var(name).ok();
    let count = variable("LISTEN_FDS")
        .filter(|_| variable("LISTEN_PID") == Some(std::process::id().to_string()));
    let count = count.and_then(|count| count.parse().ok()).unwrap_or(0);
    if count > 0 {
        let names = variable("LISTEN_FDNAMES").map(|names| format!("LISTEN_FDNAMES={names}"));
        bundle.process.env_mut().get_or_insert_default().extend(
            [format!("LISTEN_FDS={count}"), "LISTEN_PID=1".to_owned()]
                .into_iter()
                .chain(names),
        );
    }
    count
}

/// Shows the container the folder in which `start` will listen for it.
pub fn offer_notices(bundle: &mut Bundle, container: &Container) -> Result<()> {
    if manager().is_none() || bundle.is_host() {
        return Ok(());
    }
    let folder = container
        .folder
        .root()
        .join(&container.record.id)
        .join(FOLDER);
    std::fs::create_dir(&folder)?;
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
    let mount =
        config_translator::oci::mount("bind", folder, "/run/notify", "bind nosuid noexec nodev ro");
    bundle.spec.mounts_mut().get_or_insert_default().push(mount);
    bundle
        .process
        .env_mut()
        .get_or_insert_default()
        .push(format!("NOTIFY_SOCKET={NOTIFY_SOCKET}"));
    Ok(())
}

/// The socket on which a container says that it is ready.
pub struct Readiness(UnixDatagram, String);

impl Readiness {
    /// Comes before the container starts.
    pub fn listen(container: &Container) -> Result<Option<Self>> {
        let path: PathBuf = container.folder.entry(FOLDER).join("notify.sock");
        let Some(manager) = manager().filter(|_| container.folder.entry(FOLDER).is_dir()) else {
            return Ok(None);
        };
        let socket = UnixDatagram::bind(&path).context("NOTIFY_SOCKET")?;
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o777))?;
        socket.set_read_timeout(Some(Duration::from_millis(100)))?;
        Ok(Some(Self(socket, manager)))
    }

    /// Waits for that word, or for `is_alive` to fail, and names `main` to systemd as the service's process.
    pub fn pass_on(self, main: i32, is_alive: impl Fn() -> bool) -> Result<()> {
        use std::os::linux::net::SocketAddrExt;
        use std::os::unix::net::SocketAddr;
        let mut bytes = [0; 4096];
        loop {
            match self.0.recv(&mut bytes) {
                Ok(count)
                    if bytes[..count]
                        .split(|byte| *byte == b'\n')
                        .any(|line| line == b"READY=1") =>
                {
                    break;
                }
                Err(_) if !is_alive() => return Ok(()),
                _ => {}
            }
        }
        let address = self.1.strip_prefix('@').map_or_else(
            || SocketAddr::from_pathname(&self.1),
            SocketAddr::from_abstract_name,
        )?;
        let sent = UnixDatagram::unbound()?
            .send_to_addr(format!("MAINPID={main}\nREADY=1\n").as_bytes(), &address);
        sent.map(drop).context("NOTIFY_SOCKET")
    }
}
