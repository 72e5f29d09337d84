//! Sends requests to one server.

use std::future::poll_fn;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper::body::Body as _;
use tokio::time::Instant;

use super::connection::{Connection, TimedOut};
use super::connector::Connector;
use super::download::{Download, Transfer, deadline};
use super::failure::{Failure, FetchError};
use super::pool::Pool;
use crate::body::OutgoingBody;
use crate::capacity::SocketPermit;
use crate::config;
use crate::tls::TlsError;

/// The largest response that [`Upstream::fetch`] reads.
const MAX_FETCHED_BYTES: usize = 64 << 20;

/// An HTTP/1.1 client for one server, with a pool of connections.
pub struct Upstream {
    pub(crate) connector: Arc<Connector>,
    pub(crate) pool: Arc<Pool>,
    /// How long the server may stall.
    pub(crate) timeout: Duration,
}

impl Upstream {
    /// Creates a client that waits up to `timeout` for each response. For HTTPS it trusts the
    /// certificate authorities in the PEM file `authorities`, or else the system's.
    pub fn new(
        origin: config::Upstream,
        authorities: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self, TlsError> {
        let connector = Arc::new(Connector::new(origin, authorities)?);
        Ok(Self { connector, pool: Arc::default(), timeout })
    }

    /// Returns where the server listens.
    pub fn origin(&self) -> &config::Upstream {
        &self.connector.origin
    }

    /// Returns a client for the same server, with a new pool that no other client shares.
    pub(crate) fn with_private_pool(&self) -> Self {
        Self {
            connector: self.connector.clone(),
            pool: Arc::new(Pool::private()),
            timeout: self.timeout,
        }
    }

    /// Sends a request that the gate itself makes, and returns the response with its body unread.
    pub(crate) async fn request(
        &self,
        request: Request<Bytes>,
    ) -> Result<Response<Download>, FetchError> {
        let mut request = Some(request.map(OutgoingBody::Whole));
        self.send(&mut request, None).await.map_err(|failure| self.fetch_error(failure))
    }

    /// Sends `request` to the server, and returns the response's status and buffered body.
    pub async fn fetch(&self, request: Request<Bytes>) -> Result<(StatusCode, Bytes), FetchError> {
        let (head, body) = self.request(request).await?.into_parts();
        let body = Limited::new(body, MAX_FETCHED_BYTES).collect().await;
        Ok((head.status, body.map_err(|_| self.fetch_error(Failure::BadBody))?.to_bytes()))
    }

    fn fetch_error(&self, failure: Failure) -> FetchError {
        FetchError { origin: self.origin().to_string(), failure }
    }

    /// Takes the request out of `unsent`, sends it, and waits for the head of its response. The
    /// connection keeps the `permit` while it is in use.
    pub(crate) async fn send(
        &self,
        unsent: &mut Option<Request<OutgoingBody>>,
        mut permit: Option<SocketPermit>,
    ) -> Result<Response<Download>, Failure> {
        let request = unsent.as_mut().expect("there is a request to send");
        self.address(request);
        let upload = request.body().progress();
        let is_safe = request.method().is_safe() && request.body().is_end_stream();
        loop {
            let mut started = Instant::now();
            let pooled = self.pool.take(&self.connector, started);
            let is_reused = pooled.is_some();
            let mut connection = if let Some(connection) = pooled {
                connection.next_request.announce(is_safe);
                connection
            } else {
                if let Some(permit) = &permit {
                    self.pool.shrink_to(permit.spare_upstream_sockets());
                }
                let connection = Box::pin(Connection::open(&self.connector)).await;
                started = Instant::now();
                connection.map_err(Failure::Unreachable)?
            };

            let mut sending = pin!(
                connection.sender.try_send_request(unsent.take().expect("it has not been sent"))
            );
            let answer = poll_fn(|context| {
                let deadline = || deadline(started, upload.as_ref(), self.timeout);
                connection.poll_until(
                    context,
                    |context| sending.as_mut().poll(context),
                    Some(deadline),
                )
            });
            let response = match answer.await.map_err(|TimedOut| Failure::TimedOut)? {
                Ok(response) => response,
                Err(mut error) => {
                    *unsent = error.take_message();
                    // The server had closed the connection before any of the request was written.
                    if unsent.is_some() && is_reused {
                        continue;
                    }
                    return Err(Failure::Broken(error.into_error()));
                }
            };

            let now = Instant::now();
            connection.last_response = now;
            connection.permit = permit.take();
            let status = response.status();
            return Ok(response.map(|incoming| {
                let transfer = Transfer {
                    incoming,
                    connection,
                    pool: self.pool.clone(),
                    upload,
                    is_error: status.is_client_error() || status.is_server_error(),
                    timeout: self.timeout,
                    may_pause: false,
                    waiting_since: Some(now),
                };
                Download::new(transfer, status == StatusCode::SWITCHING_PROTOCOLS)
            }));
        }
    }

    /// Gives `request` a `Host`, and a target with no scheme or host in it.
    fn address(&self, request: &mut Request<OutgoingBody>) {
        if request.uri().authority().is_some() {
            let target = request.uri().path_and_query().cloned();
            *request.uri_mut() = target.map_or_else(Uri::default, Uri::from);
        }
        if !request.headers().contains_key(HOST) {
            request.headers_mut().insert(HOST, self.connector.host.clone());
        }
    }
}
