//! A response's body on its way to the client. It keeps its request open until the last byte is
//! written, and records whether the client keeps the gate waiting.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use hyper::body::{Frame, SizeHint};

use crate::body::BodyError;
use crate::capacity::Exchange;
use crate::reply::Body;

/// How many pieces of a streamed body can be between the site and the client at once.
const DOWNLOAD_PIECES_IN_TRANSIT: usize = 4;
/// A piece of a stream that is smaller than this is copied. Many such pieces can wait for a slow
/// client, and each would keep a whole buffer alive.
const SMALL_PIECE: usize = 2 << 10;
/// A whole body up to this size is part of its request's memory.
const SMALL_RESPONSE_BODY: usize = 8 << 10;

pub(super) struct ResponseBody {
    body: Body,
    exchange: Arc<Exchange>,
    /// Whether the client has been given all that there is, and not asked for more.
    awaits_client: bool,
    /// The memory that the request has for its response.
    memory: usize,
}

/// A piece of a response's body.
pub(super) struct Piece {
    bytes: Bytes,
    exchange: Arc<Exchange>,
    is_last: bool,
}

impl ResponseBody {
    pub(super) fn new(body: Body, exchange: Arc<Exchange>) -> Self {
        Self { body, exchange, awaits_client: false, memory: SMALL_RESPONSE_BODY }
    }

    fn piece(&mut self, mut bytes: Bytes) -> Piece {
        let is_last = hyper::body::Body::is_end_stream(&self.body);
        let memory = bytes.len() * if is_last { 1 } else { DOWNLOAD_PIECES_IN_TRANSIT };
        if memory > self.memory {
            self.exchange.count_memory(memory - std::mem::replace(&mut self.memory, memory));
        }
        if !is_last && bytes.len() < SMALL_PIECE {
            bytes = Bytes::copy_from_slice(&bytes);
        }
        self.exchange.occupant.note_piece_queued();
        Piece { bytes, exchange: self.exchange.clone(), is_last }
    }
}

impl hyper::body::Body for ResponseBody {
    type Data = Piece;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Piece>, BodyError>>> {
        let this = self.get_mut();
        let polled = Pin::new(&mut this.body).poll_frame(context);
        if std::mem::replace(&mut this.awaits_client, polled.is_ready()) != polled.is_ready() {
            this.exchange.set_awaits_download(polled.is_ready());
        }
        polled.map_ok(|frame| frame.map_data(|bytes| this.piece(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.exchange.occupant.note_piece_gone();
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, length: usize) {
        self.bytes.advance(length);
        if length > 0 && !(self.is_last && self.bytes.is_empty()) {
            self.exchange.occupant.note_progress(length);
        }
    }
}
