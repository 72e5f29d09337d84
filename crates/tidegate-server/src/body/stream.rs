//! The body type of the gate's messages, which is either buffered or streamed with a timeout.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tidegate::tower;
use tokio::time::{Instant, Sleep, sleep};

use super::source::Source;
use crate::http_error::HttpError;

/// A request or response body.
pub(crate) enum Body {
    Whole(Bytes),
    Stream(Stream),
    Other(UnsyncBoxBody<Bytes, BodyError>),
}

/// A body that is passed on as it arrives.
pub(crate) struct Stream {
    source: tower::Body<Source>,
    /// How long to wait for each frame from the source.
    stall_timeout: Option<Duration>,
    stall_timer: Option<Pin<Box<Sleep>>>,
    progress: Option<Progress>,
}

/// When a stream last returned a frame, or `None` while it waits for its source.
#[derive(Clone)]
pub(crate) struct Progress(Arc<Mutex<Option<Instant>>>);

/// Why a body could not be read to its end. The sender must send it again.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error("body did not arrive in time")]
    Stalled,
    #[error("body is broken: {0}")]
    Broken(Box<dyn std::error::Error + Send + Sync>),
}

impl Body {
    pub(crate) fn empty() -> Self {
        Self::Whole(Bytes::new())
    }

    /// Streams `source`, and fails if a frame takes longer than `stall_timeout`.
    pub(crate) fn stream(source: tower::Body<Source>, stall_timeout: Option<Duration>) -> Self {
        if hyper::body::Body::is_end_stream(&source) {
            return Self::empty();
        }
        Self::Stream(Stream { source, stall_timeout, stall_timer: None, progress: None })
    }

    /// Returns a handle that reports a stream's progress, or `None` if the body is not a stream.
    pub(crate) fn track_progress(&mut self) -> Option<Progress> {
        let Self::Stream(stream) = self else { return None };
        Some(
            stream
                .progress
                .get_or_insert_with(|| Progress(Arc::new(Mutex::new(Some(Instant::now())))))
                .clone(),
        )
    }
}

impl Progress {
    /// Returns when the last frame was read, or the current time while waiting for the source.
    pub(crate) fn latest(&self) -> Instant {
        self.0.lock().unwrap_or_else(Instant::now)
    }
}

impl BodyError {
    /// Returns the error for a client whose request body failed in this way.
    pub(crate) fn to_http_error(&self) -> HttpError {
        let status = if matches!(self, Self::Stalled) {
            StatusCode::REQUEST_TIMEOUT
        } else {
            StatusCode::BAD_REQUEST
        };
        HttpError::new(status, format!("the request {self}"))
    }
}

impl Stream {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = hyper::body::Body::poll_frame(Pin::new(&mut self.source), context);
        if let Some(progress) = &self.progress {
            *progress.0.lock() = polled.is_ready().then(Instant::now);
        }
        if let Poll::Ready(frame) = polled {
            self.stall_timer = None;
            return Poll::Ready(
                frame.map(|frame| frame.map_err(|error| BodyError::Broken(error.into()))),
            );
        }
        let Some(stall_timeout) = self.stall_timeout else { return Poll::Pending };
        ready!(
            self.stall_timer
                .get_or_insert_with(|| Box::pin(sleep(stall_timeout)))
                .as_mut()
                .poll(context)
        );
        Poll::Ready(Some(Err(BodyError::Stalled)))
    }
}

impl hyper::body::Body for Body {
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
            Self::Other(body) => Pin::new(body).poll_frame(context),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Stream(stream) => stream.source.is_end_stream(),
            Self::Other(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Stream(stream) => stream.source.size_hint(),
            Self::Other(body) => body.size_hint(),
        }
    }
}
