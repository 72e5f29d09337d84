//! Redis's time as a node knows it. The node's own clock serves only until Redis has answered.

use tokio::time::Instant;

use super::call::Times;
use crate::clock::Clock;
use crate::steady_time::{GREATEST_STEP, Jumps, SteadyTime};

/// An estimate of one server's clock, which each reply corrects. Replies take time, so it is slightly behind.
pub(super) struct StoreTime {
    clock: Clock,
    steady: SteadyTime,
}

impl StoreTime {
    /// `server` is what to call it in the log.
    pub(super) fn new(server: &str, clock: Clock) -> Self {
        Self { steady: SteadyTime::new(format!("the clock of {server}"), clock.now()), clock }
    }

    pub(super) fn now(&self) -> u64 {
        self.clock.manual_now().unwrap_or_else(|| self.steady.at(Instant::now().into_std()))
    }

    pub(super) fn jumps(&self) -> Jumps {
        self.steady.jumps()
    }

    /// Corrects the estimate by the time in a reply that has just come, to a call that went at `asked`.
    pub(super) fn observe(&self, store_now: u64, asked: Instant) {
        self.steady.observe(store_now, asked.into_std(), Instant::now().into_std());
    }

    /// Notes the newest `stamp` in the reply to a call that went by this node's estimate, `now`.
    pub(super) fn observe_stamp(&self, stamp: u64, now: u64) {
        if stamp > now + GREATEST_STEP {
            self.steady.follow_jump_ahead();
        }
    }

    /// Returns the times for a call that the node will wait for until `deadline`.
    pub(super) fn times(&self, deadline: Instant) -> Times {
        let now = self.now();
        if self.clock.manual_now().is_some() {
            return Times { given: Some(now), ignores_jump: false, now, deadline: now + 1 };
        }
        let deadline = self.steady.at(deadline.into_std()).max(now) + 1;
        let ignores_jump = !self.steady.is_in_step();
        Times { given: ignores_jump.then_some(now), ignores_jump, now, deadline }
    }
}
