//! WebSockets: copying bytes between the client and the site.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use tidegate::Limiter;
use tidegate_core::request::OwnedRequest;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::{sleep, timeout};

use crate::capacity::Occupant;
use crate::socket::Upgraded;

/// How long one end of a WebSocket may stay after the other has gone.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);
const BAN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const BUFFER_BYTES: usize = 8 << 10;

/// Copies bytes both ways between two upgraded connections, until either ends.
pub(super) async fn tunnel(client: Upgraded, site: Upgraded, occupant: &Occupant) {
    let (from_client, to_client) = split(client.stream);
    let (from_site, to_site) = split(site.stream);
    // Either end may vanish, and the other then sees its connection close.
    let mut up = pin!(copy(client.received, from_client, to_site, occupant));
    let mut down = pin!(copy(site.received, from_site, to_client, occupant));
    let _ = tokio::select! {
        _ = &mut up => timeout(HALF_CLOSED_TIMEOUT, down).await,
        _ = &mut down => timeout(HALF_CLOSED_TIMEOUT, up).await,
    };
}

/// Returns once a ban or the deny list covers `handshake`, the request that opened a WebSocket.
pub(super) async fn until_blocked(limiter: &Limiter, handshake: &OwnedRequest) {
    loop {
        sleep(BAN_CHECK_INTERVAL).await;
        if limiter.is_blocked(&handshake.as_request().streaming(false)) {
            return;
        }
    }
}

/// Writes what has been `received`, and then all that comes `from` one end, `to` the other.
async fn copy(
    received: Bytes,
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    occupant: &Occupant,
) -> io::Result<()> {
    let mut buffer = Vec::from(received);
    buffer.shrink_to(BUFFER_BYTES);
    loop {
        to.write_all(&buffer).await?;
        to.flush().await?;
        occupant.note_progress(buffer.len());
        buffer.clear();
        buffer.reserve_exact(BUFFER_BYTES);
        if !matches!(from.read_buf(&mut buffer).await, Ok(1..)) {
            return to.shutdown().await;
        }
    }
}
