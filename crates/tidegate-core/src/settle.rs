//! From a report to the charges that settle it, and from used-up counts to bans.

use crate::algorithm::Terms;
use crate::ban::{Ban, Cause, Scope, ScopeKind};
use crate::charge::{Cell, Charge, Op, Outcome};
use crate::failure::{Judgement, Report};
use crate::key::{Key, Subject};
use crate::live::{Live, Record};
use crate::plan::{MAX_CHARGES, Plan, hold};
use crate::policy::{Policy, Rule};
use crate::request::facts::Facts;
use crate::request::{Listing, Request, RequestError};
use crate::ticket::{Claims, Origin, Ticket};

/// How many failures a ban's entry shows.
const FAILURES_SHOWN: u64 = 20;

/// A key whose count under a rule is used up by settled hits, so that it has earned a ban.
#[derive(Debug)]
pub struct Offence<'p> {
    rule: &'p Rule,
    key: Key,
    scope: Scope,
}

impl Policy {
    /// The charges that settle `ticket`. If they do not fit, it was settled already.
    pub fn settlement(&self, ticket: &Ticket, report: Report<'_>) -> Plan<'_> {
        let mut plan = Plan::default();
        // The claim is the same under any rule, and the ticket's own may be gone.
        if let Some(rule) = self.rules.first().filter(|_| !ticket.unheld) {
            plan.charges.push(hold(
                rule,
                &ticket.claims,
                Op::Claim(ticket.at),
                u64::from(u32::MAX) << 8,
            ));
        }
        self.settle(ticket.claims.clone(), Some(ticket.at), report, plan)
    }

    /// The charges that record the outcome of a request for which nothing was reserved.
    pub fn unreserved_settlement(
        &self,
        request: &Request<'_>,
        report: Report<'_>,
    ) -> Result<Plan<'_>, RequestError> {
        let (facts, mut asked) = (Facts::new(request, &self.clients), Plan::default());
        if self.clients.listing(facts.client) == Listing::Neither {
            self.add_charges(&facts, None, &mut asked)?;
        }
        Ok(self.settle(
            asked.claims.map_or_else(Claims::default, |claims| *claims),
            None,
            report,
            Plan::default(),
        ))
    }

    fn settle<'p>(
        &'p self,
        claims: Claims,
        reserved_at: Option<u64>,
        report: Report<'_>,
        mut plan: Plan<'p>,
    ) -> Plan<'p> {
        // The cut only stops an invented ticket from making a call too large.
        for attempt in claims.attempts.iter().take(MAX_CHARGES / 2) {
            let Some(rule) = self.rules.iter().find(|rule| rule.id.0 == attempt.rule) else {
                continue;
            };
            let Some(failures) = &rule.failures else { continue };
            let take_back = reserved_at.filter(|_| attempt.reserved).map(Op::TakeBack);
            let keeps_times = rule.sentence.is_some();
            let (usage, times) = match failures.judge(report, claims.bare) {
                Judgement::Failure => (
                    Some(if take_back.is_some() { Op::Look } else { Op::Try }),
                    keeps_times.then_some(Op::Try),
                ),
                Judgement::Success if failures.reset_on_success => {
                    (Some(Op::Clear), keeps_times.then_some(Op::Clear))
                }
                Judgement::Success | Judgement::Neither => (take_back, None),
            };
            let pending =
                take_back.or((failures.reserve && usage == Some(Op::Try)).then_some(Op::Look));
            for (cell, op) in
                [(Cell::Usage, usage), (Cell::Pending, pending), (Cell::Failures, times)]
            {
                let cost = match (cell, op) {
                    (_, Some(Op::Look)) => 0,
                    (Cell::Failures, _) => 1,
                    _ => attempt.cost.min(rule.terms.capacity + 1),
                };
                plan.charges.extend(op.map(|op| rule.charge(cell, attempt.key.clone(), op, cost)));
            }
        }
        plan.claims = Some(Box::new(claims));
        plan
    }
}

impl<'p> Plan<'p> {
    /// The bans that a refused request has earned.
    pub fn offences(&self, outcome: &Outcome) -> Vec<Offence<'p>> {
        let charges = self.charges.iter().enumerate().filter(|(index, charge)| {
            // One oversized request is no offence: the rule's usual cost must not fit either.
            let cost = charge.cost.min(charge.rule.cost.max(1));
            charge.cell == Cell::Usage
                && !charge.terms.fits(outcome.settled(&self.charges, *index), cost)
        });
        charges.filter_map(|(_, charge)| self.offence(charge)).collect()
    }

    /// The charges of a settlement whose failure was a last chance, each with its reading's index.
    pub(crate) fn last_chances(
        &self,
        outcome: &Outcome,
    ) -> impl Iterator<Item = (usize, &Charge<'p>)> {
        self.charges.iter().enumerate().filter(move |(index, charge)| {
            let failed = charge.cell == Cell::Usage && matches!(charge.op, Op::Look | Op::Try);
            let is_last =
                charge.rule.failures.as_ref().is_some_and(|failures| failures.last_chance);
            let cost = charge.rule.cost;
            failed
                && is_last
                && !charge.terms.fits(outcome.settled(&self.charges, *index) + cost, cost)
        })
    }

    /// The bans that a settled failure has earned.
    pub fn failed_last_chances(&self, outcome: &Outcome) -> Vec<Offence<'p>> {
        self.last_chances(outcome).filter_map(|(_, charge)| self.offence(charge)).collect()
    }

    /// Looks at the counts that a settlement's last chances have used up: they refuse.
    pub fn after_last_chances(&self, outcome: &Outcome) -> Self {
        let looks = self.last_chances(outcome).map(|(_, charge)| {
            charge.rule.charge(Cell::Usage, charge.key.clone(), Op::Look, charge.rule.cost)
        });
        Self { charges: looks.collect(), ..Self::default() }
    }

    fn offence(&self, charge: &Charge<'p>) -> Option<Offence<'p>> {
        let Origin { host, is_trusted_proxy } = &self.claims.as_ref()?.origin;
        let scope = match charge.rule.sentence.as_ref()?.scope {
            ScopeKind::All => Scope::All,
            ScopeKind::Rule => Scope::Rule,
            ScopeKind::Host => Scope::Host(host.clone()),
        };
        let is_proxy = *is_trusted_proxy && charge.key.has_address();
        (!is_proxy).then(|| Offence { rule: charge.rule, key: charge.key.clone(), scope })
    }
}

impl<'p> Offence<'p> {
    /// Looks that find when the failures were. With room for one less than `nth`, a look waits
    /// for the `nth` newest hit, and so reads its time.
    pub fn inquiry(&self) -> Vec<Charge<'p>> {
        let shown = if self.rule.failures.is_some() {
            self.rule.terms.capacity.min(FAILURES_SHOWN)
        } else {
            0
        };
        let looks = (1..=shown).rev().map(|nth| {
            let look = self.rule.charge(Cell::Failures, self.key.clone(), Op::Look, 1);
            Charge { terms: Terms { capacity: nth, ..look.terms.clone() }, ..look }
        });
        looks.collect()
    }

    /// The ban, given the outcome of the [`inquiry`](Self::inquiry) and the strikes so far.
    pub fn ban(&self, inquiry: &[Charge<'_>], outcome: &Outcome, live: &Live, now: u64) -> Ban {
        let found = inquiry
            .iter()
            .zip(&outcome.readings)
            .filter(|(look, reading)| reading.used >= look.terms.capacity);
        let failures =
            found.map(|(look, reading)| reading.ends.saturating_sub(look.terms.period)).collect();
        let cause = Cause::Rule {
            rule: self.rule.name.clone(),
            key: self.key.clone(),
            strike: 1,
            failures,
            forgotten: None,
        };
        let mut ban = Ban {
            subject: Subject::new(&self.rule.key, &self.key),
            scope: self.scope.clone(),
            started: now,
            ends: None,
            cause,
        };
        let earlier = match live
            .get(ban.id())
            .filter(|record| record.expires().is_none_or(|expires| now < expires))
        {
            Some(Record::Ban(earlier)) if let Cause::Rule { strike, .. } = earlier.cause => strike,
            _ => 0,
        };
        if let (Cause::Rule { strike, forgotten, .. }, Some(sentence)) =
            (&mut ban.cause, &self.rule.sentence)
        {
            *strike += earlier;
            (ban.ends, *forgotten) = sentence.ends(*strike, now);
        }
        ban
    }
}
