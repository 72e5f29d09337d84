//! Serves HTTP/1 on one connection.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::handler::{ConnectionState, Handler, Peer};
use super::request::OpenRequest;
use crate::capacity::{Occupant, Timeouts};
use crate::socket::{Duplex, MAX_HEAD_BYTES, Upgraded};

/// How long a client that is no longer listened to may pause before its connection is closed.
const LINGER_PAUSE: Duration = Duration::from_secs(5);

/// The rest of the life of a connection that has switched protocols.
pub(super) type Tunnel = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Serves requests until the connection ends, or switches protocols.
pub(super) async fn serve<S: ConnectionState>(
    stream: impl Duplex,
    handler: &impl Handler<S>,
    address: IpAddr,
    occupant: &Arc<Occupant>,
    timeouts: Timeouts,
) -> Option<Tunnel> {
    let peer = &Peer::new(address);
    let service = service_fn(|request| {
        OpenRequest::begin(request, occupant, handler, peer).respond(handler, peer)
    });
    let mut connection = Builder::new()
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_HEAD_BYTES)
        // The listener enforces the timeouts of all its connections.
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(stream), service);

    let ended = match occupant.unless_finishing(&mut connection).await {
        Some(ended) => ended,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };

    let parts = connection.into_parts();
    let stream = parts.io.into_inner();
    if let Some(upgrade_handler) = peer.take_upgrade_handler().filter(|_| ended.is_ok()) {
        return Some(upgrade_handler(Upgraded {
            stream: Box::new(stream),
            received: parts.read_buf,
        }));
    }
    if ended.is_err_and(|error| error.is_parse()) {
        occupant.note_unread_input();
    }
    if occupant.has_unread_input() {
        occupant.unless_finishing(Box::pin(timeout(timeouts.client, linger(stream)))).await;
    }
    None
}

/// Reads and drops what the client is still sending. Closing at once would reset the connection,
/// and a client that reads only after it has sent everything would never see its answer.
async fn linger(mut stream: impl Duplex) {
    // It fails if hyper has done it already.
    let _ = stream.shutdown().await;
    let mut dropped = [0; 8 << 10];
    while let Ok(Ok(1..)) = timeout(LINGER_PAUSE, stream.read(&mut dropped)).await {}
}
