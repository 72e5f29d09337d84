//! The answer to a request, worked out from what the store returned.

use std::cmp::Reverse;
use std::time::Duration;

use http::StatusCode;
use serde::ser::{Serialize, SerializeMap, Serializer};
use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::algorithm::Reading;
use crate::plan::{Charge, Outcome, Plan};

/// Whether a request may pass, and why. It serializes as the reply of `POST /v1/check`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    reason: Reason,
    /// The deciding rule comes first.
    standings: SmallVec<[Standing; 1]>,
    denied_by: Option<SmolStr>,
    skipped: Vec<SmolStr>,
    pub(crate) now: u64,
}

/// Why a request passes or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It passes.
    Ok,
    /// A limit is used up for now.
    Limited,
    /// It costs more than a rule ever admits, so waiting will not help.
    TooCostly,
    /// It lacks a key that a rule demands.
    Denied,
}

/// Where a request leaves its client under one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    rule: SmolStr,
    limit: u64,
    remaining: u64,
    pub(crate) period: u64,
    /// `None` for a cost that can never fit.
    pub(crate) reset: Option<u64>,
}

impl Plan<'_> {
    /// The verdict on a request whose charges had this `outcome`.
    #[inline]
    pub fn verdict(self, outcome: &Outcome) -> Verdict {
        let allowed = outcome.admits(&self.charges);
        let charges = self.charges.iter().zip(&outcome.readings);
        let mut standings = SmallVec::<[Standing; 1]>::new();
        for (charge, reading) in
            charges.filter(|(charge, reading)| allowed || !charge.fits(reading))
        {
            let standing = Standing::new(charge, reading, allowed, outcome.now);
            // A key that was given twice shows once, by its tighter counter.
            match standings.last_mut().filter(|last| last.rule == standing.rule) {
                Some(last) if standing.slack(allowed) < last.slack(allowed) => *last = standing,
                Some(_) => {}
                None => standings.push(standing),
            }
        }
        if standings.len() > 1 {
            standings.sort_by_key(|standing| standing.slack(allowed));
        }
        let reason = match standings.first() {
            _ if self.denied_by.is_some() => Reason::Denied,
            _ if allowed => Reason::Ok,
            Some(Standing { reset: None, .. }) => Reason::TooCostly,
            _ => Reason::Limited,
        };
        let denied_by = self.denied_by.map(|rule| rule.name.clone());
        Verdict { reason, standings, denied_by, skipped: self.skipped, now: outcome.now }
    }
}

impl Verdict {
    /// Whether the request may pass. If so, it has been charged.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.reason == Reason::Ok
    }

    /// Why it may or may not.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The HTTP status that says so.
    pub fn status(&self) -> StatusCode {
        match self.reason {
            Reason::Ok => StatusCode::OK,
            Reason::Limited | Reason::TooCostly => StatusCode::TOO_MANY_REQUESTS,
            Reason::Denied => StatusCode::FORBIDDEN,
        }
    }

    /// The refusing rule with the longest wait or, if the request is allowed, the rule with the
    /// least remaining.
    pub fn rule(&self) -> Option<&str> {
        self.denied_by.as_deref().or_else(|| self.standings.first().map(Standing::rule))
    }

    /// That rule's count.
    pub fn limit(&self) -> Option<u64> {
        self.standings.first().map(Standing::limit)
    }

    /// What is left of it.
    pub fn remaining(&self) -> Option<u64> {
        self.standings.first().map(Standing::remaining)
    }

    /// How long until the same request passes, if it is refused and waiting will help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.standings.first().filter(|_| !self.is_allowed())?.reset_after()
    }

    /// The same in whole seconds, rounded up, as `Retry-After` has it.
    pub fn retry_after_secs(&self) -> Option<u64> {
        self.retry_after().map(|wait| (wait.as_millis() as u64).div_ceil(1000))
    }

    /// Each rule that counted an allowed request, or each rule that refused; the tightest first.
    pub fn standings(&self) -> &[Standing] {
        &self.standings
    }

    /// The rules that matched, but had neither their key nor an address to count under.
    pub fn skipped(&self) -> impl ExactSizeIterator<Item = &str> {
        self.skipped.iter().map(SmolStr::as_str)
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("allowed", &self.is_allowed())?;
        map.serialize_entry("reason", &self.reason)?;
        if let Some(rule) = self.rule() {
            map.serialize_entry("rule", rule)?;
        }
        let wait = self.retry_after().map(|wait| wait.as_millis() as u64);
        for (name, number) in
            [("limit", self.limit()), ("remaining", self.remaining()), ("retry_after_ms", wait)]
        {
            if let Some(number) = number {
                map.serialize_entry(name, &number)?;
            }
        }
        if !self.skipped.is_empty() {
            map.serialize_entry("skipped", &self.skipped)?;
        }
        map.end()
    }
}

impl Standing {
    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// The count in force.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// How much more may be used now.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until more quota comes or, if the rule refused, until the request fits.
    pub fn reset_after(&self) -> Option<Duration> {
        self.reset.map(Duration::from_millis)
    }

    #[inline]
    fn new(charge: &Charge<'_>, reading: &Reading, charged: bool, now: u64) -> Self {
        let Charge { rule, cost, terms, .. } = charge;
        let used = reading.used + if charged { *cost } else { 0 };
        let reset_at = match charged {
            true if used == 0 => Some(now),
            true => Some(terms.more_at(reading, *cost)),
            false => terms.fits_at(reading, *cost),
        };
        Self {
            rule: rule.name.clone(),
            limit: terms.count,
            remaining: terms.capacity.saturating_sub(used),
            period: terms.period,
            reset: reset_at.map(|at| at.saturating_sub(now)),
        }
    }

    /// Sorts the tightest first: by what remains if allowed, and then by the longest wait.
    fn slack(&self, allowed: bool) -> (u64, Reverse<u64>) {
        (if allowed { self.remaining } else { 0 }, Reverse(self.reset.unwrap_or(u64::MAX)))
    }
}
