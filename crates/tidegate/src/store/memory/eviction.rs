//! Choosing the counters that go when memory runs out: those of the rule that has filled it.

use hashbrown::{HashMap, HashTable};

use super::budget::Budget;
use super::entry::{EXHAUSTED, Entry, RuleTag};

/// An eviction scans the table, so it frees this fraction at once: one in so many.
pub(super) const EVICTED_SHARE: usize = 8;
/// A rule with a smaller part of a table than one in so many has too little to give.
const LEAST_SHARE: usize = 16;
/// How long a rule for which too little could be evicted waits before it scans again.
const EVICTION_PAUSE: u64 = 1_000;

/// How each rule has pressed on one shard since half of the memory was in use.
#[derive(Default)]
pub(super) struct Pressure {
    rules: HashMap<RuleTag, RulePressure>,
    /// A rule whose exhausted counters have given way to another rule's. It may not take that room back.
    evicted_rule: Option<RuleTag>,
    /// When to look again whether the table can be halved.
    next_halving: u64,
}

#[derive(Clone, Copy, Default)]
struct RulePressure {
    /// The bytes that it has asked for, less those of its counters that have expired.
    growth: usize,
    next_eviction: u64,
}

impl Pressure {
    /// Notes that `rule` has asked for more `bytes`, or has given some back.
    pub(super) fn note_growth(&mut self, rule: RuleTag, bytes: isize, budget: &Budget) {
        if budget.is_half_full() {
            let growth = &mut self.rules.entry(rule).or_default().growth;
            *growth = growth.saturating_add_signed(bytes);
        }
    }

    /// Gives back the memory of an entry that has expired, which the caller must drop.
    pub(super) fn note_expired(&mut self, entry: &Entry, budget: &Budget) {
        budget.resized(entry.counter.heap_bytes(), 0);
        self.note_growth(entry.rule, -entry.bytes().cast_signed(), budget);
    }

    /// Whether `rule` may add a counter to `table` as large as that is.
    pub(super) fn leaves_room(&self, table: &HashTable<Entry>, rule: RuleTag) -> bool {
        let kept_free =
            if self.evicted_rule == Some(rule) { table.capacity() / EVICTED_SHARE } else { 0 };
        table.len() + kept_free < table.capacity()
    }

    /// Makes room in `table` for the rule `requester`. Expired counters go first, and then the least used of
    /// the rule that has grown most. Its exhausted ones go only for a rule that has grown much less.
    /// Returns false if none went.
    pub(super) fn evict(
        &mut self,
        table: &mut HashTable<Entry>,
        requester: RuleTag,
        now: u64,
        budget: &Budget,
    ) -> bool {
        if (now + 1..=now + EVICTION_PAUSE).contains(&self.of(requester).next_eviction) {
            return false;
        }
        let before = table.len();
        let target = before - before.div_ceil(EVICTED_SHARE);
        // Draining also clears the marks that removals leave, which would make the table grow.
        let mut kept: Vec<Entry> = table.drain().collect();
        for expired in kept.extract_if(.., |entry| now >= entry.counter.expires()) {
            self.note_expired(&expired, budget);
        }
        if let Some(victim) = self.victim(&kept).filter(|_| kept.len() > target) {
            let surplus = kept.len() - target;
            let mut own: Vec<Entry> = kept.extract_if(.., |entry| entry.rule == victim).collect();
            let wanted = surplus.min(own.len().div_ceil(2));
            let mut going =
                wanted.min(own.iter().filter(|entry| entry.fullness != EXHAUSTED).count());
            if going < wanted && self.of(requester).growth < self.of(victim).growth / 2 {
                (going, self.evicted_rule) = (wanted, Some(victim));
            } else if going < wanted {
                self.rules.entry(requester).or_default().next_eviction = now + EVICTION_PAUSE;
            }
            drop_least_used(&mut own, going, budget);
            kept.append(&mut own);
        }
        for entry in kept {
            table.insert_unique(entry.id.hash, entry, Entry::hash);
        }
        table.len() < before
    }

    /// Returns the rule that has grown most, if that is much more than `rule` has.
    pub(super) fn flooder(&self, rule: RuleTag) -> Option<RuleTag> {
        let (most_grown, pressure) =
            self.rules.iter().max_by_key(|(rule, own)| (own.growth, **rule))?;
        (self.of(rule).growth < pressure.growth / 2).then_some(*most_grown)
    }

    /// Evicts enough counters of `flooder` for the rest to fit a table of half the size, if it has so many.
    /// Returns whether it has.
    pub(super) fn halve(
        &mut self,
        table: &mut HashTable<Entry>,
        flooder: RuleTag,
        now: u64,
        budget: &Budget,
    ) -> bool {
        if (now + 1..=now + EVICTION_PAUSE).contains(&self.next_halving) {
            return false;
        }
        self.next_halving = now + EVICTION_PAUSE;
        let surplus = table.len().saturating_sub(table.capacity() * 7 / 16);
        if table.iter().filter(|entry| entry.rule == flooder).count() < surplus {
            return false;
        }
        let mut own: Vec<Entry> = table.extract_if(|entry| entry.rule == flooder).collect();
        drop_least_used(&mut own, surplus, budget);
        let mut halved = HashTable::with_capacity(table.len() + own.len());
        for entry in table.drain().chain(own) {
            halved.insert_unique(entry.id.hash, entry, Entry::hash);
        }
        budget.resized(table.allocation_size(), halved.allocation_size());
        (*table, self.evicted_rule) = (halved, Some(flooder));
        true
    }

    /// Returns the rule that has grown most, of those that have a fair part of `entries`.
    fn victim(&self, entries: &[Entry]) -> Option<RuleTag> {
        let mut counts = HashMap::<RuleTag, usize>::new();
        for entry in entries {
            *counts.entry(entry.rule).or_default() += 1;
        }
        let claim = |(rule, count): &(RuleTag, usize)| {
            let has_fair_part = count * LEAST_SHARE >= entries.len();
            (has_fair_part.then(|| self.of(*rule).growth), *count, *rule)
        };
        counts.into_iter().max_by_key(claim).map(|(rule, _)| rule)
    }

    fn of(&self, rule: RuleTag) -> RulePressure {
        self.rules.get(&rule).copied().unwrap_or_default()
    }
}

fn drop_least_used(entries: &mut Vec<Entry>, count: usize, budget: &Budget) {
    if count == 0 {
        return;
    }
    let keep = entries.len() - count;
    entries.select_nth_unstable_by(keep, |a, b| {
        b.fullness.total_cmp(&a.fullness).then(b.counter.expires().cmp(&a.counter.expires()))
    });
    budget.note_evicted(count);
    budget.resized(entries.drain(keep..).map(|entry| entry.counter.heap_bytes()).sum(), 0);
}
