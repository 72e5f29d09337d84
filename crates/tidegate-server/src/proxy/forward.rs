//! The service behind the proxy's layer, which sends admitted requests to the site.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::{CONTENT_TYPE, HOST};
use http::{Request, Response, StatusCode};
use parking_lot::Mutex;
use tidegate::Verdict;
use tidegate::http::Audience;
use tidegate::tower::{self, NoSiteResponse};
use tower_service::Service;

use super::headers::{self, Hop};
use super::private_pool::{PrivatePool, PrivateUpstream};
use super::sites::Site;
use crate::access_log::Entry;
use crate::body::{OutgoingBody, Upload};
use crate::capacity::Exchange;
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::log_throttle::LogThrottle;
use crate::socket::Upgraded;
use crate::upstream::{Download, Failure, Upstream};

/// Where a request is to go, and how it came. It travels among the request's extensions.
#[derive(Clone)]
pub(super) struct Route {
    pub site: Arc<Site>,
    /// The client's own connections, for requests that must not use the shared ones.
    pub private_pool: PrivatePool,
    pub hop: Hop,
    pub audience: Audience,
    pub exchange: Arc<Exchange>,
    /// The request's line in the access log, if there is one.
    pub entry: Option<Arc<Entry>>,
    /// For a WebSocket, where to leave the site's connection once it has switched protocols.
    pub websocket: Option<Arc<Mutex<Option<Upgraded>>>>,
}

/// Forwards each request by its [`Route`]. If the site gives no response, it makes an error page.
#[derive(Clone)]
pub(super) struct Forward(pub Arc<Forwarder>);

pub(super) struct Forwarder {
    pub gate: Arc<Gate>,
    /// How long a client's upload may stall.
    pub client_timeout: Duration,
    pub failure_log: LogThrottle,
}

/// Why a request has no response from the site: what its client is told, and what the rules are.
struct NotForwarded(HttpError, NoSiteResponse);

impl Service<Request<tower::Body<Upload>>> for Forward {
    type Response = Response<Download>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Download>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<tower::Body<Upload>>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let mut extensions = std::mem::take(&mut head.extensions);
        let route: Route = extensions.remove().expect("the proxy has routed the request");
        let verdict: Verdict = extensions.remove().expect("the layer has admitted the request");
        self.0.gate.log_shadow_refusal(&verdict);

        let body = OutgoingBody::stream(body, self.0.client_timeout);
        headers::for_upstream(&mut head, &route.hop, &verdict, &body, route.websocket.is_some());
        if let Some(entry) = &route.entry {
            entry.note_verdict(verdict);
        }
        if !route.site.preserves_host {
            head.headers.remove(HOST);
        }
        let private = route.private_pool.for_request(&route.site, &route.hop, &head.headers);
        let mut request = Some(Request::from_parts(head, body));
        let forwarder = self.0.clone();
        Box::pin(async move {
            let forwarded = tokio::select! {
                biased;
                forwarded = forwarder.forward(&route, private, &mut request) => Some(forwarded),
                () = poll_fn(|context| route.exchange.occupant.poll_closed(context)) => None,
            };
            let forwarded = forwarded.unwrap_or_else(|| {
                let cause = if request.is_some() {
                    NoSiteResponse::NotSent
                } else {
                    NoSiteResponse::RequestBroken
                };
                Err(NotForwarded(HttpError::busy(), cause))
            });
            match (&route.entry, &forwarded) {
                (None, _) => {}
                (Some(entry), Ok(response)) => {
                    entry.note_site_response(
                        &forwarder.gate.limiter,
                        response.status(),
                        response.headers(),
                    );
                }
                (Some(entry), Err(NotForwarded(_, cause))) => entry.note_no_site_response(*cause),
            }
            Ok(forwarded.unwrap_or_else(|failure| failure.into_page(route.audience)))
        })
    }
}

impl Forwarder {
    async fn forward(
        &self,
        route: &Route,
        private: Option<Arc<PrivateUpstream>>,
        request: &mut Option<Request<OutgoingBody>>,
    ) -> Result<Response<Download>, NotForwarded> {
        let upstream = private.as_ref().map_or(&route.site.upstream, |private| &private.upstream);
        let mut call = self.gate.limiter.upstream_call();
        let occupant = &route.exchange.occupant;
        let permit = match occupant.try_claim_upstream_socket() {
            Some(permit) => permit,
            None => Box::pin(occupant.wait_for_upstream_socket(upstream.timeout))
                .await
                .ok_or_else(|| NotForwarded(HttpError::busy(), NoSiteResponse::NotSent))?,
        };

        let upload = request.as_ref().and_then(|request| request.body().progress());
        let answer = upstream.send(request, Some(permit)).await;
        let answer = answer.map_err(|failure| self.explain(upstream, &failure));

        // A slow client must not make the site look slow, which may lower everyone's limit.
        if let Some((call, upload)) = call.as_mut().zip(upload) {
            call.count_from(upload.latest().into());
        }
        let status = answer.as_ref().map_or_else(|failure| failure.0.status, Response::status);
        if let Some(call) = call.filter(|_| status.is_server_error()) {
            call.fail();
        }
        if let Some(private) = private.filter(|_| status == StatusCode::UNAUTHORIZED) {
            route.private_pool.keep(private);
        }

        let mut response = answer?;
        if status == StatusCode::SWITCHING_PROTOCOLS {
            let Some(websocket) = &route.websocket else {
                let error =
                    HttpError::new(StatusCode::BAD_GATEWAY, "the site switched protocols unasked");
                return Err(NotForwarded(error, NoSiteResponse::AnswerLost));
            };
            *websocket.lock() = response.body_mut().take_upgraded();
        }
        let content_type = response.headers().get(CONTENT_TYPE);
        if content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream")) {
            response.body_mut().allow_pauses();
        }
        Ok(response)
    }

    /// Logs a `failure` of the site, and returns what it means for the client and the rules.
    #[cold]
    fn explain(&self, upstream: &Upstream, failure: &Failure) -> NotForwarded {
        if let Some(error) = failure.body_error() {
            return NotForwarded(error.to_http_error(), NoSiteResponse::RequestBroken);
        }
        if self.failure_log.should_log() {
            tracing::warn!("a request to {} failed: {failure}", upstream.origin());
        }
        let error = if failure.is_timeout() {
            HttpError::new(StatusCode::GATEWAY_TIMEOUT, "the site did not answer in time")
        } else {
            HttpError::new(
                StatusCode::BAD_GATEWAY,
                "the site cannot be reached, or its answer was broken",
            )
        };
        let cause = if failure.may_have_been_read() {
            NoSiteResponse::AnswerLost
        } else {
            NoSiteResponse::NotSent
        };
        NotForwarded(error, cause)
    }
}

impl NotForwarded {
    /// Returns the error's page, marked so that no rule takes it for the site's response.
    fn into_page(self, audience: Audience) -> Response<Download> {
        let mut page = self.0.to_page(audience).map(Download::whole);
        page.extensions_mut().insert(self.1);
        page
    }
}
