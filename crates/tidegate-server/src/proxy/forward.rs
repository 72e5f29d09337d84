//! The service behind the proxy's layer, which sends admitted requests to the site.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::HOST;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tidegate::Verdict;
use tidegate::http::Audience;
use tidegate::tower::{self, NoSiteResponse};
use tower_service::Service;

use super::headers::{self, Hop};
use super::private_pool::{PrivatePool, PrivateUpstream};
use super::sites::Site;
use crate::body::{Body, Source};
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::upstream::{PendingRequest, Upstream};

/// Where a request is to go, and how it came. It travels among the request's extensions.
#[derive(Clone)]
pub(super) struct Route {
    pub site: Arc<Site>,
    /// The client's own connections, for requests that must not use the shared ones.
    pub private_pool: PrivatePool,
    pub hop: Hop,
    pub audience: Audience,
    pub is_websocket: bool,
}

/// Forwards each request by its [`Route`]. If the site gives no response, it makes an error page.
#[derive(Clone)]
pub(super) struct Forward {
    pub gate: Arc<Gate>,
    /// How long a client's upload may stall.
    pub client_timeout: Duration,
}

impl Route {
    /// The connections to use: the client's `private` ones if it has any, or else the shared ones.
    fn upstream<'u>(&'u self, private: Option<&'u PrivateUpstream>) -> &'u Upstream {
        private.map_or(&self.site.upstream, |private| &private.upstream)
    }
}

impl Service<Request<tower::Body<Source>>> for Forward {
    type Response = Response<Source>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Source>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<tower::Body<Source>>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let mut extensions = std::mem::take(&mut head.extensions);
        let route: Route = extensions.remove().expect("the proxy has routed the request");
        let verdict: &Verdict = extensions.get().expect("the layer has admitted the request");
        self.gate.log_shadow_refusal(verdict);

        let body = Body::stream(body, Some(self.client_timeout));
        headers::for_upstream(&mut head, &route.hop, verdict, &body, route.is_websocket);
        if !route.site.preserves_host {
            head.headers.remove(HOST);
        }
        let private = route.private_pool.for_request(&route.site, &route.hop, &head.headers);
        let request = route.upstream(private.as_deref()).prepare(head, body);
        let gate = self.gate.clone();
        Box::pin(async move {
            Ok(match forward(&gate, &route, private, request).await {
                Ok(response) => response.map(Source::download),
                Err(error) => error_page(&error, route.audience),
            })
        })
    }
}

async fn forward(
    gate: &Gate,
    route: &Route,
    private: Option<Arc<PrivateUpstream>>,
    mut request: PendingRequest,
) -> Result<Response<Incoming>, HttpError> {
    let mut call = gate.limiter.upstream_call();
    let answer = route.upstream(private.as_deref()).answer_to(&mut request).await;

    // A slow client must not make the site look slow, which may lower everyone's limit.
    if let Some((call, upload)) = call.as_mut().zip(request.upload) {
        call.count_from(upload.latest().into());
    }
    let status = answer.as_ref().map_or_else(|error| error.status, Response::status);
    if let Some(call) = call.filter(|_| status.is_server_error()) {
        call.fail();
    }
    if let Some(private) = private.filter(|_| status == StatusCode::UNAUTHORIZED) {
        route.private_pool.keep(private);
    }
    if status == StatusCode::SWITCHING_PROTOCOLS && !route.is_websocket {
        return Err(HttpError::new(StatusCode::BAD_GATEWAY, "the site switched protocols unasked"));
    }
    answer
}

/// The page for `error`, marked so that no rule takes it for the site's response.
fn error_page(error: &HttpError, audience: Audience) -> Response<Source> {
    let mut page = error.to_page(audience).map(Source::page);
    let cause = if error.status.is_server_error() {
        NoSiteResponse::SiteFailed
    } else {
        NoSiteResponse::RequestBroken
    };
    page.extensions_mut().insert(cause);
    page
}
