//! The one `srt` of a sandbox that outlives its commands.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use srt_protocol::control::{Grant, LINK_VARIABLE, Request};
use srt_sys::inherit::InheritedFds;

use super::link::{Link, lock};
use super::{Access, Error, Sandbox};

#[derive(Clone, Debug, Default)]
pub(super) struct LastingOptions {
    pub name: Option<String>,
    pub idle_timeout: Option<Duration>,
}

pub(super) struct Lasting {
    pub name: String,
    pub link: Arc<Link>,
    process: Mutex<process::Child>,
}

impl Lasting {
    pub fn start(sandbox: &Sandbox, options: &LastingOptions) -> Result<Self, Error> {
        let mut srt = sandbox.srt();
        srt.arg("--workspace").arg(&sandbox.0.workspace);
        srt.args(options.name.iter().map(|name| format!("--name={name}")));
        srt.args(
            options
                .idle_timeout
                .iter()
                .map(|time| format!("--idle-timeout={}ms", time.as_millis())),
        );
        // Ctrl-C at the program's terminal is the program's to deal with.
        srt.stdin(Stdio::null())
            .stdout(Stdio::null())
            .process_group(0);
        let (ours, theirs) = UnixStream::pair()?;
        let mut process = InheritedFds::new(srt).spawn(LINK_VARIABLE, theirs.as_fd())?;
        drop(theirs);
        let started = sandbox
            .create(ours, Default::default())
            .and_then(|link| Ok((link.wait_until_started().map_err(io::Error::other)?, link)));
        let (description, link) =
            started.inspect_err(|_| _ = process.kill().and_then(|()| process.wait()))?;
        Ok(Self {
            name: description.name.unwrap_or_default(),
            link,
            process: Mutex::new(process),
        })
    }

    fn close(&self) -> io::Result<()> {
        self.link.tell(&Request::Close)?;
        lock(&self.process).wait().map(drop)
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl Sandbox {
    /// The name of a [lasting](super::Builder::lasting) sandbox, as `srt --in` takes it.
    pub fn name(&self) -> Option<&str> {
        self.0.lasting.get().map(|lasting| &*lasting.name)
    }

    /// Ends a lasting sandbox and all that runs in it, as dropping its last clone does.
    pub fn close(&self) -> Result<(), Error> {
        Ok(self.0.lasting.get().map_or(Ok(()), Lasting::close)?)
    }

    /// Widens a lasting sandbox, for running commands too. `target` is a path, an entry of
    /// `allowedDomains` or a port.
    pub fn allow(&self, access: Access, target: &str) -> Result<(), Error> {
        self.change(Request::Grant, access, target)
    }

    /// Narrows it. Connections that are now denied close, and open files stay open.
    pub fn revoke(&self, access: Access, target: &str) -> Result<(), Error> {
        self.change(Request::Revoke, access, target)
    }

    fn change(
        &self,
        request: fn(Grant) -> Request,
        access: Access,
        target: &str,
    ) -> Result<(), Error> {
        let lasting = self.0.lasting.get().ok_or_else(|| {
            Error::settings("only a lasting sandbox takes grants; build it with Builder::lasting")
        })?;
        let target = match access {
            Access::Read | Access::Write => {
                self.0.workspace.join(target).to_string_lossy().into_owned()
            }
            Access::Connect | Access::Publish | Access::Request => target.to_owned(),
        };
        lasting
            .link
            .request(&request(Grant { access, target }))?
            .wait()?;
        if lasting.link.is_closed() {
            Err(io::Error::other("the sandbox has ended").into())
        } else {
            Ok(())
        }
    }
}
