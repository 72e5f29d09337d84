//! `max_delay`: holding a request until it fits.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tidegate_core::charge::{Charge, StoreReply};
use tidegate_core::decide::{Plan, Verdict};
use tidegate_core::key::Key;
use tidegate_core::policy::RuleId;
use tokio::sync::{Mutex as Turn, OwnedMutexGuard};

use crate::engine::{Engine, Settling};

/// The first in a line asks again this often, in milliseconds, in case its limit has been raised.
const LOOK_AGAIN: u64 = 500;
/// The same for a slot, which may be freed at any moment.
const LOOK_FOR_SLOT: u64 = 10;
/// One key may have this part of the queue for slots: one in so many.
const SLOT_QUEUE_SHARE: u64 = 10;

/// The requests that a node holds, by rule.
#[derive(Default)]
pub(crate) struct Queues(Mutex<HashMap<RuleId, Queue>>);

#[derive(Default)]
struct Queue {
    held: usize,
    /// Only the first in a key's line asks the store again, so they pass in order, and one freed
    /// place does not wake them all.
    lines: HashMap<Key, (u64, Arc<Turn<()>>)>,
}

/// A held request's place in its line. Dropping it, as a client that hangs up does, frees it.
struct Place<'q> {
    queues: &'q Queues,
    line: (RuleId, Key),
    turn: Arc<Turn<()>>,
    first: Option<OwnedMutexGuard<()>>,
}

/// How far one request has got with waiting.
#[derive(Default)]
pub(crate) struct Waiting<'q> {
    place: Option<Place<'q>>,
    deadline: Option<u64>,
}

impl Engine {
    /// Waits until a refused request is worth deciding again. False if it is to be refused now.
    pub(crate) async fn hold<'e>(
        &'e self,
        plan: &Plan<'_>,
        reply: &StoreReply,
        refusal: &Verdict,
        settling: Settling,
        Waiting { place, deadline }: &mut Waiting<'e>,
    ) -> bool {
        let refusing = || {
            plan.charges
                .iter()
                .zip(&reply.readings)
                .filter(|(charge, reading)| !charge.fits(reading))
                .map(|(charge, _)| charge)
        };
        let Some(longest) =
            refusing().map(|charge| charge.rule.delay().map(|delay| delay.longest)).min().flatten()
        else {
            return false;
        };
        let (fits_at, deadline) = (
            if refusing().all(|charge| charge.rule.counts_slots()) {
                reply.now + LOOK_FOR_SLOT
            } else {
                refusal.fits_at()
            },
            *deadline.get_or_insert(reply.now + longest),
        );
        if fits_at > deadline || settling == Settling::NeverAndAtOnce {
            return false;
        }
        if settling == Settling::Replayed {
            // It is charged at the time when it would pass, so those that follow queue behind it.
            self.store.clock.set_millis(fits_at.max(reply.now + 1));
            return true;
        } else if tokio::runtime::Handle::try_current().is_err() {
            return false;
        }
        if place.is_none() {
            *place = refusing()
                .find(|charge| refusal.rule() == Some(charge.rule.name()))
                .and_then(|charge| self.queues.join(charge, longest));
        }
        let Some(place) = place else { return false };
        if place.first.is_none() {
            tokio::select! {
                first = place.turn.clone().lock_owned() => place.first = Some(first),
                () = self.store.sleep_until(deadline) => {}
            }
        }
        self.store.sleep_until(fits_at.min(reply.now + LOOK_AGAIN)).await;
        true
    }
}

impl Queues {
    /// A key holds no more than can pass in time, so that one client cannot fill the rule's queue.
    fn join(&self, charge: &Charge<'_>, longest: u64) -> Option<Place<'_>> {
        let mut queues = self.0.lock();
        let queue = queues.entry(charge.rule.id()).or_default();
        let ahead = queue.lines.get(&charge.key).map_or(0, |(held, _)| *held);
        let room = charge.rule.delay()?.queue;
        let most = match charge.rule.counts_slots() {
            true if charge.key.as_bytes().is_empty() => u64::MAX,
            true => charge.terms.capacity.max(room as u64 / SLOT_QUEUE_SHARE),
            false => charge.terms.most_within(longest, charge.cost),
        };
        if queue.held >= room || ahead >= most {
            return None;
        }
        let (held, turn) = queue.lines.entry(charge.key.clone()).or_default();
        (*held, queue.held) = (*held + 1, queue.held + 1);
        Some(Place {
            queues: self,
            line: (charge.rule.id(), charge.key.clone()),
            turn: turn.clone(),
            first: None,
        })
    }

    pub(crate) fn held(&self) -> usize {
        self.0.lock().values().map(|queue| queue.held).sum()
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (mut queues, (rule, key)) = (self.queues.0.lock(), &self.line);
        let Some(queue) = queues.get_mut(rule) else { return };
        queue.held -= 1;
        match queue.lines.get_mut(key) {
            Some((held @ 2.., _)) => *held -= 1,
            _ => drop(queue.lines.remove(key)),
        }
        if queue.held == 0 {
            queues.remove(rule);
        }
    }
}
