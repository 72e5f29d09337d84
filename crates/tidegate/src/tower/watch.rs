//! Charging a request for the fields that turn up in its body while that streams to the site.
//!
//! A large body cannot be buffered until the request is decided, yet it may have a field such as
//! `_method` that brings it under another rule. So the bytes with such a field wait until that rule
//! has admitted the request, and if it refuses, the site never gets them.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use parking_lot::Mutex;
use tidegate_core::decide::Verdict;
use tidegate_core::policy::RuleId;
use tidegate_core::request::{FieldScanner, OwnedRequest, ParsedBody, Request};
use tokio::sync::oneshot;

use crate::engine::{Attempt, Engine};
use crate::http::Rejection;

type Check = Pin<Box<dyn Future<Output = Result<(), Stop>> + Send>>;

/// Watches one request's body.
pub(super) struct BodyWatch {
    engine: Arc<Engine>,
    request: Arc<OwnedRequest>,
    scanner: FieldScanner,
    /// How many of the scanner's fields the request has been charged for.
    charged: usize,
    state: State,
    stop: Option<oneshot::Sender<Stop>>,
    admitted: Admissions,
}

/// Each decision that has admitted the request for new fields, with the rules under which those
/// fields have cost it a reset or a refund.
type Admissions = Arc<Mutex<Vec<(Attempt, Vec<RuleId>)>>>;

enum State {
    Passing,
    /// The frame, or the body's end, waits for the check. The lock only keeps the body `Sync`.
    Checking(Option<Frame<Bytes>>, Mutex<Check>),
    /// The request is refused. Nothing more is passed on.
    Stopped,
}

/// Why a request does not reach the service, or not to the end of its body.
#[derive(Debug)]
pub(super) enum Stop {
    /// A rule or a ban refuses the request.
    Refused(Box<Verdict>),
    /// The request cannot be decided.
    Rejected(Rejection),
}

/// Tells the code that waits for the site's response what the watch has decided, if there is one.
#[derive(Debug, Default)]
pub(super) struct LateDecisions(Option<(oneshot::Receiver<Stop>, Admissions)>);

impl BodyWatch {
    /// Starts to watch the body of an admitted `request` with `scanner`.
    pub(super) fn new(
        engine: &Arc<Engine>,
        request: &Request<'_>,
        scanner: FieldScanner,
    ) -> (Self, LateDecisions) {
        let (stop, stopped) = oneshot::channel();
        let watch = Self {
            engine: engine.clone(),
            request: Arc::new(OwnedRequest::new(request)),
            scanner,
            charged: 0,
            state: State::Passing,
            stop: Some(stop),
            admitted: Admissions::default(),
        };
        let decisions = LateDecisions(Some((stopped, watch.admitted.clone())));
        (watch, decisions)
    }
    /// The next frame of `body`, once the request has been charged for its fields.
    pub(super) fn poll_frame<B: http_body::Body<Data = Bytes>>(
        &mut self,
        mut body: Pin<&mut B>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        loop {
            match &mut self.state {
                State::Passing => {
                    let frame = ready!(body.as_mut().poll_frame(context)).transpose()?;
                    let data = frame.as_ref().and_then(Frame::data_ref);
                    let is_last = data.is_none() || body.is_end_stream();
                    match self.scanner.scan(data.map_or(&[], |data| data), is_last) {
                        Err(error) => self.stop(Stop::Rejected(error.into())),
                        Ok(()) if self.scanner.fields().len() == self.charged => {
                            return Poll::Ready(frame.map(Ok));
                        }
                        Ok(()) => {
                            self.state = State::Checking(frame, Mutex::new(self.check_new_fields()))
                        }
                    }
                }
                State::Checking(frame, check) => {
                    match ready!(check.get_mut().as_mut().poll(context)) {
                        Ok(()) => {
                            let frame = frame.take();
                            self.state = State::Passing;
                            return Poll::Ready(frame.map(Ok));
                        }
                        Err(stop) => self.stop(stop),
                    }
                }
                // Ending the body would pass for its real end. Instead, the layer drops the service's future.
                State::Stopped => return Poll::Pending,
            }
        }
    }

    /// Whether it has taken a frame from the body and not passed it on.
    pub(super) fn is_paused(&self) -> bool {
        !matches!(self.state, State::Passing)
    }

    /// How many bytes wait for a check. It is `None` once the request is stopped, since those never come.
    pub(super) fn waiting_bytes(&self) -> Option<usize> {
        match &self.state {
            State::Passing => Some(0),
            State::Checking(frame, _) => {
                Some(frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len))
            }
            State::Stopped => None,
        }
    }

    fn check_new_fields(&mut self) -> Check {
        let fields = self.scanner.fields();
        let charged = ParsedBody::partial(&fields[..self.charged]);
        let latest = ParsedBody::partial(fields);
        self.charged = fields.len();
        let engine = self.engine.clone();
        let request = self.request.clone();
        let admitted = self.admitted.clone();
        Box::pin(async move {
            let request = request.as_request();
            let charged = request.with_parsed_body(&charged);
            let latest = request.with_parsed_body(&latest);
            let (attempt, loosened) = Attempt::for_late_fields(&engine, &charged, &latest)
                .await
                .map_err(|error| Stop::Rejected(error.into()))?;
            if !attempt.verdict.is_allowed() {
                return Err(Stop::Refused(Box::new(attempt.verdict)));
            }
            admitted.lock().push((attempt, loosened));
            Ok(())
        })
    }

    fn stop(&mut self, stop: Stop) {
        self.state = State::Stopped;
        if let Some(sender) = self.stop.take() {
            // Nobody listens if the site has answered already.
            let _ = sender.send(stop);
        }
    }
}

impl LateDecisions {
    /// Whether the body is watched, so that the request may yet reserve something.
    pub(super) fn are_possible(&self) -> bool {
        self.0.is_some()
    }

    /// Waits for the site's `answer`, and drops it if the request is stopped first. What the
    /// request has reserved meanwhile is added to `attempt`, to be settled with it.
    pub(super) async fn unless_stopped<T>(
        self,
        attempt: &mut Attempt,
        answer: impl Future<Output = T>,
    ) -> Result<T, Stop> {
        let Some((stopped, admitted)) = self.0 else { return Ok(answer.await) };
        let answer = tokio::select! {
        biased;
        Ok(stop) = stopped => return Err(stop),
        answer = answer => answer,
        };
        for (later, loosened) in admitted.lock().drain(..) {
            attempt.join(later, &loosened);
        }
        Ok(answer)
    }
}

impl fmt::Debug for BodyWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyWatch").finish_non_exhaustive()
    }
}
