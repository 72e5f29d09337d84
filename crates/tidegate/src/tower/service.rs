//! The way of a request through the layer.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use smallvec::SmallVec;
use tidegate_core::answer::{Audience, status_of};
use tower_service::Service;

use super::{Body, TidegateLayer};
use crate::{Attempt, Report};

const NO_ADDRESS: &str = "a rule needs the client's address, and the server gives the limiter none: \
    see TidegateLayer::new";

/// A service behind a [`TidegateLayer`].
#[derive(Clone, Debug)]
pub struct Tidegate<S> {
    inner: S,
    layer: Arc<TidegateLayer>,
}

/// The response of a [`Tidegate`] service.
pub struct ResponseFuture<B, E>(Pin<Box<dyn Future<Output = Answer<B, E>> + Send>>);

type Answer<B, E> = Result<Response<Body<B>>, E>;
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
    type Future = ResponseFuture<Out, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The clone stays, since it is the original that is ready.
        let clone = self.inner.clone();
        let (mut inner, layer) = (std::mem::replace(&mut self.inner, clone), self.layer.clone());
        ResponseFuture(Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let audience = Audience::or_grpc(&head.headers);
            let refuse =
                |verdict: &_| audience.refusal(verdict, &layer.limiter.policy()).map(Body::from);
            let (mut attempt, body) = match layer.decide(&head, body).await {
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
            let mut response = answer?;
            if !verdict.is_allowed() {
                return Ok(refuse(&verdict));
            }
            // They are for the rules alone.
            while let Some(own) = response
                .headers()
                .keys()
                .find(|name| name.as_str().starts_with("tidegate-"))
                .cloned()
            {
                response.headers_mut().remove(own);
            }
            verdict.write_headers(response.headers_mut());
            Ok(response.map(|body| Body::holding(body, slots)))
        }))
    }
}

impl TidegateLayer {
    async fn decide<B>(&self, head: &Parts, body: B) -> Result<(Attempt, Body<B>), Fault>
    where
        B: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
    {
        let attrs: SmallVec<[_; 2]> =
            self.attrs.iter().filter_map(|(name, read)| Some((*name, read(head)?))).collect();
        let (peer, uri) = (self.peer_of(head), sent_uri(head));
        let mut request = crate::Request::new().method(head.method.as_str()).headers(&head.headers);
        request = request.path(uri.path_and_query().map_or("/", |target| target.as_str()));
        request = attrs.iter().fold(request, |request, (name, value)| request.attr(name, value));
        request = peer.into_iter().fold(request, crate::Request::ip);
        request = uri.host().into_iter().fold(request, crate::Request::host);
        request =
            self.cost.iter().filter_map(|read| read(head)).fold(request, crate::Request::cost);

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
        let attempt = self
            .limiter
            .attempt(&request)
            .await
            .map_err(|error| (error.status(), error.to_string()))?;
        if peer.is_none() && self.peer.is_none() && attempt.verdict.skipped().next().is_some() {
            return Err((StatusCode::INTERNAL_SERVER_ERROR, NO_ADDRESS.into()));
        }
        drop(request);
        Ok((attempt, stream.map_or_else(|| whole.into(), |stream| Body::holding(stream, None))))
    }
}

impl<B, E> Future for ResponseFuture<B, E> {
    type Output = Answer<B, E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(context)
    }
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
