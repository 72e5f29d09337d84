//! Deciding under one rule, for a caller that gives the key.

use std::cell::LazyCell;

use http::header::COOKIE;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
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
use crate::policy::{OnMissing, Policy, Rule};
use crate::request::facts::{Facts, NamedRule};
use crate::request::path::Target;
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
            // Conditions hold only if the key and its attrs are all that they read.
            let is_met = |matcher: &Matcher| {
                matcher.reads_only(&named) && {
                    let (target, headers) = &*head;
                    let request = request.clone().path(target).headers(headers);
                    let mut with_key = Facts::new(&request, &policy.clients);
                    with_key.client = facts.client;
                    with_key.attached.clone_from(&facts.attached);
                    matcher.is_met(&with_key)
                }
            };
            // The caller cannot give an attr that is not in the key, so the lack of one exempts nobody.
            let exempts = |matcher: &Matcher| {
                matcher
                    .absent_attrs()
                    .all(|name| request.attrs.iter().any(|(given, _)| *given == name))
                    && is_met(matcher)
            };
            if rule.exceptions.iter().any(exempts) {
                return;
            }
            match rule.on_missing {
                _ if rule.denies => plan.deny(rule),
                OnMissing::Skip if !is_whole => {}
                OnMissing::Deny if !is_whole => plan.deny(rule),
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

/// Returns the target and the headers of a request that has the key of a `named` rule.
fn head_with_key(named: &NamedRule<'_>) -> (String, HeaderMap) {
    let mut headers = HeaderMap::new();
    let mut query = form_urlencoded::Serializer::new(String::new());
    let mut path = "/";
    for (source, value) in named.values {
        match source {
            Source::Path => path = Target::parse(value).path,
            Source::Header(name) => {
                // No header can have a control character, but a value with one must still be present.
                let is_invalid = |letter: char| letter.is_ascii_control() && letter != '\t';
                let value = value.trim_ascii().replace(is_invalid, "\u{fffd}");
                if let (Ok(name), Ok(value)) =
                    (HeaderName::try_from(name), HeaderValue::from_bytes(value.as_bytes()))
                {
                    headers.append(name, value);
                }
            }
            Source::Cookie(name) => {
                let cookie = format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
                headers.extend(HeaderValue::try_from(cookie).map(|cookie| (COOKIE, cookie)));
            }
            _ if let Some([name]) = source.field_path() => {
                query.append_pair(name, value);
            }
            _ => {}
        }
    }
    (format!("{path}?{}", query.finish()), headers)
}

/// Decides a key with no plan, if that takes nothing but one charge that fits. `hash` gives the
/// store's digest of the key. `apply` applies the charge, and returns its reading and the time.
///
/// While there are no records, the verdict is the one that [`Plan::fill_for_key`] leads to. If it is
/// `None`, nothing was charged.
#[inline(always)]
pub fn admit_with_one_charge<Digest>(
    policy: &Policy,
    rule: &Rule,
    values: &[&str],
    cost: Option<u64>,
    hash: impl FnOnce(&Key) -> Digest,
    apply: impl FnOnce(Digest, &Charge<'_>) -> (Reading, u64),
) -> Option<Verdict> {
    let cost = cost.unwrap_or(rule.cost);
    if !rule.only_counts || !(1..=MAX_COUNT).contains(&cost) {
        return None;
    }
    let mut key = Key::default();
    if !rule.key.write_simple(values, &mut key) {
        key = unlisted_key(policy, rule, values)?;
    }
    // The key is hashed before it goes into the charge. Only inlined code then reads the charge, so the
    // compiler knows its operation and leaves out the code for all others.
    let digest = hash(&key);
    let charge = Charge::new(rule, CounterKind::Usage, key, Op::Charge, cost, rule.limit.count);
    let (reading, now) = apply(digest, &charge);
    if charge.fits(&reading) { Some(admitted_verdict(&charge, &reading, now)) } else { None }
}

/// Returns the key with these `values`, unless a part is missing or its address is on a list.
fn unlisted_key(policy: &Policy, rule: &Rule, values: &[&str]) -> Option<Key> {
    let address = rule.key.given_address(values);
    let (key, is_whole) = rule.key.of_given(values, address);
    (is_whole && policy.clients.listing(address) == Listing::Neither).then_some(key)
}
