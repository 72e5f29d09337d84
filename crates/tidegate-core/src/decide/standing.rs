//! Where a request leaves its client under one rule.

use std::cmp::Reverse;
use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

use crate::charge::Charge;
use crate::counter::{Reading, Terms};
use crate::policy::Rule;
use crate::policy::label::Label;

/// Stands for a wait that never ends.
const NEVER: u64 = u64::MAX;

/// Where a request leaves its client under one rule.
#[derive(Clone, PartialEq, Eq)]
pub struct Standing {
    pub(super) rule: &'static Label,
    limit: u64,
    remaining: u64,
    /// `None` for a rule that counts requests in flight.
    pub(super) period: Option<NonZeroU64>,
    /// In milliseconds, or `NEVER` for a cost that can never fit.
    reset: u64,
}

impl Standing {
    /// The rule's name.
    #[inline(always)]
    pub fn rule(&self) -> &str {
        &self.rule.name
    }

    /// The count in force.
    #[inline(always)]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// How much more may be used now.
    #[inline(always)]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until more quota comes or, if the rule refused, until the request fits.
    pub fn reset_after(&self) -> Option<Duration> {
        self.reset().map(Duration::from_millis)
    }

    /// The standing after a `charge` that did not fit.
    #[inline(always)]
    pub(super) fn refused(charge: &Charge<'_>, reading: &Reading, now: u64) -> Self {
        let fits_at = charge.terms.fits_at(reading, charge.cost);
        Self::new(
            charge.rule,
            &charge.terms,
            reading.used,
            fits_at.map_or(NEVER, |at| at.saturating_sub(now)),
        )
    }

    /// The standing under the `rule` that started a ban, which lasts for `wait`.
    pub(super) fn banned(rule: &Rule, wait: Option<u64>) -> Self {
        let standing = Self::new(rule, &rule.terms, u64::MAX, wait.unwrap_or(NEVER));
        Self { period: NonZeroU64::new(rule.terms.period), ..standing }
    }

    #[inline(always)]
    fn new(rule: &Rule, terms: &Terms, used: u64, reset: u64) -> Self {
        Self {
            rule: rule.label,
            limit: terms.count,
            remaining: terms.capacity.saturating_sub(used),
            period: NonZeroU64::new(terms.period).filter(|_| !rule.counts_slots()),
            reset,
        }
    }

    /// [`reset_after`](Self::reset_after) in milliseconds.
    #[inline(always)]
    pub(super) fn reset(&self) -> Option<u64> {
        (self.reset != NEVER).then_some(self.reset)
    }

    /// Shortens the wait to at most `longest`, unless waiting cannot help.
    pub(super) fn cap_wait(&mut self, longest: u64) {
        self.reset = self.reset().map_or(NEVER, |wait| wait.min(longest));
    }

    /// Sorts the tightest first: by what remains if the request is allowed, and then by the longest wait.
    pub(super) fn slack(&self, allowed: bool) -> (u64, Reverse<u64>) {
        (if allowed { self.remaining } else { 0 }, Reverse(self.reset))
    }
}

impl fmt::Debug for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Standing")
            .field("rule", &self.rule())
            .field("limit", &self.limit)
            .field("remaining", &self.remaining)
            .field("reset_after", &self.reset_after())
            .finish()
    }
}

/// Where a key stands once a `charge` that gave `reading` is recorded. With a cost of 0, that is where it stands now.
#[inline(always)]
pub fn standing_of(charge: &Charge<'_>, reading: &Reading, now: u64) -> Standing {
    let Charge { rule, terms, cost, .. } = charge;
    let used = reading.used + cost;
    let reset = if used == 0 { 0 } else { terms.more_at(reading, *cost).saturating_sub(now) };
    Standing::new(rule, terms, used, reset)
}
