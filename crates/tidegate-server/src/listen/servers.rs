//! Accepts connections and serves HTTP on them.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http::header::CONTENT_LENGTH;
use hyper::body::Body as _;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use socket2::{SockRef, TcpKeepalive};
use tidegate::supervise::supervise;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::handler::{ConnectionState, Handler, Peer, Request};
use super::listener::Listener;
use super::watchdog::{Activity, Timeouts};
use crate::body::Body;
use crate::log_throttle::LogThrottle;

/// The largest size of a request line and its headers together.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: u64 = 50_000;
/// When the kernel starts to probe a silent connection, such as a WebSocket whose client is gone.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(60);

/// All the listeners and connections of a process.
#[derive(Clone, Default)]
pub(crate) struct Servers {
    tasks: TaskTracker,
    stopping: CancellationToken,
}

/// What the connections of one listener share.
struct Server<H> {
    handler: H,
    http: auto::Builder<TokioExecutor>,
    tls: Option<TlsAcceptor>,
    timeouts: Timeouts,
}

impl Servers {
    /// Starts to accept connections on `listener`, and passes their requests to `handler`.
    pub(crate) fn serve<S: ConnectionState>(
        &self,
        listener: Listener,
        tls: Option<TlsAcceptor>,
        timeouts: Timeouts,
        handler: impl Handler<S>,
    ) {
        let mut http = auto::Builder::new(TokioExecutor::new());
        // The watchdog enforces the header timeout, with one timer for each connection.
        http.http1().max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None).writev(false);
        http.http2().max_header_list_size(MAX_HEAD_BYTES as u32);
        let server = Arc::new(Server { handler, http, tls, timeouts });
        let state = (self.clone(), Arc::new(listener), server);
        let accepting = supervise("listener", state, |(servers, listener, server)| {
            servers.accept(listener, server)
        });
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(accepting));
    }

    /// Runs work that must go on if its client hangs up. Stopping waits for it.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.tasks.spawn(work)
    }

    /// Stops accepting, and waits for the requests in flight.
    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn accept<S: ConnectionState>(
        self,
        listener: Arc<Listener>,
        server: Arc<Server<impl Handler<S>>>,
    ) {
        let warning_log = LogThrottle::default();
        let max_connections = connection_limit();
        let permits = Arc::new(Semaphore::new(max_connections));
        loop {
            if permits.available_permits() == 0 && warning_log.should_log() {
                tracing::warn!(
                    "{} has {max_connections} connections open, so further clients wait",
                    listener.address
                );
            }
            let permit = permits.clone().acquire_owned().await;
            match listener.socket.accept().await {
                Ok((socket, peer)) => {
                    let peer = peer.ip().to_canonical();
                    let server = server.clone();
                    let stopping = self.stopping.child_token();
                    self.tasks.spawn(async move {
                        server.handshake(socket, peer, stopping).await;
                        drop(permit);
                    });
                }
                Err(error) => {
                    if warning_log.should_log() {
                        tracing::warn!(
                            "cannot accept a connection on {}: {error}",
                            listener.address
                        );
                    }
                    // Out of descriptors, most likely: let some connections end.
                    sleep(Duration::from_millis(20)).await;
                }
            }
        }
    }
}

impl<H> Server<H> {
    /// Sets the socket's options, completes any TLS handshake, and then serves the connection.
    async fn handshake<S: ConnectionState>(
        self: Arc<Self>,
        socket: TcpStream,
        peer: IpAddr,
        stopping: CancellationToken,
    ) where
        H: Handler<S>,
    {
        // These fail only on a socket that is closed already, which the first read finds too.
        let _ = socket.set_nodelay(true);
        let _ = SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
        let Some(tls) = &self.tls else {
            return self.serve_connection(socket, peer, stopping).await;
        };
        let handshake = Box::pin(timeout(self.timeouts.client, tls.accept(socket)));
        if let Some(Ok(Ok(stream))) = stopping.run_until_cancelled(handshake).await {
            Box::pin(self.serve_connection(stream, peer, stopping)).await;
        }
    }

    /// Serves requests until the client closes the connection or stalls, or the gate stops.
    async fn serve_connection<S: ConnectionState>(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: IpAddr,
        stopping: CancellationToken,
    ) where
        H: Handler<S>,
    {
        let activity = Arc::new(Activity::default());
        let shared = Arc::new((self.clone(), Peer::new(peer)));
        let service = service_fn(|request: Request| {
            let shared = shared.clone();
            let exchange = activity.begin();
            async move {
                let (server, peer) = &*shared;
                let is_head = request.method() == Method::HEAD;
                let mut response = server.handler.handle(request, peer).await;
                // Over HTTP/2, hyper would send the body.
                if is_head && let Some(length @ 1..) = response.body().size_hint().exact() {
                    *response.body_mut() = Body::empty();
                    response.headers_mut().insert(CONTENT_LENGTH, length.into());
                }
                Ok::<_, Infallible>(response.map(|body| exchange.respond(body)))
            }
        });
        let mut connection =
            pin!(self.http.serve_connection_with_upgrades(TokioIo::new(stream), service));
        // A task of its own, so that its timer and its token are not polled for every request.
        let watchdog = AbortOnDropHandle::new(tokio::spawn({
            let (activity, stopping, timeouts) =
                (activity.clone(), stopping.clone(), self.timeouts);
            async move {
                let has_stalled = stopping.run_until_cancelled(activity.stalled(timeouts)).await;
                has_stalled.is_some() && activity.awaits_client()
            }
        }));
        tokio::select! {
            biased;
            _ = &mut connection => return,
            is_client_late = watchdog => if is_client_late.unwrap_or(true) { return },
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = connection => {}
            () = activity.stalled(self.timeouts.closing(stopping.is_cancelled())) => {}
        }
    }
}

/// Returns how many connections one listener may have open. It leaves a quarter of the file
/// descriptors for upstreams, the store and the other listeners.
fn connection_limit() -> usize {
    let descriptors = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    (descriptors / 4 * 3).min(MAX_CONNECTIONS) as usize
}
