//! What a node last saw of the counters that are well used, for the case of an outage.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hashbrown::{DefaultHashBuilder, HashTable};
use parking_lot::{Mutex, MutexGuard};
use tidegate_core::charge::{Charge, CounterKind, SettledChange, StoreReply};
use tidegate_core::counter::{Reading, Shape, Terms};
use tidegate_core::units::SECOND;

use crate::clock::Clock;

/// A counter is well used from this part of its limit: one in so many.
const WELL_USED: u64 = 10;
const TABLES: usize = 256;
/// One counter is remembered for so many bytes of `max_memory`. It takes about a twentieth of them.
const BYTES_PER_COUNTER: usize = 1_200;

/// The usage that the shared store last showed, by counter. When there are too many counters, those
/// that are least full are forgotten.
pub(super) struct LastSeen {
    tables: Box<[Mutex<HashTable<Entry>>]>,
    most_per_table: usize,
    /// Spares a decision the lock until a counter has been well used.
    has_any: AtomicBool,
    hasher: DefaultHashBuilder,
}

/// What is known of a counter now.
#[derive(Default)]
pub(super) struct Seen {
    /// How much of the usage that was seen still counts.
    pub used: u64,
    /// When that next falls.
    pub falls_at: u64,
    /// Whether the counter has been seen to grow through other nodes.
    pub uses_other_nodes: bool,
}

/// The usage is taken to fall evenly between its two times, which are on the node's clock.
#[derive(Clone, Copy)]
struct Entry {
    /// Stands for the counter. It is keyed at random, and two that collide would matter only in an outage.
    hash: u64,
    used: u64,
    falls_from: u64,
    gone_at: u64,
    /// The store's time in the reply that showed it.
    store_time: u64,
    fullness: f32,
    uses_other_nodes: bool,
}

impl LastSeen {
    pub(super) fn new(max_memory: usize) -> Self {
        Self {
            tables: (0..TABLES).map(|_| Mutex::default()).collect(),
            most_per_table: (max_memory / BYTES_PER_COUNTER / TABLES).max(8),
            has_any: false.into(),
            hasher: DefaultHashBuilder::default(),
        }
    }

    pub(super) fn get(&self, charge: &Charge<'_>, now: u64) -> Option<Seen> {
        let hash = self.hash_of(charge);
        let entry = *self.table(hash).find(hash, |entry| entry.hash == hash)?;
        let Entry { used, falls_from, gone_at, uses_other_nodes, .. } = entry;
        if now < falls_from {
            return Some(Seen { used, falls_at: falls_from, uses_other_nodes });
        }
        let time_left = gone_at.checked_sub(now).filter(|left| *left > 0)?;
        let used =
            (u128::from(used - 1) * u128::from(time_left)).div_ceil((gone_at - falls_from).into());
        Some(Seen { used: used as u64, falls_at: now + SECOND.min(time_left), uses_other_nodes })
    }

    /// Notes the usage that `charges` have left, given their `reply`.
    #[inline]
    pub(super) fn note(&self, charges: &[Charge<'_>], reply: &StoreReply, clock: &Clock) {
        let has_effect = reply.admits(charges);
        for (index, charge) in charges.iter().enumerate() {
            if charge.kind != CounterKind::Usage || charge.rule.counts_slots() {
                continue;
            }
            let before = reply.settled(charges, index);
            let after = match reply.settled_change(charges, index).filter(|_| has_effect) {
                Some(SettledChange::Add(_)) => before + charge.cost,
                Some(SettledChange::TakeBack(_)) => before.saturating_sub(charge.cost),
                Some(SettledChange::Clear) => 0,
                None => before,
            };
            if is_well_used(after, &charge.terms) || self.has_any.load(Relaxed) {
                self.update(charge, (before, after), &reply.readings[index], reply.now, clock);
            }
        }
    }

    fn update(
        &self,
        charge: &Charge<'_>,
        (before, used): (u64, u64),
        reading: &Reading,
        store_time: u64,
        clock: &Clock,
    ) {
        let (hash, terms) = (self.hash_of(charge), &charge.terms);
        let mut table = self.table(hash);
        let mut earlier = None;
        if let Ok(found) = table.find_entry(hash, |entry| entry.hash == hash) {
            // Replies to calls that were out together can come in any order.
            if (1..SECOND).contains(&found.get().store_time.saturating_sub(store_time)) {
                return;
            }
            earlier = Some(found.remove().0);
        }
        if !is_well_used(used, terms) {
            return;
        }
        let now = clock.now();
        let earlier = earlier.filter(|earlier| now < earlier.gone_at);
        let on_own_clock = |time: u64| now + time.saturating_sub(store_time);
        let (falls_from, gone_at) = match (terms.shape, earlier) {
            (Shape::Tokens { .. }, _) => {
                (now + terms.refill_time(1), now + terms.refill_time(used))
            }
            // With no new hit, the last one ends when it did before.
            (Shape::Sliding { .. }, Some(earlier)) if used <= earlier.used && used <= before => {
                (on_own_clock(reading.ends), earlier.gone_at)
            }
            (Shape::Sliding { .. }, _) => {
                (on_own_clock(reading.ends), on_own_clock(reading.stamp + terms.period))
            }
            _ => (on_own_clock(reading.ends), on_own_clock(reading.ends)),
        };
        let entry = Entry {
            hash,
            used,
            falls_from,
            gone_at: gone_at.max(falls_from),
            store_time,
            fullness: used as f32 / terms.capacity as f32,
            uses_other_nodes: earlier
                .map_or(before > 0, |earlier| earlier.uses_other_nodes || before > earlier.used),
        };
        if table.len() >= self.most_per_table {
            forget_least_full(&mut table, now);
        }
        table.insert_unique(hash, entry, |entry| entry.hash);
        if !self.has_any.load(Relaxed) {
            self.has_any.store(true, Relaxed);
        }
    }

    fn hash_of(&self, charge: &Charge<'_>) -> u64 {
        self.hasher.hash_one((charge.rule.id(), charge.key.as_bytes()))
    }

    /// A table itself goes by the lowest and the highest bits of a hash.
    fn table(&self, hash: u64) -> MutexGuard<'_, HashTable<Entry>> {
        self.tables[(hash >> 32) as usize % TABLES].lock()
    }
}

#[inline]
fn is_well_used(used: u64, terms: &Terms) -> bool {
    used > 0 && used * WELL_USED >= terms.capacity
}

/// Frees at least a quarter of `table`. Of counters that are equally full, those that last longest stay.
fn forget_least_full(table: &mut HashTable<Entry>, now: u64) {
    let most = table.len() * 3 / 4;
    let mut kept: Vec<Entry> = table.drain().filter(|entry| now < entry.gone_at).collect();
    if kept.len() > most {
        kept.select_nth_unstable_by(most, |a, b| {
            b.fullness.total_cmp(&a.fullness).then(b.gone_at.cmp(&a.gone_at))
        });
        kept.truncate(most);
    }
    for entry in kept {
        table.insert_unique(entry.hash, entry, |entry| entry.hash);
    }
}
