//! Deciding under one rule, for a caller that gives the key.

use smallvec::SmallVec;

use super::plan::Plan;
use super::planning::operation;
use super::reserving::awaited_by;
use super::standing::standing_of;
use super::verdict::{Reason, Verdict};
use crate::charge::{Charge, CounterKind, Op};
use crate::context::DecisionContext;
use crate::counter::Reading;
use crate::key::Key;
use crate::policy::{Mode, OnMissing, Policy, Rule};
use crate::request::facts::{Facts, NamedRule};
use crate::request::{Listing, Request, Source};
use crate::units::MAX_COUNT;

impl<'p> Plan<'p> {
    /// Fills an empty plan with a charge under `rule` alone, whatever its `match`. `values` has one
    /// value for each part of the rule's key. Lists, bans, attrs and overrides apply as they do
    /// to a request that carries nothing but that key.
    pub fn fill_for_key(
        &mut self,
        policy: &'p Policy,
        rule: &'p Rule,
        values: &[&str],
        cost: Option<u64>,
        context: &DecisionContext<'_>,
    ) {
        let sourced: SmallVec<_, 2> = rule.key.sources().zip(values.iter().copied()).collect();
        let mut request =
            Request { peer: rule.key.given_address(values), cost, ..Request::default() };
        for (source, value) in &sourced {
            match source {
                Source::Attr(name) => request.attrs.push((name, value)),
                Source::Host => request.host = Some(value),
                _ => {}
            }
        }
        let named = NamedRule { index: rule.index, values: &sourced };
        let mut facts = Facts::new(&request, &policy.clients);
        facts.named = Some(&named);

        self.fill_with(policy, facts, context, |plan, facts| {
            if rule.exceptions.iter().any(|exception| exception.predict(facts) == Some(true)) {
                return;
            }
            let mut key = Key::default();
            let is_whole = rule.key.write_given(values, facts.client, &mut key);
            match rule.on_missing {
                OnMissing::Skip if !is_whole => {}
                OnMissing::Deny if !is_whole && rule.mode == Mode::Refuse => plan.deny(rule),
                OnMissing::Deny if !is_whole => plan.rare().would_deny.push(rule),
                _ => {
                    let (op, cost) = operation(rule, &request, false);
                    let count = rule.count(&key, facts, context, |_| {});
                    plan.add_usage(
                        Charge::new(rule, CounterKind::Usage, key, op, cost, count),
                        policy,
                        facts,
                        &request,
                    );
                }
            }
        });
    }
}

/// Returns the one charge that [`Plan::fill_for_key`] would make while there are no records, if
/// admitting it takes nothing more. If it fits, [`admitted_verdict`] is the verdict.
#[inline]
pub fn lone_charge<'p>(
    policy: &Policy,
    rule: &'p Rule,
    values: &[&str],
    cost: Option<u64>,
) -> Option<Charge<'p>> {
    let cost = cost.unwrap_or(rule.cost);
    let address = rule.key.given_address(values);
    let is_simple = rule.mode == Mode::Refuse
        && rule.whens.is_empty()
        && rule.exceptions.is_empty()
        && awaited_by(rule).is_none()
        && (1..=MAX_COUNT).contains(&cost)
        && policy.clients.listing(address) == Listing::Neither;
    if !is_simple {
        return None;
    }
    let mut charge =
        Charge::new(rule, CounterKind::Usage, Key::default(), Op::Charge, cost, rule.limit.count);
    rule.key.write_given(values, address, &mut charge.key).then_some(charge)
}

/// The verdict after a [`lone_charge`] that has fitted.
#[inline]
pub fn admitted_verdict(charge: &Charge<'_>, reading: &Reading, now: u64) -> Verdict {
    Verdict::new(Reason::Ok, SmallVec::inline([standing_of(charge, reading, now)]), now)
}
