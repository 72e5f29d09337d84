//! Deciding under one rule, for a caller that gives the key.

use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use super::judging::admitted_verdict;
use super::plan::Plan;
use super::planning::operation;
use super::reserving::awaited_by;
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

        self.fill_with(policy, &mut facts, context, |plan, facts| {
            let is_met = |matcher: &Matcher| is_met_by_key(matcher, policy, &named, facts);
            if rule.exceptions.iter().any(is_met) {
                return;
            }
            let (key, is_whole) = rule.key.of_given(values, facts.client);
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

                    plan.charges.push(Charge::new(rule, CounterKind::Usage, key, op, cost, count));
                    plan.complete_usage(policy, facts, &request);
                }
            }
        });
    }
}

/// Returns whether a request that has the key of a `named` rule meets the conditions, whatever else
/// it has. `facts` gives its address and its attrs.
fn is_met_by_key(
    matcher: &Matcher,
    policy: &Policy,
    named: &NamedRule<'_>,
    facts: &Facts<'_>,
) -> bool {
    if !matcher.reads_only(named) {
        return false;
    }
    let mut request = Request::default();
    let mut headers = HeaderMap::new();
    let mut query = form_urlencoded::Serializer::new(String::new());
    let mut path = "/";
    for (source, value) in named.values {
        match source {
            Source::Attr(name) => request.attrs.push((name, value)),
            Source::Host => request.host = Some(value),
            Source::Path => path = value.split_once('?').map_or(value, |(path, _)| path),
            Source::Header(name) => {
                // No request has a header that cannot be written.
                let (Ok(name), Ok(value)) = (HeaderName::try_from(name), value.parse()) else {
                    return false;
                };
                headers.append(name, value);
            }
            _ if let Some([name]) = source.field_path() => {
                query.append_pair(name, value);
            }
            _ => {}
        }
    }
    let target = format!("{path}?{}", query.finish());
    let request = request.path(&target).headers(&headers);
    let mut with_key = Facts::new(&request, &policy.clients);
    with_key.client = facts.client;
    with_key.attached.clone_from(&facts.attached);
    matcher.is_met(&with_key)
}

/// Decides a key with no plan, if that takes nothing but one charge that fits. `apply` applies the
/// charge, and returns its reading and the time.
///
/// While there are no records, the verdict is the one that [`Plan::fill_for_key`] leads to. If it is
/// `None`, nothing was charged.
#[inline(always)]
pub fn admit_with_one_charge(
    policy: &Policy,
    rule: &Rule,
    values: &[&str],
    cost: Option<u64>,
    apply: impl FnOnce(&Charge<'_>) -> (Reading, u64),
) -> Option<Verdict> {
    let cost = cost.unwrap_or(rule.cost);
    let is_simple = rule.mode == Mode::Refuse
        && rule.whens.is_empty()
        && rule.exceptions.is_empty()
        && awaited_by(rule).is_none()
        && (1..=MAX_COUNT).contains(&cost);
    if !is_simple {
        return None;
    }
    let mut charge =
        Charge::new(rule, CounterKind::Usage, Key::default(), Op::Charge, cost, rule.limit.count);
    if !rule.key.write_simple(values, &mut charge.key) {
        charge.key = unlisted_key(policy, rule, values)?;
    }
    let (reading, now) = apply(&charge);
    if charge.fits(&reading) { Some(admitted_verdict(&charge, &reading, now)) } else { None }
}

/// Returns the key with these `values`, unless a part is missing or its address is on a list.
fn unlisted_key(policy: &Policy, rule: &Rule, values: &[&str]) -> Option<Key> {
    let address = rule.key.given_address(values);
    let (key, is_whole) = rule.key.of_given(values, address);
    (is_whole && policy.clients.listing(address) == Listing::Neither).then_some(key)
}
