//! Pooled connections to the site, or to any other HTTP server.

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::uri::{PathAndQuery, Scheme};
use http::{Request, Response, StatusCode, Uri};
use hyper::body::{Body as _, Incoming};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::time::{Instant, timeout_at};

use crate::body::{self, Body, BodyError, Progress};
use crate::config;
use crate::config::ProxySettings;
use crate::http_error::HttpError;
use crate::listen::KEEPALIVE;
use crate::log_throttle::LogThrottle;
use crate::tls::{self, TlsError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Node and Apache close an idle connection after five seconds. Staying below that makes it rare to
/// write a request to a connection that is closing.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

type Connector = HttpsConnector<HttpConnector>;

/// An HTTP/1.1 client for one server, with a pool of connections.
#[derive(Debug)]
pub struct Upstream {
    origin: config::Upstream,
    connector: Connector,
    client: Client<Connector, Body>,
    timeout: Duration,
    failure_log: Arc<LogThrottle>,
}

/// A server gave no usable response. Check that the server in the message is running and reachable.
#[derive(Debug, thiserror::Error)]
#[error("no answer from {origin}: {failure}")]
pub struct FetchError {
    origin: String,
    failure: Failure,
}

/// A request that is sent once [`Upstream::answer_to`] is awaited. It is much smaller than the
/// request itself, and so is every future that holds it.
pub(crate) struct PendingRequest {
    response: ResponseFuture,
    /// When the server last accepted a piece of the body, if that is a stream.
    pub upload: Option<Progress>,
    /// The site may close a pooled connection just as it is used. A safe request can go again.
    retry_head: Option<Box<Parts>>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("it does not answer in time")]
    TimedOut,
    #[error("{}", root_cause(.0))]
    Transport(legacy::Error),
    #[error("its body is broken, slow or too large")]
    BadBody,
}

impl Upstream {
    /// Creates a client that waits up to `timeout` for each response. For HTTPS it trusts the
    /// certificate authorities in the PEM file `authorities`, or else the system's.
    pub fn new(
        origin: config::Upstream,
        authorities: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self, TlsError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let trust = if origin.scheme == Scheme::HTTPS {
            tls::client_config(authorities)
        } else {
            tls::client_config_without_roots()
        }?;
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(trust)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        Ok(Self {
            origin,
            client: new_pool(&connector),
            connector,
            timeout,
            failure_log: Arc::default(),
        })
    }

    /// Returns the server's scheme, host and port.
    pub fn origin(&self) -> &config::Upstream {
        &self.origin
    }

    /// Returns a client for the same server, with a new pool that no other client shares.
    pub(crate) fn with_own_pool(&self) -> Self {
        Self {
            origin: self.origin.clone(),
            connector: self.connector.clone(),
            client: new_pool(&self.connector),
            timeout: self.timeout,
            failure_log: self.failure_log.clone(),
        }
    }

    /// Addresses a request to this server.
    pub(crate) fn prepare(&self, mut head: Parts, mut body: Body) -> PendingRequest {
        let target = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder()
            .scheme(self.origin.scheme.clone())
            .authority(self.origin.authority.clone())
            .path_and_query(target);
        head.uri = uri.build().expect("a scheme, an authority and a target make a URI");

        let can_retry = head.method.is_safe() && body.is_end_stream();
        PendingRequest {
            retry_head: can_retry.then(|| Box::new(head.clone())),
            upload: body.track_progress(),
            response: self.client.request(Request::from_parts(head, body)),
        }
    }

    /// Forwards a client's request. An error is the one to send to that client.
    pub(crate) async fn answer_to(
        &self,
        request: &mut PendingRequest,
    ) -> Result<Response<Incoming>, HttpError> {
        self.send(request).await.map_err(|failure| self.error_for_client(&failure))
    }

    /// Sends a request that the gate itself makes, and returns the response with its body unread.
    pub(crate) async fn request(
        &self,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, FetchError> {
        let (head, body) = request.into_parts();
        let mut request = self.prepare(head, Body::Whole(body));
        self.send(&mut request).await.map_err(|failure| self.fetch_error(failure))
    }

    /// Sends `request` to the server, and returns the response's status and buffered body.
    pub async fn fetch(&self, request: Request<Bytes>) -> Result<(StatusCode, Bytes), FetchError> {
        let (head, body) = self.request(request).await?.into_parts();
        let body = body::read(body, ProxySettings::ALL_BODIES, self.timeout)
            .await
            .map_err(|_| self.fetch_error(Failure::BadBody))?;
        Ok((head.status, body))
    }

    fn fetch_error(&self, failure: Failure) -> FetchError {
        FetchError { origin: self.origin.to_string(), failure }
    }

    /// The timeout restarts whenever the server accepts more of the body, so that a long upload
    /// does not time out.
    async fn send(&self, request: &mut PendingRequest) -> Result<Response<Incoming>, Failure> {
        let mut deadline = Instant::now() + self.timeout;
        loop {
            match timeout_at(deadline, &mut request.response).await {
                Ok(Err(error))
                    if !error.is_connect()
                        && let Some(head) = request.retry_head.take() =>
                {
                    request.response =
                        self.client.request(Request::from_parts(*head, Body::empty()));
                    deadline = Instant::now() + self.timeout;
                }
                Ok(answer) => return answer.map_err(Failure::Transport),
                Err(_) => {
                    let later =
                        request.upload.as_ref().map(|upload| upload.latest() + self.timeout);
                    deadline = later.filter(|later| *later > deadline).ok_or(Failure::TimedOut)?;
                }
            }
        }
    }

    /// Logs a failure to forward a request, and returns the error that the client should get.
    fn error_for_client(&self, failure: &Failure) -> HttpError {
        if let Some(error) = failure.causes().find_map(|cause| cause.downcast_ref::<BodyError>()) {
            return error.to_http_error();
        }
        if self.failure_log.should_log() {
            tracing::warn!("a request to {} failed: {failure}", self.origin);
        }
        let mut io_errors = failure.causes().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let timed_out = matches!(failure, Failure::TimedOut)
            || io_errors.any(|error| error.kind() == io::ErrorKind::TimedOut);
        if timed_out {
            HttpError::new(StatusCode::GATEWAY_TIMEOUT, "the site did not answer in time")
        } else {
            HttpError::new(
                StatusCode::BAD_GATEWAY,
                "the site cannot be reached, or its answer was broken",
            )
        }
    }
}

fn new_pool(connector: &Connector) -> Client<Connector, Body> {
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .http1_writev(false)
        .build(connector.clone())
}

impl Failure {
    fn causes(&self) -> impl Iterator<Item = &(dyn Error + 'static)> {
        let first = match self {
            Self::TimedOut | Self::BadBody => None,
            Self::Transport(error) => Some(error as &(dyn Error + 'static)),
        };
        std::iter::successors(first, |cause| (*cause).source())
    }
}

fn root_cause<'e>(error: &'e (dyn Error + 'static)) -> &'e (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
