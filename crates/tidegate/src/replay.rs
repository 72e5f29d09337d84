//! Deciding past requests, on the clock of their log. It keeps nothing, and runs nothing in the background.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use http::{HeaderMap, StatusCode};
use tidegate_core::decide::{Decision, LocalTicket, Verdict};
use tidegate_core::policy::{Ending, Policy, Report, StoreSettings};
use tidegate_core::request::{Request, RequestError};
use tidegate_core::units::Size;

use crate::clock::Clock;
use crate::engine::{Attempt, Caller, Engine, Slots, poll_once};
use crate::entries::AuditEntry;
use crate::error::OpenError;

/// It stands for a whole fleet, so it has more room than one node's store.
const MAX_MEMORY: Size = Size(4 << 30);
/// By how many milliseconds a logged end, which is the sum of two rounded times, can be too early.
const TIME_ERROR: u64 = 2;
const REQUESTS_PER_SWEEP: u64 = 1 << 16;

/// Decides past requests, which are to come in the order of their times.
pub struct Replay {
    engine: Arc<Engine>,
    /// What the requests in flight have yet to give back, by when they do.
    in_flight: BTreeMap<(u64, u64), InFlight>,
    requests: u64,
}

/// When a request came, and how it ended. Times are milliseconds.
pub struct Past<'p> {
    /// When the request came, since 1970.
    pub time: u64,
    /// How long it was in flight.
    pub duration: u64,
    /// How long it waited for the site's response, if the log tells. Until then it is an attempt in
    /// flight. Without this it is settled at once.
    pub response_time: Option<u64>,
    /// Whether the log says that it was refused. A request that ended at about the same time must
    /// then have been in flight still.
    pub was_refused: bool,
    /// Whether `time` is the end of any delay, so that it is not to be delayed again.
    pub is_after_delay: bool,
    /// What the site did with it.
    pub outcome: Outcome<&'p HeaderMap>,
}

/// What a site did with a past request. `H` has the headers of its response.
#[derive(Clone, Copy)]
pub enum Outcome<H> {
    /// It gave this response.
    Response(StatusCode, H),
    /// It gave none, and the request is settled in this way.
    NoResponse(Ending<'static>),
    /// The client broke the request off, so nothing is settled.
    Unsettled,
}

enum InFlight {
    Slots(#[expect(dead_code, reason = "dropping them frees them")] Slots),
    Attempt(Attempt, Outcome<HeaderMap>),
}

impl Replay {
    /// `listener` is told of each ban and throttle.
    pub fn new(
        mut policy: Policy,
        listener: impl Fn(&AuditEntry) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        policy.store = StoreSettings::default();
        policy.store.max_memory = MAX_MEMORY;
        let store = policy.store.url.to_string();
        let engine =
            poll_once(Engine::open(policy, Clock::manual(UNIX_EPOCH), Arc::new(listener), false));
        let engine =
            engine.map_err(|cause| OpenError::Store { store, cause: cause.to_string() })?;
        Ok(Self { engine, in_flight: BTreeMap::new(), requests: 0 })
    }

    /// Decides a request and settles it. `watch` sees the decision, which a failed last chance may
    /// still turn into a refusal.
    #[inline]
    pub fn decide(
        &mut self,
        request: &Request<'_>,
        past: &Past<'_>,
        mut watch: impl FnMut(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        self.end_requests(past.time.saturating_sub(if past.was_refused { TIME_ERROR } else { 0 }));
        let engine = &self.engine;
        engine.store.clock.set_millis(past.time);
        self.requests += 1;
        if self.requests.is_multiple_of(REQUESTS_PER_SWEEP) {
            engine.store.memory.sweep((self.requests / REQUESTS_PER_SWEEP) as usize);
            engine.store.free_expired_records();
        }

        let mut ticket = None;
        let caller = if past.is_after_delay { Caller::ReplaysAfterDelay } else { Caller::Replays };
        let verdict = poll_once(engine.decide(request, caller, |decision| {
            ticket = LocalTicket::of(decision);
            watch(decision);
        }))?;
        if ticket.is_none() {
            return Ok(verdict);
        }
        let mut attempt = Attempt::new(engine, verdict, ticket);
        let start = engine.store.now();
        if let Some(slots) = attempt.take_slots() {
            self.in_flight
                .insert((start + past.duration, 2 * self.requests), InFlight::Slots(slots));
        }
        let Some(response_time) = past.response_time else {
            return Ok(settle(engine, attempt, &past.outcome));
        };
        let verdict = attempt.verdict.clone();
        let outcome = match past.outcome {
            Outcome::Response(status, headers) => Outcome::Response(status, headers.clone()),
            Outcome::NoResponse(ending) => Outcome::NoResponse(ending),
            Outcome::Unsettled => Outcome::Unsettled,
        };
        self.in_flight.insert(
            (start + response_time, 2 * self.requests + 1),
            InFlight::Attempt(attempt, outcome),
        );
        Ok(verdict)
    }

    /// Frees the slots and settles the attempts that end by `time`.
    #[inline]
    fn end_requests(&mut self, time: u64) {
        while let Some(first) = self.in_flight.first_entry().filter(|first| first.key().0 <= time) {
            if let ((ends, _), InFlight::Attempt(attempt, outcome)) = first.remove_entry() {
                self.engine.store.clock.set_millis(ends);
                drop(settle(&self.engine, attempt, &outcome));
            }
        }
    }
}

fn settle(engine: &Engine, attempt: Attempt, outcome: &Outcome<impl Borrow<HeaderMap>>) -> Verdict {
    let ending = match outcome {
        Outcome::Response(status, headers) => Report::Response(*status, headers.borrow()).into(),
        Outcome::NoResponse(ending) => *ending,
        Outcome::Unsettled => return attempt.verdict,
    };
    poll_once(attempt.settle(engine, ending))
}
