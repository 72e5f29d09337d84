//! What a store is asked to do, and what it answers.

use smallvec::SmallVec;

use crate::counter::{NEWEST, Reading, Terms};
use crate::key::Key;
use crate::policy::Rule;
use crate::units::MAX_COUNT;

/// One operation on one counter. A store applies a list of them atomically: if any does not fit,
/// none has effect.
#[derive(Clone, Debug)]
pub struct Charge<'p> {
    /// The rule that it is for.
    pub rule: &'p Rule,
    /// Which of the rule's counters.
    pub kind: CounterKind,
    /// Whose counter.
    pub key: Key,
    /// What to do.
    pub op: Op,
    /// The cost, which may be 0.
    pub cost: u64,
    /// The limit in force.
    pub terms: Terms,
    /// Whether the counter is in the node's memory, because it was reserved there during an outage.
    pub in_memory: bool,
}

/// The counters that a rule keeps for a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterKind {
    /// What counts against the limit, reserved or settled.
    Usage,
    /// The part of the usage that is still in flight. In a list, it follows its `Usage` charge.
    Pending,
    /// When the failures were, for a ban's entry.
    Failures,
    /// The marker of the ticket with this digest, which exists until that ticket is settled.
    Ticket([u64; 2]),
}

/// What to do to a counter. Each also reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The cost must fit, and is recorded.
    Charge,
    /// The cost must fit, but is not recorded.
    Look,
    /// The cost is recorded if it fits.
    Try,
    /// The cost is recorded whether or not it fits, up to the greatest count.
    Force,
    /// Nothing: the counter is only read.
    Read,
    /// The counter must have been opened at this time, and is deleted. It comes first in a list.
    Claim(u64),
    /// The cost that was recorded at this time is taken back, if it still counts. Nothing that
    /// can fail to fit follows this or `Clear`.
    TakeBack(u64),
    /// The counter is deleted.
    Clear,
}

/// What a store returns for a list of charges.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoreReply {
    /// The store's time.
    pub now: u64,
    /// A reading of each charge's counter, in order, from before any charge had effect.
    pub readings: SmallVec<Reading, 2>,
}

impl Op {
    /// Takes a cost back from the newest hits, whenever they were.
    pub const TAKE_BACK_NEWEST: Self = Self::TakeBack(NEWEST);

    /// Whether a cost that does not fit refuses the request.
    #[inline(always)]
    pub fn gates(self) -> bool {
        matches!(self, Self::Charge | Self::Look)
    }

    /// The operation that fits when this one does, but records nothing.
    pub fn unrecorded(self) -> Self {
        if self.gates() { Self::Look } else { Self::Read }
    }
}

impl<'p> Charge<'p> {
    /// An operation on one of the counters of `rule`, with `count` in force.
    #[inline(always)]
    pub fn new(rule: &'p Rule, kind: CounterKind, key: Key, op: Op, cost: u64, count: u64) -> Self {
        let usage = if count == rule.limit.count { rule.terms } else { rule.terms_for(count) };
        let terms = if kind == CounterKind::Usage { usage } else { usage.beside() };
        Self { rule, kind, key, op, cost, terms, in_memory: false }
    }

    /// The number that, with the key, names the counter. It is part of the stored formats.
    #[inline(always)]
    pub fn tag(&self) -> u128 {
        let rule = u128::from(self.rule.id().0);
        match self.kind {
            CounterKind::Usage => rule,
            CounterKind::Pending => rule | 1 << 64,
            CounterKind::Failures => rule | 2 << 64,
            CounterKind::Ticket([low, high]) => u128::from(low) | u128::from(high) << 64,
        }
    }

    /// Whether the charge lets its list have effect, given the `reading` of its counter.
    #[inline(always)]
    pub fn fits(&self, reading: &Reading) -> bool {
        match self.op {
            Op::Charge | Op::Look => {
                !reading.unavailable && self.terms.fits(reading.used, self.cost)
            }
            Op::Claim(at) => reading.used > 0 && reading.stamp == at,
            Op::Try | Op::Force | Op::Read | Op::TakeBack(_) | Op::Clear => true,
        }
    }

    /// Whether the charge's cost is recorded, provided that its list has effect.
    #[inline(always)]
    pub fn records(&self, reading: &Reading) -> bool {
        self.cost > 0
            && match self.op {
                Op::Charge | Op::Try => self.terms.fits(reading.used, self.cost),
                Op::Force => reading.used < MAX_COUNT,
                _ => false,
            }
    }

    /// Whether this is a usage charge that is over the limit, whether or not that refuses the request.
    #[inline(always)]
    pub fn is_over(&self, reading: &Reading) -> bool {
        self.kind == CounterKind::Usage && !self.terms.fits(reading.used, self.cost)
    }

    /// Another operation for the same rule, key and count.
    pub(crate) fn sibling(&self, kind: CounterKind, op: Op, cost: u64) -> Self {
        Self::new(self.rule, kind, self.key.clone(), op, cost, self.terms.count)
    }

    /// Whether the charge takes a slot under a `concurrency` rule.
    pub fn takes_slot(&self) -> bool {
        self.rule.counts_slots()
            && self.kind == CounterKind::Usage
            && matches!(self.op, Op::Charge | Op::Try)
    }

    /// The cost that the counter is read for.
    #[inline(always)]
    pub fn wanted(&self) -> u64 {
        if matches!(self.op, Op::Charge | Op::Look | Op::Try) { self.cost } else { 0 }
    }
}

impl StoreReply {
    /// Whether every one of its `charges` fitted, and so had effect.
    #[inline(always)]
    pub fn admits(&self, charges: &[Charge<'_>]) -> bool {
        charges.iter().zip(&self.readings).all(|(charge, reading)| charge.fits(reading))
    }

    /// How much of the usage that the charge at `index` read was not in flight.
    pub fn settled(&self, charges: &[Charge<'_>], index: usize) -> u64 {
        let has_pending =
            charges.get(index + 1).is_some_and(|next| next.kind == CounterKind::Pending);
        self.readings[index].used.saturating_sub(if has_pending {
            self.readings[index + 1].used
        } else {
            0
        })
    }
}
