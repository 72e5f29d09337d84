//! Charging a request for the fields that turn up in its body while that streams to the site.
//!
//! A large body cannot be held until the request is decided, yet it may have a field such as
//! `_method` that brings it under another rule. So the bytes with such a field wait until that rule
//! has admitted the request, and if it refuses, the site never gets them.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use parking_lot::Mutex;
use tidegate_core::policy::RuleId;
use tidegate_core::request::{FieldScanner, OwnedRequest, ParsedBody};
use tokio::sync::oneshot;

use crate::{Attempt, Limiter, Request, RequestError, Verdict};

type Check = Pin<Box<dyn Future<Output = Result<(), Stop>> + Send>>;

/// Watches one request's body.
pub struct BodyWatch {
    limiter: Limiter,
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
    Stopped,
}

/// Why a request is stopped in the middle of its body.
#[derive(Debug)]
pub enum Stop {
    /// A rule or a ban refuses it.
    Refused(Box<Verdict>),
    /// It is malformed.
    Malformed(RequestError),
}

/// Tells the code that waits for the site's response what the watch has decided, if there is one.
#[derive(Debug, Default)]
pub struct LateDecisions(Option<(oneshot::Receiver<Stop>, Admissions)>);

impl Limiter {
    /// Starts to watch the body of an admitted `request` that has not been read, if a rule depends
    /// on a field that it may have.
    #[doc(hidden)]
    pub fn watch_body(&self, request: &Request<'_>) -> Option<(BodyWatch, LateDecisions)> {
        let scanner = self.engine().body_query(request).scanner(request)?;
        let (stop, stopped) = oneshot::channel();
        let watch = BodyWatch {
            limiter: self.clone(),
            request: Arc::new(OwnedRequest::new(request)),
            scanner,
            charged: 0,
            state: State::Passing,
            stop: Some(stop),
            admitted: Admissions::default(),
        };
        let decisions = LateDecisions(Some((stopped, watch.admitted.clone())));
        Some((watch, decisions))
    }
}

impl BodyWatch {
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
                        Err(error) => self.stop(Stop::Malformed(error)),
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
                // Ending the body would pass for its real end. The signal has its reader dropped instead.
                State::Stopped => return Poll::Pending,
            }
        }
    }

    /// How many bytes it has taken from the body and not passed on, or `None` if it holds nothing back.
    pub(super) fn held_bytes(&self) -> Option<usize> {
        match &self.state {
            State::Passing => None,
            State::Checking(frame, _) => {
                Some(frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len))
            }
            State::Stopped => Some(1),
        }
    }

    fn check_new_fields(&mut self) -> Check {
        let fields = self.scanner.fields();
        let charged = ParsedBody::partial(&fields[..self.charged]);
        let latest = ParsedBody::partial(fields);
        self.charged = fields.len();
        let (limiter, request) = (self.limiter.clone(), self.request.clone());
        let admitted = self.admitted.clone();
        Box::pin(async move {
            let request = request.as_request();
            let [charged, latest] = [&charged, &latest].map(|body| request.with_parsed_body(body));
            match limiter.engine().charge_late_fields(&charged, &latest).await {
                Ok((verdict, loosened)) if verdict.is_allowed() => {
                    admitted.lock().push((Attempt::new(&limiter.engine, verdict), loosened));
                    Ok(())
                }
                Ok((refusal, _)) => Err(Stop::Refused(Box::new(refusal))),
                Err(error) => Err(Stop::Malformed(error)),
            }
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
    pub fn are_possible(&self) -> bool {
        self.0.is_some()
    }

    /// Waits for the site's `answer`, and drops it if the request is stopped first. What the
    /// request has reserved meanwhile is added to `attempt`, to be settled with it.
    pub async fn unless_stopped<T>(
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
            attempt.join(later);
            attempt.ticket.iter_mut().for_each(|ticket| ticket.loosen(&loosened));
        }
        Ok(answer)
    }
}

impl fmt::Debug for BodyWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyWatch").finish_non_exhaustive()
    }
}
