//! `max_delay`: making a request wait until it fits.

use std::time::Duration;

use tidegate_core::charge::StoreReply;
use tidegate_core::decide::{Plan, Verdict, fits_at};
use tokio::time::Instant;

use super::caller::Caller;
use super::delay_queues::QueuePlace;
use super::state::Engine;

/// The first in a line asks again this often, in milliseconds, in case its limit has been raised.
const ASK_AGAIN: u64 = 500;
/// The first in a line for a slot asks this often, since one may be freed at any moment.
const ASK_FOR_SLOT: u64 = 10;

/// How far one request has got with waiting.
#[derive(Default)]
pub(super) struct Waiting<'q> {
    place: Option<QueuePlace<'q>>,
    deadline: Option<Deadline>,
}

/// When a request's wait must end.
#[derive(Clone, Copy)]
struct Deadline {
    /// The time on the clock that the latest reply went by.
    time: u64,
    /// Whether that was the node's own clock, during an outage. It may differ from Redis's.
    is_local: bool,
    /// The same moment on the node's monotonic clock, for when the replies change clocks.
    instant: Instant,
}

impl Waiting<'_> {
    /// Returns the deadline on the clock of `reply`. The first call sets it, `longest` from then.
    fn deadline(&mut self, reply: &StoreReply, longest: u64) -> u64 {
        let is_local = reply.readings.first().is_some_and(|reading| reading.in_memory);
        let now = Instant::now();
        let instant = now + Duration::from_millis(longest);
        let deadline =
            self.deadline.get_or_insert(Deadline { time: reply.now + longest, is_local, instant });
        if deadline.is_local != is_local {
            let left = deadline.instant.duration_since(now).as_millis() as u64;
            (deadline.time, deadline.is_local) = (reply.now + left, is_local);
        }
        deadline.time
    }
}

impl Engine {
    /// Waits until a request that got `refusal` is worth deciding again. Returns false, at once, if
    /// it is to be refused.
    pub(super) async fn delay<'e>(
        &'e self,
        plan: &Plan<'_>,
        reply: &StoreReply,
        refusal: &Verdict,
        caller: Caller,
        waiting: &mut Waiting<'e>,
    ) -> bool {
        let refusing = || {
            let readings = plan.charges.iter().zip(&reply.readings);
            readings.filter(|(charge, reading)| !charge.fits(reading)).map(|(charge, _)| charge)
        };
        let allowed_delays =
            refusing().map(|charge| charge.rule.delay().map(|delay| delay.longest));
        let Some(longest) = allowed_delays.min().flatten() else { return false };
        let waits_for_slots = refusing().all(|charge| charge.rule.counts_slots());
        let fitting_time =
            if waits_for_slots { reply.now + ASK_FOR_SLOT } else { fits_at(refusal) };
        let deadline = waiting.deadline(reply, longest);
        if fitting_time > deadline {
            return false;
        }
        if caller == Caller::Replays {
            // It is charged at the time when it would pass, so those that follow queue behind it.
            self.store.clock.set_millis(fitting_time.max(reply.now + 1));
            return true;
        }
        if tokio::runtime::Handle::try_current().is_err() {
            return false;
        }

        if waiting.place.is_none() {
            let tightest = refusing().find(|charge| refusal.rule() == Some(charge.rule.name()));
            waiting.place = tightest.and_then(|charge| self.delay_queues.join(charge, longest));
        }
        let Some(place) = &mut waiting.place else { return false };
        // The node and each server have clocks of their own, so waits count from this reply.
        let replied = Instant::now();
        let sleep_until = |time: u64| {
            let left = time.saturating_sub(reply.now + replied.elapsed().as_millis() as u64);
            self.store.clock.sleep_until(time, left)
        };
        tokio::select! {
            biased;
            () = place.reach_the_front() => {}
            () = sleep_until(deadline) => {}
        }
        sleep_until(fitting_time.min(reply.now + ASK_AGAIN)).await;
        true
    }
}
