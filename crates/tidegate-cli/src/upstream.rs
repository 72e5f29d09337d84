//! Pooled connections to the site, or to any other HTTP server.

use std::error::Error;
use std::fmt::{self, Display};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use http::request::Parts;
use http::uri::{PathAndQuery, Scheme};
use http::{Request, Response, StatusCode, Uri};
use hyper::body::{Body as _, Incoming};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tidegate_core::policy;
use tidegate_core::policy::ProxySettings;
use tokio::time::{Instant, timeout_at};

use crate::body::{self, Body, BodyError};
use crate::occasional::Occasional;
use crate::reply::Fault;
use crate::server::{KEEPALIVE, tls};

const LONGEST_CONNECT: Duration = Duration::from_secs(10);
/// Below the five seconds after which Node and Apache close a connection, so that a request is
/// seldom written to one that is closing.
const LONGEST_IDLE: Duration = Duration::from_secs(4);

type Connector = HttpsConnector<HttpConnector>;

#[derive(Debug)]
pub(crate) struct Upstream {
    pub origin: policy::Upstream,
    connector: Connector,
    client: Client<Connector, Body>,
    timeout: Duration,
    failures: Arc<Occasional>,
}

enum Failure {
    Silent,
    Failed(legacy::Error),
}

impl Upstream {
    pub(crate) fn new(
        origin: policy::Upstream,
        authorities: Option<&Path>,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(Some(LONGEST_CONNECT));
        let trust = if origin.scheme == Scheme::HTTPS {
            tls::trusting(authorities)
        } else {
            tls::trusting_none()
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
            failures: Arc::default(),
        })
    }

    /// The same server, over connections that are shared with nothing else.
    pub(crate) fn with_own_pool(&self) -> Self {
        Self {
            origin: self.origin.clone(),
            connector: self.connector.clone(),
            client: new_pool(&self.connector),
            timeout: self.timeout,
            failures: self.failures.clone(),
        }
    }

    /// Passes a client's request on, and says what the client is to be told if that fails.
    pub(crate) async fn forward(
        &self,
        head: Parts,
        body: Body,
    ) -> Result<Response<Incoming>, Fault> {
        self.send(head, body).await.map_err(|failure| self.fault(&failure))
    }

    /// Makes a request of the gate's own.
    pub(crate) async fn ask(&self, request: Request<Bytes>) -> anyhow::Result<Response<Incoming>> {
        let (head, body) = request.into_parts();
        self.send(head, Body::Whole(body)).await.map_err(|failure| self.no_answer(&failure))
    }

    /// The same, and reads the whole answer.
    pub(crate) async fn fetch(
        &self,
        request: Request<Bytes>,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let (head, body) = self.ask(request).await?.into_parts();
        let body = body::read(body, ProxySettings::ALL_BODIES, self.timeout).await;
        Ok((
            head.status,
            body.map_err(|_| self.no_answer(&"its body is broken, slow or too large"))?,
        ))
    }

    fn no_answer(&self, cause: &dyn Display) -> anyhow::Error {
        anyhow!("no answer from {}: {cause}", self.origin)
    }

    async fn send(&self, mut head: Parts, body: Body) -> Result<Response<Incoming>, Failure> {
        let target = head.uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder()
            .scheme(self.origin.scheme.clone())
            .authority(self.origin.authority.clone())
            .path_and_query(target);
        head.uri = uri.build().expect("a scheme, an authority and a target make a URI");

        // The site may close a pooled connection just as it is used. A safe request can go again.
        let spare = (head.method.is_safe() && body.is_end_stream()).then(|| head.clone());
        match (self.attempt(head, body).await, spare) {
            (Err(Failure::Failed(error)), Some(head)) if !error.is_connect() => {
                self.attempt(head, Body::empty()).await
            }
            (answer, _) => answer,
        }
    }

    /// The site's time runs from the last that it took of the request, so an upload may be long.
    async fn attempt(&self, head: Parts, mut body: Body) -> Result<Response<Incoming>, Failure> {
        let upload = body.follow();
        let mut response = self.client.request(Request::from_parts(head, body));
        let mut deadline = Instant::now() + self.timeout;
        loop {
            if let Ok(answer) = timeout_at(deadline, &mut response).await {
                return answer.map_err(Failure::Failed);
            }
            let later = upload.as_ref().map(|upload| upload.latest() + self.timeout);
            deadline = later.filter(|later| *later > deadline).ok_or(Failure::Silent)?;
        }
    }

    fn fault(&self, failure: &Failure) -> Fault {
        if let Some(clients) = failure.causes().find_map(|cause| cause.downcast_ref::<BodyError>())
        {
            return clients.as_request_fault();
        }
        if self.failures.is_due() {
            tracing::warn!("a request to {} failed: {failure}", self.origin);
        }
        let mut io_errors = failure.causes().filter_map(|cause| cause.downcast_ref::<io::Error>());
        match matches!(failure, Failure::Silent)
            || io_errors.any(|error| error.kind() == io::ErrorKind::TimedOut)
        {
            true => Fault::new(StatusCode::GATEWAY_TIMEOUT, "the site did not answer in time"),
            false => Fault::new(
                StatusCode::BAD_GATEWAY,
                "the site cannot be reached, or its answer was broken",
            ),
        }
    }
}

fn new_pool(connector: &Connector) -> Client<Connector, Body> {
    Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(LONGEST_IDLE)
        .http1_writev(false)
        .build(connector.clone())
}

impl Failure {
    fn causes(&self) -> impl Iterator<Item = &(dyn Error + 'static)> {
        let first = match self {
            Self::Silent => None,
            Self::Failed(error) => Some(error as &(dyn Error + 'static)),
        };
        std::iter::successors(first, |cause| (*cause).source())
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.causes().last() {
            Some(cause) => write!(f, "{cause}"),
            None => f.write_str("it does not answer in time"),
        }
    }
}
