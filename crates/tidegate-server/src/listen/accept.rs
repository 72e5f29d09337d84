//! Accepts a listener's connections, and finds room for each.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::connection::Server;
use super::handler::{ConnectionState, Handler};
use super::listener::Listener;
use crate::capacity::Occupant;
use crate::log_throttle::LogThrottle;

/// How long clients that want more connections may hold up the newcomers behind them.
const MAX_HOLD_UP: Duration = Duration::from_millis(250);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// The answer to a connection that gets no room. Its request has not been read.
const NO_ROOM: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
    content-type: text/plain; charset=utf-8\r\ncache-control: no-store\r\nretry-after: 1\r\n\
    connection: close\r\ncontent-length: 68\r\n\r\n\
    The server has no room for another connection. Try again in a while.";

/// Accepts connections for ever, and serves each in one of `tasks`.
pub(super) async fn accept<S: ConnectionState>(
    listener: Arc<Listener>,
    server: Arc<Server<impl Handler<S>>>,
    tasks: TaskTracker,
) {
    let failure_log = LogThrottle::default();
    let mut deadline = Instant::now() + MAX_HOLD_UP;
    loop {
        let (accepted, was_waiting) = next_connection(&listener).await;
        if !was_waiting {
            deadline = Instant::now() + MAX_HOLD_UP;
        }
        let (socket, peer) = match accepted {
            Ok((socket, peer)) => (socket, peer.ip().to_canonical()),
            Err(error) => {
                if failure_log.should_log() {
                    tracing::warn!("cannot accept a connection on {}: {error}", listener.address);
                }
                sleep(ACCEPT_RETRY).await;
                continue;
            }
        };

        let is_trusted = server.handler.is_trusted_proxy(peer);
        let occupant = Occupant::of_connection(&server.capacity, (!is_trusted).then_some(peer));
        let permit = occupant.claim_connection(deadline, was_waiting).await;
        match permit.filter(|_| occupant.try_reserve_memory(server.connection_memory())) {
            Some(permit) => {
                tasks.spawn(server.clone().serve(socket, peer, is_trusted, occupant, permit));
            }
            // Over TLS an answer would need a handshake, for which there is no room either.
            None if server.tls.is_none() => drop(turn_away(socket)),
            None => {}
        }
    }
}

/// Accepts a connection, and also returns whether it was already waiting in the backlog.
async fn next_connection(listener: &Listener) -> (io::Result<(TcpStream, SocketAddr)>, bool) {
    // Without this, a task that must give way would take the backlog for empty.
    tokio::task::coop::consume_budget().await;
    let mut accepting = pin!(tokio::task::coop::unconstrained(listener.socket.accept()));
    match std::future::poll_fn(|context| Poll::Ready(accepting.as_mut().poll(context))).await {
        Poll::Ready(accepted) => (accepted, true),
        Poll::Pending => (accepting.await, false),
    }
}

/// Answers with a 503 and closes, without waiting for the client.
fn turn_away(socket: TcpStream) -> io::Result<()> {
    let mut socket = socket.into_std()?;
    socket.write_all(NO_ROOM)?;
    // Closing with unread data would reset the connection, and might lose the answer.
    socket.read(&mut [0; 8 << 10]).map(drop)
}
