//! Refusals that a node remembers for a moment, so that a flood costs Redis next to nothing.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::{DefaultHashBuilder, HashMap};
use parking_lot::Mutex;
use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::{Reading, Terms};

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
    /// From then on, none would refuse even during an outage.
    all_over: AtomicU64,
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
    /// When its wait ends. If Redis cannot be asked, it holds until then.
    over: u64,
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
    ) -> Option<StoreReply> {
        if now >= self.all_stale.load(Relaxed) {
            return None;
        }
        let (mut outcome, mut request, mut settled) = (None, None, false);
        for (index, (charge, place)) in charges.iter().zip(places).enumerate() {
            let mut table = self.table(place).lock();
            let Some(refusal) = table.get_mut(&place.field) else { continue };
            if !charge.op.gates()
                || !refusal.covers(charge)
                || !(refusal.sent..refusal.stale).contains(&now)
            {
                continue;
            }
            let request = *request.get_or_insert_with(|| self.fingerprint(charges, places));
            if refusal.request == request || refusal.exact_answers_left == 0 {
                settled = true;
            } else {
                refusal.exact_answers_left -= 1;
            }
            // A blank reading fits, and a refusal shows only the rules that refuse.
            let outcome = outcome.get_or_insert_with(|| StoreReply {
                now: refusal.store_time(now),
                readings: charges.iter().map(|_| Reading::default()).collect(),
            });
            // No throttle may rest on it, or one that was just lifted would start again.
            outcome.readings[index] = Reading { shared: true, ..refusal.reading };
        }
        outcome.filter(|_| settled)
    }

    /// A reading that still refuses `charge`, and the store's time for it, for use in an outage.
    pub(super) fn known(
        &self,
        charge: &Charge<'_>,
        place: &Place,
        now: u64,
    ) -> Option<(Reading, u64)> {
        let table = self.table(place).lock();
        let refusal = table
            .get(&place.field)
            .filter(|refusal| refusal.covers(charge) && now < refusal.over)?;
        Some((refusal.reading, refusal.store_time(now)))
    }

    /// Keeps the refusals in an `outcome` that was asked for at `sent`, or forgets those that it
    /// has overtaken.
    pub(super) fn learn(
        &self,
        charges: &[Charge<'_>],
        places: &[Place],
        outcome: &StoreReply,
        sent: u64,
        now: impl Fn() -> u64,
    ) {
        if !outcome.admits(charges) {
            self.remember(charges, places, outcome, sent, now());
        } else if sent < self.all_over.load(Relaxed) {
            let applied = charges.iter().zip(places).zip(&outcome.readings);
            for ((charge, place), _) in applied.filter(|(_, reading)| !reading.in_memory) {
                if charge.cost > 0 || charge.op == Op::Clear {
                    self.table(place).lock().remove(&place.field);
                }
            }
        }
    }

    fn remember(
        &self,
        charges: &[Charge<'_>],
        places: &[Place],
        outcome: &StoreReply,
        sent: u64,
        received: u64,
    ) {
        let request = self.fingerprint(charges, places);
        for (index, (charge, place)) in charges.iter().zip(places).enumerate() {
            let reading = &outcome.readings[index];
            let Charge { terms, cost, .. } = charge;
            // What is in flight may be given back at once. And a ban must rest on a fresh reading,
            // or one that was just lifted would start again.
            let is_lasting = charge.kind == CounterKind::Usage
                && !charge.rule.is_provisional()
                && outcome.settled(charges, index) == reading.used;
            if charge.fits(reading) || reading.in_memory || !is_lasting || charge.rule.bans() {
                continue;
            }
            // Redis's time is cut to milliseconds, so the wait may be up to one shorter.
            let wait = terms
                .fits_at(reading, *cost)
                .map_or(u64::MAX, |at| at.saturating_sub(outcome.now + 1));
            let over = sent.saturating_add(wait.saturating_mul(1000));
            let stale = over.min(sent + LONGEST_KEPT);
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
                over,
                request,
                exact_answers_left,
            };
            table.insert(place.field, refusal);
            self.all_stale.fetch_max(stale, Relaxed);
            self.all_over.fetch_max(over, Relaxed);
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

impl Refusal {
    fn covers(&self, charge: &Charge<'_>) -> bool {
        charge.cost >= self.cost && charge.terms == self.terms
    }

    fn store_time(&self, now: u64) -> u64 {
        self.store_now + now.saturating_sub(self.received) / 1000
    }
}
