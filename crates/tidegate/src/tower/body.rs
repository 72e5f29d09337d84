//! A body as it passes the layer.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use pin_project_lite::pin_project;

use super::watch::BodyWatch;
use crate::engine::Slots;
use crate::store::Settlement;

pin_project! {
    /// The body of a request or response behind the layer: the original, or bytes that the layer
    /// has read or made. A response's body keeps its request's slots until it ends.
    #[derive(Debug)]
    pub struct Body<B> {
        #[pin]
        stream: Option<B>,
        // Boxed, since most bodies have none, and are moved many times.
        extra: Option<Box<Extra>>,
    }
}

#[derive(Debug, Default)]
struct Extra {
    /// All of a body that is no stream, or a stream's last frame while its slots are freed.
    last: Option<Frame<Bytes>>,
    slots: Option<Slots>,
    freeing: Option<Settlement>,
    watch: Option<BodyWatch>,
}

impl<B> Body<B> {
    /// Takes the request's slots from a response's body. After a `101 Switching Protocols` the body is
    /// empty, so keep them for as long as the upgraded connection should count.
    pub fn take_slots(&mut self) -> Option<Slots> {
        self.extra.as_mut()?.slots.take()
    }

    /// Passes `stream` on as it is.
    #[inline]
    pub(super) fn new(stream: B) -> Self {
        Self { stream: Some(stream), extra: None }
    }

    /// Passes `stream` on. Its last frame waits until `slots` are free, so that a client that
    /// sends one request after another never meets its own.
    #[inline]
    pub(super) fn with_slots(stream: B, slots: Option<Slots>) -> Self {
        Self {
            stream: Some(stream),
            extra: slots.map(|slots| Box::new(Extra { slots: Some(slots), ..Extra::default() })),
        }
    }

    /// Passes a request's `stream` on, with a `watch` for the fields that rules depend on.
    pub(super) fn watched(stream: B, watch: Option<BodyWatch>) -> Self {
        Self {
            stream: Some(stream),
            extra: watch.map(|watch| Box::new(Extra { watch: Some(watch), ..Extra::default() })),
        }
    }

    /// The body's watch, if that has taken a frame from the stream and not passed it on.
    fn paused_watch(&self) -> Option<&BodyWatch> {
        self.extra.as_ref()?.watch.as_ref().filter(|watch| watch.is_paused())
    }
}

impl<B> From<Bytes> for Body<B> {
    fn from(bytes: Bytes) -> Self {
        let last = (!bytes.is_empty()).then(|| Frame::data(bytes));
        Self { stream: None, extra: Some(Box::new(Extra { last, ..Extra::default() })) }
    }
}

impl<B> Default for Body<B> {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<B: http_body::Body<Data = Bytes>> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        let Some(extra) = this.extra else {
            return this
                .stream
                .as_pin_mut()
                .map_or(Poll::Ready(None), |stream| stream.poll_frame(context));
        };
        if let Some(mut stream) = this.stream.as_mut().as_pin_mut() {
            if let Some(watch) = &mut extra.watch {
                return watch.poll_frame(stream, context);
            }
            let frame = ready!(stream.as_mut().poll_frame(context)).transpose()?;
            let goes_on = frame.as_ref().is_some_and(Frame::is_data) && !stream.is_end_stream();
            let Some(mut slots) = extra.slots.take_if(|_| !goes_on) else {
                return Poll::Ready(frame.map(Ok));
            };
            this.stream.set(None);
            (extra.last, extra.freeing) = (frame, slots.start_freeing());
        }
        if let Some(freeing) = &mut extra.freeing {
            ready!(Pin::new(freeing).poll(context));
            extra.freeing = None;
        }
        Poll::Ready(extra.last.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.paused_watch().is_none()
            && self.stream.as_ref().map_or(
                self.extra
                    .as_ref()
                    .is_none_or(|extra| extra.last.is_none() && extra.freeing.is_none()),
                B::is_end_stream,
            )
    }

    fn size_hint(&self) -> SizeHint {
        if let Some(watch) = self.paused_watch() {
            let rest = self.stream.as_ref().and_then(|stream| stream.size_hint().exact());
            let exact =
                rest.zip(watch.waiting_bytes()).map(|(rest, waiting)| rest + waiting as u64);
            return exact.map_or_else(SizeHint::new, SizeHint::with_exact);
        }
        let buffered = || {
            self.extra
                .as_ref()
                .and_then(|extra| extra.last.as_ref()?.data_ref())
                .map_or(0, Bytes::len)
        };
        self.stream.as_ref().map_or_else(|| SizeHint::with_exact(buffered() as u64), B::size_hint)
    }
}
