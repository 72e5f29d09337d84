//! Redis's time as a node knows it. The node's own wall clock serves only until Redis has answered.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use tokio::time::Instant;

use super::call::Times;
use crate::clock::Clock;

/// An estimate of one server's clock, which each reply corrects.
pub(super) struct StoreTime {
    clock: Clock,
    origin: Instant,
    /// The store's time at `origin`, in microseconds. Replies take time, so it is slightly behind.
    offset: AtomicI64,
}

impl StoreTime {
    pub(super) fn new(clock: Clock) -> Self {
        Self { offset: (clock.now() as i64 * 1000).into(), clock, origin: Instant::now() }
    }

    pub(super) fn now(&self) -> u64 {
        self.times(self.origin).now
    }

    /// The server's own time, even under a manual clock.
    pub(super) fn estimate(&self) -> u64 {
        self.at(Instant::now())
    }

    /// Corrects the estimate by the time in a reply that has just come.
    pub(super) fn observe(&self, store_now: u64) {
        self.offset
            .store(store_now as i64 * 1000 - self.micros_since_origin(Instant::now()), Relaxed);
    }

    /// Returns the times for a call that the node will wait for until `deadline`.
    pub(super) fn times(&self, deadline: Instant) -> Times {
        match self.clock.manual_now() {
            Some(now) => Times { given: Some(now), now, deadline: now + 1 },
            None => Times { given: None, now: self.estimate(), deadline: self.at(deadline) + 1 },
        }
    }

    fn at(&self, instant: Instant) -> u64 {
        (self.micros_since_origin(instant) + self.offset.load(Relaxed)).max(0) as u64 / 1000
    }

    fn micros_since_origin(&self, instant: Instant) -> i64 {
        instant.duration_since(self.origin).as_micros() as i64
    }
}
