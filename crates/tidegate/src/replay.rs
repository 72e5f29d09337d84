//! Deciding past requests, on the clock of their log. It keeps nothing, and runs nothing in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use tidegate_core::decide::{Decision, LocalTicket, Verdict};
use tidegate_core::policy::{Policy, Report, StoreSettings};
use tidegate_core::request::{Request, RequestError};
use tidegate_core::units::Size;

use crate::clock::Clock;
use crate::engine::{Attempt, Caller, Engine, Slots, poll_once};
use crate::entries::AuditEntry;
use crate::error::OpenError;

/// It stands for a whole fleet, so it has more room than one node's store.
const MAX_MEMORY: Size = Size(4 << 30);
const REQUESTS_PER_SWEEP: u64 = 1 << 16;

/// Decides past requests, which are to come in the order of their times.
pub struct Replay {
    engine: Arc<Engine>,
    /// The slots of the requests in flight, by when they end.
    in_flight: BTreeMap<(u64, u64), Slots>,
    requests: u64,
}

/// When a request came, and how it ended. Times are milliseconds.
pub struct Past<'p> {
    /// When the request came, since 1970.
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
        let engine = &self.engine;
        engine.store.clock.set_millis(past.time);
        while self.in_flight.first_key_value().is_some_and(|((ends, _), _)| *ends <= past.time) {
            self.in_flight.pop_first();
        }
        self.requests += 1;
        if self.requests.is_multiple_of(REQUESTS_PER_SWEEP) {
            engine.store.memory.sweep((self.requests / REQUESTS_PER_SWEEP) as usize);
            engine.store.free_expired_records();
        }

        let mut ticket = None;
        let verdict = poll_once(engine.decide(request, Caller::Replays, |decision| {
            ticket = LocalTicket::of(decision);
            watch(decision);
        }))?;
        if ticket.is_none() {
            return Ok(verdict);
        }
        let mut attempt = Attempt::new(engine, verdict, ticket);
        if let Some(slots) = attempt.take_slots() {
            self.in_flight.insert((engine.store.now() + past.duration, self.requests), slots);
        }
        Ok(poll_once(attempt.settle(engine, past.report.into())))
    }
}
