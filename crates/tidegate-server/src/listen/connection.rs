//! Serves one accepted connection: its PROXY header, its TLS handshake, and then HTTP.

use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;

use tokio::io::AsyncWriteExt;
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

/// The answer to plain HTTP on a port that speaks TLS.
const NOT_TLS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n\
    This port speaks TLS. Begin the address with https://\n";

/// What the connections of one listener share.
pub(super) struct Server<H> {
    pub handler: Arc<H>,
    pub capacity: Arc<Capacity>,
    pub tls: Option<TlsAcceptor>,
    /// Whether trusted proxies begin each connection with a PROXY header.
    pub proxy_protocol: bool,
    pub timeouts: Timeouts,
    pub missing_header: Arc<proxy_protocol::MissingHeader>,
    pub untrusted_header_log: LogThrottle,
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
            peer = occupant.unless_finishing(self.read_client(&mut socket, peer)).await??;
            if !self.handler.is_trusted_proxy(peer) {
                occupant.set_client(peer);
            }
        }
        let is_http2 =
            occupant.unless_finishing(http2::starts_with_preface(&mut socket)).await?.ok()?;
        if self.proxy_protocol
            && !is_trusted
            && proxy_protocol::is_header(socket.unread())
            && self.untrusted_header_log.should_log()
        {
            tracing::warn!(
                "{peer} sent a PROXY header, and is not a trusted proxy. If it is your load balancer, \
                 put it in trusted_proxies, under [clients]"
            );
        }
        let Some(tls) = &self.tls else {
            if is_http2 {
                Box::pin(http2::serve(socket, self.handler.clone(), Peer::new(peer), occupant))
                    .await;
                return None;
            }
            return http1::serve(socket, &*self.handler, peer, occupant, self.timeouts).await;
        };
        // A TLS record begins with a control character, and a request with its method.
        if socket.unread().first().is_some_and(u8::is_ascii_uppercase) {
            // Nothing more can be done for a client that has gone.
            let _ = socket.write_all(NOT_TLS).await;
            return None;
        }
        Box::pin(async {
            let stream = occupant.unless_finishing(tls.accept(socket)).await?.ok()?;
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
                self.missing_header.note(proxy);
                None
            }
        }
    }
}
