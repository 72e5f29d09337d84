//! What the proxy does before and after its layer: routing a request, and relaying its response.

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, EXPECT};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use hyper::upgrade::OnUpgrade;
use tidegate::http::Audience;
use tidegate::tower::{self, Tidegate, TidegateLayer};
use tower_layer::Layer;
use tower_service::Service;

use super::forward::{Forward, Route};
use super::headers::{self, Hop};
use super::private_pool::PrivatePool;
use super::sites::Sites;
use super::tunnel::tunnel;
use crate::body::{self, Body, Source};
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::reply::Response;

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
        let layer = TidegateLayer::new(gate.limiter.clone())
            .peer(|head| head.extensions.get::<Route>().map(|route| route.hop.peer))
            .body_limits(body::limits(sites.settings.max_key_body, client_timeout))
            .without_grpc()
            .finish_after_hang_up(move |settling| drop(spawning_gate.servers.spawn(settling)));
        Self { service: layer.layer(Forward { gate: gate.clone(), client_timeout }), gate, sites }
    }

    /// Finds the request's site, and removes the headers that its client must not set. For a
    /// WebSocket it also returns the client's end.
    fn route(
        &self,
        head: &mut Parts,
        peer: &Peer<PrivatePool>,
        audience: Audience,
    ) -> Result<(Route, Option<OnUpgrade>), HttpError> {
        if head.method == Method::CONNECT {
            return Err(HttpError::new(StatusCode::NOT_IMPLEMENTED, "this is not a forward proxy"));
        }
        headers::normalize_host(head)?;
        headers::remove_connection_options(&mut head.headers);
        let site = self.sites.for_request(&head.headers)?.clone();
        let hop = self.hop(peer.address, &mut head.headers);
        let private_pool = peer.state.clone();
        let upgrade =
            headers::wants_websocket(head).then(|| head.extensions.remove::<OnUpgrade>()).flatten();
        Ok((Route { site, private_pool, hop, audience, is_websocket: upgrade.is_some() }, upgrade))
    }

    fn hop(&self, peer: IpAddr, headers: &mut HeaderMap) -> Hop {
        let policy = self.gate.limiter.policy();
        if !policy.clients.trusted_proxies.contains(peer) {
            self.gate.warn_of_untrusted_peer(&policy, peer, headers);
        }
        Hop::admit(&policy.clients, peer, self.sites.uses_tls(), headers)
    }

    /// Converts the layer's response into the client's. For a WebSocket it starts a tunnel, which
    /// takes the request's slots.
    fn relay(
        &self,
        mut response: http::Response<tower::Body<Source>>,
        upgrade: Option<OnUpgrade>,
    ) -> Response {
        let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        *response.version_mut() = http::Version::HTTP_11;
        headers::for_client(response.headers_mut(), upgrade.is_some());
        if let Some(client) = upgrade {
            tokio::spawn(tunnel(
                client,
                hyper::upgrade::on(&mut response),
                response.body_mut().take_slots(),
            ));
        }

        // Server-sent events may be far apart, so their stream has no timeout.
        let content_type = response.headers().get(CONTENT_TYPE);
        let is_events =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
        let body_timeout = (!is_events).then(|| self.sites.settings.upstream_timeout.duration());
        response.map(|body| Body::stream(body, body_timeout))
    }
}

impl Handler<PrivatePool> for Proxy {
    async fn handle(&self, request: Request, peer: &Peer<PrivatePool>) -> Response {
        let (mut head, body) = request.into_parts();
        let body = Source::upload(body, head.headers.contains_key(EXPECT));
        let audience = Audience::of(&head.headers);
        let (route, upgrade) = match self.route(&mut head, peer, audience) {
            Ok(routed) => routed,
            Err(error) => return error.to_response(audience),
        };

        head.extensions.insert(route);

        // The service is always ready.
        let Ok(response) = self.service.clone().call(http::Request::from_parts(head, body)).await;

        self.relay(response, upgrade)
    }
}
