//! From a request to the list of charges that a store applies.

use std::net::IpAddr;
use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::ticket::{Awaited, Reservation, Reservations};
use crate::charge::{Charge, CounterKind, Op};
use crate::context::DecisionContext;
use crate::counter::{Shape, Terms};
use crate::key::Subject;
use crate::policy::failure::Spelling;
use crate::policy::{Mode, OnMissing, Policy, Rule, ScopeKind};
use crate::records::{Ban, Scope};
use crate::request::facts::Facts;
use crate::request::names::is_named;
use crate::request::{
    Listing, MAX_CHARGES, MAX_VALUES, Request, RequestError, counted_address, lossless_text,
};
use crate::units::{MAX_COUNT, MINUTE};

/// How many of them may await its outcome, which takes several charges for each.
pub(crate) const MAX_ATTEMPTS: usize = 1_024;
/// How long a ticket can be settled, beyond the time for which its reservations count.
const TICKET_GRACE: u64 = 10 * MINUTE;
/// How long a request may take and still have its cost settled, under a rule with a longer period.
const LONGEST_REQUEST: u64 = 60 * MINUTE;

/// What the policy asks of the store for one request or report.
#[derive(Debug, Default)]
pub struct Plan<'p> {
    /// To be applied atomically.
    pub charges: SmallVec<[Charge<'p>; 2]>,
    pub(crate) client: Option<IpAddr>,
    /// The keys of a banned request, beyond its address: its charges are cut down.
    pub(crate) carried: Vec<Subject>,
    /// What refuses the request whatever the store says. The charges then only look.
    pub(crate) early_refusal: Option<EarlyRefusal<'p>>,
    /// Only where a rule awaits an outcome, or has `ban` or `throttle`.
    pub(crate) reservations: Option<Box<Reservations>>,
    pub(crate) skipped: Vec<SmolStr>,
    /// Flagging and shadow rules that would have denied the request, or could not read it.
    pub(crate) turned_away: Vec<&'p Rule>,
    /// What is wrong with the request. It is turned away for this, unless a rule refuses it.
    pub(crate) malformed: Option<Box<Malformed<'p>>>,
    /// What a trusted proxy wrote in place of the client's address, if that is no address.
    pub unreadable_address: Option<Box<str>>,
}

#[derive(Debug)]
pub(crate) struct Malformed<'p> {
    pub error: RequestError,
    /// The rule whose key could not be read, if that is what is wrong.
    pub rule: Option<&'p Rule>,
}

#[derive(Debug)]
pub(crate) enum EarlyRefusal<'p> {
    /// By this rule, or else by the deny list.
    Denied(Option<&'p Rule>),
    Banned(Arc<Ban>),
}

impl Policy {
    /// Fills the empty `plan` with what `request` meets.
    #[inline]
    pub fn plan<'p>(
        &'p self,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
        plan: &mut Plan<'p>,
    ) {
        let mut facts = Facts::new(request, &self.clients);
        plan.client = facts.client.map(counted_address);
        plan.unreadable_address = facts.unreadable_address.map(|entry| lossless_text(entry).into());
        match self.clients.listing(facts.client) {
            Listing::Allowed => return,
            Listing::Denied => {
                plan.early_refusal = Some(EarlyRefusal::Denied(None));
                return;
            }
            Listing::Neither => {}
        }
        let (mut ban, mut carried) = (None, Vec::new());
        if let Some(records) = context.records {
            if let Err(error) = records.attrs().attach(&mut facts) {
                plan.note_error(error, None);
            }
            match self.covering_ban(records.bans(), &facts, context, &mut carried) {
                Ok(covering) => ban = covering,
                Err(error) => plan.note_error(error, None),
            }
        }
        self.add_charges(&facts, request, context, plan);
        let Some(ban) = ban else { return };
        let keyed = plan.charges.iter().filter(|charge| {
            charge.kind == CounterKind::Usage && !charge.key.follows_from_address()
        });
        carried.extend(keyed.map(|charge| Subject::new(&charge.rule.key, &charge.key)));
        plan.carried = carried;
        // Only a rule that can outlast the ban may lengthen its wait.
        let left = ban.end().saturating_sub(context.now());
        plan.only_look();
        plan.charges.retain(|charge| {
            charge.kind == CounterKind::Usage && charge.op == Op::Look && charge.terms.life() > left
        });
        plan.early_refusal = Some(EarlyRefusal::Banned(ban.clone()));
    }

    #[inline]
    pub(crate) fn add_charges<'p>(
        &'p self,
        facts: &Facts<'_>,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
        plan: &mut Plan<'p>,
    ) {
        let mut keys = SmallVec::new();
        let only_looks = request.cost == Some(0) && !request.zero_must_fit;
        // An estimate of thousands of tokens is not meant for a rule that counts requests.
        let is_estimate = request.cost.is_some()
            && self.true_cost_rules.iter().any(|index| self.rules[*index].applies(facts));
        let mut room = SmallVec::new();
        let candidates = self
            .index
            .candidates(facts, &mut room)
            .iter()
            .map(|index| &self.rules[usize::from(*index)]);
        for rule in candidates.filter(|rule| rule.applies(facts)) {
            let read =
                rule.key.read(facts, rule.on_missing == OnMissing::Ip, MAX_VALUES, &mut keys);
            if read.is_err() || (keys.is_empty() && rule.on_missing == OnMissing::Deny) {
                if rule.mode != Mode::Refuse {
                    plan.turned_away.push(rule);
                    continue;
                }
                let Err(error) = read else {
                    *plan = Plan {
                        early_refusal: Some(EarlyRefusal::Denied(Some(rule))),
                        client: plan.client,
                        ..Plan::default()
                    };
                    return;
                };
                plan.note_error(error, Some(rule));
                keys = facts.client.map(|client| rule.key.of_address(client)).into_iter().collect();
            }
            if keys.is_empty() && rule.on_missing == OnMissing::Ip {
                plan.skipped.push(rule.name.clone());
            }
            if rule.failures.is_some()
                || rule.ban_policy.is_some()
                || rule.throttle.is_some()
                || rule.true_cost.is_some()
            {
                plan.note_origin(rule, facts, self);
            }
            let op = if rule.mode == Mode::Refuse { Op::Charge } else { Op::Try };
            let given = rule
                .cost_by_attrs(request.attr_costs)
                .or(request.cost.filter(|_| !is_estimate || rule.true_cost.is_some()));
            let (op, cost) = match given {
                _ if only_looks => (op, 0),
                _ if rule.failures.is_some() || rule.counts_slots() => (op, rule.cost),
                Some(0) => (op.unrecorded(), 1),
                given => (op, given.unwrap_or(rule.cost)),
            };
            for key in keys.drain(..) {
                let count = rule.count(&key, facts, context, |_| {});
                // Every cost above the greatest count is equally too costly.
                let charge =
                    rule.charge(CounterKind::Usage, key, op, cost.min(MAX_COUNT + 1), count);
                match rule.awaited() {
                    Some(Awaited::Failure { .. }) if only_looks => {}
                    Some(awaited) if !only_looks => plan.attempt(charge, awaited, facts),
                    _ => plan.charges.push(charge),
                }
            }
            if plan.is_too_large() && !plan.fits_without_shadows(self) {
                *plan = Plan { client: plan.client, ..Plan::default() };
                return plan.note_error(RequestError::TooManyCharges, None);
            }
        }
        if let Some(error) = facts.parsed_body.and_then(|body| body.error.as_ref()) {
            plan.note_error(error.clone(), None);
        }
        if plan.malformed.is_some() {
            plan.charge_as_turned_away();
        }
    }
}

impl<'p> Plan<'p> {
    /// Why the request is turned away if its charges fit.
    #[inline]
    pub fn error(&self) -> Option<&RequestError> {
        self.malformed.as_ref().map(|malformed| &malformed.error)
    }

    /// The ban that covers the request, if one does.
    #[inline]
    pub fn ban(&self) -> Option<&Arc<Ban>> {
        match &self.early_refusal {
            Some(EarlyRefusal::Banned(ban)) => Some(ban),
            _ => None,
        }
    }

    /// Whether the request may be held until it fits, because one of its rules has `max_delay`.
    #[inline]
    pub fn may_hold(&self) -> bool {
        self.malformed.is_none() && self.charges.iter().any(|charge| charge.rule.delay.is_some())
    }

    /// Whether one of its rules may have `ban` or `throttle`.
    #[inline]
    pub fn may_punish(&self) -> bool {
        self.reservations.is_some()
    }

    /// Whether the request, if it is allowed, gets a ticket.
    #[inline]
    pub fn awaits_outcome(&self) -> bool {
        self.reservations.as_ref().is_some_and(|reservations| !reservations.attempts.is_empty())
    }

    /// Has the store keep a hold, so that the ticket can leave this process. `nonce` is random.
    pub fn hold(&mut self, nonce: [u8; 16]) {
        let reserved = self
            .charges
            .iter()
            .filter(|charge| charge.kind == CounterKind::Pending || charge.rule.is_provisional());
        // Callers often report only what needs mending, and each of the rest leaves its hold behind.
        let lasts = |charge: &Charge<'_>| match charge.rule.awaited() {
            Some(Awaited::Cost) => charge.terms.life().min(LONGEST_REQUEST),
            _ => charge.terms.period,
        };
        let life = reserved.map(lasts).max().unwrap_or(0) + TICKET_GRACE;
        let first = self.charges.iter().find(|charge| charge.rule.awaited().is_some());
        if let Some((reservations, first)) = self.reservations.as_mut().zip(first) {
            reservations.nonce = nonce;
            self.charges.push(hold(first.rule, reservations, Op::Try, life));
        }
    }

    /// Makes it a plan that gives the same verdict, but changes nothing.
    pub fn only_look(&mut self) {
        for charge in &mut self.charges {
            charge.op = charge.op.unrecorded();
        }
        self.reserve_nothing();
    }

    /// Makes it a plan for a front end that will never learn the outcome: what would have to be given
    /// back is only looked at, and there is no ticket.
    pub fn reserve_nothing(&mut self) {
        let Some(reservations) = &mut self.reservations else { return };
        reservations.attempts.clear();
        for charge in &mut self.charges {
            if charge.rule.failures.is_some() || charge.rule.counts_slots() {
                charge.op = charge.op.unrecorded();
            }
        }
    }

    /// Keeps the first thing that is found wrong with the request.
    pub(crate) fn note_error(&mut self, error: RequestError, rule: Option<&'p Rule>) {
        self.malformed.get_or_insert_with(|| Box::new(Malformed { error, rule }));
    }

    /// Makes it a plan for a request that will not reach the site. That counts as a request, but
    /// not as a failure, a slot, or a cost that the site's response would have settled.
    pub(crate) fn charge_as_turned_away(&mut self) {
        self.reserve_nothing();
        for charge in self.charges.iter_mut().filter(|charge| charge.rule.true_cost.is_some()) {
            charge.op = charge.op.unrecorded();
        }
    }

    #[inline]
    fn is_too_large(&self) -> bool {
        let attempts =
            self.reservations.as_ref().map_or(0, |reservations| reservations.attempts.len());
        self.charges.len() > MAX_CHARGES || attempts > MAX_ATTEMPTS
    }

    /// Drops the charges of shadow rules, which must never be why a request is turned away.
    /// Returns whether the plan is then small enough.
    #[cold]
    fn fits_without_shadows(&mut self, policy: &Policy) -> bool {
        self.charges.retain(|charge| !charge.rule.is_shadow());
        if let Some(reservations) = &mut self.reservations {
            reservations
                .attempts
                .retain(|attempt| !policy.rule_by_id(attempt.rule).is_some_and(Rule::is_shadow));
        }
        !self.is_too_large()
    }

    fn attempt(&mut self, mut usage: Charge<'p>, awaited: Awaited, facts: &Facts<'_>) {
        let Charge { rule, ref key, cost, ref terms, .. } = usage;
        let reservations = self.reservations.get_or_insert_default();
        let attempt = Reservation {
            rule: rule.id.0,
            key: key.clone(),
            cost,
            count: terms.count,
            awaited,
            spelling: rule.spelling(facts),
            sends_a_form: reservations.bare
                && rule.counts_challenges()
                && rule.is_for_a_form()
                && facts.may_send_a_login_form()
                && facts.has_body(),
        };
        reservations.attempts.push(attempt);
        let pending = (awaited == Awaited::Failure { reserved: true })
            .then(|| usage.sibling(CounterKind::Pending, Op::Try, cost));
        if awaited == (Awaited::Failure { reserved: false }) {
            usage.op = usage.op.unrecorded();
        }
        self.charges.extend([usage].into_iter().chain(pending));
    }

    fn note_origin(&mut self, rule: &Rule, facts: &Facts<'_>, policy: &Policy) {
        let reservations = self.reservations.get_or_insert_default();
        reservations.bare |=
            rule.counts_challenges() && facts.has_no_credentials() && !facts.may_send_a_password();
        reservations.is_head = facts.is_method("HEAD");
        reservations.origin.is_trusted_proxy = policy.clients.is_trusted(facts.client);
        if rule.ban_policy.as_ref().is_some_and(|ban_policy| ban_policy.scope == ScopeKind::Host) {
            reservations.origin.host = Scope::host(facts.host()).into();
        }
    }
}

impl Rule {
    #[inline]
    pub(crate) fn awaited(&self) -> Option<Awaited> {
        match &self.failures {
            Some(failures) => Some(Awaited::Failure { reserved: failures.reserve }),
            None if self.counts_slots() => Some(Awaited::Slot),
            None => self.is_provisional().then_some(Awaited::Cost),
        }
    }

    /// How closely a request that the rule matches is spelt as the rule is written.
    fn spelling(&self, facts: &Facts<'_>) -> Spelling {
        let matcher = self.matcher.as_ref();
        if self.failures.is_some()
            && matcher.is_some_and(|matcher| matcher.is_met_in_another_format(facts))
        {
            return Spelling::OtherFormat;
        }
        let is_loose = (self.can_reset_or_refund()
            && matcher.is_some_and(|matcher| !matcher.is_met_strictly(facts)))
            || (self.resets_on_success() && !self.key.is_sent_in_normal_form(facts));
        if is_loose { Spelling::Loose } else { Spelling::Strict }
    }

    #[inline]
    fn cost_by_attrs(&self, costs: &[(&str, u64)]) -> Option<u64> {
        let is_read = |name| self.attrs().any(|read| is_named(name, read));
        costs.iter().filter(|(name, _)| is_read(name)).map(|(_, cost)| *cost).max()
    }
}

/// A hold is a counter of one, beside those of the ticket's first attempt.
pub(crate) fn hold<'p>(
    rule: &'p Rule,
    reservations: &Reservations,
    op: Op,
    life: u64,
) -> Charge<'p> {
    let terms = Terms { capacity: 1, count: 1, period: life, shape: Shape::Fixed };
    Charge {
        in_memory: false,
        rule,
        kind: CounterKind::Ticket(reservations.digest()),
        key: reservations.attempts[0].key.clone(),
        op,
        cost: 1,
        terms,
    }
}
