//! Applying a list of charges that no one server can apply atomically.

use tidegate_core::charge::{Charge, Op, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::key::Key;

use crate::store::counters::{CallOptions, CounterStore, Unavailable};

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

impl<S: CounterStore, F: Fn(&Key) -> usize + Send + Sync> CounterStore for Partition<S, F> {
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions,
    ) -> Result<StoreReply, Unavailable> {
        let first = &charges[0];
        let is_with_first = |charge: &Charge<'_>| {
            charge.in_memory == first.in_memory
                && (charge.key == first.key
                    || (self.shard_of)(&charge.key) == (self.shard_of)(&first.key))
        };
        if charges[1..].iter().all(is_with_first) {
            self.inner.apply(charges, options).await
        } else {
            Box::pin(self.apply_in_parts(charges, options)).await
        }
    }
}

impl<S: CounterStore, F: Fn(&Key) -> usize> Partition<S, F> {
    async fn apply_in_parts(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions,
    ) -> Result<StoreReply, Unavailable> {
        let mut whole =
            StoreReply { now: 0, readings: charges.iter().map(|_| Reading::default()).collect() };
        let mut charged = Vec::new();
        let mut is_refused = false;
        for (number, mut part) in self.split(charges).into_iter().enumerate() {
            // After a refusal the rest are still read, since one of them may have a longer wait.
            if is_refused {
                for charge in &mut part.charges {
                    charge.op = charge.op.unrecorded();
                }
            }
            let reply = self.inner.apply(&mut part.charges, options).await?;
            if number == 0 {
                whole.now = reply.now;
            }
            for ((index, charge), reading) in
                part.indexes.iter().zip(&part.charges).zip(&reply.readings)
            {
                charges[*index] = charge.clone();
                whole.readings[*index] = reading.moved(reply.now, whole.now);
            }
            is_refused |= !reply.admits(&part.charges);
            if !is_refused {
                charged.push((part, reply));
            }
        }

        if is_refused {
            for (part, reply) in charged {
                let mut refunds = refunds(part, &reply);
                if !refunds.is_empty() {
                    // If this is lost, the charge counts until its window passes.
                    let _ = self
                        .inner
                        .apply(&mut refunds, CallOptions { may_fall_back: false, ..options })
                        .await;
                }
            }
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
