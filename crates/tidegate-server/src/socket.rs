//! What the sockets to clients and to the site have in common.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite};

/// When the kernel starts to probe a silent connection, such as a WebSocket whose peer is gone.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(60);
/// The largest size of a message's first line and its headers together.
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;
/// Up to this size, copying the pieces of a message together is quicker than a vectored write.
const SMALL_WRITE: usize = 4 << 10;

/// Any connection that carries bytes both ways.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

/// A connection that has switched from HTTP to another protocol.
pub(crate) struct Upgraded {
    pub stream: Box<dyn Duplex>,
    /// What had arrived in the new protocol before the switch.
    pub received: Bytes,
}

/// Lets the other tasks that are ready run first. Under load, requests are then read in one batch and
/// written in the next, which keeps the processor's caches warm and wakes each peer less often.
/// Tokio's `yield_now` would also poll the sockets, which costs a system call.
pub(crate) async fn let_others_read_first() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Writes `pieces` to `socket` with one system call.
pub(crate) fn poll_write_pieces(
    socket: Pin<&mut (impl AsyncWrite + ?Sized)>,
    context: &mut Context<'_>,
    pieces: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    if let [only] = pieces {
        return socket.poll_write(context, only);
    }
    if total_length(pieces) > SMALL_WRITE {
        return socket.poll_write_vectored(context, pieces);
    }
    let mut joined = SmallVec::<u8, SMALL_WRITE>::new();
    for piece in pieces {
        joined.extend_from_slice_copy(piece);
    }
    socket.poll_write(context, &joined)
}

pub(crate) fn total_length(pieces: &[IoSlice<'_>]) -> usize {
    pieces.iter().map(|piece| piece.len()).sum()
}
