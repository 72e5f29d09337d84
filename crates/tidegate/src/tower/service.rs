//! The service that the layer makes, and its future.

use std::error::Error;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tidegate_core::decide::Verdict;
use tidegate_core::request::forwarding::is_tidegate_header;
use tower_service::Service;

use super::admission::{admit_now, unless_stopped};
use super::body::Body;
use super::exchange::{Exchange, pass_on, remove_headers, tell_handlers};
use super::options::Options;
use crate::engine::Attempt;
use crate::store::BoxFuture;

/// A service behind a [`TidegateLayer`](super::TidegateLayer).
#[derive(Clone)]
pub struct Tidegate<S> {
    inner: S,
    options: Arc<Options>,
}

pin_project! {
    /// The response of a [`Tidegate`] service.
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        state: State<F, B, E>,
    }
}

pin_project! {
    #[project = PinnedState]
    enum State<F, B, E> {
        // The request was admitted at once and has nothing to settle, so nothing is allocated.
        Admitted { #[pin] response: F, verdict: Verdict, is_nested: bool },
        Exchanging { exchange: BoxFuture<'static, Result<Response<Body<B>>, E>> },
    }
}

impl<S> Tidegate<S> {
    pub(super) fn new(inner: S, options: Arc<Options>) -> Self {
        Self { inner, options }
    }

    /// Removes `Tidegate-*` headers, unless they come from a trusted proxy such as a gate in front.
    #[inline]
    fn drop_forged_headers(&self, head: &mut Parts) {
        let is_trusted =
            |peer| self.options.limiter.policy().clients.trusted_proxies.contains(peer);
        if head.headers.keys().any(|name| is_tidegate_header(name.as_str()))
            && !self.options.peer_of(head).is_some_and(is_trusted)
        {
            remove_headers(&mut head.headers, is_tidegate_header);
        }
    }
}

impl<S, In, Out> Service<Request<In>> for Tidegate<S>
where
    S: Service<Request<Body<In>>, Response = Response<Out>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    In: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
    Out: http_body::Body + Send + 'static,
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
        self.drop_forged_headers(&mut head);

        let mut ticket = None;
        let state = match admit_now(&self.options, &head, !body.is_end_stream(), &mut ticket) {
            Some(Ok(verdict))
                if verdict.is_allowed()
                    && ticket.is_none()
                    && verdict.skipped().next().is_none() =>
            {
                tell_handlers(&mut head, &verdict, is_nested);
                let response = self.inner.call(Request::from_parts(head, Body::new(body)));
                State::Admitted { response, verdict, is_nested }
            }
            decided => {
                let decided = decided.map(|verdict| {
                    let attempt = verdict.map(|verdict| {
                        Attempt::new(self.options.limiter.engine(), verdict, ticket)
                    });
                    unless_stopped(&self.options, &head, attempt)
                });
                // The clone stays, since it is the original that is ready.
                let clone = self.inner.clone();
                let inner = std::mem::replace(&mut self.inner, clone);
                let exchange = Exchange { options: self.options.clone(), is_nested };
                State::Exchanging { exchange: Box::pin(exchange.run(inner, head, body, decided)) }
            }
        };
        ResponseFuture { state }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Result<Response<Body<B>>, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            PinnedState::Admitted { response, verdict, is_nested } => response
                .poll(context)
                .map_ok(|response| pass_on(response, verdict, None, *is_nested)),
            PinnedState::Exchanging { exchange } => exchange.as_mut().poll(context),
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for Tidegate<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tidegate").field("inner", &self.inner).finish_non_exhaustive()
    }
}
