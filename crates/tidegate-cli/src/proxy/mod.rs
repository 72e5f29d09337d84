//! The reverse proxy.

mod headers;
mod refusal;

use std::net::IpAddr;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, EXPECT, HOST};
use http::request::Parts;
use http::{Method, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tidegate::{Attempt, BodyNeed, Policy, Report, Verdict};
use tidegate_core::policy::ProxySettings;
use tokio_rustls::TlsAcceptor;

use crate::body::{self, Body};
use crate::gate::Gate;
use crate::reply::{Fault, Response};
use crate::server::{Handler, Request, tls};
use crate::upstream::Upstream;
use headers::Hop;
use refusal::Audience;

type Answer = Result<http::Response<Incoming>, Fault>;

#[derive(Clone)]
pub(crate) struct Proxy(Arc<Inner>);

struct Inner {
    gate: Arc<Gate>,
    settings: ProxySettings,
    upstream: Upstream,
}

impl Proxy {
    pub(crate) fn new(
        gate: Arc<Gate>,
        settings: &ProxySettings,
    ) -> anyhow::Result<(Self, Option<TlsAcceptor>)> {
        let (upstream, tls) = Self::prepare(settings)?;
        Ok((Self(Arc::new(Inner { gate, settings: settings.clone(), upstream })), tls))
    }

    /// Reads the files that the settings name. `check` does this too.
    pub(crate) fn prepare(
        settings: &ProxySettings,
    ) -> anyhow::Result<(Upstream, Option<TlsAcceptor>)> {
        let timeout = settings.upstream_timeout.duration();
        let upstream =
            Upstream::new(settings.upstream.clone(), settings.upstream_ca.as_deref(), timeout)?;
        Ok((upstream, settings.tls.as_ref().map(tls::acceptor).transpose()?))
    }

    async fn pass(
        &self,
        request: Request,
        peer: IpAddr,
        audience: Audience,
    ) -> Result<Response, Fault> {
        let Inner { gate, settings, .. } = &*self.0;
        let (mut head, body) = request.into_parts();
        if head.method == Method::CONNECT {
            return Err(Fault::new(StatusCode::NOT_IMPLEMENTED, "this is not a forward proxy"));
        }
        headers::settle_host(&mut head)?;
        headers::announce_body(&mut head.headers, &body);
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        let view = || {
            tidegate::Request::new()
                .ip(peer)
                .method(head.method.as_str())
                .path(target)
                .headers(&head.headers)
        };

        let patience = settings.client_timeout.duration();
        let body = match gate.limiter.needs_body(&view()) {
            BodyNeed::Yes => Body::Whole(body::read(body, settings.max_key_body, patience).await?),
            BodyNeed::IfSmall
                if headers::is_small_form(&head.headers, &body, settings.max_key_body) =>
            {
                Body::Whole(body::read(body, settings.max_key_body, patience).await?)
            }
            _ => Body::stream(body, Some(patience)),
        };
        let attempt = gate.limiter.attempt(&view().body(body.held())).await?;
        let policy = gate.limiter.policy();
        let hop = self.0.hop(&policy, peer, &head.headers);
        if !attempt.verdict().is_allowed() {
            // Reading would tell a client that waits for leave to send its body.
            if !head.headers.contains_key(EXPECT) {
                body.discard();
            }
            return Ok(refusal::refuse(attempt.verdict(), &policy, audience));
        }

        gate.notice_shadows(attempt.verdict());
        let upgrade = headers::wants_websocket(&head)
            .then(|| head.extensions.remove::<OnUpgrade>())
            .flatten();
        headers::for_upstream(&mut head, &hop, attempt.verdict(), &body, upgrade.is_some());
        if !settings.preserve_host {
            head.headers.remove(HOST);
        }
        if !attempt.awaits_outcome() {
            let answer = self.0.forward(head, body).await;
            return Ok(self.0.respond(answer, upgrade, attempt.verdict(), audience));
        }
        // A client that hangs up ends this future, and the attempt must still be settled.
        let settling = gate.servers.spawn(self.clone().forward_and_settle(head, body, attempt));
        let (answer, verdict) = settling.await.map_err(|_| Fault::stopping())?;
        Ok(match verdict.is_allowed() {
            true => self.0.respond(answer, upgrade, &verdict, audience),
            false => refusal::refuse(&verdict, &policy, audience),
        })
    }

    async fn forward_and_settle(
        self,
        head: Parts,
        body: Body,
        attempt: Attempt,
    ) -> (Answer, Verdict) {
        let answer = self.0.forward(head, body).await;
        let report = match &answer {
            Ok(response) => Report::Response(response.status(), response.headers()),
            Err(fault) if fault.status.is_server_error() => Report::Unanswered,
            // The client broke off, perhaps after the site had read its guess: no refund.
            Err(_) => return (answer, attempt.verdict().clone()),
        };
        let verdict = self.0.gate.limiter.settle(attempt, report).await;
        (answer, verdict)
    }
}

impl Inner {
    async fn forward(&self, head: Parts, body: Body) -> Answer {
        let call = self.gate.limiter.upstream_call();
        let answer = self.upstream.forward(head, body).await;
        let status =
            answer.as_ref().map_or_else(|fault| fault.status, |response| response.status());
        if let Some(call) = call.filter(|_| status.is_server_error()) {
            call.fail();
        }
        answer
    }

    fn respond(
        &self,
        answer: Answer,
        upgrade: Option<OnUpgrade>,
        verdict: &Verdict,
        audience: Audience,
    ) -> Response {
        let answer = answer.and_then(|response| self.relay(response, upgrade));
        let mut response = answer.unwrap_or_else(|fault| refusal::explain(&fault, audience));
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
            secure: self.settings.tls.is_some(),
        }
    }

    fn relay(
        &self,
        mut response: http::Response<Incoming>,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response, Fault> {
        let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if switches {
            let client = upgrade.ok_or_else(|| {
                Fault::new(StatusCode::BAD_GATEWAY, "the site switched protocols unasked")
            })?;
            tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response)));
        }
        *response.version_mut() = http::Version::HTTP_11;
        headers::for_client(response.headers_mut(), switches);
        // Events may be far apart.
        let content_type = response.headers().get(CONTENT_TYPE);
        let is_events =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));
        let patience = (!is_events).then(|| self.settings.upstream_timeout.duration());
        Ok(response.map(|body| Body::stream(body, patience)))
    }
}

impl Handler for Proxy {
    async fn handle(&self, request: Request, peer: IpAddr) -> Response {
        let audience = Audience::of(request.headers());
        self.pass(request, peer, audience)
            .await
            .unwrap_or_else(|fault| refusal::explain(&fault, audience))
    }
}

async fn tunnel(client: OnUpgrade, site: OnUpgrade) {
    if let Ok((client, site)) = tokio::try_join!(client, site) {
        // Either end may vanish, and the other then sees its connection close.
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(site)).await;
    }
}
