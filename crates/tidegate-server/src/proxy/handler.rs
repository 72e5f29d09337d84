//! What the proxy does before and after its layer: routing a request, and relaying its response.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::BodyExt;
use tidegate::http::Audience;
use tidegate::tower::{self, MadeByLayer, Tidegate, TidegateLayer};
use tidegate_core::request::OwnedRequest;
use tokio::time::timeout;
use tower_layer::Layer;
use tower_service::Service;

use super::forward::{Forward, Forwarder, Route};
use super::headers::{self, Hop};
use super::private_pool::PrivatePool;
use super::sites::Sites;
use super::tunnel::{tunnel, until_blocked};
use crate::access_log::{Entry, LoggedBody};
use crate::body::{ExchangeMemory, Upload};
use crate::capacity::Exchange;
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::log_throttle::LogThrottle;
use crate::reply::{Body, Response};
use crate::upstream::Download;

/// How long a WebSocket waits for room. It has a connection already, which others may be waiting for.
const WEBSOCKET_WAIT: Duration = Duration::from_millis(250);
/// A line of the access log up to this size is part of its request's memory.
const USUAL_LINE_BYTES: usize = 2 << 10;

/// The handler of the proxy listener.
pub(crate) struct Proxy {
    gate: Arc<Gate>,
    sites: Arc<Sites>,
    service: Tidegate<Forward>,
}

impl Proxy {
    pub(crate) fn new(gate: Arc<Gate>, sites: Arc<Sites>) -> Self {
        let client_timeout = sites.settings.client_timeout.duration();
        let spawning_gate = gate.clone();
        let limiter = gate.limiter.clone();
        let layer = TidegateLayer::new(gate.limiter.clone())
            .peer(|head| Some(route_of(head).hop.address_for_rules))
            .max_key_body(sites.settings.max_key_body.0)
            .body_timeout(client_timeout)
            .body_memory(|head| ExchangeMemory(route_of(head).exchange.clone()))
            .on_body(move |head, request| {
                if let Some(entry) = &route_of(head).entry {
                    entry.note_body(&limiter, request);
                }
            })
            .without_grpc()
            .finish_after_hang_up(move |settling| drop(spawning_gate.servers.spawn(settling)));
        let forwarder =
            Forwarder { gate: gate.clone(), client_timeout, failure_log: LogThrottle::default() };
        Self { service: layer.layer(Forward(Arc::new(forwarder))), gate, sites }
    }

    /// Finds the request's site, and removes the headers that its client must not set.
    fn route(
        &self,
        head: &mut Parts,
        exchange: &Arc<Exchange>,
        peer: &Peer<PrivatePool>,
        audience: Audience,
    ) -> Result<Route, HttpError> {
        if head.method == Method::CONNECT {
            return Err(HttpError::new(StatusCode::NOT_IMPLEMENTED, "this is not a forward proxy"));
        }
        headers::normalize_host(head)?;
        headers::remove_connection_options(&mut head.headers);
        let site = self.sites.for_request(&head.headers)?.clone();
        let hop = self.hop(peer.address, &mut head.headers);
        if hop.client != hop.peer {
            exchange.occupant.set_forwarded_client(hop.client);
        }
        Ok(Route {
            entry: self.begin_entry(head, hop.client, exchange),
            site,
            private_pool: peer.state.clone(),
            hop,
            audience,
            exchange: exchange.clone(),
            websocket: headers::wants_websocket(head).then(Arc::default),
        })
    }

    fn hop(&self, peer: IpAddr, headers: &mut HeaderMap) -> Hop {
        let policy = self.gate.limiter.policy();
        if !policy.clients.trusted_proxies.contains(peer) {
            self.gate.warn_of_untrusted_peer(&policy, peer, headers);
        }
        Hop::admit(&policy.clients, peer, self.sites.uses_tls(), headers)
    }

    /// Begins a request's line in the access log, if there is one.
    fn begin_entry(&self, head: &Parts, client: IpAddr, exchange: &Exchange) -> Option<Arc<Entry>> {
        let Gate { access_log, limiter, .. } = &*self.gate;
        let entry =
            Entry::begin(access_log.as_ref()?, limiter, client, head, &as_request(head, client));
        if let memory @ USUAL_LINE_BYTES.. = entry.memory() {
            exchange.count_memory(memory);
        }
        Some(entry)
    }

    /// Answers a request that no rule has seen with `error`, and logs it.
    #[cold]
    fn reject(&self, head: &Parts, body: &Upload, peer: IpAddr, error: &HttpError) -> Response {
        let client = self.gate.limiter.policy().clients.client(peer, Some(&head.headers));
        logged(
            error.to_response(Audience::of(&head.headers)),
            self.begin_entry(head, client, &body.exchange),
        )
    }

    /// Takes a routed request through the layer.
    fn call(
        &self,
        mut head: Parts,
        body: Upload,
        route: Route,
    ) -> <Tidegate<Forward> as Service<Request>>::Future {
        head.extensions.insert(route);
        // The service is always ready.
        self.service.clone().call(Request::from_parts(head, body))
    }

    /// Forwards a request for a WebSocket. If the site agrees, a tunnel takes over the connection,
    /// with the request's slots.
    async fn open_websocket(
        &self,
        head: Parts,
        body: Upload,
        route: Route,
        peer: &Peer<PrivatePool>,
    ) -> Response {
        let occupant = route.exchange.occupant.clone();
        // The socket to the site counts as a connection, so that it leaves room for other requests.
        let claim = timeout(WEBSOCKET_WAIT, occupant.claim_connection(Instant::now(), false));
        let Ok(Some(permit)) = claim.await else {
            return logged(HttpError::busy().to_response(route.audience), route.entry);
        };
        let handshake = OwnedRequest::new(&as_request(&head, route.hop.peer));
        let site = route.websocket.clone().unwrap_or_default();
        let entry = route.entry.clone();

        let Ok(mut response) = self.call(head, body, route).await;
        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if let Some(site) = site.lock().take().filter(|_| is_switching) {
            let slots = response.body_mut().take_slots();
            let limiter = self.gate.limiter.clone();
            let entry = entry.clone();
            occupant.count_memory(entry.as_ref().map_or(0, |entry| entry.memory()));
            peer.after_upgrade(async move |client| {
                tokio::select! {
                    () = tunnel(client, site, &occupant) => {}
                    () = until_blocked(&limiter, &handshake) => {}
                }
                drop((slots, permit, entry));
            });
        }
        relay(response, entry)
    }
}

impl Handler<PrivatePool> for Proxy {
    async fn handle(&self, request: Request, peer: &Peer<PrivatePool>) -> Response {
        let (mut head, body) = request.into_parts();
        let audience = Audience::of(&head.headers);
        let route = match self.route(&mut head, &body.exchange, peer, audience) {
            Ok(route) => route,
            Err(error) => return self.reject(&head, &body, peer.address, &error),
        };
        if route.websocket.is_some() {
            return Box::pin(self.open_websocket(head, body, route, peer)).await;
        }
        let entry = route.entry.clone();
        let Ok(response) = self.call(head, body, route).await;
        relay(response, entry)
    }

    fn turn_away(&self, request: Request, peer: &Peer<PrivatePool>) -> Response {
        let (head, body) = request.into_parts();
        self.reject(&head, &body, peer.address, &HttpError::busy())
    }

    fn is_trusted_proxy(&self, peer: IpAddr) -> bool {
        self.gate.limiter.policy().clients.trusted_proxies.contains(peer)
    }
}

/// Describes the head of a request from `peer`, as the rules see it.
fn as_request(head: &Parts, peer: IpAddr) -> tidegate::Request<'_> {
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    tidegate::Request::new()
        .ip(peer)
        .method(head.method.as_str())
        .path(target)
        .headers(&head.headers)
}

fn route_of(head: &Parts) -> &Route {
    head.extensions.get().expect("the proxy has routed the request")
}

/// Converts the layer's response into the client's.
fn relay(
    mut response: http::Response<tower::Body<Download>>,
    entry: Option<Arc<Entry>>,
) -> Response {
    if let Some(entry) = &entry
        && let Some(MadeByLayer { refusal, .. }) = response.extensions_mut().remove()
    {
        match refusal {
            Some(verdict) => entry.note_verdict(*verdict),
            None if response.status().is_client_error() => entry.note_malformed(),
            None => {}
        }
    }
    let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    *response.version_mut() = http::Version::HTTP_11;
    headers::for_client(response.headers_mut(), is_switching);
    logged(response.map(Body::Proxied), entry)
}

/// Has `response` complete its request's line in the access log, if there is one.
fn logged(response: Response, entry: Option<Arc<Entry>>) -> Response {
    let Some(entry) = entry else { return response };
    entry.note_status(response.status());
    response.map(|body| Body::Other(LoggedBody { body, entry }.boxed_unsync()))
}
