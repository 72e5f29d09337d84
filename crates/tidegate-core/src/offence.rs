//! From used-up counts to the bans and throttles that they earn.

use crate::algorithm::{Shape, Terms};
use crate::ban::{Ban, Cause, Scope, ScopeKind};
use crate::charge::{Cell, Charge, Op, Outcome};
use crate::key::Subject;
use crate::live::{Amount, Live, Override, Tier};
use crate::plan::Plan;
use crate::policy::{Mode, Policy, Rule};
use crate::ticket::Origin;

/// How many failures a ban's entry shows.
const FAILURES_SHOWN: u64 = 20;
/// A client can invent hosts. After so many bans, its next is from all of them.
const MOST_HOSTS: usize = 8;

/// A key whose count under a rule is used up by settled hits.
#[derive(Debug)]
pub struct Offence<'a> {
    charge: &'a Charge<'a>,
    host: &'a str,
}

impl<'p> Plan<'p> {
    /// Those of a request that was refused or flagged.
    pub fn offences(&self, outcome: &Outcome) -> Vec<Offence<'_>> {
        let used_up = self.usages(outcome).filter(|(charge, settled)| {
            // One oversized request is no offence: the rule's usual cost must not fit either.
            !charge.terms.fits(*settled, charge.cost.min(charge.rule.cost.max(1)))
        });
        used_up.filter_map(|(charge, _)| self.offence(charge)).collect()
    }

    /// Looks at the counts that a settlement's failed last chances have used up. They refuse, as
    /// a request would be refused.
    pub fn after_last_chances(&self, outcome: &Outcome) -> Self {
        let last_chances = self.usages(outcome).filter(|(charge, settled)| {
            let is_last =
                charge.rule.failures.as_ref().is_some_and(|failures| failures.last_chance);
            let failed =
                matches!(charge.op, Op::Read | Op::Try) && charge.rule.mode == Mode::Refuse;
            is_last && failed && !charge.terms.fits(settled + charge.cost, charge.cost)
        });
        let looks =
            last_chances.map(|(charge, _)| charge.sibling(Cell::Usage, Op::Look, charge.cost));
        Self { charges: looks.collect(), claims: self.claims.clone(), ..Self::default() }
    }

    /// The rules' own charges, each with its settled usage, where that is surely the key's own.
    fn usages<'s>(&'s self, outcome: &Outcome) -> impl Iterator<Item = (&'s Charge<'p>, u64)> {
        let charges = self.charges.iter().enumerate();
        let own = charges.filter(|(index, charge)| {
            charge.cell == Cell::Usage
                && !outcome.readings[*index].shared
                && !charge.rule.counts_slots()
        });
        own.map(|(index, charge)| (charge, outcome.settled(&self.charges, index)))
    }

    fn offence<'s>(&'s self, charge: &'s Charge<'p>) -> Option<Offence<'s>> {
        let Origin { host, is_trusted_proxy } = &self.claims.as_ref()?.origin;
        let Rule { mode, sentence, throttle, .. } = charge.rule;
        let punishes = *mode != Mode::Shadow && (sentence.is_some() || throttle.is_some());
        (punishes && !(*is_trusted_proxy && charge.key.has_address()))
            .then_some(Offence { charge, host })
    }
}

impl<'a> Offence<'a> {
    /// The rule.
    pub fn rule(&self) -> &'a Rule {
        self.charge.rule
    }

    /// The override that the rule's `throttle` calls for.
    pub fn throttle(&self, policy: &Policy, now: u64) -> Option<Override> {
        let throttle = self.rule().throttle.as_ref()?;
        let (key, ends) = (Some(self.charge.key.clone()), Some(now + throttle.length.millis()));
        let lowered = Override::new(
            policy.rule(&throttle.rule)?,
            key,
            Amount::Count(throttle.count),
            ends,
            &self.rule().name,
        );
        Some(Override { tier: Tier::Throttle, ..lowered })
    }

    /// Looks that find when the failures were. With room for one less than `nth`, a look waits
    /// for the `nth` newest hit, and so reads its time.
    pub fn inquiry(&self) -> Vec<Charge<'a>> {
        let has_times = self.rule().failures.is_some() && self.rule().sentence.is_some();
        let shown = if has_times { self.charge.terms.capacity.min(FAILURES_SHOWN) } else { 0 };
        let looks = (1..=shown).rev().map(|nth| {
            let look = self.charge.sibling(Cell::Failures, Op::Look, 1);
            Charge { terms: Terms { capacity: nth, ..look.terms.clone() }, ..look }
        });
        looks.collect()
    }

    /// The ban that the rule calls for, given the outcome of the [`inquiry`](Self::inquiry) and the
    /// strikes so far.
    pub fn ban(
        &self,
        inquiry: &[Charge<'_>],
        outcome: &Outcome,
        live: &Live,
        now: u64,
    ) -> Option<Ban> {
        let Charge { rule, key, terms, .. } = self.charge;
        let sentence = rule.sentence.as_ref()?;
        // A bucket cannot always take a slow success back in full, so there the failures decide.
        let too_few = outcome
            .readings
            .first()
            .is_some_and(|failures| terms.fits(failures.used.saturating_mul(rule.cost), rule.cost));
        if too_few && matches!(terms.shape, Shape::Tokens { .. }) {
            return None;
        }
        let subject = Subject::new(&rule.key, key);
        let holding =
            live.bans().subjects.on(&subject).iter().filter(|ban| ban.rule() == Some(&rule.name));
        let scope = match sentence.scope {
            ScopeKind::Host if holding.count() < MOST_HOSTS => Scope::Host(self.host.into()),
            ScopeKind::Host | ScopeKind::All => Scope::All,
            ScopeKind::Rule => Scope::Rule,
        };
        let earlier = live
            .ban(Ban::id_of(&subject, &scope, Some(&rule.name)))
            .filter(|ban| ban.expires().is_none_or(|expires| now < expires));
        let strike = 1 + earlier
            .map_or(0, |ban| if let Cause::Rule { strike, .. } = ban.cause { strike } else { 0 });
        let (ends, forgotten) = sentence.ends(strike, now);

        let found = inquiry
            .iter()
            .zip(&outcome.readings)
            .filter(|(look, reading)| reading.used >= look.terms.capacity);
        let failures =
            found.map(|(look, reading)| reading.ends.saturating_sub(look.terms.period)).collect();
        let cause =
            Cause::Rule { rule: rule.name.clone(), key: key.clone(), strike, failures, forgotten };
        Some(Ban { subject, scope, started: now, ends, cause })
    }
}
