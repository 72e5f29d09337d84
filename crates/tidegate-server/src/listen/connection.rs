//! Serves one accepted connection: its PROXY header, its TLS handshake, and then HTTP.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::client_socket::ClientSocket;
use super::handler::{ConnectionState, Handler, Peer};
use super::http1::Tunnel;
use super::{http1, http2, proxy_protocol};
use crate::capacity::{Capacity, Occupant, SocketPermit, Timeouts};
use crate::log_throttle::LogThrottle;

/// About how much memory an idle HTTP/1 connection takes, and how much TLS adds.
const CONNECTION_MEMORY: usize = 24 << 10;
const TLS_MEMORY: usize = 24 << 10;

/// What the connections of one listener share.
pub(super) struct Server<H> {
    pub handler: Arc<H>,
    pub capacity: Arc<Capacity>,
    pub tls: Option<TlsAcceptor>,
    /// Whether trusted proxies begin each connection with a PROXY header.
    pub proxy_protocol: bool,
    pub timeouts: Timeouts,
    pub header_log: LogThrottle,
}

impl<H> Server<H> {
    pub(super) fn connection_memory(&self) -> usize {
        CONNECTION_MEMORY + if self.tls.is_some() { TLS_MEMORY } else { 0 }
    }

    /// Serves a connection from `peer` until either end closes it, and then gives back its `permit`.
    pub(super) async fn serve<S: ConnectionState>(
        self: Arc<Self>,
        socket: TcpStream,
        peer: IpAddr,
        is_trusted: bool,
        occupant: Arc<Occupant>,
        permit: SocketPermit,
    ) where
        H: Handler<S>,
    {
        let socket = ClientSocket::new(socket, occupant.clone());
        let tunnel = occupant.run(pin!(self.serve_http(socket, peer, is_trusted, &occupant))).await;
        if let Some(Some(mut tunnel)) = tunnel {
            occupant.become_tunnel();
            // Stopping does not wait for this task, since a WebSocket may never end.
            tokio::spawn(async move {
                occupant.run(Pin::new(&mut tunnel)).await;
                drop((tunnel, permit));
            });
        }
    }

    async fn serve_http<S: ConnectionState>(
        &self,
        mut socket: ClientSocket,
        mut peer: IpAddr,
        is_trusted: bool,
        occupant: &Arc<Occupant>,
    ) -> Option<Tunnel>
    where
        H: Handler<S>,
    {
        if self.proxy_protocol && is_trusted {
            peer = unless_stopping(occupant, self.read_client(&mut socket, peer)).await??;
            if !self.handler.is_trusted_proxy(peer) {
                occupant.set_client(peer);
            }
        }
        let Some(tls) = &self.tls else {
            if unless_stopping(occupant, http2::is_announced(&mut socket)).await?.ok()? {
                Box::pin(http2::serve(socket, self.handler.clone(), Peer::new(peer), occupant))
                    .await;
                return None;
            }
            return http1::serve(socket, &*self.handler, peer, occupant, self.timeouts).await;
        };
        Box::pin(async {
            let stream = unless_stopping(occupant, tls.accept(socket)).await?.ok()?;
            if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
                http2::serve(stream, self.handler.clone(), Peer::new(peer), occupant).await;
                return None;
            }
            http1::serve(stream, &*self.handler, peer, occupant, self.timeouts).await
        })
        .await
    }

    /// Reads the PROXY header that `proxy` must send, and returns the client that it names.
    async fn read_client(&self, socket: &mut ClientSocket, proxy: IpAddr) -> Option<IpAddr> {
        match proxy_protocol::read_client(socket).await {
            Ok(client) => Some(client.unwrap_or(proxy)),
            Err(proxy_protocol::HeaderError::Closed) => None,
            Err(proxy_protocol::HeaderError::Invalid) => {
                if self.header_log.should_log() {
                    tracing::warn!(
                        "closed a connection from the trusted proxy {proxy}, which began with no \
                         valid PROXY header: have it send one, or turn off proxy.proxy_protocol"
                    );
                }
                None
            }
        }
    }
}

/// Waits for `opening`, unless the gate stops first. A connection with no request is not waited for.
async fn unless_stopping<T>(occupant: &Occupant, opening: impl Future<Output = T>) -> Option<T> {
    let mut opening = pin!(opening);
    poll_fn(|context| match opening.as_mut().poll(context) {
        Poll::Pending if occupant.must_finish() => Poll::Ready(None),
        polled => polled.map(Some),
    })
    .await
}
