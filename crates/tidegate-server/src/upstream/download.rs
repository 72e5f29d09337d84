//! The body of a server's response.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::Instant;

use super::connection::{Connection, TimedOut};
use super::pool::Pool;
use crate::body::{BodyError, Progress};
use crate::socket::Upgraded;

/// The body of a server's response, or a page of the gate's in its place.
pub(crate) struct Download(Source);

enum Source {
    Whole(Bytes),
    Server(Box<Transfer>),
}

/// A response that is still using its connection.
pub(super) struct Transfer {
    pub incoming: Incoming,
    pub connection: Box<Connection>,
    pub pool: Arc<Pool>,
    /// The progress of the request's body, which may outlast the response.
    pub upload: Option<Progress>,
    /// Whether the server has answered with an error, and so wants no more of the request.
    pub is_error: bool,
    /// How long the server may stall.
    pub timeout: Duration,
    /// Whether the body may pause for longer than that.
    pub may_pause: bool,
    /// When the wait for the next frame began.
    pub waiting_since: Option<Instant>,
}

impl Download {
    pub(crate) fn whole(body: Bytes) -> Self {
        Self(Source::Whole(body))
    }

    /// Returns the body of a response. One that has none gives its connection back at once.
    pub(super) fn new(transfer: Transfer, has_switched_protocols: bool) -> Self {
        if transfer.incoming.is_end_stream() && !has_switched_protocols {
            transfer.finish();
            return Self::whole(Bytes::new());
        }
        Self(Source::Server(Box::new(transfer)))
    }

    /// Lets the body pause for any time, as a stream of events may.
    pub(crate) fn allow_pauses(&mut self) {
        if let Source::Server(transfer) = &mut self.0 {
            transfer.may_pause = true;
        }
    }

    /// Takes the connection of a `101 Switching Protocols` response.
    pub(crate) fn take_upgraded(&mut self) -> Option<Upgraded> {
        self.take_transfer()?.connection.into_upgraded()
    }

    fn take_transfer(&mut self) -> Option<Box<Transfer>> {
        match std::mem::replace(&mut self.0, Source::Whole(Bytes::new())) {
            Source::Server(transfer) => Some(transfer),
            Source::Whole(_) => None,
        }
    }
}

impl Transfer {
    fn poll_frame(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self { incoming, connection, upload, timeout, may_pause, waiting_since, .. } = self;
        let poll_frame = |context: &mut Context<'_>| Pin::new(&mut *incoming).poll_frame(context);
        let since = *waiting_since.get_or_insert_with(Instant::now);
        let deadline = (!*may_pause).then_some(|| deadline(since, upload.as_ref(), *timeout));
        match ready!(connection.poll_until(context, poll_frame, deadline)) {
            Ok(frame) => {
                *waiting_since = None;
                Poll::Ready(frame).map_err(|error| BodyError::Broken(error.into()))
            }
            Err(TimedOut) => Poll::Ready(Some(Err(BodyError::Stalled))),
        }
    }

    /// Gives the connection back to its pool, once the rest of the request is sent.
    fn finish(self) {
        let Self { mut connection, pool, upload, is_error, timeout, .. } = self;
        if connection.is_ready() {
            return pool.put(connection);
        }
        if connection.has_ended() || (is_error && upload.is_some()) {
            return;
        }
        tokio::spawn(async move {
            let since = Instant::now();
            let deadline = || deadline(since, upload.as_ref(), timeout);
            if poll_fn(|context| connection.poll_ready(context, deadline)).await {
                pool.put(connection);
            }
        });
    }
}

/// Returns when a wait for a server that began at `since` has lasted for `timeout`. The wait begins
/// again whenever the server takes more of the `upload`.
pub(super) fn deadline(since: Instant, upload: Option<&Progress>, timeout: Duration) -> Instant {
    upload.map_or(since, |upload| upload.latest().max(since)) + timeout
}

impl Body for Download {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let transfer = match &mut self.0 {
            Source::Whole(bytes) if bytes.is_empty() => return Poll::Ready(None),
            Source::Whole(bytes) => {
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes)))));
            }
            Source::Server(transfer) => transfer,
        };
        let frame = ready!(transfer.poll_frame(context)).transpose()?;
        let goes_on =
            frame.as_ref().is_some_and(Frame::is_data) && !transfer.incoming.is_end_stream();
        if !goes_on && let Some(transfer) = self.take_transfer() {
            transfer.finish();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.0, Source::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Server(transfer) => transfer.incoming.size_hint(),
        }
    }
}
