//! The way of a request through the layer.

use std::error::Error;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use pin_project_lite::pin_project;
use smallvec::SmallVec;
use tidegate_core::answer::{Audience, status_of};
use tidegate_core::request::forwarding::{is_tidegate_header, stays_behind_the_gate};
use tower_service::Service;

use super::{Body, LateDecisions, Stop, TidegateLayer};
use crate::engine::Settling;
use crate::{Attempt, BodyNeed, Report, RequestError, Slots, Verdict};

const NO_ADDRESS: &str = "a rule needs the client's address, and the server gives the limiter none: \
    see TidegateLayer::new";

/// A service behind a [`TidegateLayer`].
#[derive(Clone, Debug)]
pub struct Tidegate<S> {
    inner: S,
    layer: Arc<TidegateLayer>,
}

pin_project! {
    /// The response of a [`Tidegate`] service.
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        way: Way<F, B, E>,
    }
}

pin_project! {
    #[project = WayOf]
    enum Way<F, B, E> {
        // It was allowed at once, and there is nothing to settle.
        Plain { #[pin] answer: F, verdict: Verdict, is_nested: bool },
        Other { answer: Pin<Box<dyn Future<Output = Answer<B, E>> + Send>> },
    }
}

type Answer<B, E> = Result<Response<Body<B>>, E>;
type Attrs = SmallVec<[(&'static str, String); 2]>;
/// Why a request gets no decision.
type Fault = (StatusCode, String);

/// Marks a response that a layer has made itself, so that a layer outside it does not take it for the application's.
#[derive(Clone, Copy)]
struct TurnedAway;

/// A request that has been decided, and whose body may still stop it.
struct Decided<B> {
    attempt: Attempt,
    body: Body<B>,
    late: LateDecisions,
}

impl<S> Tidegate<S> {
    pub(super) fn new(inner: S, layer: Arc<TidegateLayer>) -> Self {
        Self { inner, layer }
    }
}

impl<S, In, Out> Service<Request<In>> for Tidegate<S>
where
    S: Service<Request<Body<In>>, Response = Response<Out>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    In: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    Out: http_body::Body + Send,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        // Only a layer further out can have put a verdict there.
        let is_nested = head.extensions.get::<Verdict>().is_some();
        self.layer.drop_forged_headers(&mut head);
        let decided = match self.layer.decide_at_once(&head, !body.is_end_stream()) {
            Some(Ok(verdict)) if verdict.is_allowed() => {
                tell_handlers(&mut head, &verdict);
                let answer = self.inner.call(Request::from_parts(head, Body::holding(body, None)));
                return ResponseFuture { way: Way::Plain { answer, verdict, is_nested } };
            }
            decided => decided,
        };
        // The clone stays, since it is the original that is ready.
        let clone = self.inner.clone();
        let (mut inner, layer) = (std::mem::replace(&mut self.inner, clone), self.layer.clone());
        let answer = Box::pin(async move {
            let audience = Audience::or_grpc(&head.headers);
            let refuse =
                |verdict: &_| turn_away(audience.refusal(verdict, &layer.limiter.policy()));
            let reject = |(status, cause): Fault| turn_away(audience.fault(status, &cause));
            let decided = match decided {
                Some(decided) => decided.map(Decided::refused),
                None => layer.decide(&head, body).await,
            };
            let Decided { mut attempt, body, late } = match decided {
                Ok(decided) if !decided.attempt.verdict.is_allowed() => {
                    return Ok(refuse(&decided.attempt.verdict));
                }
                Ok(allowed) => allowed,
                Err(fault) => return Ok(reject(fault)),
            };
            tell_handlers(&mut head, &attempt.verdict);
            let answer = match late
                .unless_stopped(&mut attempt, inner.call(Request::from_parts(head, body)))
                .await
            {
                Ok(answer) => answer,
                Err(Stop::Refused(verdict)) => return Ok(refuse(&verdict)),
                Err(Stop::Malformed(error)) => return Ok(reject(fault(error))),
            };
            let has_body = answer.as_ref().is_ok_and(|response| !response.body().is_end_stream());
            let slots = attempt.slots.take_if(|_| has_body);
            let report = match &answer {
                Ok(response) if response.extensions().get::<TurnedAway>().is_some() => {
                    Report::Untold
                }
                Ok(response) => Report::Response(status_of(response), response.headers()),
                Err(_) => Report::Unanswered,
            };
            let verdict = if attempt.awaits_outcome() {
                Box::pin(layer.limiter.settle(attempt, report)).await
            } else {
                attempt.verdict
            };
            let response = answer?;
            Ok(if verdict.is_allowed() {
                pass_on(response, &verdict, slots, is_nested)
            } else {
                refuse(&verdict)
            })
        });
        ResponseFuture { way: Way::Other { answer } }
    }
}

impl<B> Decided<B> {
    fn refused(verdict: Verdict) -> Self {
        let attempt = Attempt { verdict, slots: None, ticket: None };
        Self { attempt, body: Body::default(), late: LateDecisions::default() }
    }
}

impl TidegateLayer {
    /// Removes `Tidegate-*` headers, unless they come from a trusted proxy such as a gate in front.
    #[inline]
    fn drop_forged_headers(&self, head: &mut Parts) {
        let is_trusted = |peer| self.limiter.policy().clients.trusted_proxies.contains(peer);
        if head.headers.keys().any(|name| is_tidegate_header(name.as_str()))
            && !self.peer_of(head).is_some_and(is_trusted)
        {
            remove_headers(&mut head.headers, is_tidegate_header);
        }
    }

    /// `None` if the request has anything to wait for, or to settle.
    #[inline]
    fn decide_at_once(&self, head: &Parts, has_body: bool) -> Option<Result<Verdict, Fault>> {
        let engine = Some(self.limiter.engine()).filter(|engine| !engine.store.is_shared())?;
        let (peer, attrs) = (self.peer_of(head), self.attrs_of(head));
        let request = self.view(head, peer, &attrs).streaming(has_body);
        if has_body && self.limiter.needs_body(&request) != BodyNeed::No {
            return None;
        }
        let verdict = engine.decide_at_once(&request, Settling::ByCaller, |_| {})?;
        Some(self.check_address(peer, &verdict).map(|()| verdict))
    }

    #[inline]
    fn attrs_of(&self, head: &Parts) -> Attrs {
        self.attrs.iter().filter_map(|(name, read)| Some((*name, read(head)?))).collect()
    }

    #[inline]
    fn view<'v>(
        &self,
        head: &'v Parts,
        peer: Option<IpAddr>,
        attrs: &'v Attrs,
    ) -> crate::Request<'v> {
        let uri = sent_uri(head);
        let mut request = crate::Request::new()
            .method(head.method.as_str())
            .headers(&head.headers)
            .path(uri.path_and_query().map_or("/", |target| target.as_str()));
        for (name, value) in attrs {
            request = request.attr(name, value);
        }
        if let Some(peer) = peer {
            request = request.ip(peer);
        }
        if let Some(host) = uri.host() {
            request = request.host(host);
        }
        if let Some(cost) = self.cost.as_ref().and_then(|read| read(head)) {
            request = request.cost(cost);
        }
        request
    }

    #[inline]
    fn check_address(&self, peer: Option<IpAddr>, verdict: &Verdict) -> Result<(), Fault> {
        let is_enforced =
            |name| self.limiter.policy().rule(name).is_some_and(|rule| !rule.is_shadow());
        if peer.is_none() && self.peer.is_none() && verdict.skipped().any(is_enforced) {
            return Err((StatusCode::INTERNAL_SERVER_ERROR, NO_ADDRESS.into()));
        }
        Ok(())
    }

    async fn decide<B>(&self, head: &Parts, body: B) -> Result<Decided<B>, Fault>
    where
        B: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
    {
        let (peer, attrs) = (self.peer_of(head), self.attrs_of(head));
        // Over HTTP/2 no header need announce a body, but rules must know that there is one.
        let request = self.view(head, peer, &attrs).streaming(!body.is_end_stream());
        let need =
            if body.is_end_stream() { BodyNeed::No } else { self.limiter.needs_body(&request) };
        let decided =
            if need.is_met_by_reading(&head.headers, body.size_hint().exact(), self.max_key_body) {
                let whole = match Box::pin(read(body, self.max_key_body)).await {
                    Ok(whole) => whole,
                    Err(fault) => {
                        return Box::pin(self.limiter.count_unread(&request))
                            .await
                            .map(Decided::refused)
                            .ok_or(fault);
                    }
                };
                let attempt = self
                    .limiter
                    .attempt(&self.view(head, peer, &attrs).body(&whole))
                    .await
                    .map_err(fault)?;
                Decided { attempt, body: whole.into(), late: LateDecisions::default() }
            } else {
                let attempt = self.limiter.attempt(&request).await.map_err(fault)?;
                let (watch, late) = (need != BodyNeed::No)
                    .then(|| self.limiter.watch_body(&request))
                    .flatten()
                    .unzip();
                Decided {
                    attempt,
                    body: Body::watched(body, watch),
                    late: late.unwrap_or_default(),
                }
            };
        self.check_address(peer, &decided.attempt.verdict)?;
        Ok(decided)
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Answer<B, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().way.project() {
            WayOf::Plain { answer, verdict, is_nested } => {
                answer.poll(context).map_ok(|response| pass_on(response, verdict, None, *is_nested))
            }
            WayOf::Other { answer } => answer.as_mut().poll(context),
        }
    }
}

/// Puts the verdict among the request's extensions, joined with that of any layer further out.
#[inline]
fn tell_handlers(head: &mut Parts, verdict: &Verdict) {
    match head.extensions.get_mut::<Verdict>() {
        Some(outer) => outer.merge(verdict),
        None => drop(head.extensions.insert(verdict.clone())),
    }
}

fn turn_away<B>(mut response: Response<Bytes>) -> Response<Body<B>> {
    response.extensions_mut().insert(TurnedAway);
    response.map(Body::from)
}

#[inline]
fn remove_headers(headers: &mut HeaderMap, is_removed: impl Fn(&str) -> bool) {
    while let Some(name) = headers.keys().find(|name| is_removed(name.as_str())).cloned() {
        headers.remove(name);
    }
}

#[inline]
fn pass_on<B>(
    mut response: Response<B>,
    verdict: &Verdict,
    slots: Option<Slots>,
    is_nested: bool,
) -> Response<Body<B>> {
    // The rules of a layer further out still have to read them.
    if !is_nested {
        remove_headers(response.headers_mut(), stays_behind_the_gate);
    }
    verdict.write_headers(response.headers_mut());
    response.map(|body| Body::holding(body, slots))
}

fn fault(error: RequestError) -> Fault {
    (error.status(), error.to_string())
}

/// A nested router of axum's sees only the end of the path.
fn sent_uri(head: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(original) = head.extensions.get::<axum::extract::OriginalUri>() {
        return &original.0;
    }
    &head.uri
}

async fn read(
    body: impl http_body::Body<Error: Into<Box<dyn Error + Send + Sync>>>,
    cap: usize,
) -> Result<Bytes, Fault> {
    match Limited::new(body, cap).collect().await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request body is larger than {cap} bytes"),
        )),
        Err(error) => {
            Err((StatusCode::BAD_REQUEST, format!("the request body is broken: {error}")))
        }
    }
}
