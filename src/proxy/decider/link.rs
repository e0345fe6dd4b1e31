//! The stream to the decider, and the requests that wait for its verdict.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::StatusCode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::frames::{MAX_FRAME, Question, ToDecider, Verdict};
use crate::failure::Failure;

const PATIENCE: Duration = Duration::from_secs(5);
/// How far below the newest id a late verdict is still told from a stray one.
const REMEMBERED: u64 = 4096;
/// Frames that the decider has not read. Past it, requests are refused until it catches up.
const MAX_QUEUED: usize = 128 << 20;

pub fn unavailable() -> Failure {
    Failure::denied(
        StatusCode::SERVICE_UNAVAILABLE,
        "decider_unavailable",
        "The decider gave no verdict",
    )
}

pub struct Decider {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    queued: Cell<usize>,
    newest: Cell<u64>,
    waiting: RefCell<HashMap<u64, (Stage, mpsc::UnboundedSender<Verdict>)>>,
    /// Requests that timed out, or whose client left.
    abandoned: RefCell<BTreeSet<u64>>,
    is_closed: Cell<bool>,
}

#[derive(Clone, Copy)]
enum Stage {
    Asked,
    ReadingBody,
    ShownBody,
}

/// One request's turn with the decider.
pub struct Exchange<'a> {
    decider: &'a Decider,
    id: u64,
    verdicts: mpsc::UnboundedReceiver<Verdict>,
}

pub(super) async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let length = from.read_u32().await.context("its stream has ended")?;
    ensure!(length <= MAX_FRAME, "a frame has more than 1 MiB");
    let mut frame = vec![0; length as usize];
    from.read_exact(&mut frame)
        .await
        .context("its stream has ended")?;
    Ok(frame)
}

pub(super) fn encode(message: &ToDecider<'_>) -> Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = u32::try_from(frame.len() - 4)?;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

impl Decider {
    /// Also gives the frames to send, for [`Self::converse`].
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Vec<u8>>) {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let decider = Self {
            outbox,
            queued: Cell::new(0),
            newest: Cell::new(0),
            waiting: RefCell::default(),
            abandoned: RefCell::default(),
            is_closed: Cell::new(false),
        };
        (decider, outgoing)
    }

    /// Carries frames until the decider ends or breaks the protocol.
    pub(super) async fn converse(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        mut outgoing: mpsc::UnboundedReceiver<Vec<u8>>,
    ) -> Result<()> {
        let writing = async {
            while let Some(frame) = outgoing.recv().await {
                to.write_all(&frame).await.context("writing to it")?;
                self.queued.update(|bytes| bytes - frame.len());
            }
            Ok(())
        };
        let reading = async {
            loop {
                let (id, verdict) = Verdict::read(&read_frame(&mut from).await?)?;
                self.deliver(id, verdict)?;
            }
        };
        tokio::select! { outcome = writing => outcome, outcome = reading => outcome }
    }

    /// Refuses every waiting and later request.
    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.waiting.borrow_mut().clear();
    }

    pub(crate) fn ask(&self, question: Question<'_>) -> Result<Exchange<'_>, Failure> {
        let id = self.newest.get() + 1;
        self.send(&ToDecider::Req { id, question })?;
        self.newest.set(id);
        let (sender, verdicts) = mpsc::unbounded_channel();
        self.waiting.borrow_mut().insert(id, (Stage::Asked, sender));
        Ok(Exchange {
            decider: self,
            id,
            verdicts,
        })
    }

    fn send(&self, message: &ToDecider<'_>) -> Result<(), Failure> {
        let frame = encode(message).map_err(Failure::bad_request)?;
        let queued = self.queued.get() + frame.len();
        if self.is_closed.get() || queued > MAX_QUEUED {
            return Err(unavailable());
        }
        self.queued.set(queued);
        self.outbox.send(frame).map_err(|_| unavailable())
    }

    fn deliver(&self, id: u64, verdict: Verdict) -> Result<()> {
        let mut waiting = self.waiting.borrow_mut();
        let Some((stage, sender)) = waiting.remove(&id) else {
            let is_late = id.saturating_add(REMEMBERED) < self.newest.get()
                || self.abandoned.borrow().contains(&id);
            ensure!(is_late, "nothing waits for a verdict on {id}");
            return Ok(());
        };
        match (stage, &verdict) {
            (Stage::Asked, Verdict::NeedBody(_)) => {
                drop(waiting.insert(id, (Stage::ReadingBody, sender.clone())))
            }
            (_, Verdict::NeedBody(_)) => bail!("it asked twice for the body of {id}"),
            (Stage::ReadingBody, Verdict::Allow(_)) => {
                bail!("it allowed {id} before the body that it asked for")
            }
            _ => {}
        }
        let _ = sender.send(verdict);
        Ok(())
    }
}

impl Exchange<'_> {
    pub(crate) async fn verdict(&mut self) -> Result<Verdict, Failure> {
        let verdict = timeout(PATIENCE, self.interruption()).await;
        verdict.unwrap_or_else(|_| Err(unavailable()))
    }

    /// The denial that may come while the body is being read.
    pub(crate) async fn interruption(&mut self) -> Result<Verdict, Failure> {
        let verdict = self.verdicts.recv().await;
        verdict
            .filter(|_| !self.decider.is_closed.get())
            .ok_or_else(unavailable)
    }

    pub(crate) fn show(&self, body: &[u8], is_whole: bool) -> Result<(), Failure> {
        let mut waiting = self.decider.waiting.borrow_mut();
        let Some((stage, _)) = waiting.get_mut(&self.id) else {
            return Ok(());
        };
        *stage = Stage::ShownBody;
        self.decider.send(&ToDecider::Body {
            id: self.id,
            data: BASE64_STANDARD.encode(body),
            cut: !is_whole,
        })
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if self.decider.waiting.borrow_mut().remove(&self.id).is_some() {
            let mut abandoned = self.decider.abandoned.borrow_mut();
            abandoned.insert(self.id);
            *abandoned = abandoned.split_off(&self.decider.newest.get().saturating_sub(REMEMBERED));
        }
    }
}
