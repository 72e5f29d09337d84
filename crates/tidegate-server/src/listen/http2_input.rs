//! Follows the frames that an HTTP/2 client sends, for two things that hyper does not do.
//!
//! - It counts the memory of a request whose headers have begun and not ended. Two kilobytes of
//!   compressed headers can take a hundred times as much once they are decoded.
//! - While the listener is short of room, connections take short turns. Otherwise each could open
//!   hundreds of streams before any other connection is served.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::capacity::Occupant;

/// What a client sends before its first frame.
pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The most memory that the decoded headers of one request take.
const BLOCK_MEMORY: usize = 256 << 10;

/// How much a connection may read in one short turn, beyond the frame that is arriving.
const TURN_BYTES: usize = 256;

const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

/// The stream under an HTTP/2 connection.
pub(super) struct Http2Input<S> {
    stream: S,
    occupant: Arc<Occupant>,
    frames: Frames,
    /// Whether the memory of an unfinished header block is being counted.
    is_counted: bool,
    has_had_turn: bool,
}

/// Follows the frames in the bytes that a client sends.
struct Frames {
    header: [u8; FRAME_HEADER_BYTES],
    header_length: usize,
    /// How many bytes come before the next frame.
    remaining: usize,
    /// Whether the frame that is arriving ends a header block.
    ends_block: bool,
    is_in_block: bool,
}

impl<S> Http2Input<S> {
    pub(super) fn new(stream: S, occupant: Arc<Occupant>) -> Self {
        Self { stream, occupant, frames: Frames::new(), is_counted: false, has_had_turn: false }
    }
}

impl Frames {
    fn new() -> Self {
        let header = [0; FRAME_HEADER_BYTES];
        Self {
            header,
            header_length: 0,
            remaining: PREFACE.len(),
            ends_block: false,
            is_in_block: false,
        }
    }

    fn follow(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.remaining.min(bytes.len());
            self.remaining -= skipped;
            if self.remaining == 0 && std::mem::take(&mut self.ends_block) {
                self.is_in_block = false;
            }
            let Some((byte, rest)) = bytes[skipped..].split_first() else { return };
            bytes = rest;
            self.header[self.header_length] = *byte;
            self.header_length = (self.header_length + 1) % FRAME_HEADER_BYTES;
            if self.header_length == 0 {
                let [high, middle, low, kind, flags, ..] = self.header;
                self.remaining = u32::from_be_bytes([0, high, middle, low]) as usize;
                let has_headers = matches!(kind, HEADERS | CONTINUATION);
                self.ends_block = has_headers && flags & END_HEADERS != 0;
                self.is_in_block |= has_headers && !self.ends_block;
            }
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Http2Input<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = &mut *self;
        let filled = buffer.filled().len();
        if std::mem::take(&mut this.has_had_turn) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        if this.occupant.is_listener_short_of_room() {
            let length = buffer.remaining().min(this.frames.remaining + TURN_BYTES);
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(length));
            ready!(Pin::new(&mut this.stream).poll_read(context, &mut part))?;
            let length = part.filled().len();
            buffer.advance(length);
            this.has_had_turn = true;
        } else {
            ready!(Pin::new(&mut this.stream).poll_read(context, buffer))?;
        }
        this.frames.follow(&buffer.filled()[filled..]);
        match (std::mem::replace(&mut this.is_counted, this.frames.is_in_block), this.is_counted) {
            (false, true) => this.occupant.count_memory(BLOCK_MEMORY),
            (true, false) => this.occupant.release_memory(BLOCK_MEMORY),
            _ => {}
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Http2Input<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, length: u8) -> Vec<u8> {
        [&[0, 0, length, kind, flags, 0, 0, 0, 1][..], &vec![HEADERS; length.into()]].concat()
    }

    #[test]
    fn a_block_is_open_from_its_first_frame_to_the_end_of_its_last() {
        let before =
            [PREFACE, &frame(0x4, 0, 0), &frame(HEADERS, END_HEADERS, 20), &frame(0, 0, 30)]
                .concat();
        let block = [frame(HEADERS, 0, 5), frame(CONTINUATION, END_HEADERS, 5)].concat();
        let bytes = [&before[..], &block, &frame(0, 0, 3)].concat();
        let open = before.len() + FRAME_HEADER_BYTES..before.len() + block.len();
        for step in [1, 4, 13] {
            let mut frames = Frames::new();
            let mut read = 0;
            for piece in bytes.chunks(step) {
                frames.follow(piece);
                read += piece.len();
                assert_eq!(frames.is_in_block, open.contains(&read), "after {read} bytes");
            }
        }
    }
}
