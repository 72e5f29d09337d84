//! Lists of charges that wait for a store, and the replies to them.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tidegate_core::charge::{Charge, Op, StoreReply};
use tidegate_core::counter::{Reading, Terms};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::store::counters::{CallOptions, OnFailure};

/// A call is closed at this many charges, so that it occupies the store for a fraction of a millisecond.
const FULL_CALL: usize = 256;
/// A call is also closed at this many lists, so that the node prepares one while the store works on another.
pub(super) const FULL_BATCH: usize = 128;
/// More lists than this in a lane could not be applied in time, so they fail at once.
pub(super) const LONGEST_QUEUE: usize = 65_536;

/// A charge that borrows nothing, so that it can wait in a queue.
#[derive(Clone)]
pub(crate) struct BatchItem<P> {
    pub place: P,
    pub op: Op,
    pub cost: u64,
    pub terms: Terms,
}

/// A list of charges that waits for its reply. Dropping it tells its caller that it has failed.
pub(crate) struct BatchedList<P> {
    pub items: SmallVec<BatchItem<P>, 1>,
    /// When its caller began to wait.
    pub(super) started: Instant,
    pub(super) if_unanswered: IfUnanswered,
    pub(super) reply: Option<oneshot::Sender<StoreReply>>,
}

/// What becomes of a list whose call fails. [`OnFailure`] describes each.
pub(super) enum IfUnanswered {
    Undo,
    KeepTrying(Option<Arc<Notify>>),
    FindOut,
}

/// What a store returns for one call.
#[derive(Clone)]
pub(crate) struct BatchReply {
    /// The store's time.
    pub now: u64,
    /// A reading for each item of each list, in order.
    pub readings: Vec<Reading>,
}

impl<P> BatchItem<P> {
    pub(crate) fn new(charge: &Charge<'_>, place: P) -> Self {
        let cost = if charge.op == Op::Read { 0 } else { charge.cost };
        Self { place, op: charge.op, cost, terms: charge.terms }
    }
}

impl<P> BatchedList<P> {
    pub(super) fn new(
        items: SmallVec<BatchItem<P>, 1>,
        options: CallOptions<'_>,
        reply: oneshot::Sender<StoreReply>,
    ) -> Self {
        let if_unanswered = match options.on_failure {
            OnFailure::FallBack | OnFailure::Fail => IfUnanswered::Undo,
            OnFailure::KeepTrying(failed) => IfUnanswered::KeepTrying(Some(failed.clone())),
            OnFailure::FindOut => IfUnanswered::FindOut,
        };
        Self { items, started: options.started, if_unanswered, reply: Some(reply) }
    }

    /// Returns the list that takes back what `items` have recorded, if they got `reply`. It leaves
    /// out the items at the indexes that are not `wanted`.
    pub(super) fn undoing(
        items: SmallVec<BatchItem<P>, 1>,
        reply: &StoreReply,
        wanted: impl Fn(usize) -> bool,
    ) -> Option<Self> {
        let mut undoing = SmallVec::new();
        for (index, (item, reading)) in items.into_iter().zip(&reply.readings).enumerate() {
            if !item.op.fits(&item.terms, item.cost, reading) {
                return None;
            }
            if wanted(index) && item.op.records(&item.terms, item.cost, reading) {
                // A bucket's refill goes first to the usage that stays.
                let at = reply.now + item.terms.refill_time(reading.used);
                undoing.push(BatchItem { op: Op::TakeBack(at), ..item });
            }
        }
        (!undoing.is_empty()).then(|| Self {
            items: undoing,
            started: Instant::now(),
            if_unanswered: IfUnanswered::KeepTrying(None),
            reply: None,
        })
    }

    pub(super) fn keeps_trying(&self) -> bool {
        matches!(self.if_unanswered, IfUnanswered::KeepTrying(_))
    }

    /// Whether the list is so old that what it is about no longer counts.
    pub(super) fn is_outdated(&self) -> bool {
        let age = self.started.elapsed();
        self.items.iter().all(|item| age > Duration::from_millis(item.terms.life()))
    }

    /// Tells the caller that a call has failed, unless it waits to find out more.
    pub(super) fn tell_of_failure(&mut self) {
        match &mut self.if_unanswered {
            IfUnanswered::Undo => self.reply = None,
            IfUnanswered::KeepTrying(failed) => failed.take().iter().for_each(|to| to.notify_one()),
            IfUnanswered::FindOut => {}
        }
    }

    pub(super) fn answer(self, reply: StoreReply) {
        // The caller may have gone.
        drop(self.reply.map(|sender| sender.send(reply)));
    }
}

impl BatchReply {
    /// Pairs each of the call's `lists` with its part of the reply.
    pub(super) fn split<P>(
        self,
        lists: Vec<BatchedList<P>>,
    ) -> impl Iterator<Item = (BatchedList<P>, StoreReply)> {
        let mut readings = self.readings.into_iter();
        lists.into_iter().map(move |list| {
            let readings = readings.by_ref().take(list.items.len()).collect();
            (list, StoreReply { now: self.now, readings })
        })
    }

    /// Answers each of the call's `lists`.
    pub(super) fn deliver<P>(self, lists: Vec<BatchedList<P>>) {
        self.split(lists).for_each(|(list, reply)| list.answer(reply));
    }
}

/// Returns as many of the `waiting` lists as fit in one call. About `expected` are waiting.
pub(super) fn gather<P>(
    mut waiting: impl Iterator<Item = BatchedList<P>>,
    expected: usize,
) -> Vec<BatchedList<P>> {
    let mut charges = 0;
    let mut lists = Vec::with_capacity(FULL_BATCH.min(expected));
    while lists.len() < FULL_BATCH
        && charges < FULL_CALL
        && let Some(list) = waiting.next()
    {
        charges += list.items.len();
        lists.push(list);
    }
    lists
}
