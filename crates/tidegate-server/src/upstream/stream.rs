//! The bytes to and from a server, which may close its socket at any moment.
//!
//! - A server may answer and close while a request is still being written. The write then fails,
//!   but the answer can still be read, so a failed write is never reported.
//! - A server may close an idle connection just as a request is sent on it. If the way in which it
//!   closed shows that the request was not read, the same bytes go to a new socket.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::time::{Instant, timeout};

use super::connector::{Connector, Socket};
use super::failure::ReconnectError;

/// The largest request that is kept in case it must be sent again.
const MAX_KEPT_BYTES: usize = 16 << 10;
/// A write up to this size travels in one packet on any network, with or without TLS.
const PACKET_BYTES: usize = 1_100;
/// How much longer than two round trips to wait for a reset.
const RESET_MARGIN: Duration = Duration::from_millis(20);

type Reconnecting = Pin<Box<dyn Future<Output = io::Result<Box<dyn Socket>>> + Send>>;

/// The socket under one HTTP connection to a server.
pub(super) struct ServerStream {
    state: State,
    connector: Arc<Connector>,
    /// How long it took to connect, which is at least one round trip.
    connect_time: Duration,
    next_request: NextRequest,
    /// Set from the first write of a request on a reused connection until its answer begins.
    unanswered: Option<Unanswered>,
    /// What has been written of that request.
    written: Vec<u8>,
    has_write_failed: bool,
}

/// Tells a stream that its next write begins a request on a connection that has been idle.
#[derive(Clone, Default)]
pub(super) struct NextRequest(Arc<Mutex<Option<Unanswered>>>);

#[derive(Clone, Copy)]
struct Unanswered {
    /// Whether the request has no body and a method that only reads.
    is_safe: bool,
    writes: usize,
}

enum State {
    Open(Box<dyn Socket>),
    Reconnecting(Reconnecting),
    Closed,
}

impl NextRequest {
    /// `is_safe` says that the request has no body, and a method that only reads.
    pub(super) fn announce(&self, is_safe: bool) {
        *self.0.lock() = Some(Unanswered { is_safe, writes: 0 });
    }
}

impl ServerStream {
    pub(super) async fn open(
        connector: &Arc<Connector>,
        next_request: NextRequest,
    ) -> io::Result<Self> {
        let started = Instant::now();
        Ok(Self {
            state: State::Open(connector.connect().await?),
            connector: connector.clone(),
            connect_time: started.elapsed(),
            next_request,
            unanswered: None,
            written: Vec::new(),
            has_write_failed: false,
        })
    }

    /// Returns the socket itself, for a protocol other than HTTP.
    pub(super) fn into_socket(self) -> Option<Box<dyn Socket>> {
        match self.state {
            State::Open(socket) => Some(socket),
            _ => None,
        }
    }

    /// Returns the socket, once any new one is connected.
    fn poll_socket(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Pin<&mut dyn Socket>>> {
        if let State::Reconnecting(reconnecting) = &mut self.state {
            let socket = ready!(reconnecting.as_mut().poll(context));
            self.state = State::Closed;
            self.state = State::Open(socket?);
            self.has_write_failed = false;
            // Both reading and writing have waited for this.
            context.waker().wake_by_ref();
        }
        match &mut self.state {
            State::Open(socket) => Poll::Ready(Ok(Pin::new(&mut **socket))),
            _ => Poll::Ready(Err(ErrorKind::NotConnected.into())),
        }
    }

    /// Keeps the first `length` bytes of `pieces`, which the socket has taken.
    fn keep_written(&mut self, pieces: &[IoSlice<'_>], length: usize) {
        let Some(request) = &mut self.unanswered else { return };
        let end = self.written.len() + length;
        if end > MAX_KEPT_BYTES {
            self.unanswered = None;
            return;
        }
        request.writes += 1;
        for piece in pieces {
            self.written.extend_from_slice(&piece[..piece.len().min(end - self.written.len())]);
        }
    }

    /// Starts to send `request` to a new socket, unless the server may have read it from the old
    /// one, which has ended with `error`.
    #[cold]
    fn start_resending(&mut self, request: Unanswered, error: io::Error) {
        let State::Open(mut old) = std::mem::replace(&mut self.state, State::Closed) else {
            return;
        };
        let written = std::mem::take(&mut self.written);
        let connector = self.connector.clone();
        let sent = written.len().saturating_sub(old.discard_unsent());
        let was_reset = self.has_write_failed || error.kind() == ErrorKind::ConnectionReset;
        let reset_wait = 2 * self.connect_time + RESET_MARGIN;
        self.state = State::Reconnecting(Box::pin(async move {
            // A socket that is closed with unread data sends a reset. But that may be only the
            // body, and the server may have acted on the head.
            let is_unread = sent == 0
                || (was_reset && request.is_safe)
                || (!was_reset
                    && arrived_after_close(old, request, written.len(), reset_wait).await);
            if !is_unread {
                return Err(error);
            }
            let mut socket = connector
                .connect()
                .await
                .map_err(|error| io::Error::other(ReconnectError(error)))?;
            socket.write_all(&written).await?;
            socket.flush().await?;
            Ok(socket)
        }));
    }
}

/// Returns whether a request of `length` bytes arrived only after the server had closed `socket` in
/// good order. The server's kernel then follows the close with a reset.
async fn arrived_after_close(
    socket: Box<dyn Socket>,
    request: Unanswered,
    length: usize,
    max_wait: Duration,
) -> bool {
    let Some(tcp) = socket.tcp() else { return false };
    // Of a request in several packets, the server may have read the first.
    let is_one_packet = request.writes == 1 && length <= PACKET_BYTES;
    (request.is_safe || is_one_packet)
        && timeout(max_wait, tcp.ready(Interest::ERROR)).await.is_ok()
}

impl AsyncRead for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        let read = ready!(ready!(self.poll_socket(context))?.poll_read(context, buffer));
        let has_ended = buffer.filled().len() == filled;
        let Some(request) = self.unanswered.take().filter(|_| has_ended) else {
            return Poll::Ready(read);
        };
        let closed = || io::Error::new(ErrorKind::UnexpectedEof, "it hung up without an answer");
        self.start_resending(request, read.err().unwrap_or_else(closed));
        self.poll_read(context, buffer)
    }
}

impl AsyncWrite for ServerStream {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        if let Some(request) = this.next_request.0.lock().take() {
            this.unanswered = Some(request);
            this.written.clear();
        }
        let socket = ready!(this.poll_socket(context))?;
        let Ok(length) = ready!(socket.poll_write_vectored(context, pieces)) else {
            // Reading will find the server's answer, or the end of the connection.
            this.has_write_failed = true;
            return Poll::Pending;
        };
        this.keep_written(pieces, length);
        Poll::Ready(Ok(length))
    }

    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if ready!(ready!(self.poll_socket(context))?.poll_flush(context)).is_err() {
            self.has_write_failed = true;
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_socket(context))?.poll_shutdown(context)
    }
}
