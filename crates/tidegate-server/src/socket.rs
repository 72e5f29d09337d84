//! What the sockets to clients and to the site have in common.

use std::io::IoSlice;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};

/// When the kernel starts to probe a silent connection, such as a WebSocket whose peer is gone.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(60);
/// The largest size of a request's first line and its headers together.
pub(crate) const MAX_HEAD_BYTES: usize = 64 << 10;

/// Any connection that carries bytes both ways.
pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for T {}

/// A connection that has switched from HTTP to another protocol.
pub(crate) struct Upgraded {
    pub stream: Box<dyn Duplex>,
    /// What had arrived in the new protocol before the switch.
    pub received: Bytes,
}

pub(crate) fn total_length(pieces: &[IoSlice<'_>]) -> usize {
    pieces.iter().map(|piece| piece.len()).sum()
}
