//! Serves HTTP/1 on one connection.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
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

    let mut is_finishing = false;
    let ended = poll_fn(|context| {
        if !is_finishing && occupant.must_finish() {
            is_finishing = true;
            Pin::new(&mut connection).graceful_shutdown();
        }
        Pin::new(&mut connection).poll(context)
    })
    .await;

    let parts = connection.into_parts();
    let stream = parts.io.into_inner();
    if let Some(successor) = peer.take_successor().filter(|_| ended.is_ok()) {
        return Some(successor(Upgraded { stream: Box::new(stream), received: parts.read_buf }));
    }
    if ended.is_err_and(|error| error.is_parse()) {
        occupant.note_unread_input();
    }
    if occupant.has_unread_input() {
        let mut lingering = Box::pin(timeout(timeouts.client, linger(stream)));
        poll_fn(|context| {
            if occupant.must_finish() {
                Poll::Ready(())
            } else {
                lingering.as_mut().poll(context).map(drop)
            }
        })
        .await;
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
