//! What the atomic step is told and what it reads, and the waits that follow from that.

use super::calendar::Calendar;
use crate::units::{DAY, MAX_COUNT};

/// How many slices the period of a sliding window has, unless its rule says otherwise.
pub(crate) const DEFAULT_BUCKETS: u64 = 20;
/// The longest that a token bucket takes to fill.
pub(crate) const MAX_FILL: u64 = 3_660 * DAY;
/// Stands for the time of a counter's newest hits. It is after every real time, and exact in Lua.
pub(crate) const NEWEST: u64 = 1 << 48;

/// All that the atomic step needs to know of a rule and the count in force.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    /// How much may be in use at once: the count, or a token bucket's burst.
    pub capacity: u64,
    /// The count in force.
    pub count: u64,
    /// The period.
    pub period: u64,
    /// How hits are kept.
    pub shape: Shape,
}

/// The four window algorithms are one tally with different bucket edges.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Hits in the same slice of time share a bucket, which counts from its latest hit.
    Sliding {
        /// The width of a slice.
        slice: u64,
    },
    /// One bucket, which counts from its first hit.
    Fixed,
    /// One bucket, which counts from the start of the calendar's window.
    Calendar(&'static Calendar),
    /// Tokens that come back at a steady rate.
    Tokens {
        /// How long an empty bucket takes to fill.
        fill: u64,
    },
}

/// What the atomic step saw of a counter, before any charge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    /// How much was in use.
    pub used: u64,
    /// The time under which a hit is recorded.
    pub stamp: u64,
    /// For a tally, when enough has stopped counting for the cost to fit or, if it fits already,
    /// when the oldest hit stops counting. For a token bucket, when it is forgotten.
    pub ends: u64,
    /// The part of a token that has come back, in units of one token over the period.
    pub carry: u64,
    /// No ban or throttle may rest on it. The usage may be that of other keys too, or be an earlier
    /// reading, or count against only a node's share of the limit.
    pub shared: bool,
    /// Redis gave no answer, so it is from the node's memory.
    pub in_memory: bool,
    /// Redis gave no answer, and the rule then denies.
    pub unavailable: bool,
    /// How far its own server's clock is ahead of the one that its times have been moved to.
    pub skew: i64,
}

impl Reading {
    /// The reading that was taken at `from` on one clock, for another that then showed `to`.
    pub fn moved(self, from: u64, to: u64) -> Self {
        let skew = from as i64 - to as i64;
        let [stamp, ends] = [self.stamp, self.ends].map(|time| time.saturating_add_signed(-skew));
        Self { stamp, ends, skew, ..self }
    }
}

impl Shape {
    pub(super) fn sliding(count: u64, buckets: u64, period: u64) -> Self {
        Self::Sliding { slice: if count > buckets { period.div_ceil(buckets) } else { 1 } }
    }
}

impl Terms {
    /// The longest that a hit counts.
    pub fn life(&self) -> u64 {
        match self.shape {
            Shape::Tokens { fill } => fill,
            // A month may have 31 days, and a day 25 hours.
            Shape::Calendar(_) => self.period + self.period / 20,
            Shape::Sliding { .. } | Shape::Fixed => self.period,
        }
    }

    /// The terms of a counter that keeps some of this one's hits for as long, by their times. A
    /// fixed window or a bucket can admit twice its capacity in that time.
    pub(crate) fn beside(&self) -> Self {
        let (capacity, period) = ((2 * self.capacity).min(MAX_COUNT), self.life());
        Self {
            capacity,
            count: capacity,
            period,
            shape: Shape::sliding(self.count, DEFAULT_BUCKETS, period),
        }
    }

    /// Whether `cost` may be added to `used`.
    #[inline(always)]
    pub fn fits(&self, used: u64, cost: u64) -> bool {
        cost == 0 || used + cost <= self.capacity
    }

    /// The terms for one of so many `nodes`, which may have `capacity` in use.
    pub fn share(&self, nodes: u64, capacity: u64) -> Self {
        let count = self.count.div_ceil(nodes);
        let shape = match self.shape {
            Shape::Tokens { fill } if count > 0 => {
                let needed =
                    (u128::from(capacity) * u128::from(self.period)).div_ceil(count.into());
                Shape::Tokens { fill: needed.try_into().unwrap_or(fill) }
            }
            _ => self.shape,
        };
        Self { capacity, count, period: self.period, shape }
    }

    /// The most requests of this cost that can be admitted in `span` after a refusal.
    pub fn most_within(&self, span: u64, cost: u64) -> u64 {
        let most = match self.shape {
            Shape::Tokens { .. } => {
                (u128::from(span) * u128::from(self.count)).div_ceil(self.period.into())
            }
            _ => u128::from(span.div_ceil(self.period)) * u128::from(self.capacity),
        };
        u64::try_from(most.div_ceil(cost.max(1).into())).unwrap_or(u64::MAX)
    }

    /// How long so many tokens take to come back; 0 for any other shape.
    pub fn refill_time(&self, tokens: u64) -> u64 {
        let time = (u128::from(tokens) * u128::from(self.period)).checked_div(self.count.into());
        time.filter(|_| matches!(self.shape, Shape::Tokens { .. }))
            .map_or(0, |time| time.min(MAX_FILL.into()) as u64)
    }

    /// How many tokens come back in `span`; 0 for any other shape.
    pub(super) fn refilled_in(&self, span: u64) -> u64 {
        let Shape::Tokens { fill } = self.shape else { return 0 };
        let tokens = u128::from(span.min(fill)) * u128::from(self.count) / u128::from(self.period);
        tokens.try_into().unwrap_or(u64::MAX)
    }

    /// When a refused `cost` will fit, or `None` if it never can.
    #[inline]
    pub fn fits_at(&self, reading: &Reading, cost: u64) -> Option<u64> {
        (cost <= self.capacity).then(|| self.freed_at(reading, self.excess(reading.used, cost)))
    }

    /// When more quota comes, given a `cost` that fits and has been charged.
    #[inline(always)]
    pub(crate) fn more_at(&self, reading: &Reading, cost: u64) -> u64 {
        match self.shape {
            Shape::Tokens { fill } if cost > 0 => {
                self.freed_at(&Reading { ends: reading.stamp + fill, ..*reading }, 1)
            }
            _ => self.freed_at(reading, self.excess(reading.used, cost)),
        }
    }

    /// How much must stop counting before `cost` fits; at least 1, and 1 if it never can.
    #[inline(always)]
    pub(super) fn excess(&self, used: u64, cost: u64) -> u64 {
        let wanted = cost.max(1);
        if wanted > self.capacity {
            1
        } else {
            (used + wanted).saturating_sub(self.capacity).max(1)
        }
    }

    #[inline(always)]
    fn freed_at(&self, reading: &Reading, amount: u64) -> u64 {
        if !matches!(self.shape, Shape::Tokens { .. }) || self.count == 0 {
            return reading.ends;
        }
        let owed = u128::from(amount) * u128::from(self.period) - u128::from(reading.carry);
        let wait = match u64::try_from(owed) {
            Ok(owed) => owed.div_ceil(self.count),
            Err(_) => u64::try_from(owed.div_ceil(self.count.into())).unwrap_or(u64::MAX),
        };
        reading.stamp.saturating_add(wait).min(reading.ends)
    }
}
