//! The answer to a request, worked out from what the store returned.

use std::cmp::Reverse;
use std::time::Duration;

use http::StatusCode;
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::plan::{EarlyRefusal, Plan};
use super::reference::Reference;
use super::ticket::{Receipt, Ticket};
use crate::charge::{Charge, CounterKind, StoreReply};
use crate::counter::Reading;
use crate::policy::{Mode, Rule};
use crate::records::Ban;
use crate::units::{MINUTE, SECOND};

/// Whether a request may pass, and why. It serializes as the reply of `POST /v1/check`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    pub(super) reason: Reason,
    /// The tightest comes first.
    standings: SmallVec<[Standing; 1]>,
    /// What few verdicts have is kept apart, so that the usual one is small.
    pub(super) rare: Option<Box<Rare>>,
    pub(super) reference: Option<Reference>,
    pub(crate) now: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Rare {
    /// The rule that denied or banned.
    refused_by: Option<SmolStr>,
    /// For a ban, which may have no end.
    wait: Option<u64>,
    pub skipped: Vec<SmolStr>,
    pub flagged: Vec<SmolStr>,
    pub shadowed: Vec<SmolStr>,
    ticket: Option<Ticket>,
}

/// Why a request passes or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It passes.
    Ok,
    /// A limit is used up for now.
    Limited,
    /// A ban covers it.
    Banned,
    /// It costs more than a rule ever admits, so waiting will not help.
    TooCostly,
    /// Its client is on the deny list, or it lacks a key that a rule demands.
    Denied,
    /// Redis gave no answer, and a rule has `on_outage = "deny"`.
    Outage,
}

/// Where a request leaves its client under one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    rule: SmolStr,
    limit: u64,
    remaining: u64,
    /// `None` for requests in flight.
    pub(crate) period: Option<u64>,
    /// `None` for a cost that can never fit.
    pub(crate) reset: Option<u64>,
}

impl Plan<'_> {
    /// The verdict on a request whose charges had this `outcome`. For a banned
    /// request, it is still to be [`banned`](Verdict::banned).
    #[inline]
    pub fn verdict(&mut self, reply: &StoreReply) -> Verdict {
        let allowed = self.early_refusal.is_none() && reply.admits(&self.charges);
        let mut verdict = Verdict {
            reason: Reason::Ok,
            standings: SmallVec::new(),
            rare: None,
            reference: None,
            now: reply.now,
        };
        let mut unavailable = None;
        for (index, (charge, reading)) in self.charges.iter().zip(&reply.readings).enumerate() {
            if charge.rule.mode != Mode::Refuse {
                if allowed && charge.is_over(reading) {
                    verdict.note_over(charge.rule);
                }
            } else if allowed {
                // An allowed answer must not tell a guesser how many tries are left.
                if charge.rule.failures.is_none() && charge.kind == CounterKind::Usage {
                    verdict.add(Standing::new(charge, reading, true, reply.now), true);
                }
            } else if reading.unavailable {
                unavailable = Some(charge.rule);
            } else if !charge.fits(reading) {
                let mut standing = Standing::new(charge, reading, false, reply.now);
                if charge.rule.counts_slots() || self.waits_for_attempts(reply, index) {
                    standing.reset = standing.reset.map(|wait| wait.min(SECOND));
                }
                verdict.add(standing, false);
            }
        }
        self.turned_away.iter().filter(|_| allowed).for_each(|rule| verdict.note_over(rule));
        if verdict.standings.len() > 1 {
            verdict.standings.sort_by_key(|standing| standing.slack(allowed));
        }
        if !allowed {
            let never_fits =
                verdict.standings.first().is_some_and(|tightest| tightest.reset.is_none());
            verdict.reason = if never_fits { Reason::TooCostly } else { Reason::Limited };
        }
        if let Some(rule) = unavailable.filter(|_| verdict.standings.is_empty()) {
            verdict.reason = Reason::Outage;
            verdict.rare().refused_by = Some(rule.name.clone());
        }
        if let Some(EarlyRefusal::Denied(rule)) = self.early_refusal {
            verdict.reason = Reason::Denied;
            verdict.rare().refused_by = rule.map(|rule| rule.name.clone());
        }
        if !self.skipped.is_empty() {
            verdict.rare().skipped = std::mem::take(&mut self.skipped);
        }
        if allowed && self.awaits_outcome() {
            let unheld =
                !self.charges.iter().any(|charge| matches!(charge.kind, CounterKind::Ticket(_)));
            let charges = self.charges.iter().zip(&reply.readings);
            let attempts = charges.filter(|(charge, _)| {
                charge.kind == CounterKind::Usage && charge.rule.awaited().is_some()
            });
            let receipt = |(charge, reading): (&Charge<'_>, &Reading)| Receipt {
                at: reply.now.saturating_add_signed(reading.skew),
                used: reading.used,
                in_memory: reading.in_memory,
                over: charge.is_over(reading),
            };
            let receipts = attempts.map(receipt).collect();
            verdict.rare().ticket = self.reservations.clone().map(|reservations| Ticket {
                reservations: *reservations,
                receipts,
                unheld,
            });
        }
        verdict
    }

    /// Whether a charge would fit but for attempts that began a moment ago, and will soon be settled.
    fn waits_for_attempts(&self, reply: &StoreReply, index: usize) -> bool {
        let Charge { terms, cost, .. } = &self.charges[index];
        let settled = reply.settled(&self.charges, index);
        settled < reply.readings[index].used && terms.fits(settled, *cost) && {
            let oldest =
                reply.readings[index + 1].ends.saturating_sub(self.charges[index + 1].terms.period);
            reply.now < oldest + MINUTE
        }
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
            Reason::Banned if self.retry_after().is_none() => StatusCode::FORBIDDEN,
            Reason::Limited | Reason::Banned | Reason::TooCostly => StatusCode::TOO_MANY_REQUESTS,
            Reason::Denied => StatusCode::FORBIDDEN,
            Reason::Outage => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// The rule that banned or denied; else the refusing rule with the longest wait; else the
    /// rule with the least remaining.
    pub fn rule(&self) -> Option<&str> {
        let refused_by = self.rare.as_ref().and_then(|rare| rare.refused_by.as_deref());
        refused_by.or_else(|| self.standings.first().map(Standing::rule))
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
        match self.reason {
            Reason::Limited => self.standings.first()?.reset_after(),
            _ => self.rare.as_ref()?.wait.map(Duration::from_millis),
        }
    }

    /// The same in whole seconds, rounded up, as `Retry-After` has it.
    pub fn retry_after_secs(&self) -> Option<u64> {
        self.retry_after().map(|wait| (wait.as_millis() as u64).div_ceil(1000))
    }

    /// What to report the request's outcome with, if it is allowed and a rule awaits that.
    pub fn ticket(&self) -> Option<&Ticket> {
        self.rare.as_ref()?.ticket.as_ref()
    }

    /// The code to show with a refusal, by which support can find what blocks the client.
    pub fn reference(&self) -> Option<Reference> {
        self.reference
    }

    /// The store's time, or 0 if it was not asked.
    #[doc(hidden)]
    pub fn time(&self) -> u64 {
        self.now
    }

    #[doc(hidden)]
    pub fn set_reference(&mut self, reference: Option<Reference>) {
        self.reference = reference;
    }

    /// Adds the standings and flags from another limiter that has admitted the same request.
    #[doc(hidden)]
    pub fn merge(&mut self, other: &Self) {
        self.standings.extend(other.standings.iter().cloned());
        self.standings.sort_by_key(|standing| standing.slack(true));
        if let Some(theirs) = &other.rare {
            let ours = self.rare();
            ours.flagged.extend_from_slice(&theirs.flagged);
            ours.shadowed.extend_from_slice(&theirs.shadowed);
        }
    }

    /// Takes its ticket away, once that is settled.
    #[doc(hidden)]
    pub fn take_ticket(&mut self) -> Option<Ticket> {
        self.rare.as_mut()?.ticket.take()
    }

    /// Takes the request's slots out of a ticket that has no hold, as a ticket of their own.
    #[doc(hidden)]
    #[inline]
    pub fn take_slots(&mut self) -> Option<Ticket> {
        let ticket = &mut self.rare.as_mut()?.ticket;
        let [slots, rest] = ticket.take()?.split();
        *ticket = rest;
        slots
    }

    /// Each rule that counted an allowed request, but for failure rules; or each rule that
    /// refused. The tightest comes first.
    pub fn standings(&self) -> &[Standing] {
        &self.standings
    }

    /// The rules that matched, but had neither their key nor an address to count under.
    pub fn skipped(&self) -> impl Iterator<Item = &str> {
        self.rare.iter().flat_map(|rare| &rare.skipped).map(SmolStr::as_str)
    }

    /// The rules with `action = "flag"` that an allowed request is over.
    pub fn flagged(&self) -> impl Iterator<Item = &str> {
        self.rare.iter().flat_map(|rare| &rare.flagged).map(SmolStr::as_str)
    }

    /// The `shadow` rules that an allowed request is over.
    pub fn shadow_refused(&self) -> impl Iterator<Item = &str> {
        self.rare.iter().flat_map(|rare| &rare.shadowed).map(SmolStr::as_str)
    }

    /// When the last of the refusing rules will admit the request, of those that ever will.
    #[doc(hidden)]
    pub fn fits_at(&self) -> u64 {
        self.standings
            .iter()
            .filter_map(|standing| standing.reset)
            .max()
            .map_or(0, |wait| self.now + wait)
    }

    /// The verdict on a request that `ban` covers, and that its rules admit at `fits_at`. `rule`
    /// is the ban's, if the policy still has it.
    #[doc(hidden)]
    pub fn banned(ban: &Ban, rule: Option<&Rule>, fits_at: u64, now: u64) -> Self {
        let wait = ban.ends.map(|ends| ends.max(fits_at).saturating_sub(now).max(1));
        let standing = rule.map(|rule| Standing {
            rule: rule.name.clone(),
            limit: rule.terms.count,
            remaining: 0,
            period: Some(rule.terms.period),
            reset: wait,
        });
        let rare = Rare { refused_by: ban.rule().map(SmolStr::new), wait, ..Rare::default() };
        Self {
            reason: Reason::Banned,
            standings: standing.into_iter().collect(),
            rare: Some(Box::new(rare)),
            reference: None,
            now,
        }
    }

    /// A key that was given twice shows once, by its tighter counter.
    #[inline]
    fn add(&mut self, standing: Standing, allowed: bool) {
        match self.standings.last_mut().filter(|last| last.rule == standing.rule) {
            Some(last) if standing.slack(allowed) < last.slack(allowed) => *last = standing,
            Some(_) => {}
            None => self.standings.push(standing),
        }
    }

    fn note_over(&mut self, rule: &Rule) {
        let rare = self.rare();
        let names = if rule.mode == Mode::Flag { &mut rare.flagged } else { &mut rare.shadowed };
        if names.last() != Some(&rule.name) {
            names.push(rule.name.clone());
        }
    }

    fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }
}

impl Reason {
    /// In the order of their numbers.
    #[doc(hidden)]
    pub const ALL: [Self; 6] =
        [Self::Ok, Self::Limited, Self::Banned, Self::TooCostly, Self::Denied, Self::Outage];

    /// As replies have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Limited => "limited",
            Self::Banned => "banned",
            Self::TooCostly => "too_costly",
            Self::Denied => "denied",
            Self::Outage => "outage",
        }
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

    /// Where a charge leaves its client, if it was `charged` and if it was refused.
    #[doc(hidden)]
    #[inline]
    pub fn new(charge: &Charge<'_>, reading: &Reading, charged: bool, now: u64) -> Self {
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
            period: (!rule.counts_slots()).then_some(terms.period),
            reset: reset_at.map(|at| at.saturating_sub(now)),
        }
    }

    /// Sorts the tightest first: by what remains if allowed, and then by the longest wait.
    fn slack(&self, allowed: bool) -> (u64, Reverse<u64>) {
        (if allowed { self.remaining } else { 0 }, Reverse(self.reset.unwrap_or(u64::MAX)))
    }
}
