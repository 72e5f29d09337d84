//! The socket to a client, which counts the memory that the client makes the gate buffer.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::batched_socket::BatchedSocket;
use crate::capacity::Occupant;
use crate::socket::{MAX_HEAD_BYTES, total_length};

/// The size at which hyper's read buffer starts. It doubles when it is filled, and never shrinks.
const INITIAL_BUFFER: usize = 8 << 10;
const MAX_BUFFER: usize = 2 * MAX_HEAD_BYTES;

/// The socket to a client.
pub(super) struct ClientSocket {
    tcp: BatchedSocket,
    /// What has been read ahead, to find out which protocol the client speaks.
    unread: BytesMut,
    occupant: Arc<Occupant>,
    /// How many bytes the client has sent since the gate last wrote to it.
    received: usize,
    /// The size of the read buffer, as it has been counted.
    buffer_size: usize,
    is_write_blocked: bool,
}

impl ClientSocket {
    pub(super) fn new(tcp: TcpStream, occupant: Arc<Occupant>) -> Self {
        Self {
            tcp: BatchedSocket::new(tcp),
            unread: BytesMut::new(),
            occupant,
            received: 0,
            buffer_size: INITIAL_BUFFER,
            is_write_blocked: false,
        }
    }

    /// Adds to the [`unread`](Self::unread) bytes. Fails at the end of the connection.
    pub(super) async fn read_ahead(&mut self) -> io::Result<()> {
        self.unread.reserve(INITIAL_BUFFER / 2);
        match self.tcp.read_buf(&mut self.unread).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    pub(super) fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// Drops the first `length` of the unread bytes.
    pub(super) fn skip(&mut self, length: usize) {
        self.unread.advance(length);
    }

    fn note_received(&mut self, bytes: usize) {
        self.received = self.received.saturating_add(bytes);
        while self.received >= self.buffer_size && self.buffer_size < MAX_BUFFER {
            self.occupant.count_memory(self.buffer_size);
            self.buffer_size *= 2;
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled = buffer.filled().len();
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.tcp).poll_read(context, buffer))?;
        } else {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread.advance(length);
            if self.unread.is_empty() {
                self.unread = BytesMut::new();
            }
        }
        self.note_received(buffer.filled().len() - filled);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.received = 0;
        let written = Pin::new(&mut self.tcp).poll_write_vectored(context, pieces);
        let is_blocked =
            !matches!(written, Poll::Ready(Ok(length)) if length == total_length(pieces));
        if std::mem::replace(&mut self.is_write_blocked, is_blocked) != is_blocked {
            self.occupant.set_write_blocked(is_blocked);
        }
        written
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
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.occupant.reads_after_shutdown() {
            return Pin::new(&mut self.tcp).poll_shutdown(context);
        }
        // The socket is closed next, which tells the client the same as a shutdown.
        self.tcp.poll_sent(context)
    }
}
