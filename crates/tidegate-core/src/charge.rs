//! What a store is asked to do, and what it answers.

use smallvec::SmallVec;

use crate::counter::{NEWEST, Reading, Terms};
use crate::key::Key;
use crate::policy::{Policy, Rule};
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
    /// The cost is recorded as of this earlier time, whether or not it fits, as far as it would still
    /// count. Nothing that can fail to fit follows this either.
    Backdate(u64),
}

/// What a charge does to the usage that is not in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettledChange {
    /// Its cost is added, as of this time.
    Add(u64),
    /// Its cost is taken back from the hits of this time.
    TakeBack(u64),
    /// All of it is deleted.
    Clear,
}

/// A [`Charge`] that borrows nothing, so that a task can own it.
#[derive(Debug)]
pub struct DetachedCharge {
    rule_index: usize,
    kind: CounterKind,
    key: Key,
    op: Op,
    cost: u64,
    terms: Terms,
    in_memory: bool,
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

    /// Whether this operation lets its list have effect, given the `reading` of its counter.
    #[inline(always)]
    pub fn fits(self, terms: &Terms, cost: u64, reading: &Reading) -> bool {
        match self {
            Self::Charge | Self::Look => !reading.unavailable && terms.fits(reading.used, cost),
            Self::Claim(at) => reading.used > 0 && reading.stamp == at,
            _ => true,
        }
    }

    /// Whether this operation records `cost`, provided that its list has effect.
    #[inline(always)]
    pub fn records(self, terms: &Terms, cost: u64, reading: &Reading) -> bool {
        cost > 0
            && match self {
                Self::Charge | Self::Try => terms.fits(reading.used, cost),
                Self::Force | Self::Backdate(_) => reading.used < MAX_COUNT,
                _ => false,
            }
    }
}

impl<'p> Charge<'p> {
    /// What the [`tag`](Self::tag) of a `Pending` counter has beyond that of its `Usage` counter.
    pub const PENDING_TAG: u128 = 1 << 64;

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
            CounterKind::Pending => rule | Self::PENDING_TAG,
            CounterKind::Failures => rule | 2 << 64,
            CounterKind::Ticket([low, high]) => u128::from(low) | u128::from(high) << 64,
        }
    }

    /// Whether the charge lets its list have effect, given the `reading` of its counter.
    #[inline(always)]
    pub fn fits(&self, reading: &Reading) -> bool {
        self.op.fits(&self.terms, self.cost, reading)
    }

    /// Whether the charge's cost is recorded, provided that its list has effect.
    #[inline(always)]
    pub fn records(&self, reading: &Reading) -> bool {
        self.op.records(&self.terms, self.cost, reading)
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

    /// Returns a copy that does not borrow the rule.
    pub fn detach(&self) -> DetachedCharge {
        let Self { kind, op, cost, terms, in_memory, .. } = *self;
        DetachedCharge {
            rule_index: self.rule.index(),
            key: self.key.clone(),
            kind,
            op,
            cost,
            terms,
            in_memory,
        }
    }
}

impl DetachedCharge {
    /// Returns the charge again. `policy` must be the one that it was planned under.
    pub fn attach(self, policy: &Policy) -> Charge<'_> {
        let Self { rule_index, kind, key, op, cost, terms, in_memory } = self;
        Charge { rule: &policy.rules()[rule_index], kind, key, op, cost, terms, in_memory }
    }
}

impl StoreReply {
    /// Whether every one of its `charges` fitted, and so had effect.
    #[inline(always)]
    pub fn admits(&self, charges: &[Charge<'_>]) -> bool {
        charges.iter().zip(&self.readings).all(|(charge, reading)| charge.fits(reading))
    }

    /// What the charge at `index` does to the usage that is not in flight, provided that its list has
    /// effect. Slots are always in flight.
    pub fn settled_change(&self, charges: &[Charge<'_>], index: usize) -> Option<SettledChange> {
        let charge = &charges[index];
        if charge.kind != CounterKind::Usage || charge.rule.counts_slots() {
            return None;
        }
        let pending = charges.get(index + 1).filter(|next| next.kind == CounterKind::Pending);
        match (charge.op, pending.map(|pending| pending.op)) {
            (Op::Clear, _) => Some(SettledChange::Clear),
            // An attempt has failed, so what it reserved stays.
            (Op::Read, Some(Op::TakeBack(at))) => Some(SettledChange::Add(at)),
            // An attempt is reserved, or is given back.
            (_, Some(Op::Try)) | (Op::TakeBack(_), Some(_)) => None,
            (Op::TakeBack(at), None) => Some(SettledChange::TakeBack(at)),
            _ => charge.records(&self.readings[index]).then_some(SettledChange::Add(self.now)),
        }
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
