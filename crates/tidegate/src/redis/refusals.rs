//! Refusals that a node remembers for a moment, so that a flood costs Redis next to nothing.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::{DefaultHashBuilder, HashMap};
use parking_lot::Mutex;
use tidegate_core::algorithm::{Reading, Terms};
use tidegate_core::{Cell, Charge, Op, Outcome};

use super::layout::{Field, Place};

/// The longest that a refusal is kept, in microseconds. It bounds how late a change is seen.
const LONGEST_KEPT: u64 = 250_000;
/// A request that differs from the remembered one is surely refused too, but may have a longer
/// wait under another rule. So this many are still put to Redis; more are a flood.
const EXACT_ANSWERS: u8 = 8;
const TABLES: usize = 16;
const MOST_PER_TABLE: usize = 2_048;

/// Times are local microseconds, unless they say otherwise.
#[derive(Default)]
pub(super) struct Refusals {
    tables: [Mutex<HashMap<Field, Refusal>>; TABLES],
    /// From then on all are stale, and no table need be locked.
    all_stale: AtomicU64,
    hasher: DefaultHashBuilder,
}

struct Refusal {
    terms: Terms,
    cost: u64,
    reading: Reading,
    store_now: u64,
    sent: u64,
    received: u64,
    stale: u64,
    /// Stands for all the charges of the refused request.
    request: u64,
    exact_answers_left: u8,
}

impl Refusals {
    /// An outcome that refuses the request, if Redis need not be asked.
    pub(super) fn recall(
        &self,
        charges: &[Charge<'_>],
        places: &[Place],
        now: u64,
    ) -> Option<Outcome> {
        if now >= self.all_stale.load(Relaxed) {
            return None;
        }
        let (mut outcome, mut request, mut settled) = (None, None, false);
        for (index, (charge, place)) in charges.iter().zip(places).enumerate() {
            let mut table = self.table(place).lock();
            let Some(refusal) = table.get_mut(&place.field) else { continue };
            let asks = matches!(charge.op, Op::Charge | Op::Look);
            if charge.op == Op::Read || (asks && charge.cost == 0) {
                continue;
            }
            if !asks
                || !(refusal.sent..refusal.stale).contains(&now)
                || charge.cost < refusal.cost
                || charge.terms != refusal.terms
            {
                table.remove(&place.field);
                continue;
            }
            let request = *request.get_or_insert_with(|| self.fingerprint(charges, places));
            if refusal.request == request || refusal.exact_answers_left == 0 {
                settled = true;
            } else {
                refusal.exact_answers_left -= 1;
            }
            // A blank reading fits, and a refusal shows only the rules that refuse.
            let outcome = outcome.get_or_insert_with(|| Outcome {
                now: refusal.store_now + now.saturating_sub(refusal.received) / 1000,
                readings: charges.iter().map(|_| Reading::default()).collect(),
            });
            outcome.readings[index] = refusal.reading;
        }
        outcome.filter(|_| settled)
    }

    /// Keeps the refusals in an `outcome` that Redis gave between `sent` and `received`.
    pub(super) fn remember(
        &self,
        charges: &[Charge<'_>],
        places: &[Place],
        outcome: &Outcome,
        sent: u64,
        received: u64,
    ) {
        let request = self.fingerprint(charges, places);
        for (index, (charge, place)) in charges.iter().zip(places).enumerate() {
            let reading = &outcome.readings[index];
            let Charge { terms, cost, .. } = charge;
            // What is in flight may be given back at once. And a ban must rest on a fresh reading,
            // or one that was just lifted would start again.
            let is_lasting =
                charge.cell == Cell::Usage && outcome.settled(charges, index) == reading.used;
            if charge.fits(reading) || !is_lasting || charge.rule.bans() {
                continue;
            }
            // Redis's time is cut to milliseconds, so the wait may be up to one shorter.
            let wait = terms
                .fits_at(reading, *cost)
                .map_or(u64::MAX, |at| at.saturating_sub(outcome.now + 1));
            let stale = sent + wait.saturating_mul(1000).min(LONGEST_KEPT);
            let mut table = self.table(place).lock();
            let earlier = table.get(&place.field).filter(|earlier| sent < earlier.stale);
            let (stale, exact_answers_left) = earlier.map_or((stale, EXACT_ANSWERS), |earlier| {
                (stale.min(earlier.stale), earlier.exact_answers_left)
            });
            if table.len() >= MOST_PER_TABLE {
                table.clear();
            }
            let (terms, store_now) = (terms.clone(), outcome.now);
            let refusal = Refusal {
                terms,
                cost: *cost,
                reading: *reading,
                store_now,
                sent,
                received,
                stale,
                request,
                exact_answers_left,
            };
            table.insert(place.field, refusal);
            self.all_stale.fetch_max(stale, Relaxed);
        }
    }

    fn table(&self, place: &Place) -> &Mutex<HashMap<Field, Refusal>> {
        &self.tables[place.spread as usize % TABLES]
    }

    fn fingerprint(&self, charges: &[Charge<'_>], places: &[Place]) -> u64 {
        let parts = charges.iter().zip(places);
        parts.fold(0, |sum, (charge, place)| {
            self.hasher.hash_one((sum, place.field, charge.cost, charge.terms.count))
        })
    }
}
