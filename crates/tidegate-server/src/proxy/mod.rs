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
use crate::http_error::Fault;
use crate::listen::{Handler, Peer, Request};
use crate::reply::Response;
use crate::upstream::Upstream;
use headers::Hop;
use private_pool::PrivatePool;
pub(crate) use sites::Sites;

/// How long one end of a WebSocket may stay after the other has gone.
const HALF_CLOSED: Duration = Duration::from_secs(5);

type Answer = Result<http::Response<Incoming>, Fault>;

/// Why a request is not forwarded, or not to its end.
enum TurnedAway {
    Refused(Box<Verdict>),
    Fault(Fault),
}

pub(crate) struct Proxy {
    pub gate: Arc<Gate>,
    pub sites: Arc<Sites>,
}

impl Proxy {
    async fn pass(
        &self,
        request: Request,
        peer: &Peer<PrivatePool>,
        audience: Audience,
    ) -> Result<Response, TurnedAway> {
        let Self { gate, sites } = self;
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Err(
                Fault::new(StatusCode::NOT_IMPLEMENTED, "this is not a forward proxy").into()
            );
        }
        headers::settle_host(&mut head)?;
        headers::drop_nominated(&mut head.headers);
        let site = sites.of(&head.headers)?;
        let hop = self.hop(peer.address, &mut head.headers);

        let (mut attempt, body, late) = self.decide(&head, body, peer.address).await?;
        if !attempt.verdict().is_allowed() {
            // Reading would tell a client that waits for leave to send its body.
            if !head.headers.contains_key(EXPECT) {
                body.discard();
            }
            return Ok(self.refuse(attempt.verdict(), audience));
        }
        gate.notice_shadows(attempt.verdict());

        let upgrade = headers::wants_websocket(&head)
            .then(|| head.extensions.remove::<OnUpgrade>())
            .flatten();
        let private = peer.state.for_request(site, &hop, &head.headers);
        headers::for_upstream(&mut head, &hop, attempt.verdict(), &body, upgrade.is_some());
        if !site.preserves_host {
            head.headers.remove(HOST);
        }
        let keep_private = |answer: &Answer| {
            let asks_for_more =
                answer.as_ref().is_ok_and(|response| response.status() == StatusCode::UNAUTHORIZED);
            if let Some(private) = private.as_ref().filter(|_| asks_for_more) {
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
        // held while the site works.
        let (own_gate, site, own_private) = (gate.clone(), site.clone(), private.clone());
        let settling = gate.servers.spawn(async move {
            let upstream = own_private.as_ref().map_or(&site.upstream, |private| &private.upstream);
            let answer = late
                .unless_stopped(&mut attempt, pin!(forward(&own_gate, upstream, head, body)))
                .await?;
            let slots = attempt.take_slots();
            Ok::<_, Stop>((settle(&own_gate, attempt, &answer).await, answer, slots))
        });
        let (verdict, answer, mut slots) = settling.await.map_err(|_| Fault::stopping())??;
        keep_private(&answer);
        let response = if verdict.is_allowed() {
            self.respond(answer, upgrade, &mut slots, &verdict, audience)
        } else {
            self.refuse(&verdict, audience)
        };
        let (head, body) = response.into_parts();
        Ok(Response::from_parts(
            head,
            if let Some(slots) = slots { body.holding(slots).await } else { body },
        ))
    }

    /// Reads as much of the body as the rules need. A body that streams on may still stop the request.
    async fn decide(
        &self,
        head: &Parts,
        body: Incoming,
        peer: IpAddr,
    ) -> Result<(Attempt, Body, LateDecisions), TurnedAway> {
        let (limiter, settings) = (&self.gate.limiter, &self.sites.settings);
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        let has_body = !body.is_end_stream();
        let view = tidegate::Request::new()
            .ip(peer)
            .method(head.method.as_str())
            .path(target)
            .headers(&head.headers)
            .streaming(has_body);
        let (cap, patience) = (settings.max_key_body, settings.client_timeout.duration());
        let need = if has_body { limiter.needs_body(&view) } else { BodyNeed::No };
        let (mut watch, mut late) = (None, None);
        let body = if need.is_met_by_reading(&head.headers, body.size_hint().exact(), cap.0) {
            match body::read(body, cap, patience).await {
                Ok(whole) => Body::Whole(whole),
                Err(fault) if fault.status.is_server_error() => return Err(fault.into()),
                Err(fault) => {
                    let refusal = Box::pin(limiter.count_unread(&view)).await;
                    return Err(
                        refusal.map_or(fault.into(), |refusal| TurnedAway::Refused(refusal.into()))
                    );
                }
            }
        } else {
            if need != BodyNeed::No {
                (watch, late) = limiter.watch_body(&view).unzip();
            }
            Body::watched(body, Some(patience), watch)
        };
        let attempt = limiter.attempt(&view.body(body.held())).await.map_err(Fault::from)?;
        Ok((attempt, body, late.unwrap_or_default()))
    }

    fn refuse(&self, verdict: &Verdict, audience: Audience) -> Response {
        audience.refusal(verdict, &self.gate.limiter.policy()).map(Body::Whole)
    }

    fn respond(
        &self,
        answer: Answer,
        upgrade: Option<OnUpgrade>,
        slots: &mut Option<Slots>,
        verdict: &Verdict,
        audience: Audience,
    ) -> Response {
        let answer = answer.and_then(|response| self.relay(response, upgrade, slots));
        let mut response = answer.unwrap_or_else(|fault| fault.tell(audience));
        verdict.write_headers(response.headers_mut());
        response
    }

    fn hop(&self, peer: IpAddr, headers: &mut http::HeaderMap) -> Hop {
        let policy = self.gate.limiter.policy();
        if !policy.clients.trusted_proxies.contains(peer) {
            self.gate.notice_untrusted(&policy, peer, headers);
        }
        Hop::admit(&policy.clients, peer, self.sites.speak_tls(), headers)
    }

    /// A tunnel takes the `slots`.
    fn relay(
        &self,
        mut response: http::Response<Incoming>,
        upgrade: Option<OnUpgrade>,
        slots: &mut Option<Slots>,
    ) -> Result<Response, Fault> {
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            let client = upgrade.ok_or_else(|| {
                Fault::new(StatusCode::BAD_GATEWAY, "the site switched protocols unasked")
            })?;
            tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response), slots.take()));
        }
        *response.version_mut() = http::Version::HTTP_11;
        headers::for_client(response.headers_mut(), switches);
        // Events may be far apart.
        let content_type = response.headers().get(CONTENT_TYPE);
        let is_events =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
        let patience = (!is_events).then(|| self.sites.settings.upstream_timeout.duration());
        Ok(response.map(|body| Body::stream(body, patience)))
    }
}

impl Handler<PrivatePool> for Proxy {
    async fn handle(&self, request: Request, peer: &Peer<PrivatePool>) -> Response {
        let audience = Audience::of(request.headers());
        match self.pass(request, peer, audience).await {
            Ok(response) => response,
            Err(TurnedAway::Refused(verdict)) => self.refuse(&verdict, audience),
            Err(TurnedAway::Fault(fault)) => fault.tell(audience),
        }
    }
}

impl From<Fault> for TurnedAway {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Stop> for TurnedAway {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Refused(verdict) => Self::Refused(verdict),
            Stop::Malformed(error) => Self::Fault(error.into()),
        }
    }
}

async fn forward(gate: &Gate, upstream: &Upstream, head: Parts, mut body: Body) -> Answer {
    let (mut call, upload) = (gate.limiter.upstream_call(), body.follow());
    let answer = upstream.forward(head, body).await;
    // A slow client must not make the site look slow, which may lower everyone's limit.
    if let Some((call, upload)) = call.as_mut().zip(upload) {
        call.count_from(upload.latest().into());
    }
    let status = answer.as_ref().map_or_else(|fault| fault.status, |response| response.status());
    if let Some(call) = call.filter(|_| status.is_server_error()) {
        call.fail();
    }
    answer
}

async fn settle(gate: &Gate, attempt: Attempt, answer: &Answer) -> Verdict {
    let report = match answer {
        Ok(response) => Report::Response(response.status(), response.headers()),
        Err(fault) if fault.status.is_server_error() => Report::Unanswered,
        // The client broke off, perhaps after the site had read its guess: no refund.
        Err(_) => return attempt.verdict().clone(),
    };
    gate.limiter.settle(attempt, report).await
}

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
        () = &mut up => timeout(HALF_CLOSED, down).await,
        () = &mut down => timeout(HALF_CLOSED, up).await,
    };
}
