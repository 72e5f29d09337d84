//! Counts the memory of an HTTP/2 request whose headers have begun to arrive and not ended.
//!
//! hyper does not show such a request, yet two kilobytes of compressed headers can take a hundred
//! times as much once they are decoded. So the frames' own headers are followed here.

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

const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

/// An HTTP/2 connection that is charged for any header block that its client leaves unfinished.
pub(super) struct HeaderBlockMeter<S> {
    stream: S,
    occupant: Arc<Occupant>,
    frames: Frames,
    is_charged: bool,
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

impl<S> HeaderBlockMeter<S> {
    pub(super) fn new(stream: S, occupant: Arc<Occupant>) -> Self {
        Self { stream, occupant, frames: Frames::new(), is_charged: false }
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

impl<S: AsyncRead + Unpin> AsyncRead for HeaderBlockMeter<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = &mut *self;
        let filled = buffer.filled().len();
        ready!(Pin::new(&mut this.stream).poll_read(context, buffer))?;
        this.frames.follow(&buffer.filled()[filled..]);
        match (std::mem::replace(&mut this.is_charged, this.frames.is_in_block), this.is_charged) {
            (false, true) => this.occupant.charge(BLOCK_MEMORY),
            (true, false) => this.occupant.release(BLOCK_MEMORY),
            _ => {}
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HeaderBlockMeter<S> {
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
