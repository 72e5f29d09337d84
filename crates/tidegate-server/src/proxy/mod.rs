//! The reverse proxy.

mod headers;
mod private_pool;
mod sites;

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_TYPE, EXPECT, HOST};
use http::request::Parts;
use http::{Method, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate::tower::{LateDecisions, Stop};
use tidegate::{Attempt, BodyNeed, Report, Slots, Verdict};
use tidegate_core::answer::Audience;
use tokio::io::{AsyncWriteExt, copy};
use tokio::time::timeout;

use crate::body::{self, Body};
use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::reply::Response;
use crate::upstream::Upstream;
use headers::Hop;
use private_pool::PrivatePool;
pub(crate) use sites::Sites;

/// How long one end of a WebSocket may stay after the other has gone.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(5);

type UpstreamResult = Result<http::Response<Incoming>, HttpError>;

/// Why a request is not forwarded, or is stopped while its body is being forwarded.
enum Rejection {
    Refused(Box<Verdict>),
    HttpError(HttpError),
}

/// The handler of the proxy listener.
pub(crate) struct Proxy {
    pub gate: Arc<Gate>,
    pub sites: Arc<Sites>,
}

impl Proxy {
    async fn proxy_request(
        &self,
        request: Request,
        peer: &Peer<PrivatePool>,
        audience: Audience,
    ) -> Result<Response, Rejection> {
        let Self { gate, sites } = self;
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Err(
                HttpError::new(StatusCode::NOT_IMPLEMENTED, "this is not a forward proxy").into()
            );
        }
        headers::normalize_host(&mut head)?;
        headers::remove_connection_options(&mut head.headers);
        let site = sites.for_request(&head.headers)?;
        let hop = self.hop(peer.address, &mut head.headers);

        let (mut attempt, body, late) = self.decide(&head, body, peer.address).await?;
        if !attempt.verdict().is_allowed() {
            // Reading would send `100 Continue`, which invites the client to upload its body.
            if !head.headers.contains_key(EXPECT) {
                body.discard();
            }
            return Ok(self.refuse(attempt.verdict(), audience));
        }
        gate.log_shadow_refusal(attempt.verdict());

        let upgrade = headers::wants_websocket(&head)
            .then(|| head.extensions.remove::<OnUpgrade>())
            .flatten();
        let private = peer.state.for_request(site, &hop, &head.headers);
        headers::for_upstream(&mut head, &hop, attempt.verdict(), &body, upgrade.is_some());
        if !site.preserves_host {
            head.headers.remove(HOST);
        }
        let keep_private = |answer: &UpstreamResult| {
            let is_challenge =
                answer.as_ref().is_ok_and(|response| response.status() == StatusCode::UNAUTHORIZED);
            if let Some(private) = private.as_ref().filter(|_| is_challenge) {
                peer.state.keep(private.clone());
            }
        };
        if !attempt.awaits_outcome() && !late.are_possible() {
            let upstream = private.as_ref().map_or(&site.upstream, |private| &private.upstream);
            let answer = forward(gate, upstream, head, body).await;
            keep_private(&answer);
            return Ok(self.respond(answer, upgrade, &mut None, attempt.verdict(), audience));
        }

        // A client that hangs up ends this future. The attempt must still be settled, and its slots
        // must stay taken while the site works.
        let own_gate = gate.clone();
        let site = site.clone();
        let own_private = private.clone();
        let settling = gate.servers.spawn(async move {
            let upstream = own_private.as_ref().map_or(&site.upstream, |private| &private.upstream);
            let answer = late
                .unless_stopped(&mut attempt, pin!(forward(&own_gate, upstream, head, body)))
                .await?;
            let slots = attempt.take_slots();
            Ok::<_, Stop>((settle(&own_gate, attempt, &answer).await, answer, slots))
        });
        let (verdict, answer, mut slots) = settling.await.map_err(|_| HttpError::stopping())??;
        keep_private(&answer);
        let response = if verdict.is_allowed() {
            self.respond(answer, upgrade, &mut slots, &verdict, audience)
        } else {
            self.refuse(&verdict, audience)
        };
        let (head, body) = response.into_parts();
        Ok(Response::from_parts(
            head,
            if let Some(slots) = slots { body.with_slots(slots).await } else { body },
        ))
    }

    /// Buffers as much of the body as the rules need, and decides the request. If the body is
    /// streamed instead, a field that arrives later may still stop the request.
    async fn decide(
        &self,
        head: &Parts,
        body: Incoming,
        peer: IpAddr,
    ) -> Result<(Attempt, Body, LateDecisions), Rejection> {
        let limiter = &self.gate.limiter;
        let settings = &self.sites.settings;
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        let has_body = !body.is_end_stream();
        let view = tidegate::Request::new()
            .ip(peer)
            .method(head.method.as_str())
            .path(target)
            .headers(&head.headers)
            .streaming(has_body);
        let max_size = settings.max_key_body;
        let body_timeout = settings.client_timeout.duration();
        let need = if has_body { limiter.needs_body(&view) } else { BodyNeed::No };
        let mut watch = None;
        let mut late = None;
        let body = if need.is_met_by_reading(&head.headers, body.size_hint().exact(), max_size.0) {
            match body::read(body, max_size, body_timeout).await {
                Ok(whole) => Body::Whole(whole),
                Err(error) if error.status.is_server_error() => return Err(error.into()),
                Err(error) => {
                    let refusal = Box::pin(limiter.count_unread(&view)).await;
                    return Err(
                        refusal.map_or(error.into(), |refusal| Rejection::Refused(refusal.into()))
                    );
                }
            }
        } else {
            if need != BodyNeed::No {
                (watch, late) = limiter.watch_body(&view).unzip();
            }
            Body::watched(body, Some(body_timeout), watch)
        };
        let attempt =
            limiter.attempt(&view.body(body.buffered())).await.map_err(HttpError::from)?;
        Ok((attempt, body, late.unwrap_or_default()))
    }

    fn refuse(&self, verdict: &Verdict, audience: Audience) -> Response {
        audience.refusal(verdict, &self.gate.limiter.policy()).map(Body::Whole)
    }

    fn respond(
        &self,
        answer: UpstreamResult,
        upgrade: Option<OnUpgrade>,
        slots: &mut Option<Slots>,
        verdict: &Verdict,
        audience: Audience,
    ) -> Response {
        let answer = answer.and_then(|response| self.relay(response, upgrade, slots));
        let mut response = answer.unwrap_or_else(|error| error.to_response(audience));
        verdict.write_headers(response.headers_mut());
        response
    }

    fn hop(&self, peer: IpAddr, headers: &mut http::HeaderMap) -> Hop {
        let policy = self.gate.limiter.policy();
        if !policy.clients.trusted_proxies.contains(peer) {
            self.gate.warn_of_untrusted_peer(&policy, peer, headers);
        }
        Hop::admit(&policy.clients, peer, self.sites.uses_tls(), headers)
    }

    /// Converts the site's response into the client's. For a WebSocket it starts a tunnel, which
    /// takes the `slots`.
    fn relay(
        &self,
        mut response: http::Response<Incoming>,
        upgrade: Option<OnUpgrade>,
        slots: &mut Option<Slots>,
    ) -> Result<Response, HttpError> {
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            let client = upgrade.ok_or_else(|| {
                HttpError::new(StatusCode::BAD_GATEWAY, "the site switched protocols unasked")
            })?;
            tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response), slots.take()));
        }
        *response.version_mut() = http::Version::HTTP_11;
        headers::for_client(response.headers_mut(), switches);
        // Server-sent events may be far apart, so their stream has no timeout.
        let content_type = response.headers().get(CONTENT_TYPE);
        let is_events =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
        let body_timeout = (!is_events).then(|| self.sites.settings.upstream_timeout.duration());
        Ok(response.map(|body| Body::stream(body, body_timeout)))
    }
}

impl Handler<PrivatePool> for Proxy {
    async fn handle(&self, request: Request, peer: &Peer<PrivatePool>) -> Response {
        let audience = Audience::of(request.headers());
        match self.proxy_request(request, peer, audience).await {
            Ok(response) => response,
            Err(Rejection::Refused(verdict)) => self.refuse(&verdict, audience),
            Err(Rejection::HttpError(error)) => error.to_response(audience),
        }
    }
}

impl From<HttpError> for Rejection {
    fn from(error: HttpError) -> Self {
        Self::HttpError(error)
    }
}

impl From<Stop> for Rejection {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Refused(verdict) => Self::Refused(verdict),
            Stop::Malformed(error) => Self::HttpError(error.into()),
        }
    }
}

async fn forward(gate: &Gate, upstream: &Upstream, head: Parts, mut body: Body) -> UpstreamResult {
    let mut call = gate.limiter.upstream_call();
    let upload = body.track_progress();
    let answer = upstream.forward(head, body).await;
    // A slow client must not make the site look slow, which may lower everyone's limit.
    if let Some((call, upload)) = call.as_mut().zip(upload) {
        call.count_from(upload.latest().into());
    }
    let status = answer.as_ref().map_or_else(|error| error.status, |response| response.status());
    if let Some(call) = call.filter(|_| status.is_server_error()) {
        call.fail();
    }
    answer
}

/// Reports the site's response to the limiter, and returns the final verdict.
async fn settle(gate: &Gate, attempt: Attempt, answer: &UpstreamResult) -> Verdict {
    let report = match answer {
        Ok(response) => Report::Response(response.status(), response.headers()),
        Err(error) if error.status.is_server_error() => Report::Unanswered,
        // The client broke off, perhaps after the site had read its guess: no refund.
        Err(_) => return attempt.verdict().clone(),
    };
    gate.limiter.settle(attempt, report).await
}

/// Copies bytes both ways between two upgraded connections. `_slots` are freed when it ends.
async fn tunnel(client: OnUpgrade, site: OnUpgrade, _slots: Option<Slots>) {
    let Ok((client, site)) = tokio::try_join!(client, site) else { return };
    let [(mut from_client, mut to_client), (mut from_site, mut to_site)] =
        [client, site].map(|end| tokio::io::split(TokioIo::new(end)));
    // Either end may vanish, and the other then sees its connection close.
    let mut up = pin!(async {
        drop((copy(&mut from_client, &mut to_site).await, to_site.shutdown().await))
    });
    let mut down = pin!(async {
        drop((copy(&mut from_site, &mut to_client).await, to_client.shutdown().await))
    });
    let _ = tokio::select! {
        () = &mut up => timeout(HALF_CLOSED_TIMEOUT, down).await,
        () = &mut down => timeout(HALF_CLOSED_TIMEOUT, up).await,
    };
}
