//! The algorithms that a rule can count by.

use std::fmt;

use super::calendar::Calendar;
use super::terms::{Shape, Terms};

/// A lease may run over by one of these parts of itself, which bounds a counter's size.
const LEASE_SLICES: u64 = 100;

/// How a rule counts.
#[derive(Clone, Debug)]
pub enum Algorithm {
    /// Never more than the count in any span of one period, in bounded memory.
    SlidingWindow {
        /// How many slices a period has.
        buckets: u64,
    },
    /// Never more than the count in any span of one period, with an entry for each hit.
    SlidingLog,
    /// A window that opens at the first admitted hit.
    FixedWindow,
    /// Windows that follow the calendar.
    CalendarWindow(&'static Calendar),
    /// A steady rate, and a burst.
    TokenBucket {
        /// How many tokens the full bucket holds.
        burst: u64,
    },
    /// Requests in flight: hits that count until they are taken back, or the period (their lease) ends.
    Concurrency,
}

impl Algorithm {
    /// The name in a policy file.
    pub fn name(&self) -> &'static str {
        match self {
            Self::SlidingWindow { .. } => "sliding-window",
            Self::SlidingLog => "sliding-log",
            Self::FixedWindow => "fixed-window",
            Self::CalendarWindow(_) => "calendar-window",
            Self::TokenBucket { .. } => "token-bucket",
            Self::Concurrency => "concurrency",
        }
    }

    /// The terms for `count` in each `period`. `spare` is room beyond the limit, for a last chance.
    pub(crate) fn terms(&self, count: u64, spare: u64, period: u64) -> Terms {
        let (capacity, shape) = match self {
            Self::SlidingWindow { buckets } => {
                (count + spare, Shape::sliding(count, *buckets, period))
            }
            Self::SlidingLog => (count + spare, Shape::Sliding { slice: 1 }),
            Self::FixedWindow => (count + spare, Shape::Fixed),
            Self::Concurrency => (count, Shape::Sliding { slice: period.div_ceil(LEASE_SLICES) }),
            Self::CalendarWindow(calendar) => (count + spare, Shape::Calendar(calendar)),
            Self::TokenBucket { .. } if count == 0 => (spare, Shape::Tokens { fill: period }),
            Self::TokenBucket { burst } => {
                let fill = (u128::from(burst + spare) * u128::from(period)).div_ceil(count.into());
                (burst + spare, Shape::Tokens { fill: fill.try_into().unwrap_or(u64::MAX) })
            }
        };
        Terms { capacity, count, period, shape }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
