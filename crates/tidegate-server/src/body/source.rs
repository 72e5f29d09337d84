//! Where the bytes of a proxied body come from.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

/// How much more of an upload that is no longer wanted is read and dropped, and for how long.
const DRAIN_BYTES: usize = 4 << 20;
const DRAIN_TIME: Duration = Duration::from_secs(2);

/// A body that arrives from a client or from the site, or an error page in place of the site's.
pub(crate) struct Source {
    incoming: Option<Incoming>,
    page: Bytes,
    on_drop: OnDrop,
}

/// What becomes of the rest of a body that is dropped before its end.
#[derive(Clone, Copy, PartialEq)]
enum OnDrop {
    Close,
    /// Many clients lose the response if the connection closes while they are still sending.
    Drain,
    /// The client waits for `100 Continue`, and reading would send that.
    DrainIfStarted,
}

impl Source {
    /// A client's upload. `expects_continue` says that the client may be waiting for leave to send it.
    pub(crate) fn upload(incoming: Incoming, expects_continue: bool) -> Self {
        let on_drop = if expects_continue { OnDrop::DrainIfStarted } else { OnDrop::Drain };
        Self { incoming: Some(incoming), page: Bytes::new(), on_drop }
    }

    /// The body of the site's response.
    pub(crate) fn download(incoming: Incoming) -> Self {
        Self { incoming: Some(incoming), page: Bytes::new(), on_drop: OnDrop::Close }
    }

    /// An error page of the gate's.
    pub(crate) fn page(page: Bytes) -> Self {
        Self { incoming: None, page, on_drop: OnDrop::Close }
    }
}

impl Body for Source {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let this = self.get_mut();
        let Some(incoming) = &mut this.incoming else {
            let page = std::mem::take(&mut this.page);
            return Poll::Ready((!page.is_empty()).then(|| Ok(Frame::data(page))));
        };
        if this.on_drop == OnDrop::DrainIfStarted {
            this.on_drop = OnDrop::Drain;
        }
        let frame = ready!(Pin::new(incoming).poll_frame(context));
        if !matches!(frame, Some(Ok(_))) {
            this.on_drop = OnDrop::Close;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.as_ref().map_or(self.page.is_empty(), Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming
            .as_ref()
            .map_or_else(|| SizeHint::with_exact(self.page.len() as u64), Incoming::size_hint)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if self.on_drop == OnDrop::Drain
            && let Some(incoming) = self.incoming.take_if(|incoming| !incoming.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let mut rest = Limited::new(incoming, DRAIN_BYTES);
            runtime.spawn(timeout(DRAIN_TIME, async move {
                while let Some(Ok(_)) = rest.frame().await {}
            }));
        }
    }
}
