//! Telling the guard where each later command's run begins and ends, for the undo record.

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use srt_sys::channel::Channel;
use srt_sys::link::Link;

use super::notices::ToInit;
use crate::control::Runs;

pub struct GuardedRuns(pub Arc<Channel>);

impl GuardedRuns {
    fn tell(&self, notice: &ToInit) -> Result<Link> {
        let (outcome, theirs) = Link::pair()?;
        self.0
            .send(notice, &[theirs.as_fd()])
            .context("the sandbox has ended")?;
        Ok(outcome)
    }
}

impl Runs for GuardedRuns {
    fn begin(&self, command: u32, line: &str) -> Result<Option<u64>> {
        Ok(self
            .tell(&ToInit::Begin(command, format!("{line:.1000}")))?
            .receive()?
            .0)
    }

    fn end(&self, command: u32, status: u8) {
        let _ = self
            .tell(&ToInit::End(command, status))
            .and_then(|noted| noted.receive::<()>());
    }
}
