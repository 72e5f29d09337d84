//! The engine on a log's clock. It keeps nothing, and runs nothing in the background.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::UNIX_EPOCH;

use tidegate_core::decide::{Decision, Verdict};
use tidegate_core::policy::{Policy, Report, StoreSettings};
use tidegate_core::request::{Request, RequestError};
use tidegate_core::units::Size;

use crate::engine::{Engine, Settling};
use crate::{Attempt, AuditEntry, Clock, Limiter, OpenError, Slots};

/// It stands for a whole fleet, so it has more room than one node's store.
const MAX_MEMORY: Size = Size(4 << 30);
const REQUESTS_PER_SWEEP: u64 = 1 << 16;

/// Decides past requests, which are to come in the order of their times.
pub struct Replay {
    engine: Arc<Engine>,
    /// By when they end.
    in_flight: BTreeMap<(u64, u64), Slots>,
    requests: u64,
}

/// When a request came, and how it ended. Times are milliseconds.
pub struct Past<'p> {
    /// Since 1970.
    pub time: u64,
    /// How long it was in flight.
    pub duration: u64,
    /// Its response.
    pub report: Report<'p>,
}

impl Replay {
    /// `listener` is told of each ban and throttle.
    pub fn new(
        mut policy: Policy,
        listener: impl Fn(&AuditEntry) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        policy.store = StoreSettings::default();
        policy.store.max_memory = MAX_MEMORY;
        let builder = Limiter::builder(policy).clock(Clock::manual(UNIX_EPOCH)).on_change(listener);
        Ok(Self { engine: at_once(builder.engine())?, in_flight: BTreeMap::new(), requests: 0 })
    }

    /// Decides a request and settles it. `watch` sees the decision, which a failed last chance may
    /// still turn into a refusal.
    #[inline]
    pub fn decide(
        &mut self,
        request: &Request<'_>,
        past: &Past<'_>,
        watch: impl FnMut(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        let engine = &self.engine;
        engine.store.clock.set_millis(past.time);
        while self.in_flight.first_key_value().is_some_and(|((ends, _), _)| *ends <= past.time) {
            self.in_flight.pop_first();
        }
        self.requests += 1;
        if self.requests.is_multiple_of(REQUESTS_PER_SWEEP) {
            engine.store.free_expired((self.requests / REQUESTS_PER_SWEEP) as usize);
        }

        let verdict = at_once(engine.decide(request, Settling::Replayed, watch))?;
        if verdict.ticket().is_none() {
            return Ok(verdict);
        }
        let Attempt { verdict, slots, ticket } = Attempt::new(engine, verdict);
        self.in_flight.extend(
            slots.map(|slots| ((engine.store.now() + past.duration, self.requests), slots)),
        );
        let refusal =
            ticket.and_then(|ticket| at_once(engine.report(&ticket, past.report.into())).ok()?);
        Ok(refusal.unwrap_or(verdict))
    }
}

#[inline]
fn at_once<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a memory store with no folder never waits"),
    }
}
