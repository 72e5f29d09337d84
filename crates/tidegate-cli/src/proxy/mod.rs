//! The reverse proxy.

mod headers;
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
use tidegate::{Attempt, Policy, Report, Slots, Verdict};
use tidegate_core::answer::Audience;
use tokio::io::{AsyncWriteExt, copy};
use tokio::time::timeout;

use crate::body::{self, Body};
use crate::gate::Gate;
use crate::reply::{Fault, Response};
use crate::server::{Handler, Request};
use headers::Hop;
use sites::Site;
pub(crate) use sites::Sites;

/// How long one end of a WebSocket may stay after the other has gone.
const HALF_CLOSED: Duration = Duration::from_secs(5);

type Answer = Result<http::Response<Incoming>, Fault>;

pub(crate) struct Proxy {
    pub gate: Arc<Gate>,
    pub sites: Arc<Sites>,
}

impl Proxy {
    async fn pass(
        &self,
        request: Request,
        peer: IpAddr,
        audience: Audience,
    ) -> Result<Response, Fault> {
        let Self { gate, sites } = self;
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Err(Fault::new(StatusCode::NOT_IMPLEMENTED, "this is not a forward proxy"));
        }
        headers::settle_host(&mut head)?;
        headers::drop_nominated(&mut head.headers);
        let site = sites.of(&head.headers)?;
        let (mut attempt, body) = self.decide(&head, body, peer).await?;

        let policy = gate.limiter.policy();
        let hop = self.hop(&policy, peer, &head.headers);
        let refuse = |verdict: &Verdict| audience.refusal(verdict, &policy).map(Body::Whole);
        if !attempt.verdict().is_allowed() {
            // Reading would tell a client that waits for leave to send its body.
            if !head.headers.contains_key(EXPECT) {
                body.discard();
            }
            return Ok(refuse(attempt.verdict()));
        }
        gate.notice_shadows(attempt.verdict());

        let upgrade = headers::wants_websocket(&head)
            .then(|| head.extensions.remove::<OnUpgrade>())
            .flatten();
        headers::for_upstream(&mut head, &hop, attempt.verdict(), &body, upgrade.is_some());
        if !site.preserves_host {
            head.headers.remove(HOST);
        }
        if !attempt.awaits_outcome() {
            let answer = forward(gate, site, head, body).await;
            return Ok(self.respond(answer, upgrade, &mut None, attempt.verdict(), audience));
        }

        // A client that hangs up ends this future. The attempt must still be settled, and its slots
        // held while the site works.
        let (slots, own_gate, site) = (attempt.take_slots(), gate.clone(), site.clone());
        let settling = gate.servers.spawn(async move {
            let answer = forward(&own_gate, &site, head, body).await;
            (settle(&own_gate, attempt, &answer).await, answer, slots)
        });
        let (verdict, answer, mut slots) = settling.await.map_err(|_| Fault::stopping())?;
        let (head, body) = match verdict.is_allowed() {
            true => self.respond(answer, upgrade, &mut slots, &verdict, audience).into_parts(),
            false => refuse(&verdict).into_parts(),
        };
        Ok(Response::from_parts(
            head,
            if let Some(slots) = slots { body.holding(slots).await } else { body },
        ))
    }

    async fn decide(
        &self,
        head: &Parts,
        body: Incoming,
        peer: IpAddr,
    ) -> Result<(Attempt, Body), Fault> {
        let (limiter, settings) = (&self.gate.limiter, &self.sites.settings);
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        let view = tidegate::Request::new()
            .ip(peer)
            .method(head.method.as_str())
            .path(target)
            .headers(&head.headers)
            .streaming(!body.is_end_stream());
        let (cap, patience) = (settings.max_key_body, settings.client_timeout.duration());
        let body = match limiter.needs_body(&view).is_met_by_reading(
            &head.headers,
            body.size_hint().exact(),
            cap.0,
        ) {
            true => Body::Whole(body::read(body, cap, patience).await?),
            false => Body::stream(body, Some(patience)),
        };
        let attempt = limiter.attempt(&view.body(body.held())).await?;
        Ok((attempt, body))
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

    fn hop(&self, policy: &Policy, peer: IpAddr, headers: &http::HeaderMap) -> Hop {
        let trusted = policy.clients.trusted_proxies.contains(peer);
        if !trusted {
            self.gate.notice_untrusted(policy, peer, headers);
        }
        Hop {
            peer,
            client: policy.clients.client(peer, Some(headers)),
            forgeable: (!trusted).then(|| policy.clients.header.clone()),
            secure: self.sites.speak_tls(),
        }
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

impl Handler for Proxy {
    async fn handle(&self, request: Request, peer: IpAddr) -> Response {
        let audience = Audience::of(request.headers());
        self.pass(request, peer, audience).await.unwrap_or_else(|fault| fault.tell(audience))
    }
}

async fn forward(gate: &Gate, site: &Site, head: Parts, mut body: Body) -> Answer {
    let (mut call, upload) = (gate.limiter.upstream_call(), body.follow());
    let answer = site.upstream.forward(head, body).await;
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
