//! Applies a list of charges on Redis: in one step where it can, and otherwise part by part.
//!
//! On a cluster, charges on different shards are different parts. They go in turn, and if one
//! refuses, those before it are given back. That is too strict for a moment, but never over.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::charge::{Charge, Op, StoreReply};
use tidegate_core::counter::Reading;
use tokio::time::Instant;

use super::RedisStore;
use super::dispatcher::takes_slot;
use super::layout::Place;
use crate::memory::MemoryStore;

/// The charges of one step, and their indexes in the whole list.
struct Part<'p> {
    indexes: Vec<usize>,
    charges: Vec<Charge<'p>>,
    places: Vec<Place>,
}

/// What one list of charges needs on its way.
#[derive(Clone, Copy)]
struct Errand<'m> {
    memory: &'m MemoryStore,
    /// Whether `on_outage` decides a part that Redis does not.
    falls_back: bool,
    deadline: Instant,
}

impl RedisStore {
    /// `None` if Redis gives no answer in time and `falls_back` is false. If it is true, the charges
    /// are left with the terms that were applied.
    pub(crate) async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        memory: &MemoryStore,
        falls_back: bool,
    ) -> Option<StoreReply> {
        let shared = &*self.shared;
        let places = shared.layout.places(charges);
        let started = Instant::now();
        let sent = shared.time.local(started);
        if let Some(outcome) = self.refusals.recall(charges, &places, sent) {
            return Some(outcome);
        }
        let errand = Errand { memory, falls_back, deadline: started + shared.timeout };
        let home = |index: usize| {
            (charges[index].in_memory, self.lanes.of(places[index], shared.shards.load(Relaxed)))
        };
        let outcome = match (1..charges.len()).all(|index| home(index) == home(0)) {
            true => self.apply_part(charges, &places, errand).await?,
            false => {
                let parts = parts(charges, &places, home);
                Box::pin(self.apply_parts(charges, parts, errand)).await?
            }
        };
        self.refusals.learn(charges, &places, &outcome, sent, || shared.time.local(Instant::now()));
        Some(outcome)
    }

    async fn apply_part(
        &self,
        charges: &mut [Charge<'_>],
        places: &[Place],
        errand: Errand<'_>,
    ) -> Option<StoreReply> {
        if !charges[0].in_memory {
            let outcome = self.lanes.ask(self, charges, places, errand.deadline).await;
            if outcome.is_some() || !errand.falls_back {
                return outcome;
            }
        }
        Some(self.apply_locally(charges, places, errand.memory))
    }

    async fn apply_parts<'p>(
        &self,
        charges: &mut [Charge<'p>],
        parts: Vec<Part<'p>>,
        errand: Errand<'_>,
    ) -> Option<StoreReply> {
        let mut whole =
            StoreReply { now: 0, readings: charges.iter().map(|_| Reading::default()).collect() };
        let (mut charged, mut refused) = (Vec::new(), false);
        for (number, mut part) in parts.into_iter().enumerate() {
            // After a refusal the rest are still read, since one of them may have a longer wait.
            if refused {
                part.charges.iter_mut().for_each(|charge| charge.op = charge.op.unrecorded());
            }
            let outcome = self.apply_part(&mut part.charges, &part.places, errand).await?;
            if number == 0 {
                whole.now = outcome.now;
            }
            for ((index, charge), reading) in
                part.indexes.iter().zip(&part.charges).zip(&outcome.readings)
            {
                (charges[*index], whole.readings[*index]) =
                    (charge.clone(), reading.moved(outcome.now, whole.now));
            }
            refused |= !outcome.admits(&part.charges);
            if !refused {
                charged.push((part, outcome));
            }
        }
        for (part, outcome) in charged.into_iter().filter(|_| refused) {
            let (mut undoings, places): (Vec<_>, Vec<_>) = undoings(part, &outcome).unzip();
            if !undoings.is_empty() {
                // If it is lost, the charge counts until its window passes.
                self.apply_part(&mut undoings, &places, Errand { falls_back: false, ..errand })
                    .await;
            }
        }
        Some(whole)
    }
}

/// Site-wide keys go last: all requests share them, so a charge that is given back hurts most there.
/// Only slots follow them, so that none is taken by a request that is dropped on the way.
fn parts<'p, H: PartialEq>(
    charges: &[Charge<'p>],
    places: &[Place],
    home: impl Fn(usize) -> H,
) -> Vec<Part<'p>> {
    let mut parts: Vec<Part<'p>> = Vec::new();
    for (index, (charge, place)) in charges.iter().zip(places).enumerate() {
        let found = parts
            .iter()
            .position(|part| home(part.indexes[0]) == home(index))
            .unwrap_or(parts.len());
        if found == parts.len() {
            parts.push(Part { indexes: Vec::new(), charges: Vec::new(), places: Vec::new() });
        }
        parts[found].indexes.push(index);
        parts[found].charges.push(charge.clone());
        parts[found].places.push(*place);
    }
    parts.sort_by_key(|part| {
        let reservations = matches!(part.charges[0].op, Op::Claim(_));
        let is_site_wide = part.charges.iter().any(|charge| charge.key.as_bytes().is_empty());
        (!reservations && part.charges.iter().any(takes_slot), !reservations && is_site_wide)
    });
    parts
}

/// The charges that take back what a part has recorded.
fn undoings<'p>(part: Part<'p>, outcome: &StoreReply) -> impl Iterator<Item = (Charge<'p>, Place)> {
    let applied = part.charges.into_iter().zip(part.places).zip(&outcome.readings);
    applied.filter(|((charge, _), reading)| charge.records(reading)).map(
        |((charge, place), reading)| {
            (
                Charge { op: Op::TakeBack(outcome.now), in_memory: reading.in_memory, ..charge },
                place,
            )
        },
    )
}
