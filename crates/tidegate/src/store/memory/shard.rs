//! One table of counters, and what it does when memory runs out.

use hashbrown::{HashMap, HashTable};
use serde::{Deserialize, Serialize};
use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::counter::{Counter, Reading};

use super::budget::Budget;

/// How many overflow counters a rule has in each shard.
const OVERFLOW_SLOTS: u64 = 16;
/// An eviction scans the table, so it frees this fraction at once: one in so many.
const EVICTED_SHARE: usize = 8;
/// How long a shard in which too little could be evicted waits before it scans again.
const EVICTION_PAUSE: u64 = 1_000;

/// 128 bits of a keyed hash of a key.
pub(super) type KeyDigest = (u64, u64);

/// A key's digest, with the charge's tag mixed in.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CounterId {
    pub hash: u64,
    pub rest: u64,
}

#[derive(Default)]
pub(super) struct Shard {
    table: HashTable<Entry>,
    overflow: HashMap<(u128, u64), Entry>,
    next_eviction: u64,
}

#[derive(Serialize, Deserialize)]
#[repr(align(64))]
pub(super) struct Entry {
    pub id: CounterId,
    counter: Counter,
    /// The share of its limit that was in use when it was last seen, or `EXHAUSTED`.
    fullness: f32,
    /// Its usage may be that of other keys too.
    shared: bool,
}

const NOBODY: CounterId = CounterId { hash: 0, rest: 0 };
const EXHAUSTED: f32 = f32::INFINITY;
/// The fullness of a ticket's marker. It outlasts a flood of new keys, but unsettled ones push out no well-used counter.
const TICKET_FULLNESS: f32 = 0.5;

impl CounterId {
    /// The bits that pick the shard stay the key's, so that its counters lie behind one lock.
    #[inline(always)]
    pub(super) fn new((hash, rest): KeyDigest, tag: u128) -> Self {
        let (low, high) = (tag as u64, (tag >> 64) as u64);
        Self {
            hash: hash ^ low ^ high.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            rest: rest ^ high << 16,
        }
    }
}

impl Shard {
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// Starts to fetch the entry in which `id` most likely is. A look-up reads the table's index first
    /// and only then the entry, so in a large table it would otherwise wait for memory twice.
    #[inline(always)]
    pub(super) fn prefetch(&self, id: CounterId) {
        let home = id.hash as usize & (self.table.num_buckets() - 1);
        std::hint::black_box(self.table.get_bucket(home).map(|entry| entry.id.hash));
    }

    /// Reads a counter without charging it.
    pub(super) fn look(
        &mut self,
        id: CounterId,
        charge: &Charge<'_>,
        now: u64,
        budget: &Budget,
    ) -> Reading {
        let entry = self.table.find_mut(id.hash, |entry| entry.id == id);
        match entry.or_else(|| self.overflow.get_mut(&overflow_slot(id, charge))) {
            Some(entry) => entry.step(charge, now, false, budget).0,
            None => Counter::default().read(&charge.terms, charge.wanted(), now),
        }
    }

    /// Reads a counter, and does the operation if it fits.
    #[inline(always)]
    pub(super) fn apply(
        &mut self,
        id: CounterId,
        charge: &Charge<'_>,
        now: u64,
        budget: &Budget,
    ) -> Reading {
        let Some(entry) = self.table.find_mut(id.hash, |entry| entry.id == id) else {
            return self.apply_to_new(id, charge, now, budget);
        };
        let (reading, grown) = entry.step(charge, now, true, budget);
        if grown > 0 {
            self.give_back(grown, now, budget);
        }
        reading
    }

    pub(super) fn save(&self) -> Vec<u8> {
        postcard::to_vec(&self.table.iter().collect::<Vec<_>>()).expect("a vector takes any bytes")
    }

    pub(super) fn restore(&mut self, entry: Entry, now: u64, budget: &Budget) {
        if now < entry.counter.expires() && self.make_room(now, budget) {
            budget.resized(0, entry.counter.heap_bytes());
            self.table.insert_unique(entry.id.hash, entry, Entry::hash);
        }
    }

    pub(super) fn sweep(&mut self, now: u64, budget: &Budget) {
        self.table.retain(|entry| entry.outlives(now, budget));
        self.overflow.retain(|_, entry| entry.outlives(now, budget));
        if self.table.len() <= self.table.capacity() / 4 {
            let before = self.table.allocation_size();
            self.table.shrink_to(self.table.len() * 2, Entry::hash);
            budget.resized(before, self.table.allocation_size());
        }
    }

    #[inline(never)]
    fn apply_to_new(
        &mut self,
        id: CounterId,
        charge: &Charge<'_>,
        now: u64,
        budget: &Budget,
    ) -> Reading {
        let reading = self.look(id, charge, now, budget);
        let slot = overflow_slot(id, charge);
        if let (Op::TakeBack(_), Some(shared)) = (charge.op, self.overflow.get_mut(&slot)) {
            return shared.step(charge, now, true, budget).0;
        }
        if !charge.records(&reading) {
            return reading;
        }
        let fresh = |counter| Entry { id, counter, fullness: 0.0, shared: true };
        let entry = if self.make_room(now, budget) {
            // The key may have used its overflow counter, and must not start afresh.
            let inherited =
                self.overflow.get(&slot).map(|shared| shared.counter.clone()).unwrap_or_default();
            budget.resized(0, inherited.heap_bytes());
            self.table.insert_unique(id.hash, fresh(inherited), Entry::hash).into_mut()
        } else if matches!(charge.kind, CounterKind::Ticket(_)) {
            // Its ticket cannot be settled, so the attempt stays counted.
            return reading;
        } else {
            budget.note_overflowed();
            self.overflow
                .entry(slot)
                .or_insert_with(|| Entry { id: NOBODY, ..fresh(Counter::default()) })
        };
        entry.step(charge, now, true, budget).0
    }

    /// Evicts counters to make up for the `grown` bytes that one has just taken, as far as they are over the cap.
    #[inline(never)]
    fn give_back(&mut self, grown: usize, now: u64, budget: &Budget) {
        let allowed = budget.cap().max(budget.used().saturating_sub(grown));
        while budget.used() > allowed && self.evict(now, budget) {}
    }

    fn make_room(&mut self, now: u64, budget: &Budget) -> bool {
        let has_room = |table: &HashTable<Entry>| table.len() < table.capacity();
        if has_room(&self.table) {
            return true;
        }
        let before = self.table.allocation_size();
        if !budget.has_room_for(before.max(8 * size_of::<Entry>())) {
            self.evict(now, budget);
            return has_room(&self.table);
        }
        // While memory is plentiful, expired counters are left to the sweep. If they went here, what a
        // key reads after the clock steps back would depend on which other keys share its shard.
        if !budget.has_room_for(budget.cap() / 2) {
            self.table.retain(|entry| entry.outlives(now, budget));
        }
        self.table.reserve(self.table.len() / EVICTED_SHARE + 1, Entry::hash);
        budget.resized(before, self.table.allocation_size());
        true
    }

    /// Drops expired counters, then the least used, and never an exhausted one. False if none went.
    fn evict(&mut self, now: u64, budget: &Budget) -> bool {
        if now < self.next_eviction && self.next_eviction <= now + EVICTION_PAUSE {
            return false;
        }
        let before = self.table.len();
        let target = before - before.div_ceil(EVICTED_SHARE);
        // Draining also clears the marks that removals leave, which would make the table grow.
        let mut kept: Vec<Entry> =
            self.table.drain().filter(|entry| entry.outlives(now, budget)).collect();
        let exhausted = kept.iter().filter(|entry| entry.fullness == EXHAUSTED).count();
        let keep = target.max(exhausted);
        if keep < kept.len() {
            kept.select_nth_unstable_by(keep, |a, b| {
                b.fullness
                    .total_cmp(&a.fullness)
                    .then(b.counter.expires().cmp(&a.counter.expires()))
            });
            budget.note_evicted(kept.len() - keep);
            budget.resized(kept.drain(keep..).map(|entry| entry.counter.heap_bytes()).sum(), 0);
        }
        if exhausted > target {
            self.next_eviction = now + EVICTION_PAUSE;
        }
        for entry in kept {
            self.table.insert_unique(entry.id.hash, entry, Entry::hash);
        }
        self.table.len() < before
    }
}

impl Entry {
    fn hash(&self) -> u64 {
        self.id.hash
    }

    /// Reads the counter and, if it `acts`, does the charge's operation. Returns the reading, and how
    /// many bytes the counter has grown by.
    #[inline(always)]
    fn step(
        &mut self,
        charge: &Charge<'_>,
        now: u64,
        acts: bool,
        budget: &Budget,
    ) -> (Reading, usize) {
        let Charge { terms, cost, .. } = charge;
        let before = self.counter.heap_bytes();
        let mut reading = self.counter.read(terms, charge.wanted(), now);
        // An overflow counter has no key of its own.
        self.shared &= reading.used > 0 || self.id == NOBODY;
        reading.shared = self.shared;
        let fits = charge.fits(&reading);
        match charge.op {
            _ if !fits && *cost <= terms.capacity => self.fullness = EXHAUSTED,
            _ if !fits || !acts => {}
            Op::TakeBack(at) => {
                self.counter.take_back(terms, *cost, at, &reading);
                self.fullness = share(reading.used.saturating_sub(*cost), terms.capacity);
            }
            Op::Claim(_) | Op::Clear => self.counter = Counter::default(),
            _ if charge.records(&reading) => {
                self.counter.record(terms, *cost, now, &reading);
                let used = reading.used + cost;
                self.fullness = if matches!(charge.kind, CounterKind::Ticket(_)) {
                    TICKET_FULLNESS
                } else if terms.fits(used, *cost) {
                    share(used, terms.capacity)
                } else {
                    EXHAUSTED
                };
            }
            _ => {}
        }
        let after = self.counter.heap_bytes();
        budget.resized(before, after);
        (reading, after.saturating_sub(before))
    }

    /// Whether the counter has not expired. If it has, its memory goes back to the budget, and the caller must drop it.
    fn outlives(&self, now: u64, budget: &Budget) -> bool {
        let lives = now < self.counter.expires();
        if !lives {
            budget.resized(self.counter.heap_bytes(), 0);
        }
        lives
    }
}

/// `used` as a share of `capacity`. Both are small enough to be signed, which converts more quickly.
/// The division does not depend on the counter, so it is done while that is being fetched.
#[inline(always)]
fn share(used: u64, capacity: u64) -> f32 {
    used.cast_signed() as f32 * (capacity.cast_signed() as f32).recip()
}

fn overflow_slot(id: CounterId, charge: &Charge<'_>) -> (u128, u64) {
    (charge.tag(), id.hash % OVERFLOW_SLOTS)
}
