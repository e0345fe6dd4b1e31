//! A request's body, of which the start can be held back and looked at before all of it is sent on.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::timeout;

use crate::failure::Failure;
use crate::limits::{IDLE, Limits, Slot};

pub struct RequestBody {
    held: VecDeque<Frame<Bytes>>,
    rest: Option<Incoming>,
}

/// Bytes that keep their share of the proxy's memory until the last of them is sent.
struct Counted {
    bytes: Vec<u8>,
    _room: Slot,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl From<Incoming> for RequestBody {
    fn from(body: Incoming) -> Self {
        Self {
            held: VecDeque::new(),
            rest: Some(body),
        }
    }
}

impl RequestBody {
    /// Gives the first `most` bytes, and whether they are all. They are still to be sent.
    pub async fn hold(&mut self, most: u32, limits: &Limits) -> Result<(Bytes, bool), Failure> {
        let length = self
            .size_hint()
            .exact()
            .and_then(|length| length.try_into().ok());
        let room = limits.room(length.unwrap_or(most).min(most)).await?;
        let (most, mut bytes, mut trailers) = (most as usize, Vec::new(), None);
        while bytes.len() <= most {
            let frame = timeout(IDLE, self.frame())
                .await
                .map_err(Failure::bad_request)?;
            match frame
                .transpose()
                .map_err(Failure::bad_request)?
                .map(Frame::into_data)
            {
                Some(Ok(data)) => bytes.extend_from_slice(&data),
                Some(Err(frame)) => trailers = Some(frame),
                None => break,
            }
        }
        let bytes = Bytes::from_owner(Counted { bytes, _room: room });
        let data = (!bytes.is_empty()).then(|| Frame::data(bytes.clone()));
        for frame in trailers.into_iter().chain(data) {
            self.held.push_front(frame);
        }
        Ok((bytes.slice(..bytes.len().min(most)), bytes.len() <= most))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(frame) = self.held.pop_front() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let polled = Pin::new(rest).poll_frame(context);
        if let Poll::Ready(None) = polled {
            self.rest = None;
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.rest {
            Some(rest) if self.held.is_empty() => rest.size_hint(),
            // The headers say how it is framed.
            _ => SizeHint::default(),
        }
    }
}
