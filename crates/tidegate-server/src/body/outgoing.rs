//! The body of a request that the gate sends, which is either buffered or streamed with a timeout.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tidegate::tower;
use tokio::time::{Instant, Sleep, sleep};

use super::error::BodyError;
use super::upload::Upload;

/// The body of a request to the site, or to any other server.
pub(crate) enum OutgoingBody {
    Whole(Bytes),
    Stream(Box<Stream>),
}

/// A client's body that is passed on as it arrives.
pub(crate) struct Stream {
    source: tower::Body<Upload>,
    /// How long to wait for each frame from the client.
    stall_timeout: Duration,
    stall_timer: Option<Pin<Box<Sleep>>>,
    progress: Progress,
}

/// When a stream last returned a frame, or `None` while it waits for its client.
#[derive(Clone)]
pub(crate) struct Progress(Arc<Mutex<Option<Instant>>>);

impl OutgoingBody {
    /// Streams `source`, and fails if a frame takes longer than `stall_timeout`.
    pub(crate) fn stream(source: tower::Body<Upload>, stall_timeout: Duration) -> Self {
        if source.is_end_stream() {
            return Self::Whole(Bytes::new());
        }
        let progress = Progress(Arc::new(Mutex::new(Some(Instant::now()))));
        Self::Stream(Box::new(Stream { source, stall_timeout, stall_timer: None, progress }))
    }

    /// Returns a handle that reports a stream's progress, or `None` if the body is not a stream.
    pub(crate) fn progress(&self) -> Option<Progress> {
        match self {
            Self::Whole(_) => None,
            Self::Stream(stream) => Some(stream.progress.clone()),
        }
    }
}

impl Progress {
    /// Returns when the last frame was read, or the current time while waiting for the client.
    pub(crate) fn latest(&self) -> Instant {
        self.0.lock().unwrap_or_else(Instant::now)
    }
}

impl Stream {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = Pin::new(&mut self.source).poll_frame(context);
        *self.progress.0.lock() = polled.is_ready().then(Instant::now);
        if let Poll::Ready(frame) = polled {
            self.stall_timer = None;
            return Poll::Ready(
                frame.map(|frame| frame.map_err(|error| BodyError::Broken(error.into()))),
            );
        }
        let timer = self.stall_timer.get_or_insert_with(|| Box::pin(sleep(self.stall_timeout)));
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Some(Err(BodyError::Stalled)))
    }
}

impl Body for OutgoingBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Stream(stream) => stream.poll(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stream(stream) => stream.source.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(stream) => stream.source.size_hint(),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The client is no longer being waited for.
        self.progress.0.lock().get_or_insert_with(Instant::now);
    }
}
