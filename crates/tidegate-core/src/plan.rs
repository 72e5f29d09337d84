//! From a request to the list of charges that a store applies.

use std::sync::Arc;

use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::algorithm::{Shape, Terms};
use crate::ban::{Ban, ScopeKind};
use crate::charge::{Cell, Charge, Op};
use crate::key::{Key, MAX_VALUES};
use crate::live::Live;
use crate::policy::{OnMissing, Policy, Rule};
use crate::request::facts::Facts;
use crate::request::{Listing, Request, RequestError};
use crate::ticket::{Attempt, Claims, Origin};
use crate::units::{MAX_COUNT, MINUTE};

/// How many counters one request may meet. It bounds the work of an atomic step.
pub(crate) const MAX_CHARGES: usize = 2_048;
/// How long a ticket can be settled, beyond the time for which its reservations count.
const TICKET_GRACE: u64 = 10 * MINUTE;

/// What the policy asks of the store for one request or report.
#[derive(Debug, Default)]
pub struct Plan<'p> {
    /// To be applied atomically.
    pub charges: SmallVec<[Charge<'p>; 2]>,
    /// What refuses the request whatever the store says. The charges then only look.
    pub(crate) bar: Option<Bar<'p>>,
    /// Only where a rule has `failure` or `ban`.
    pub(crate) claims: Option<Box<Claims>>,
    pub(crate) skipped: Vec<SmolStr>,
}

#[derive(Debug)]
pub(crate) enum Bar<'p> {
    /// By this rule, or else by the deny list.
    Denied(Option<&'p Rule>),
    Banned(Arc<Ban>),
}

/// Whether a front end must read a request's body before it asks for a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyNeed {
    /// No key is in it.
    No,
    /// A banned key may be in it: read it if it is a small form or JSON.
    IfSmall,
    /// A rule that matches has its key in it.
    Yes,
}

impl Policy {
    /// Fills the empty `plan` with what `request` meets. `now` is called only if a ban may apply.
    #[inline]
    pub fn plan<'p>(
        &'p self,
        request: &Request<'_>,
        live: Option<&Live>,
        now: impl Fn() -> u64,
        plan: &mut Plan<'p>,
    ) -> Result<(), RequestError> {
        let facts = Facts::new(request, &self.clients);
        match self.clients.listing(facts.client) {
            Listing::Allowed => return Ok(()),
            Listing::Denied => {
                plan.bar = Some(Bar::Denied(None));
                return Ok(());
            }
            Listing::Neither => {}
        }
        let ban = live.map_or(Ok(None), |live| live.bans().covering(&facts, self, &now))?;
        let charged = self.add_charges(&facts, request.cost, plan);
        let Some(ban) = ban else { return charged };

        // Only a rule that can outlast the ban may lengthen its wait.
        let left = ban.end().saturating_sub(now());
        plan.charges.retain(|charge| charge.cell == Cell::Usage && charge.terms.life() > left);
        plan.charges.iter_mut().for_each(|charge| charge.op = Op::Look);
        (plan.bar, plan.claims) = (Some(Bar::Banned(ban)), None);
        Ok(())
    }

    /// Whether the body of `request` must be read.
    pub fn needs_body(&self, request: &Request<'_>, live: Option<&Live>) -> BodyNeed {
        let for_bans = live.is_some_and(|live| live.bans().reads_body());
        if self.body_readers.is_empty() && !for_bans {
            return BodyNeed::No;
        }
        let facts = Facts::new(request, &self.clients);
        match self.clients.listing(facts.client) {
            Listing::Neither
                if self.body_readers.iter().any(|index| self.rules[*index].applies(&facts)) =>
            {
                BodyNeed::Yes
            }
            Listing::Neither if for_bans => BodyNeed::IfSmall,
            _ => BodyNeed::No,
        }
    }

    #[inline]
    pub(crate) fn add_charges<'p>(
        &'p self,
        facts: &Facts<'_>,
        cost: Option<u64>,
        plan: &mut Plan<'p>,
    ) -> Result<(), RequestError> {
        let mut keys = SmallVec::new();
        for rule in self.rules.iter().filter(|rule| rule.applies(facts)) {
            rule.key.read(facts, rule.on_missing == OnMissing::Ip, MAX_VALUES, &mut keys)?;
            match rule.on_missing {
                _ if !keys.is_empty() => {}
                OnMissing::Deny => {
                    *plan = Plan { bar: Some(Bar::Denied(Some(rule))), ..Plan::default() };
                    return Ok(());
                }
                OnMissing::Ip => plan.skipped.push(rule.name.clone()),
                OnMissing::Skip => {}
            }
            if rule.failures.is_some() || rule.sentence.is_some() {
                plan.note_origin(rule, facts, self);
            }
            for key in keys.drain(..) {
                match &rule.failures {
                    // Every cost above the greatest count is equally too costly.
                    None => plan.charges.push(rule.charge(
                        Cell::Usage,
                        key,
                        Op::Charge,
                        cost.unwrap_or(rule.cost).min(MAX_COUNT + 1),
                    )),
                    Some(_) if cost == Some(0) => {}
                    Some(failures) => plan.attempt(rule, key, failures.reserve),
                }
            }
            if plan.charges.len() > MAX_CHARGES {
                return Err(RequestError::TooManyCharges);
            }
        }
        Ok(())
    }
}

impl<'p> Plan<'p> {
    /// The ban that covers the request, if one does.
    #[inline]
    pub fn ban(&self) -> Option<&Arc<Ban>> {
        match &self.bar {
            Some(Bar::Banned(ban)) => Some(ban),
            _ => None,
        }
    }

    /// Whether the request, if it is allowed, gets a ticket.
    #[inline]
    pub fn awaits_outcome(&self) -> bool {
        self.claims.as_ref().is_some_and(|claims| !claims.attempts.is_empty())
    }

    /// Has the store keep a hold, so that the ticket can leave this process. `nonce` is random.
    pub fn hold(&mut self, nonce: [u8; 16]) {
        let reserved = self.charges.iter().filter(|charge| charge.cell == Cell::Pending);
        let life = reserved.map(|charge| charge.terms.period).max().unwrap_or(0) + TICKET_GRACE;
        let first = self.charges.iter().find(|charge| charge.rule.failures.is_some());
        if let Some((claims, first)) = self.claims.as_mut().zip(first) {
            claims.nonce = nonce;
            self.charges.push(hold(first.rule, claims, Op::Try, life));
        }
    }

    fn attempt(&mut self, rule: &'p Rule, key: Key, reserved: bool) {
        let cost = rule.cost;
        self.charges.push(rule.charge(
            Cell::Usage,
            key.clone(),
            if reserved { Op::Charge } else { Op::Look },
            cost,
        ));
        if reserved {
            self.charges.push(rule.charge(Cell::Pending, key.clone(), Op::Try, cost));
        }
        self.claims.get_or_insert_default().attempts.push(Attempt {
            rule: rule.id.0,
            key,
            cost,
            reserved,
        });
    }

    fn note_origin(&mut self, rule: &Rule, facts: &Facts<'_>, policy: &Policy) {
        let claims = self.claims.get_or_insert_with(|| {
            let origin = Origin {
                host: String::new(),
                is_trusted_proxy: policy.clients.is_trusted(facts.client),
            };
            Box::new(Claims { bare: facts.is_bare(), origin, ..Claims::default() })
        });
        if rule.sentence.as_ref().is_some_and(|sentence| sentence.scope == ScopeKind::Host) {
            claims.origin.host = facts.host().unwrap_or_default().into();
        }
    }
}

/// A hold is a counter of one, beside those of the ticket's first attempt.
pub(crate) fn hold<'p>(rule: &'p Rule, claims: &Claims, op: Op, life: u64) -> Charge<'p> {
    let terms = Terms { capacity: 1, count: 1, period: life, shape: Shape::Fixed };
    Charge {
        rule,
        cell: Cell::Hold(claims.digest()),
        key: claims.attempts[0].key.clone(),
        op,
        cost: 1,
        terms,
    }
}
