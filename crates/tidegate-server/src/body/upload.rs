//! The body of a client's request, as it arrives.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::capacity::Exchange;

/// How much more of a body that is no longer wanted is read and dropped, and for how long, so that
/// its connection can serve the next request.
const DRAIN_BYTES: usize = 4 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(2);
/// How many pieces of a body can be between the client and the site at once.
const UPLOAD_PIECES_IN_TRANSIT: usize = 3;

/// The body of a client's request. It records whether the client keeps the gate waiting.
pub(crate) struct Upload {
    pub exchange: Arc<Exchange>,
    /// It is `None` once the body has ended.
    incoming: Option<Incoming>,
    on_drop: OnDrop,
    is_waiting: bool,
    largest_piece: usize,
}

/// What becomes of the rest of a body that is dropped before its end.
#[derive(Clone, Copy, PartialEq)]
enum OnDrop {
    Abandon,
    Drain,
    /// The client waits for `100 Continue`, and reading would send that.
    DrainIfStarted,
}

impl Upload {
    /// Wraps the body of a `request` that has begun its `exchange`.
    pub(crate) fn wrap(request: Request<Incoming>, exchange: Arc<Exchange>) -> Request<Self> {
        let (head, incoming) = request.into_parts();
        let upload = Self::new(incoming, &head.headers, exchange);
        Request::from_parts(head, upload)
    }

    fn new(incoming: Incoming, headers: &HeaderMap, exchange: Arc<Exchange>) -> Self {
        let incoming = (!incoming.is_end_stream()).then_some(incoming);
        let expects_continue = incoming.is_some() && headers.contains_key(EXPECT);
        let on_drop = if expects_continue { OnDrop::DrainIfStarted } else { OnDrop::Drain };
        Self { exchange, incoming, on_drop, is_waiting: false, largest_piece: 0 }
    }

    fn note_piece(&mut self, bytes: usize) {
        // A body that came whole with its head is in the connection's own buffer.
        if self.incoming.is_some() && bytes > self.largest_piece {
            self.exchange.count_memory((bytes - self.largest_piece) * UPLOAD_PIECES_IN_TRANSIT);
            self.largest_piece = bytes;
        }
        if std::mem::take(&mut self.is_waiting) {
            self.exchange.note_upload(bytes, false);
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let this = self.get_mut();
        let Some(incoming) = &mut this.incoming else { return Poll::Ready(None) };
        if this.on_drop == OnDrop::DrainIfStarted {
            this.on_drop = OnDrop::Drain;
        }
        let Poll::Ready(frame) = Pin::new(&mut *incoming).poll_frame(context) else {
            if !std::mem::replace(&mut this.is_waiting, true) {
                this.exchange.note_upload(0, true);
            }
            return Poll::Pending;
        };
        let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
        if matches!(frame, Some(Err(_))) {
            this.on_drop = OnDrop::Abandon;
        } else if data.is_none() || incoming.is_end_stream() {
            this.incoming = None;
        }
        this.note_piece(data.map_or(0, Bytes::len));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.as_ref().map_or_else(|| SizeHint::with_exact(0), Incoming::size_hint)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let Some(incoming) = self.incoming.take() else { return };
        self.note_piece(0);
        let runtime = Handle::try_current().ok().filter(|_| self.on_drop == OnDrop::Drain);
        let Some(runtime) = runtime else { return self.exchange.occupant.note_unread_input() };
        let rest = Self {
            exchange: self.exchange.clone(),
            incoming: Some(incoming),
            on_drop: OnDrop::Abandon,
            is_waiting: false,
            largest_piece: self.largest_piece,
        };
        let mut rest = Limited::new(rest, DRAIN_BYTES);
        runtime.spawn(timeout(
            DRAIN_TIME,
            async move { while let Some(Ok(_)) = rest.frame().await {} },
        ));
    }
}
