//! Applying a list of charges that no one server can apply atomically.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::key::Key;
use tokio::sync::Notify;
use tokio::task::coop::unconstrained;

use super::refusals::blank_reply;
use crate::store::counters::{CallOptions, CounterStore, OnFailure, Unavailable};

/// Splits a list of charges into parts that the store inside can each apply in one step: those on
/// one shard of a cluster, and those that are in the node's memory.
///
/// The parts go in turn. If one refuses, those before it are given back. That is too strict for a
/// moment, but never admits too many.
pub(crate) struct Partition<S, F> {
    pub inner: S,
    /// Gives the same number for keys whose counters can be changed in one step.
    pub shard_of: F,
}

/// The charges of one step, and their indexes in the whole list.
#[derive(Default)]
struct Part<'p> {
    indexes: Vec<usize>,
    charges: Vec<Charge<'p>>,
}

/// The parts that have had effect so far. If their caller goes away, it gives their slots back.
struct Charged<'a, 'p, S: CounterStore> {
    store: &'a S,
    parts: Vec<(Part<'p>, StoreReply)>,
}

impl<S: CounterStore, F: Fn(&Key) -> usize + Send + Sync> CounterStore for Partition<S, F> {
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        let first = &charges[0];
        let is_with_first = |charge: &Charge<'_>| {
            charge.in_memory == first.in_memory
                && (charge.key == first.key
                    || (self.shard_of)(&charge.key) == (self.shard_of)(&first.key))
        };
        if charges[1..].iter().all(is_with_first) {
            self.inner.apply(charges, options).await
        } else if matches!(options.on_failure, OnFailure::KeepTrying(_)) {
            Box::pin(self.settle_in_parts(charges, options)).await
        } else {
            Box::pin(self.apply_in_parts(charges, options)).await
        }
    }
}

impl<S: CounterStore, F: Fn(&Key) -> usize> Partition<S, F> {
    async fn apply_in_parts(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        let mut whole = blank_reply(charges);
        let mut charged = Charged { store: &self.inner, parts: Vec::new() };
        let mut is_refused = false;
        for mut part in self.split(charges) {
            // After a refusal the rest are still read, since one of them may have a longer wait.
            if is_refused {
                for charge in &mut part.charges {
                    charge.op = charge.op.unrecorded();
                }
            }
            let reply = self.inner.apply(&mut part.charges, options).await?;
            part.write_back(&reply, charges, &mut whole);
            is_refused |= !reply.admits(&part.charges);
            if !is_refused {
                charged.parts.push((part, reply));
            }
        }

        while is_refused && let Some((part, reply)) = charged.parts.pop() {
            unconstrained(give_back(&self.inner, refunds(part, &reply))).await;
        }
        charged.parts.clear();
        Ok(whole)
    }

    /// Applies the parts of a settlement. Only the claim of its ticket can refuse. That goes first, and the
    /// rest together, so that a shard which is down holds up no other.
    async fn settle_in_parts<'p>(
        &self,
        charges: &mut [Charge<'p>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        let mut whole = blank_reply(charges);
        let mut parts = self.split(charges);
        if matches!(charges[0].op, Op::Claim(_)) {
            let mut claim = parts.remove(0);
            let reply = self.inner.apply(&mut claim.charges, options).await?;
            claim.write_back(&reply, charges, &mut whole);
            if !reply.admits(&claim.charges) {
                return Ok(whole);
            }
        }
        // The claim may have taken long.
        let options = CallOptions::new(options.on_failure);
        let replies =
            join_all(parts.iter_mut().map(|part| self.inner.apply(&mut part.charges, options)))
                .await;
        for (part, reply) in parts.iter().zip(replies) {
            part.write_back(&reply?, charges, &mut whole);
        }
        Ok(whole)
    }

    /// Returns the parts in the order in which to apply them. Site-wide keys go late: all requests
    /// share them, so a charge that is given back hurts most there. Slots go last, so that none is
    /// taken by a request that is dropped on the way.
    fn split<'p>(&self, charges: &[Charge<'p>]) -> Vec<Part<'p>> {
        let mut places = Vec::new();
        let mut parts: Vec<Part<'p>> = Vec::new();
        for (index, charge) in charges.iter().enumerate() {
            let place = (charge.in_memory, (self.shard_of)(&charge.key));
            let number = places.iter().position(|known| *known == place).unwrap_or(places.len());
            if number == places.len() {
                places.push(place);
                parts.push(Part::default());
            }
            parts[number].indexes.push(index);
            parts[number].charges.push(charge.clone());
        }
        parts.sort_by_key(|part| {
            let claims_ticket = matches!(part.charges[0].op, Op::Claim(_));
            let is_site_wide = part.charges.iter().any(|charge| charge.key.as_bytes().is_empty());
            (
                !claims_ticket && part.charges.iter().any(Charge::takes_slot),
                !claims_ticket && is_site_wide,
            )
        });
        parts
    }
}

impl<'p> Part<'p> {
    /// Copies the part's charges as they were applied, and its `reply`, to their places in the whole
    /// list. The first part to do so gives that its time.
    fn write_back(&self, reply: &StoreReply, charges: &mut [Charge<'p>], whole: &mut StoreReply) {
        if whole.now == 0 {
            whole.now = reply.now;
        }
        for ((index, charge), reading) in
            self.indexes.iter().zip(&self.charges).zip(&reply.readings)
        {
            charges[*index] = charge.clone();
            whole.readings[*index] = reading.moved(reply.now, whole.now);
        }
    }
}

impl<S: CounterStore> Drop for Charged<'_, '_, S> {
    fn drop(&mut self) {
        for (part, reply) in self.parts.drain(..) {
            let mut slots = refunds(part, &reply);
            slots.retain(|refund| refund.rule.counts_slots() && refund.kind == CounterKind::Usage);
            // A task that has used up its turn would otherwise return before the list is queued.
            unconstrained(give_back(self.store, slots)).now_or_never();
        }
    }
}

/// Applies `refunds`. It waits for the first try only, and the store sees to the rest.
async fn give_back(store: &impl CounterStore, mut refunds: Vec<Charge<'_>>) {
    if refunds.is_empty() {
        return;
    }
    let failed = Arc::new(Notify::new());
    tokio::select! {
        biased;
        _ = store.apply(&mut refunds, CallOptions::new(OnFailure::KeepTrying(&failed))) => {}
        () = failed.notified() => {}
    }
}

/// The charges that take back what `part` has recorded.
fn refunds<'p>(part: Part<'p>, reply: &StoreReply) -> Vec<Charge<'p>> {
    let applied = part.charges.into_iter().zip(&reply.readings);
    let recorded = applied.filter(|(charge, reading)| charge.records(reading));
    let take_back = |(charge, reading): (_, &Reading)| Charge {
        op: Op::TakeBack(reply.now),
        in_memory: reading.in_memory,
        ..charge
    };
    recorded.map(take_back).collect()
}
