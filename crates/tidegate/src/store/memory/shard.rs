//! One table of counters.

use hashbrown::{HashMap, HashTable};
use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::counter::{Counter, Reading};

use super::budget::Budget;
use super::entry::{CounterId, Entry, NOBODY, RuleTag, rule_tag};
use super::eviction::{EVICTED_SHARE, Pressure};
use super::journal::{Extent, Journal};
use crate::store::state_folder::CounterPiece;

/// How many overflow counters a rule has in each shard.
const OVERFLOW_SLOTS: u64 = 16;
/// While another rule is flooded, a rule may go over the cap by one part in so many.
const OVERDRAFT: usize = 16;

/// What every charge reads comes first, so that it shares a cache line with the shard's lock.
#[repr(C)]
pub(super) struct Shard {
    table: HashTable<Entry>,
    pub journal: Journal,
    /// Whether the clock is the system's. A manual one may go back, and frees nothing by that.
    has_real_clock: bool,
    overflow: HashMap<(u128, u64), Entry>,
    pressure: Box<Pressure>,
}

impl Shard {
    pub(super) fn new(has_real_clock: bool) -> Self {
        Self {
            table: HashTable::new(),
            overflow: HashMap::new(),
            pressure: Box::default(),
            journal: Journal::default(),
            has_real_clock,
        }
    }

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
        let Some(entry) = entry.or_else(|| self.overflow.get_mut(&overflow_slot(id, charge)))
        else {
            return Counter::default().read(&charge.terms, charge.wanted(), now);
        };
        if entry.counter.is_dated_ahead(now) && self.has_real_clock {
            entry.clear(budget);
        }
        entry.step(charge, now, false, budget).0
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
        if entry.counter.is_dated_ahead(now) && self.has_real_clock {
            entry.clear(budget);
        }
        let (reading, grown) = entry.step(charge, now, true, budget);
        if self.journal.is_kept && charge.fits(&reading) {
            self.journal.note(entry, charge);
        }
        if grown != 0 {
            self.make_up_for(rule_tag(charge), grown, now, budget);
        }
        reading
    }

    /// Encodes the counters, if there are any to save. `number` is the shard's own.
    pub(super) fn save(&mut self, number: usize, extent: Extent) -> Option<CounterPiece> {
        self.journal.save(&mut self.table, number as u32, extent)
    }

    /// Puts a saved `entry` in place of any that has its id.
    pub(super) fn restore(&mut self, entry: Entry, now: u64, budget: &Budget) {
        if let Ok(earlier) = self.table.find_entry(entry.id.hash, |other| other.id == entry.id) {
            earlier.remove().0.clear(budget);
        }
        if entry.is_expired(now) {
            return;
        }
        self.pressure.note_growth(entry.rule, entry.bytes().cast_signed(), budget);
        if self.make_room(entry.rule, now, budget) {
            budget.resized(0, entry.counter.heap_bytes());
            self.table.insert_unique(entry.id.hash, entry, Entry::hash);
        } else {
            budget.note_evicted(1);
        }
    }

    /// Drops the counters that are dated ahead of `now`.
    pub(super) fn drop_dated_ahead(&mut self, now: u64, budget: &Budget) {
        for mut entry in self.table.extract_if(|entry| entry.counter.is_dated_ahead(now)) {
            entry.clear(budget);
            self.journal.note_eviction();
        }
    }

    pub(super) fn sweep(&mut self, now: u64, budget: &Budget) {
        self.drop_expired(now, budget);
        self.overflow
            .extract_if(|_, entry| entry.is_expired(now))
            .for_each(|(_, mut entry)| entry.clear(budget));
        if self.table.len() <= self.table.capacity() / 4 {
            self.shrink_to(self.table.len() * 2, budget);
        }
        if !budget.is_half_full() {
            *self.pressure = Pressure::default();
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
        let (slot, rule) = (overflow_slot(id, charge), rule_tag(charge));
        if let (Op::TakeBack(_), Some(shared)) = (charge.op, self.overflow.get_mut(&slot)) {
            return shared.step(charge, now, true, budget).0;
        }
        // A key that an overflow counter refuses has asked for room too.
        if charge.records(&reading) || reading.used > 0 {
            self.pressure.note_growth(rule, size_of::<Entry>().cast_signed(), budget);
        }
        if !charge.records(&reading) {
            return reading;
        }
        if self.make_room(rule, now, budget) {
            // The key may have used its overflow counter, and must not start afresh.
            let inherited =
                self.overflow.get(&slot).map(|shared| shared.counter.clone()).unwrap_or_default();
            budget.resized(0, inherited.heap_bytes());
            let entry = Entry::new(id, inherited, rule);
            let entry = self.table.insert_unique(id.hash, entry, Entry::hash).into_mut();
            if self.journal.is_kept {
                self.journal.note(entry, charge);
            }
            entry.step(charge, now, true, budget).0
        } else if matches!(charge.kind, CounterKind::Ticket(_)) {
            // Its ticket cannot be settled, so the attempt stays counted.
            reading
        } else {
            budget.note_overflowed();
            let shared = self.overflow.entry(slot);
            let shared = shared.or_insert_with(|| Entry::new(NOBODY, Counter::default(), rule));
            shared.step(charge, now, true, budget).0
        }
    }

    /// Notes that a counter of `rule` has `grown` by so many bytes. As far as they are over the cap, it
    /// evicts counters to make up for them.
    #[inline(never)]
    fn make_up_for(&mut self, rule: RuleTag, grown: isize, now: u64, budget: &Budget) {
        self.pressure.note_growth(rule, grown, budget);
        let mut allowed = budget.cap().max(budget.used().saturating_sub_signed(grown));
        if budget.used() > budget.cap()
            && let Some(flooder) = self.pressure.flooder(rule)
        {
            // A flood's counters are small, and free no memory until their table is smaller. If this
            // shard has too few of them, another will make up for it.
            if self.pressure.halve(&mut self.table, flooder, now, budget) {
                self.journal.note_eviction();
            }
            allowed = allowed.max(budget.cap() + budget.cap() / OVERDRAFT);
        }
        while budget.used() > allowed && self.evict(rule, now, budget) {
            self.shrink_to(0, budget);
        }
    }

    /// Makes room for another counter of `rule`. Returns false if there is none.
    fn make_room(&mut self, rule: RuleTag, now: u64, budget: &Budget) -> bool {
        if self.pressure.leaves_room(&self.table, rule) {
            return true;
        }
        let before = self.table.allocation_size();
        if !budget.has_room_for(before.max(8 * size_of::<Entry>())) {
            self.evict(rule, now, budget);
            return self.pressure.leaves_room(&self.table, rule);
        }
        // While memory is plentiful, expired counters are left to the sweep. If they went here, what a
        // key reads after the clock steps back would depend on which other keys share its shard.
        if budget.is_half_full() {
            self.drop_expired(now, budget);
        }
        self.table.reserve(self.table.len() / (EVICTED_SHARE / 2) + 1, Entry::hash);
        budget.resized(before, self.table.allocation_size());
        true
    }

    fn drop_expired(&mut self, now: u64, budget: &Budget) {
        for entry in self.table.extract_if(|entry| entry.is_expired(now)) {
            self.pressure.note_expired(&entry, budget);
        }
    }

    /// Returns false if no counter could be evicted.
    fn evict(&mut self, rule: RuleTag, now: u64, budget: &Budget) -> bool {
        let has_evicted = self.pressure.evict(&mut self.table, rule, now, budget);
        if has_evicted {
            self.journal.note_eviction();
        }
        has_evicted
    }

    fn shrink_to(&mut self, capacity: usize, budget: &Budget) {
        let before = self.table.allocation_size();
        self.table.shrink_to(capacity, Entry::hash);
        budget.resized(before, self.table.allocation_size());
    }
}

fn overflow_slot(id: CounterId, charge: &Charge<'_>) -> (u128, u64) {
    (charge.tag(), id.hash % OVERFLOW_SLOTS)
}
