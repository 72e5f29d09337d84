//! Deciding under one rule, for a caller that gives the key.

use std::cell::LazyCell;

use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use super::judging::admitted_verdict;
use super::plan::Plan;
use super::planning::operation;
use super::verdict::Verdict;
use crate::charge::{Charge, CounterKind, Op};
use crate::context::DecisionContext;
use crate::counter::Reading;
use crate::key::Key;
use crate::policy::matcher::Matcher;
use crate::policy::when::When;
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
        let (key, is_whole) = rule.key.of_given(values, facts.client);
        let head = LazyCell::new(|| head_with_key(&named));

        self.fill_with(policy, &mut facts, Some(&key), context, |plan, facts| {
            // Conditions hold only if every request with this key would meet them.
            let is_met = |matcher: &Matcher| {
                matcher.reads_only(&named)
                    && head.as_ref().is_some_and(|(target, headers)| {
                        let request = request.clone().path(target).headers(headers);
                        let mut with_key = Facts::new(&request, &policy.clients);
                        with_key.client = facts.client;
                        with_key.attached.clone_from(&facts.attached);
                        matcher.is_met(&with_key)
                    })
            };
            if rule.exceptions.iter().any(is_met) {
                return;
            }
            match rule.on_missing {
                OnMissing::Skip if !is_whole => {}
                OnMissing::Deny if !is_whole && rule.mode == Mode::Refuse => plan.deny(rule),
                OnMissing::Deny if !is_whole => plan.rare().would_deny.push(rule),
                _ => {
                    let (op, cost) = operation(rule, &request, false);
                    let is_when_met = |when: &When| {
                        when.matcher.as_ref().is_none_or(is_met) && when.is_met_now(context)
                    };
                    let count = rule.count_where(&key, is_when_met, context, |_| {});
                    plan.charges.push(Charge::new(
                        rule,
                        CounterKind::Usage,
                        key.clone(),
                        op,
                        cost,
                        count,
                    ));
                    plan.complete_usage(policy, facts, &request);
                }
            }
        });
    }
}

/// Returns the target and the headers of a request that has the key of a `named` rule. It returns
/// `None` if no request can have the key, because a value is not valid in a header.
fn head_with_key(named: &NamedRule<'_>) -> Option<(String, HeaderMap)> {
    let mut headers = HeaderMap::new();
    let mut query = form_urlencoded::Serializer::new(String::new());
    let mut path = "/";
    for (source, value) in named.values {
        match source {
            Source::Path => path = value.split_once('?').map_or(value, |(path, _)| path),
            Source::Header(name) => {
                headers.append(HeaderName::try_from(name).ok()?, value.parse().ok()?);
            }
            _ if let Some([name]) = source.field_path() => {
                query.append_pair(name, value);
            }
            _ => {}
        }
    }
    Some((format!("{path}?{}", query.finish()), headers))
}

/// Decides a key with no plan, if that takes nothing but one charge that fits. `locate` finds where
/// the key's counters are. `apply` applies the charge there, and returns its reading and the time.
///
/// While there are no records, the verdict is the one that [`Plan::fill_for_key`] leads to. If it is
/// `None`, nothing was charged.
#[inline(always)]
pub fn admit_with_one_charge<Place>(
    policy: &Policy,
    rule: &Rule,
    values: &[&str],
    cost: Option<u64>,
    locate: impl FnOnce(&Key) -> Place,
    apply: impl FnOnce(Place, &Charge<'_>) -> (Reading, u64),
) -> Option<Verdict> {
    let cost = cost.unwrap_or(rule.cost);
    if !rule.is_plain || !(1..=MAX_COUNT).contains(&cost) {
        return None;
    }
    let mut key = Key::default();
    if !rule.key.write_simple(values, &mut key) {
        key = unlisted_key(policy, rule, values)?;
    }
    // The charge is made only after the key is hashed. No function that is not inlined has then seen
    // it, so the compiler knows its kind and its operation, and leaves out the code for all others.
    let place = locate(&key);
    let charge = Charge::new(rule, CounterKind::Usage, key, Op::Charge, cost, rule.limit.count);
    let (reading, now) = apply(place, &charge);
    if charge.fits(&reading) { Some(admitted_verdict(&charge, &reading, now)) } else { None }
}

/// Returns the key with these `values`, unless a part is missing or its address is on a list.
fn unlisted_key(policy: &Policy, rule: &Rule, values: &[&str]) -> Option<Key> {
    let address = rule.key.given_address(values);
    let (key, is_whole) = rule.key.of_given(values, address);
    (is_whole && policy.clients.listing(address) == Listing::Neither).then_some(key)
}
