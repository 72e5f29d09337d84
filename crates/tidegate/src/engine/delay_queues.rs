//! The lines in which delayed requests wait.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tidegate_core::charge::Charge;
use tidegate_core::key::Key;
use tidegate_core::policy::RuleId;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

/// One key may have this part of the queue for slots: one in so many.
const SLOT_QUEUE_SHARE: u64 = 10;

/// The requests that a node is delaying, by rule.
#[derive(Default)]
pub(crate) struct DelayQueues(Mutex<HashMap<RuleId, Queue>>);

#[derive(Default)]
struct Queue {
    length: usize,
    lines: HashMap<Key, Line>,
}

/// The delayed requests of one key. Only the one at the front asks the store again, so they pass in
/// order, and one freed place does not wake them all.
#[derive(Default)]
struct Line {
    length: u64,
    front: Arc<AsyncMutex<()>>,
}

/// A delayed request's place in its line. Dropping it, as a client that hangs up does, frees it.
pub(super) struct QueuePlace<'q> {
    queues: &'q DelayQueues,
    rule: RuleId,
    key: Key,
    front: Arc<AsyncMutex<()>>,
    /// Set once the request is at the front.
    at_front: Option<OwnedMutexGuard<()>>,
}

impl DelayQueues {
    /// Returns a place for a request whose `charge` does not fit, unless the queue is full. A key's line
    /// has no more than can pass within `longest`, so that one client cannot fill the rule's queue.
    pub(super) fn join(&self, charge: &Charge<'_>, longest: u64) -> Option<QueuePlace<'_>> {
        let room = charge.rule.delay()?.queue;
        let longest_line = if !charge.rule.counts_slots() {
            charge.terms.most_within(longest, charge.cost)
        } else if charge.key.as_bytes().is_empty() {
            u64::MAX
        } else {
            charge.terms.capacity.max(room as u64 / SLOT_QUEUE_SHARE)
        };

        let mut queues = self.0.lock();
        let queue = queues.entry(charge.rule.id()).or_default();
        let ahead = queue.lines.get(&charge.key).map_or(0, |line| line.length);
        if queue.length >= room || ahead >= longest_line {
            return None;
        }
        queue.length += 1;
        let line = queue.lines.entry(charge.key.clone()).or_default();
        line.length += 1;
        Some(QueuePlace {
            queues: self,
            rule: charge.rule.id(),
            key: charge.key.clone(),
            front: line.front.clone(),
            at_front: None,
        })
    }

    /// How many requests are being delayed.
    pub(crate) fn delayed(&self) -> usize {
        self.0.lock().values().map(|queue| queue.length).sum()
    }
}

impl QueuePlace<'_> {
    /// Waits until no request is ahead of this one.
    pub(super) async fn reach_the_front(&mut self) {
        if self.at_front.is_none() {
            self.at_front = Some(self.front.clone().lock_owned().await);
        }
    }
}

impl Drop for QueuePlace<'_> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        let Some(queue) = queues.get_mut(&self.rule) else { return };
        queue.length -= 1;
        match queue.lines.get_mut(&self.key) {
            Some(line) if line.length > 1 => line.length -= 1,
            _ => drop(queue.lines.remove(&self.key)),
        }
        if queue.length == 0 {
            queues.remove(&self.rule);
        }
    }
}
