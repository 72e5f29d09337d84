//! One counter in the memory store, with what is needed to evict it and to save it.

use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::counter::{Counter, Reading};

use super::budget::Budget;

/// The fullness of a counter that is at its limit.
pub(super) const EXHAUSTED: f32 = f32::INFINITY;
/// The fullness of a ticket's marker. It outlasts a flood of new keys, but unsettled ones push out no well-used counter.
const TICKET_FULLNESS: f32 = 0.5;
/// The id of an overflow counter, which has no key of its own.
pub(super) const NOBODY: CounterId = CounterId { hash: 0, rest: 0 };

/// 128 bits of a keyed hash of a key.
pub(super) type KeyDigest = (u64, u64);
/// The last bits of a rule's id. Two rules that agree in them count as one when memory runs out.
pub(super) type RuleTag = u16;

/// A key's digest, with the charge's tag mixed in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CounterId {
    pub hash: u64,
    pub rest: u64,
}

#[repr(align(64))]
pub(super) struct Entry {
    pub id: CounterId,
    pub counter: Counter,
    /// The share of its limit that was in use when it was last seen, or `EXHAUSTED`.
    pub fullness: f32,
    pub rule: RuleTag,
    /// Its usage may be that of other keys too.
    pub shared: bool,
    pub saving: Saving,
}

const _: () = assert!(size_of::<Entry>() == 64, "an entry fills one cache line");

/// How a counter stands with the state folder.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Saving {
    /// It is saved only at a graceful stop.
    NotDurable,
    Saved,
    Changed,
    /// What was saved of it is to be deleted, because its rule's period has become short.
    NoLongerDurable,
}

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

    /// The id of the counter that has the part of this one's usage that is in flight.
    pub(super) fn of_pending(self) -> Self {
        Self::new((self.hash, self.rest), Charge::PENDING_TAG)
    }
}

impl Entry {
    pub(super) fn new(id: CounterId, counter: Counter, rule: RuleTag) -> Self {
        Self { id, counter, fullness: 0.0, rule, shared: true, saving: Saving::NotDurable }
    }

    pub(super) fn hash(&self) -> u64 {
        self.id.hash
    }

    /// The memory that it takes, in its table and beside it.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + self.counter.heap_bytes()
    }

    /// Reads the counter and, if it `acts`, does the charge's operation. Returns the reading, and how
    /// many bytes the counter has grown by.
    #[inline(always)]
    pub(super) fn step(
        &mut self,
        charge: &Charge<'_>,
        now: u64,
        acts: bool,
        budget: &Budget,
    ) -> (Reading, isize) {
        let Charge { terms, cost, .. } = charge;
        let before = self.counter.heap_bytes();
        let mut reading = self.counter.read(terms, charge.wanted(), now);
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
            Op::Backdate(at) => self.backdate(charge, at, now),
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
        (reading, after.wrapping_sub(before).cast_signed())
    }

    /// It reads the counter again, so that the usual steps can keep their reading in registers.
    #[cold]
    fn backdate(&mut self, Charge { terms, cost, .. }: &Charge<'_>, at: u64, now: u64) {
        let reading = self.counter.read(terms, 0, now);
        self.counter.backdate(terms, *cost, at, now, &reading);
    }

    /// Empties the counter, and gives its memory back to the budget.
    #[cold]
    pub(super) fn clear(&mut self, budget: &Budget) {
        budget.resized(std::mem::take(&mut self.counter).heap_bytes(), 0);
    }

    /// Whether the entry can go: its counter has expired, and the state folder need not be told.
    pub(super) fn is_expired(&self, now: u64) -> bool {
        now >= self.counter.expires() && matches!(self.saving, Saving::NotDurable | Saving::Saved)
    }
}

/// Returns the tag of the rule of `charge`.
#[inline(always)]
pub(super) fn rule_tag(charge: &Charge<'_>) -> RuleTag {
    charge.rule.id().0 as RuleTag
}

/// `used` as a share of `capacity`. Both are small enough to be signed, which converts more quickly.
/// The division does not depend on the counter, so it is done while that is being fetched.
#[inline(always)]
fn share(used: u64, capacity: u64) -> f32 {
    used.cast_signed() as f32 * (capacity.cast_signed() as f32).recip()
}
