//! Filling a plan: matching the rules, reading their keys, and working out their counts and costs.

use std::sync::Arc;

use smallvec::SmallVec;

use super::plan::{EarlyRefusal, Plan};
use super::reserving::awaited_by;
use super::ticket::{Awaited, MAX_RESERVATIONS};
use crate::charge::{Charge, CounterKind, Op};
use crate::context::DecisionContext;
use crate::key::{Key, Subject};
use crate::policy::{Mode, OnMissing, Policy, Rule, ScopeKind};
use crate::records::{Ban, Records, Scope};
use crate::request::facts::Facts;
use crate::request::names::is_named;
use crate::request::{
    Listing, MAX_CHARGES, MAX_VALUES, Request, RequestError, counted_address, lossless_text,
};
use crate::units::MAX_COUNT;

impl<'p> Plan<'p> {
    /// Fills an empty plan with what `policy` has for `request`. A plan is large, so it is filled
    /// in place and not returned.
    #[inline(always)]
    pub fn fill(
        &mut self,
        policy: &'p Policy,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
    ) {
        let mut facts = Facts::new(request, &policy.clients);
        self.fill_with(policy, &mut facts, None, context, |plan, facts| {
            plan.add_charges(policy, facts, request, context)
        });
    }

    /// Looks the client up in the lists and the records, and calls `add_charges` unless a list decides alone.
    /// `given_key` is the key that the caller of a named rule has given.
    #[inline(always)]
    pub(super) fn fill_with<'r>(
        &mut self,
        policy: &'p Policy,
        facts: &mut Facts<'r>,
        given_key: Option<&Key>,
        context: &DecisionContext<'r>,
        add_charges: impl FnOnce(&mut Self, &Facts<'r>),
    ) {
        self.client = facts.client.map(counted_address);
        if let Some(entry) = facts.unreadable_address {
            self.rare().unreadable_address = Some(lossless_text(entry).into());
        }
        match policy.clients.listing(facts.client) {
            Listing::Allowed => return,
            Listing::Denied => {
                self.rare().early_refusal = Some(EarlyRefusal::Denied(None));
                return;
            }
            Listing::Neither => {}
        }

        let ban = context
            .records
            .and_then(|records| self.apply_records(policy, records, facts, given_key, context));
        add_charges(self, facts);
        if let Some((ban, banned_keys)) = ban {
            self.refuse_as_banned(ban, banned_keys, context.now());
        }
    }

    /// Attaches the request's attrs. Returns the ban that covers it, if any, with the keys that are banned.
    #[inline(never)]
    fn apply_records<'r>(
        &mut self,
        policy: &Policy,
        records: &'r Records,
        facts: &mut Facts<'r>,
        given_key: Option<&Key>,
        context: &DecisionContext<'_>,
    ) -> Option<(&'r Arc<Ban>, Vec<Subject>)> {
        if let Err(error) = records.attrs().attach(facts) {
            self.note_error(error, None);
        }
        let mut banned_keys = Vec::new();
        match policy.covering_ban(records.bans(), facts, given_key, context, &mut banned_keys) {
            Ok(ban) => Some((ban?, banned_keys)),
            Err(error) => {
                self.note_error(error, None);
                None
            }
        }
    }

    /// The plan that `request` would have if no ban covered it.
    pub(crate) fn regardless_of_bans(
        policy: &'p Policy,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
    ) -> Result<Self, RequestError> {
        let mut facts = Facts::new(request, &policy.clients);
        if let Some(records) = context.records {
            records.attrs().attach(&mut facts)?;
        }
        let mut plan = Self::default();
        if policy.clients.listing(facts.client) == Listing::Neither {
            plan.add_charges(policy, &facts, request, context);
        }
        plan.error().cloned().map_or(Ok(plan), Err)
    }

    #[inline(always)]
    fn add_charges(
        &mut self,
        policy: &'p Policy,
        facts: &Facts<'_>,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
    ) {
        // An estimate of thousands of tokens is not meant for a rule that counts requests.
        let cost_is_estimate = request.cost.is_some()
            && policy.true_cost_rules.iter().any(|index| policy.rules[*index].applies(facts));
        let mut buffer = SmallVec::new();

        for index in policy.index.candidates(facts, &mut buffer) {
            let rule = &policy.rules[usize::from(*index)];
            if !rule.applies(facts) {
                continue;
            }
            if rule.denies {
                self.deny(rule);
                if rule.is_shadow() {
                    continue;
                }
                return;
            }
            let (op, cost) = operation(rule, request, cost_is_estimate);
            // The charge is written where it will stay, since moving it would cost as much as making it.
            let usage =
                Charge::new(rule, CounterKind::Usage, Key::default(), op, cost, rule.limit.count);
            let usage = self.charges.push_mut(usage);
            if rule.key.read_simple(facts, &mut usage.key) {
                let count = rule.count(&usage.key, facts, context, |_| {});
                if count != rule.limit.count {
                    usage.terms = rule.terms_for(count);
                }
                self.complete_usage(policy, facts, request);
            } else {
                self.charges.pop();
                let Some(keys) = self.read_keys(rule, facts) else { return };
                for key in keys {
                    let count = rule.count(&key, facts, context, |_| {});
                    self.charges.push(Charge::new(rule, CounterKind::Usage, key, op, cost, count));
                    self.complete_usage(policy, facts, request);
                }
            }
            if self.is_too_large() && !self.fits_without_shadows(policy) {
                self.discard_charges();
                self.note_error(RequestError::TooManyCharges, None);
                return;
            }
        }
        if let Some(error) = facts.parsed_body.and_then(|body| body.error.as_ref()) {
            self.note_error(error.clone(), None);
        }
        if self.malformed().is_some() {
            self.charge_as_rejected();
        }
    }

    /// Returns the request's keys under `rule`, and notes what is missing or cannot be read. It
    /// returns `None` if the rule denies the request for that.
    #[inline(never)]
    fn read_keys(&mut self, rule: &'p Rule, facts: &Facts<'_>) -> Option<SmallVec<Key, 1>> {
        let mut keys = SmallVec::new();
        let read = rule.key.read(facts, rule.on_missing == OnMissing::Ip, MAX_VALUES, &mut keys);
        if read.is_err() || (keys.is_empty() && rule.on_missing == OnMissing::Deny) {
            if rule.mode != Mode::Refuse {
                self.rare().would_deny.push(rule);
                return Some(SmallVec::new());
            }
            let Err(error) = read else {
                self.deny(rule);
                return None;
            };
            self.note_error(error, Some(rule));
            keys = facts.client.map(|client| rule.key.of_address(client)).into_iter().collect();
        }
        if keys.is_empty() && rule.on_missing == OnMissing::Ip {
            self.rare().skipped.push(rule.name.clone());
        }
        Some(keys)
    }

    /// Adds what the rule of the last charge, which is a usage, needs in order to settle it or to start a ban.
    #[inline(always)]
    pub(super) fn complete_usage(
        &mut self,
        policy: &Policy,
        facts: &Facts<'_>,
        request: &Request<'_>,
    ) {
        let Some(rule) = self.charges.last().map(|usage| usage.rule) else { return };
        let awaited = awaited_by(rule);
        if awaited.is_some() || rule.ban_policy.is_some() || rule.throttle.is_some() {
            self.note_origin(rule, facts, policy);
        }
        match awaited {
            // A look must not tell how many tries are left.
            Some(Awaited::Failure { .. }) if only_looks(request) => drop(self.charges.pop()),
            Some(awaited) if !only_looks(request) => self.reserve_last(awaited, facts),
            _ => {}
        }
    }

    /// Turns the plan into one for a request that `rule` denies, by its `action` or for a missing key.
    /// A rule that does not refuse is only noted.
    #[cold]
    pub(super) fn deny(&mut self, rule: &'p Rule) {
        if rule.mode != Mode::Refuse {
            return self.rare().would_deny.push(rule);
        }
        self.discard_charges();
        self.rare().early_refusal = Some(EarlyRefusal::Denied(Some(rule)));
    }

    /// Turns the plan into one for a request that `ban` covers. It keeps only looks at the rules
    /// that can outlast the ban, since only those can lengthen the wait.
    #[cold]
    fn refuse_as_banned(&mut self, ban: &Arc<Ban>, mut banned_keys: Vec<Subject>, now: u64) {
        // The request would not pass at the end of the ban either.
        if matches!(self.early_refusal(), Some(EarlyRefusal::Denied(Some(rule))) if rule.denies) {
            return;
        }
        let keyed = self.charges.iter().filter(|charge| {
            charge.kind == CounterKind::Usage && !charge.key.follows_from_address()
        });
        banned_keys.extend(keyed.map(|charge| Subject::new(&charge.rule.key, &charge.key)));

        let time_left = ban.end().saturating_sub(now);
        self.only_look();
        self.charges.retain(|charge| {
            charge.kind == CounterKind::Usage
                && charge.op == Op::Look
                && charge.terms.life() > time_left
        });
        let rare = self.rare();
        rare.banned_keys = banned_keys;
        rare.early_refusal = Some(EarlyRefusal::Banned(ban.clone()));
    }

    /// Keeps what a ban that `rule` starts would need to know of the request.
    #[inline]
    fn note_origin(&mut self, rule: &Rule, facts: &Facts<'_>, policy: &Policy) {
        let origin = self.origin.get_or_insert_default();
        origin.is_trusted_proxy = policy.clients.is_trusted(facts.client);
        if rule.ban_policy.as_ref().is_some_and(|ban| ban.scope == ScopeKind::Host) {
            origin.host = Scope::host(facts.host()).into();
        }
    }

    /// Empties the plan of all but the client's address.
    #[cold]
    fn discard_charges(&mut self) {
        *self = Self { client: self.client, ..Self::default() };
    }

    #[inline]
    fn is_too_large(&self) -> bool {
        self.charges.len() > MAX_CHARGES
            || self.reservations.as_ref().is_some_and(|all| all.items.len() > MAX_RESERVATIONS)
    }

    /// Drops the charges of shadow rules, which must never be why a request is rejected.
    /// Returns whether the plan is then small enough.
    #[cold]
    fn fits_without_shadows(&mut self, policy: &Policy) -> bool {
        self.charges.retain(|charge| !charge.rule.is_shadow());
        if let Some(reservations) = &mut self.reservations {
            reservations
                .items
                .retain(|item| !policy.rule_by_id(item.rule).is_some_and(Rule::is_shadow));
        }
        !self.is_too_large()
    }
}

/// Whether `request` asks only how it stands, with a cost of 0.
#[inline]
fn only_looks(request: &Request<'_>) -> bool {
    request.cost == Some(0) && !request.zero_must_fit
}

/// What `rule` does to its counter for `request`, and at what cost.
#[inline(always)]
pub(super) fn operation(rule: &Rule, request: &Request<'_>, cost_is_estimate: bool) -> (Op, u64) {
    let op = if rule.mode == Mode::Refuse { Op::Charge } else { Op::Try };
    if only_looks(request) {
        return (op, 0);
    }
    if rule.failures.is_some() || rule.counts_slots() {
        return (op, rule.cost);
    }
    let by_attrs =
        if request.attr_costs.is_empty() { None } else { cost_by_attrs(rule, request.attr_costs) };
    let given = by_attrs.or(request.cost.filter(|_| !cost_is_estimate || rule.true_cost.is_some()));
    match given {
        Some(0) => (op.unrecorded(), 1),
        // Every cost above the greatest count is equally too costly.
        given => (op, given.unwrap_or(rule.cost).min(MAX_COUNT + 1)),
    }
}

/// The greatest of the `costs` that are for an attr which `rule` reads.
fn cost_by_attrs(rule: &Rule, costs: &[(&str, u64)]) -> Option<u64> {
    let is_read = |name| rule.attrs().any(|read| is_named(name, read));
    costs.iter().filter(|(name, _)| is_read(name)).map(|(_, cost)| *cost).max()
}
