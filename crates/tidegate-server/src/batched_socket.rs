//! A TCP socket whose small writes are sent together with those of other sockets.
//!
//! Under load, a thread then handles many requests and makes their system calls afterwards, one
//! after another. That keeps the processor's caches warm, and wakes each peer less often.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::task::AbortHandle;

use crate::socket::total_length;

/// The largest message that waits for a batch. The end of a longer one may find the kernel's buffer
/// full, and its writer must know that.
const MAX_BATCHED_BYTES: usize = 4 << 10;
/// A socket keeps a buffer up to this size for its next write.
const KEPT_BUFFER_BYTES: usize = 1 << 10;
/// A batch that waits longer than this shows that the thread has a long line of tasks. Each write
/// would wait for the whole line, so the thread then sends at once for a while.
const MAX_BATCH_WAIT: Duration = Duration::from_millis(20);
const BATCHING_PAUSE: Duration = Duration::from_secs(1);

/// A TCP socket whose small writes are sent once the other tasks that are ready have run.
pub(crate) struct BatchedSocket {
    reader: OwnedReadHalf,
    output: SharedOutput,
    /// How many bytes have been written since the peer last sent any.
    message_length: usize,
}

type SharedOutput = Arc<Mutex<Output>>;

/// The sockets that one thread has written to since it last sent their bytes.
#[derive(Default)]
struct Batch {
    outputs: Vec<SharedOutput>,
    /// Until when writes are sent at once. The batch still runs then, to measure its wait.
    paused_until: Option<Instant>,
}

struct Output {
    /// It is `None` once the socket has been dropped.
    writer: Option<OwnedWriteHalf>,
    /// What has been written, and not yet given to the kernel.
    unsent: Vec<u8>,
    /// Why the unsent bytes never will be sent.
    failure: Option<ErrorKind>,
    /// The task that sends the rest, if the kernel had no room for all the unsent bytes.
    finisher: Option<AbortHandle>,
    /// The task that is waiting for them to be sent.
    waiter: Option<Waker>,
}

thread_local! {
    static BATCH: Arc<Mutex<Batch>> = Arc::default();
}

/// Sends a batch when it is dropped, so that a runtime that stops leaves none behind.
struct SendOnDrop {
    batch: Arc<Mutex<Batch>>,
    started: Instant,
}

impl BatchedSocket {
    pub(crate) fn new(tcp: TcpStream) -> Self {
        let (reader, writer) = tcp.into_split();
        let output = Output {
            writer: Some(writer),
            unsent: Vec::new(),
            failure: None,
            finisher: None,
            waiter: None,
        };
        Self { reader, output: Arc::new(Mutex::new(output)), message_length: 0 }
    }

    pub(crate) fn tcp(&self) -> &TcpStream {
        self.reader.as_ref()
    }

    /// Drops the bytes that have been written and not sent, and returns how many there were.
    pub(crate) fn discard_unsent(&mut self) -> usize {
        std::mem::take(&mut self.output.lock().unsent).len()
    }

    /// Waits until the kernel has all that has been written.
    pub(crate) fn poll_sent(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.output.lock().poll_sent(context)
    }
}

impl Output {
    fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.failure {
            Some(failure) => Poll::Ready(Err(failure.into())),
            None if self.unsent.is_empty() => Poll::Ready(Ok(())),
            None => {
                self.waiter = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }

    /// Gives the kernel as much as it has room for. Returns whether that leaves nothing to do.
    fn try_send(&mut self) -> bool {
        while let Some(writer) = &self.writer
            && self.failure.is_none()
            && !self.unsent.is_empty()
        {
            match writer.try_write(&self.unsent) {
                Ok(length) => drop(self.unsent.drain(..length)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => self.failure = Some(error.kind()),
            }
        }
        if self.unsent.capacity() > KEPT_BUFFER_BYTES {
            self.unsent.shrink_to_fit();
        }
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
        true
    }

    /// Sends the unsent bytes of `shared`, which is this output, now or as soon as there is room.
    fn send(&mut self, shared: &SharedOutput) {
        if self.finisher.is_none() && !self.try_send() {
            let shared = shared.clone();
            let finishing = poll_fn(move |context| shared.lock().poll_finish(context));
            self.finisher = Some(tokio::spawn(finishing).abort_handle());
        }
    }

    fn poll_finish(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while !self.try_send()
            && let Some(writer) = &self.writer
        {
            let room = ready!(writer.as_ref().poll_write_ready(context));
            self.failure = room.err().map(|error| error.kind());
        }
        self.finisher = None;
        Poll::Ready(())
    }

    fn writer(&mut self) -> Pin<&mut OwnedWriteHalf> {
        Pin::new(self.writer.as_mut().expect("the socket has not been dropped"))
    }
}

/// Has `output` sent with this thread's next batch, or at once if batching is paused.
fn join_batch(output: &SharedOutput) {
    BATCH.with(|shared| {
        let mut batch = shared.lock();
        batch.outputs.push(output.clone());
        let (is_first, is_paused) = (batch.outputs.len() == 1, batch.paused_until.is_some());
        drop(batch);
        if is_paused {
            output.lock().send(output);
        }
        if is_first {
            let sending = SendOnDrop { batch: shared.clone(), started: Instant::now() };
            tokio::spawn(async move {
                tokio::task::yield_now().await;
                drop(sending);
            });
        }
    });
}

impl Drop for SendOnDrop {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut batch = self.batch.lock();
        batch.paused_until.take_if(|until| *until <= now);
        if now - self.started > MAX_BATCH_WAIT {
            batch.paused_until = Some(now + BATCHING_PAUSE);
        }
        let next = Vec::with_capacity(batch.outputs.len());
        let outputs = std::mem::replace(&mut batch.outputs, next);
        drop(batch);
        for output in outputs {
            output.lock().send(&output);
        }
    }
}

impl Drop for BatchedSocket {
    fn drop(&mut self) {
        let mut output = self.output.lock();
        output.try_send();
        if let Some(finisher) = output.finisher.take() {
            finisher.abort();
        }
        // The socket closes with its reader, and needs no shutdown before that.
        if let Some(writer) = output.writer.take() {
            writer.forget();
        }
    }
}

impl AsyncRead for BatchedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.reader).poll_read(context, buffer));
        self.message_length = 0;
        Poll::Ready(read)
    }
}

impl AsyncWrite for BatchedSocket {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = total_length(pieces);
        self.message_length = self.message_length.saturating_add(length);
        let mut output = self.output.lock();
        let is_stuck = output.finisher.is_some() || output.failure.is_some();
        if is_stuck || self.message_length.max(output.unsent.len() + length) > MAX_BATCHED_BYTES {
            output.send(&self.output);
            ready!(output.poll_sent(context))?;
            return output.writer().poll_write_vectored(context, pieces);
        }

        let is_in_batch = !output.unsent.is_empty();
        output.unsent.reserve(length);
        for piece in pieces {
            output.unsent.extend_from_slice(piece);
        }
        drop(output);
        if !is_in_batch {
            join_batch(&self.output);
        }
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

    /// Does not wait, since the batch is sent with no further call. Only a shutdown waits: a socket
    /// that is dropped without one loses what the kernel has no room for.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut output = self.output.lock();
        ready!(output.poll_sent(context))?;
        output.writer().poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use socket2::SockRef;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Returns a socket whose send buffer is soon full, and its peer.
    async fn connected() -> (BatchedSocket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        socket.set_nodelay(true).unwrap();
        SockRef::from(&socket).set_send_buffer_size(64 << 10).unwrap();
        (BatchedSocket::new(socket), listener.accept().await.unwrap().0)
    }

    /// Writes until the kernel has no room, and returns what it wrote.
    async fn fill(socket: &mut BatchedSocket) -> Vec<u8> {
        let mut written = Vec::new();
        while socket.output.lock().finisher.is_none() {
            let piece = [written.len() as u8; 999];
            socket.message_length = 0;
            socket.write_all(&piece).await.unwrap();
            written.extend(piece);
            while !BATCH.with(|batch| batch.lock().outputs.is_empty()) {
                tokio::task::yield_now().await;
            }
        }
        written
    }

    #[tokio::test]
    async fn small_and_large_writes_arrive_whole_and_in_order() {
        let (mut socket, mut peer) = connected().await;
        let sizes = [1, 900, 3_000, 5_000, 10, 70_000].into_iter().cycle();
        let pieces: Vec<_> = (0..=255).zip(sizes).map(|(byte, size)| vec![byte; size]).collect();
        let mut received = Vec::new();
        let writing = async {
            for piece in &pieces {
                socket.write_all(piece).await.unwrap();
            }
            socket.shutdown().await.unwrap();
        };
        tokio::join!(writing, peer.read_to_end(&mut received)).1.unwrap();
        assert!(received == pieces.concat());
    }

    #[tokio::test]
    async fn what_the_kernel_had_no_room_for_is_sent_with_no_further_call() {
        let (mut socket, mut peer) = connected().await;
        let written = fill(&mut socket).await;
        let mut received = vec![0; written.len()];
        peer.read_exact(&mut received).await.unwrap();
        assert!(received == written);
    }

    #[tokio::test]
    async fn after_a_batch_has_waited_long_writes_are_sent_at_once() {
        let (mut socket, _peer) = connected().await;
        socket.write_all(b"batched").await.unwrap();
        assert_eq!(socket.discard_unsent(), 7);
        drop(SendOnDrop {
            batch: BATCH.with(Arc::clone),
            started: Instant::now() - 2 * MAX_BATCH_WAIT,
        });
        socket.write_all(b"at once").await.unwrap();
        assert_eq!(socket.discard_unsent(), 0);
    }

    #[tokio::test]
    async fn the_end_of_a_long_message_is_sent_at_once() {
        let (mut socket, _peer) = connected().await;
        socket.write_all(&[0; MAX_BATCHED_BYTES + 1]).await.unwrap();
        socket.write_all(b"end").await.unwrap();
        assert_eq!(socket.discard_unsent(), 0);
    }

    #[tokio::test]
    async fn a_dropped_socket_sends_its_last_write_and_closes() {
        let (mut socket, mut peer) = connected().await;
        socket.write_all(b"last").await.unwrap();
        drop(socket);
        let mut received = String::new();
        peer.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "last");
    }

    #[tokio::test]
    async fn a_reset_fails_the_next_write_and_leaves_the_unsent_bytes_to_be_counted() {
        let (mut socket, peer) = connected().await;
        fill(&mut socket).await;
        drop(peer);
        assert!(socket.write_all(b"more").await.is_err());
        assert!(socket.discard_unsent() > 0);
    }
}
