//! From the store's reply to a verdict.

use smol_str::SmolStr;

use super::plan::{EarlyRefusal, Plan};
use super::standing::{Standing, standing_of};
use super::verdict::{Reason, Verdict};
use crate::charge::{Charge, CounterKind, Op, StoreReply};
use crate::counter::Reading;
use crate::policy::{Mode, Policy};
use crate::records::Ban;
use crate::units::{MINUTE, SECOND};

impl Plan<'_> {
    /// The verdict on a request whose charges got `reply`. If a ban covers the request, pass this
    /// verdict on to [`banned_verdict`].
    #[inline(always)]
    pub fn verdict(&self, reply: &StoreReply) -> Verdict {
        self.verdict_of_one_charge(reply).unwrap_or_else(|| self.any_verdict(reply))
    }

    /// The verdict in the most common case: the request has passed its only rule, and has nothing to
    /// settle. Such a verdict is final.
    #[inline(always)]
    pub fn verdict_of_one_charge(&self, reply: &StoreReply) -> Option<Verdict> {
        let ([charge], [reading]) = (&self.charges[..], &reply.readings[..]) else { return None };
        let has_passed = self.rare.is_none()
            && self.reservations.is_none()
            && charge.op == Op::Charge
            && charge.fits(reading);
        if has_passed { Some(admitted_verdict(charge, reading, reply.now)) } else { None }
    }

    #[inline(never)]
    fn any_verdict(&self, reply: &StoreReply) -> Verdict {
        let mut verdict = Verdict::new(Reason::Ok, None, reply.now);
        if self.early_refusal().is_none() && reply.admits(&self.charges) {
            self.describe_admission(reply, &mut verdict);
        } else {
            self.describe_refusal(reply, &mut verdict);
        }
        if let Some(rare) = self.rare.as_ref().filter(|rare| !rare.skipped.is_empty()) {
            verdict.rare().skipped.clone_from(&rare.skipped);
        }
        verdict
    }

    #[inline]
    fn describe_admission(&self, reply: &StoreReply, verdict: &mut Verdict) {
        for (charge, reading) in self.charges.iter().zip(&reply.readings) {
            let rule = charge.rule;
            if rule.mode != Mode::Refuse {
                if charge.is_over(reading) {
                    verdict.note_over(rule);
                }
            // An allowed answer must not tell a guesser how many tries are left.
            } else if rule.failures.is_none() && charge.kind == CounterKind::Usage {
                verdict.add(standing_of(charge, reading, reply.now), true);
            }
        }
        for rule in self.would_deny() {
            verdict.note_over(rule);
        }
        verdict.sort_standings(true);
        if self.stores_ticket() {
            verdict.rare().ticket = self.ticket(reply);
        }
    }

    fn describe_refusal(&self, reply: &StoreReply, verdict: &mut Verdict) {
        let mut unavailable = None;
        for (index, (charge, reading)) in self.charges.iter().zip(&reply.readings).enumerate() {
            if charge.rule.mode != Mode::Refuse {
                continue;
            }
            if reading.unavailable {
                unavailable = Some(charge.rule);
            } else if !charge.fits(reading) {
                let mut standing = Standing::refused(charge, reading, reply.now);
                if charge.rule.counts_slots() || self.waits_for_attempts(reply, index) {
                    standing.cap_wait(SECOND);
                }
                verdict.add(standing, false);
            }
        }
        verdict.sort_standings(false);

        let (reason, refused_by) = match (self.early_refusal(), verdict.standings().first()) {
            (Some(EarlyRefusal::Denied(rule)), _) => (Reason::Denied, *rule),
            (_, None) if unavailable.is_some() => (Reason::Outage, unavailable),
            (_, Some(tightest)) if tightest.reset().is_none() => (Reason::TooCostly, None),
            _ => (Reason::Limited, None),
        };
        verdict.reason = reason;
        if let Some(rule) = refused_by {
            verdict.rare().refused_by = Some(rule.name.clone());
        }
    }

    /// Whether a charge would fit but for attempts that began a moment ago, and will soon be settled.
    fn waits_for_attempts(&self, reply: &StoreReply, index: usize) -> bool {
        let Charge { terms, cost, .. } = &self.charges[index];
        let settled = reply.settled(&self.charges, index);
        if settled == reply.readings[index].used || !terms.fits(settled, *cost) {
            return false;
        }
        let oldest =
            reply.readings[index + 1].ends.saturating_sub(self.charges[index + 1].terms.period);
        reply.now < oldest + MINUTE
    }
}

/// The verdict on a request whose only `charge` has fitted, under a rule that awaits no outcome.
#[inline(always)]
pub(super) fn admitted_verdict(charge: &Charge<'_>, reading: &Reading, now: u64) -> Verdict {
    Verdict::new(Reason::Ok, Some(standing_of(charge, reading, now)), now)
}

/// The verdict on a request that `ban` covers. `under_rules` is the verdict of the rules alone, and
/// the wait is the longer of theirs and the ban's.
pub fn banned_verdict(policy: &Policy, ban: &Ban, under_rules: &Verdict, now: u64) -> Verdict {
    let wait = ban.ends.map(|ends| ends.max(fits_at(under_rules)).saturating_sub(now).max(1));
    let rule = ban.rule().and_then(|name| policy.rule(name));
    let mut verdict =
        Verdict::new(Reason::Banned, rule.map(|rule| Standing::banned(rule, wait)), now);
    verdict.rare().refused_by = ban.rule().map(SmolStr::new);
    verdict.rare().ban_wait = wait;
    verdict
}

/// When the last of the rules behind a `refusal` will admit the request, of those that ever will.
pub fn fits_at(refusal: &Verdict) -> u64 {
    let longest_wait = refusal.standings().iter().filter_map(Standing::reset).max();
    longest_wait.map_or(0, |wait| refusal.now + wait)
}
