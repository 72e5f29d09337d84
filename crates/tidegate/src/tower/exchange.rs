//! The way of a request through the layer: admit it, call the service, settle, and answer.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode};
use tidegate_core::decide::Verdict;
use tidegate_core::policy::{Ending, Report};
use tidegate_core::request::forwarding::stays_behind_the_gate;
use tokio::sync::oneshot;
use tower_service::Service;

use super::admission::{Admitted, admit};
use super::body::Body;
use super::options::Options;
use super::watch::{LateDecisions, Stop};
use crate::engine::{Attempt, Slots};
use crate::http::{Audience, Rejection, status_of};

/// Says that a response is not the site's own. A service that forwards requests puts it among the
/// extensions of the error pages that it makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NoSiteResponse {
    /// The request never reached the site. The attempt is no failure.
    NotSent,
    /// The site may have read the request, and gave no answer. A guess stays counted, while
    /// `refund` applies as if the site had failed.
    AnswerLost,
    /// The client broke its request off. The site may have read it, so all that it reserved stays counted.
    RequestBroken,
}

/// Marks a response that a layer has made itself, so that a layer outside it does not take it for
/// the application's. It is among the response's extensions.
#[derive(Clone)]
#[non_exhaustive]
pub struct MadeByLayer {
    /// The verdict, if a rule or a ban has refused the request.
    pub refusal: Option<Box<Verdict>>,
}

/// What the layer knows of a request until it has answered.
pub(super) struct Exchange {
    pub options: Arc<Options>,
    /// Whether another layer lies outside this one.
    pub is_nested: bool,
}

impl Exchange {
    /// Takes a request through the layer. `decided` is its decision, if that has been made already.
    pub(super) async fn run<S, In, Out>(
        self,
        mut inner: S,
        mut head: Parts,
        body: In,
        decided: Option<Result<Attempt, Stop>>,
    ) -> Result<Response<Body<Out>>, S::Error>
    where
        S: Service<
                Request<Body<In>>,
                Response = Response<Out>,
                Future: Send + 'static,
                Error: Send + 'static,
            >,
        In: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
        Out: http_body::Body + Send + 'static,
    {
        let audience = if self.options.carries_grpc {
            Audience::or_grpc(&head.headers)
        } else {
            Audience::of(&head.headers)
        };
        let admitted = match decided {
            Some(decided) => decided.map(|attempt| Admitted {
                attempt,
                body: Body::new(body),
                late: LateDecisions::default(),
            }),
            None => admit(&self.options, &head, body).await,
        };
        let Admitted { attempt, body, late } = match admitted {
            Ok(admitted) => admitted,
            Err(stop) => return Ok(self.answer_itself(audience, stop)),
        };

        tell_handlers(&mut head, &attempt.verdict, self.is_nested);
        let response = inner.call(Request::from_parts(head, body));
        if !attempt.awaits_outcome() && !late.are_possible() {
            return Ok(pass_on(response.await?, &attempt.verdict, None, self.is_nested));
        }

        let spawner = self.options.spawner.clone();
        let Some(spawn) = spawner else {
            return Box::pin(self.settle(response, attempt, late, audience)).await;
        };
        let (sender, settled) = oneshot::channel();
        spawn(Box::pin(async move {
            // The client may have hung up.
            let _ = sender.send(self.settle(response, attempt, late, audience).await);
        }));
        settled.await.unwrap_or_else(|_| {
            let stopping =
                Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping");
            Ok(made_by_layer(audience.rejection(&stopping), None))
        })
    }

    /// Waits for the service's `response`, and settles the attempt by it.
    async fn settle<B: http_body::Body, E>(
        self,
        response: impl Future<Output = Result<Response<B>, E>>,
        mut attempt: Attempt,
        late: LateDecisions,
        audience: Audience,
    ) -> Result<Response<Body<B>>, E> {
        let response = match late.unless_stopped(&mut attempt, response).await {
            Ok(response) => response,
            Err(stop) => return Ok(self.answer_itself(audience, stop)),
        };
        let goes_on = |response: &Response<B>| {
            !response.body().is_end_stream() || response.status() == StatusCode::SWITCHING_PROTOCOLS
        };
        let slots = if response.as_ref().is_ok_and(goes_on) { attempt.take_slots() } else { None };
        let ending = response
            .as_ref()
            .map_or(Some(Report::Unanswered.into()), |response| self.ending_of(response));
        let verdict = match ending {
            Some(ending) => self.options.limiter.settle(attempt, ending).await,
            None => attempt.verdict,
        };

        let response = response?;
        if verdict.is_allowed() {
            return Ok(pass_on(response, &verdict, slots, self.is_nested));
        }
        drop(response);
        if let Some(slots) = slots {
            slots.free().await;
        }
        Ok(self.answer_itself(audience, Stop::Refused(Box::new(verdict))))
    }

    /// How a request that got `response` has ended, or `None` if nothing is to be settled.
    fn ending_of<'r, B>(&self, response: &'r Response<B>) -> Option<Ending<'r>> {
        let report = match response.extensions().get::<NoSiteResponse>() {
            Some(NoSiteResponse::NotSent) => Report::Unanswered,
            Some(NoSiteResponse::AnswerLost) => return Some(Ending::ANSWER_LOST),
            Some(NoSiteResponse::RequestBroken) => return None,
            None if response.extensions().get::<MadeByLayer>().is_some() => Report::Untold,
            None if self.options.carries_grpc => {
                Report::Response(status_of(response), response.headers())
            }
            None => Report::Response(response.status(), response.headers()),
        };
        Some(report.into())
    }

    fn answer_itself<B>(&self, audience: Audience, stop: Stop) -> Response<Body<B>> {
        match stop {
            Stop::Refused(verdict) => {
                let engine = self.options.limiter.engine();
                made_by_layer(
                    engine.with_policy(|policy| audience.refusal(&verdict, policy)),
                    Some(verdict),
                )
            }
            Stop::Rejected(rejection) => made_by_layer(audience.rejection(&rejection), None),
        }
    }
}

/// Puts the verdict among the request's extensions, joined with that of any layer further out.
#[inline]
pub(super) fn tell_handlers(head: &mut Parts, verdict: &Verdict, is_nested: bool) {
    if is_nested && let Some(outer) = head.extensions.get_mut::<Verdict>() {
        outer.merge(verdict);
    } else {
        head.extensions.insert(verdict.clone());
    }
}

/// Makes the service's `response` ready for the client. Its body keeps the `slots` until it ends.
#[inline]
pub(super) fn pass_on<B>(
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
    response.map(|body| Body::with_slots(body, slots))
}

/// Removes every header whose name `is_removed`.
#[inline]
pub(super) fn remove_headers(headers: &mut HeaderMap, is_removed: impl Fn(&str) -> bool) {
    if !headers.keys().any(|name| is_removed(name.as_str())) {
        return;
    }
    let names: Vec<_> = headers.keys().filter(|name| is_removed(name.as_str())).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

fn made_by_layer<B>(
    mut response: Response<Bytes>,
    refusal: Option<Box<Verdict>>,
) -> Response<Body<B>> {
    response.extensions_mut().insert(MadeByLayer { refusal });
    response.map(Body::from)
}
