//! The way of a request through the layer.

use std::error::Error;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use pin_project_lite::pin_project;
use smallvec::SmallVec;
use tidegate_core::answer::{Audience, status_of};
use tower_service::Service;

use super::{Body, TidegateLayer};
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
        Plain { #[pin] answer: F, verdict: Verdict },
        Other { answer: Pin<Box<dyn Future<Output = Answer<B, E>> + Send>> },
    }
}

type Answer<B, E> = Result<Response<Body<B>>, E>;
type Attrs = SmallVec<[(&'static str, String); 2]>;
/// Why a request gets no decision.
type Fault = (StatusCode, String);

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
        let decided = match self.layer.decide_at_once(&head) {
            Some(Ok(verdict)) if verdict.is_allowed() => {
                head.extensions.insert(verdict.clone());
                let answer = self.inner.call(Request::from_parts(head, Body::holding(body, None)));
                return ResponseFuture { way: Way::Plain { answer, verdict } };
            }
            decided => decided,
        };
        // The clone stays, since it is the original that is ready.
        let clone = self.inner.clone();
        let (mut inner, layer) = (std::mem::replace(&mut self.inner, clone), self.layer.clone());
        let answer = Box::pin(async move {
            let audience = Audience::or_grpc(&head.headers);
            let refuse =
                |verdict: &_| audience.refusal(verdict, &layer.limiter.policy()).map(Body::from);
            let decided = match decided {
                Some(decided) => decided.map(|verdict| {
                    (Attempt { verdict, slots: None, ticket: None }, Body::default())
                }),
                None => layer.decide(&head, body).await,
            };
            let (mut attempt, body) = match decided {
                Ok((attempt, _)) if !attempt.verdict.is_allowed() => {
                    return Ok(refuse(&attempt.verdict));
                }
                Ok(allowed) => allowed,
                Err((status, cause)) => return Ok(audience.fault(status, &cause).map(Body::from)),
            };
            head.extensions.insert(attempt.verdict.clone());

            let answer = inner.call(Request::from_parts(head, body)).await;
            let has_body = answer.as_ref().is_ok_and(|response| !response.body().is_end_stream());
            let slots = attempt.slots.take_if(|_| has_body);
            let report = answer.as_ref().map_or(Report::Unanswered, |response| {
                Report::Response(status_of(response), response.headers())
            });
            let verdict = match attempt.awaits_outcome() {
                true => Box::pin(layer.limiter.settle(attempt, report)).await,
                false => attempt.verdict,
            };
            let response = answer?;
            Ok(if verdict.is_allowed() {
                pass_on(response, &verdict, slots)
            } else {
                refuse(&verdict)
            })
        });
        ResponseFuture { way: Way::Other { answer } }
    }
}

impl TidegateLayer {
    /// `None` if the request has anything to wait for, or to settle.
    #[inline]
    fn decide_at_once(&self, head: &Parts) -> Option<Result<Verdict, Fault>> {
        let engine = Some(self.limiter.engine()).filter(|engine| !engine.store.is_shared())?;
        let (peer, attrs) = (self.peer_of(head), self.attrs_of(head));
        let request = self.view(head, peer, &attrs);
        let decided = (self.limiter.needs_body(&request) == BodyNeed::No)
            .then(|| engine.decide_at_once(&request, Settling::ByCaller, |_| {}))??;
        Some(
            decided
                .map_err(fault)
                .and_then(|verdict| self.check_address(peer, &verdict).map(|()| verdict)),
        )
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
        match peer.is_none() && self.peer.is_none() && verdict.skipped().next().is_some() {
            true => Err((StatusCode::INTERNAL_SERVER_ERROR, NO_ADDRESS.into())),
            false => Ok(()),
        }
    }

    async fn decide<B>(&self, head: &Parts, body: B) -> Result<(Attempt, Body<B>), Fault>
    where
        B: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
    {
        let (peer, attrs) = (self.peer_of(head), self.attrs_of(head));
        let request = self.view(head, peer, &attrs);
        let need = self.limiter.needs_body(&request);
        let (whole, stream) = match need.is_met_by_reading(
            &head.headers,
            body.size_hint().exact(),
            self.max_key_body,
        ) {
            true => (Box::pin(read(body, self.max_key_body)).await?, None),
            false => (Bytes::new(), Some(body)),
        };
        // Over HTTP/2 no header need announce a body, but failure rules must know that there is one.
        let request = request
            .body(&whole)
            .streaming(stream.as_ref().is_some_and(|stream| !stream.is_end_stream()));
        let attempt = self.limiter.attempt(&request).await.map_err(fault)?;
        self.check_address(peer, &attempt.verdict)?;
        drop(request);
        Ok((attempt, stream.map_or_else(|| whole.into(), |stream| Body::holding(stream, None))))
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Answer<B, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().way.project() {
            WayOf::Plain { answer, verdict } => {
                answer.poll(context).map_ok(|response| pass_on(response, verdict, None))
            }
            WayOf::Other { answer } => answer.as_mut().poll(context),
        }
    }
}

#[inline]
fn pass_on<B>(
    mut response: Response<B>,
    verdict: &Verdict,
    slots: Option<Slots>,
) -> Response<Body<B>> {
    // They are for the rules alone.
    while let Some(own) =
        response.headers().keys().find(|name| name.as_str().starts_with("tidegate-")).cloned()
    {
        response.headers_mut().remove(own);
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
