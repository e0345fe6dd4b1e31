//! The calls that wait, as futures for any executor. Each waits on a thread of its own.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use futures_channel::oneshot;

use super::link::Link;
use super::{Builder, Child, Command, Error, Output, Sandbox, Settings};

async fn on_thread<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E> {
    let (sender, outcome) = oneshot::channel();
    std::thread::Builder::new()
        .name("srt-wait".into())
        .spawn(move || drop(sender.send(work())))?;
    outcome.await.map_err(io::Error::other)?
}

/// Ends a command whose future is dropped before it is done.
struct Cancel(Arc<Link>, bool);

impl Drop for Cancel {
    fn drop(&mut self) {
        let _ = self.0.tell(&super::child::ending(self.1));
    }
}

impl Child {
    /// [`Self::wait_with_output`]. Dropping the future ends the command.
    pub async fn wait_with_output_async(self) -> io::Result<Output> {
        let _cancel = Cancel(Arc::clone(&self.link), self.is_spawned);
        on_thread(|| self.wait_with_output()).await
    }
}

impl Command {
    /// [`Self::output`]. Dropping the future ends the command.
    pub async fn output_async(&mut self) -> io::Result<Output> {
        self.start([Stdio::null(), Stdio::piped(), Stdio::piped()])?
            .wait_with_output_async()
            .await
    }

    /// [`Self::status`]. Dropping the future ends the command.
    pub async fn status_async(&mut self) -> io::Result<ExitStatus> {
        Ok(self.spawn()?.wait_with_output_async().await?.status)
    }
}

impl Builder {
    /// [`Self::build`].
    pub async fn build_async(self) -> Result<Sandbox, Error> {
        on_thread(|| self.build()).await
    }
}

impl Sandbox {
    /// [`Self::update_network`].
    pub async fn update_network_async(&self, settings: Settings) -> Result<(), Error> {
        let sandbox = self.clone();
        on_thread(move || sandbox.update_network(settings)).await
    }

    /// [`Self::close`].
    pub async fn close_async(&self) -> Result<(), Error> {
        let sandbox = self.clone();
        on_thread(move || sandbox.close()).await
    }
}
