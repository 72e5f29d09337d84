//! From used-up counts to the bans and throttles that they earn.

use super::plan::Plan;
use super::ticket::Origin;
use crate::charge::{Charge, CounterKind, Op, StoreReply};
use crate::counter::{Reading, Shape, Terms};
use crate::key::Subject;
use crate::policy::{Mode, Policy, Rule, ScopeKind};
use crate::records::{Amount, Ban, Cause, Override, Records, Scope, Tier};

/// How many failures a ban's entry shows.
const FAILURES_SHOWN: u64 = 20;
/// A client can invent hosts. After so many bans, its next is from all of them.
const MOST_HOSTS: usize = 8;

/// A key whose count under a rule is used up by settled hits.
#[derive(Debug)]
pub struct BanTrigger<'a> {
    charge: &'a Charge<'a>,
    host: &'a str,
    wait: Option<u64>,
}

impl<'p> Plan<'p> {
    /// Returns the used-up counts for which this refused or flagged request earns a ban or a throttle.
    pub fn ban_triggers(&self, reply: &StoreReply) -> Vec<BanTrigger<'_>> {
        let used_up = self.usages(reply).filter(|(charge, _, settled)| {
            // One oversized request earns no ban: the rule's usual cost must not fit either.
            !charge.terms.fits(*settled, charge.cost.min(charge.rule.cost.max(1)))
        });
        used_up
            .filter_map(|(charge, reading, _)| self.trigger(charge, reading, reply.now))
            .collect()
    }

    /// Returns a plan that looks at the counts which this settlement's failed last chances have used
    /// up. Its verdict is the refusal that the next request would get.
    pub fn after_last_chances(&self, reply: &StoreReply) -> Self {
        let last_chances = self.usages(reply).filter(|(charge, _, settled)| {
            let is_last =
                charge.rule.failures.as_ref().is_some_and(|failures| failures.last_chance);
            let failed =
                matches!(charge.op, Op::Read | Op::Try) && charge.rule.mode == Mode::Refuse;
            is_last && failed && !charge.terms.fits(settled + charge.cost, charge.cost)
        });
        let looks = last_chances
            .map(|(charge, ..)| charge.sibling(CounterKind::Usage, Op::Look, charge.cost));
        Self { origin: self.origin.clone(), ..Self::of(looks) }
    }

    /// The rules' own charges, each with its reading and its settled usage, where that is surely the key's own.
    fn usages<'s>(
        &'s self,
        reply: &StoreReply,
    ) -> impl Iterator<Item = (&'s Charge<'p>, Reading, u64)> {
        let charges = self.charges.iter().enumerate();
        let own = charges.filter(|(index, charge)| {
            charge.kind == CounterKind::Usage
                && !reply.readings[*index].shared
                && !charge.rule.counts_slots()
        });
        own.map(|(index, charge)| {
            (charge, reply.readings[index], reply.settled(&self.charges, index))
        })
    }

    fn trigger<'s>(
        &'s self,
        charge: &'s Charge<'p>,
        reading: Reading,
        now: u64,
    ) -> Option<BanTrigger<'s>> {
        // The clock has been set back since the newest hit, so hits have counted for too long.
        if reading.stamp > now {
            return None;
        }
        let wait = charge.terms.fits_at(&reading, charge.cost).map(|at| at.saturating_sub(now));
        let Origin { host, is_trusted_proxy } = self.origin.as_ref()?;
        let Rule { mode, ban_policy, throttle, .. } = charge.rule;
        let penalizes = *mode != Mode::Shadow && (ban_policy.is_some() || throttle.is_some());
        (penalizes && !(*is_trusted_proxy && charge.key.has_address())).then_some(BanTrigger {
            charge,
            host,
            wait,
        })
    }
}

impl<'a> BanTrigger<'a> {
    /// The rule whose count is used up.
    pub fn rule(&self) -> &'a Rule {
        self.charge.rule
    }

    /// How long until the request would fit, in milliseconds, or `None` if it never can.
    pub fn wait(&self) -> Option<u64> {
        self.wait
    }

    /// The override that the rule's `throttle` calls for.
    pub fn throttle(&self, policy: &Policy, now: u64) -> Option<Override> {
        let throttle = self.rule().throttle.as_ref()?;
        let (key, ends) = (Some(self.charge.key.clone()), Some(now + throttle.length.millis()));
        let lowered = policy.rule(&throttle.rule)?.new_override(
            key,
            Amount::Count(throttle.count),
            ends,
            &self.rule().name,
        );
        Some(Override { tier: Tier::Throttle, ..lowered })
    }

    /// Returns the looks that find when the failures were. With room for one less than `nth`, a look waits
    /// for the `nth` newest hit, and so reads its time.
    pub fn failure_looks(&self) -> Vec<Charge<'a>> {
        let has_times = self.rule().failures.is_some() && self.rule().ban_policy.is_some();
        let shown = if has_times { self.charge.terms.capacity.min(FAILURES_SHOWN) } else { 0 };
        let looks = (1..=shown).rev().map(|nth| {
            let look = self.charge.sibling(CounterKind::Failures, Op::Look, 1);
            Charge { terms: Terms { capacity: nth, ..look.terms }, ..look }
        });
        looks.collect()
    }

    /// The ban that the rule calls for, given the store's reply to the [`failure_looks`](Self::failure_looks) and the
    /// strikes so far.
    pub fn ban(
        &self,
        failure_looks: &[Charge<'_>],
        reply: &StoreReply,
        records: &Records,
        now: u64,
    ) -> Option<Ban> {
        let Charge { rule, key, terms, .. } = self.charge;
        let ban_policy = rule.ban_policy.as_ref()?;
        // A bucket cannot always take a slow success back in full, so there the failures decide.
        let too_few = reply
            .readings
            .first()
            .is_some_and(|failures| terms.fits(failures.used.saturating_mul(rule.cost), rule.cost));
        if too_few && matches!(terms.shape, Shape::Tokens { .. }) {
            return None;
        }
        let subject = Subject::new(&rule.key, key);
        let earlier_bans = records
            .bans()
            .subjects
            .on(&subject)
            .iter()
            .filter(|ban| ban.rule() == Some(&rule.name));
        let scope = match ban_policy.scope {
            ScopeKind::Host if earlier_bans.count() < MOST_HOSTS => Scope::Host(self.host.into()),
            ScopeKind::Host | ScopeKind::All => Scope::All,
            ScopeKind::Rule => Scope::Rule,
        };
        let earlier = records
            .ban(Ban::id_of(&subject, &scope, Some(&rule.name)))
            .filter(|ban| ban.expires().is_none_or(|expires| now < expires));
        let strike = 1 + earlier
            .map_or(0, |ban| if let Cause::Rule { strike, .. } = ban.cause { strike } else { 0 });
        let (ends, forgotten) = ban_policy.ends(strike, now);

        let found = failure_looks
            .iter()
            .zip(&reply.readings)
            .filter(|(look, reading)| reading.used >= look.terms.capacity);
        let failures =
            found.map(|(look, reading)| reading.ends.saturating_sub(look.terms.period)).collect();
        let cause =
            Cause::Rule { rule: rule.name.clone(), key: key.clone(), strike, failures, forgotten };
        Some(Ban { subject, scope, started: now, ends, cause })
    }
}
