//! From a request to the list of charges that a store applies.

use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::algorithm::{Reading, Terms};
use crate::key::Key;
use crate::policy::{OnMissing, Policy, Rule};
use crate::request::facts::Facts;
use crate::request::{Request, RequestError};
use crate::units::MAX_COUNT;

/// How many counters one request may meet. It bounds the work of an atomic step.
pub(crate) const MAX_CHARGES: usize = 2_048;

/// What the policy asks of the store for one request.
#[derive(Debug, Default)]
pub struct Plan<'p> {
    /// To be applied all or not at all. No two are to the same counter.
    pub charges: SmallVec<[Charge<'p>; 2]>,
    /// The rule that denies the request outright. There are then no charges.
    pub(crate) denied_by: Option<&'p Rule>,
    pub(crate) skipped: Vec<SmolStr>,
}

/// A cost to one counter.
#[derive(Debug)]
pub struct Charge<'p> {
    /// With the key, it names the counter.
    pub rule: &'p Rule,
    /// Whose counter it is.
    pub key: Key,
    /// The cost, which may be 0.
    pub cost: u64,
    /// The limit in force.
    pub terms: Terms,
}

/// What a store returns. It has charged the plan if, and only if, every charge fitted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The store's time.
    pub now: u64,
    /// One for each charge, in order.
    pub readings: SmallVec<[Reading; 2]>,
}

impl Outcome {
    /// Whether every one of its `charges` fitted.
    #[inline]
    pub fn admits(&self, charges: &[Charge<'_>]) -> bool {
        charges.iter().zip(&self.readings).all(|(charge, reading)| charge.fits(reading))
    }
}

impl Charge<'_> {
    /// Whether the cost fits beside what was in use.
    #[inline]
    pub fn fits(&self, reading: &Reading) -> bool {
        self.terms.fits(reading.used, self.cost)
    }
}

impl Policy {
    /// The charges that `request` meets.
    #[inline]
    pub fn plan(&self, request: &Request<'_>) -> Result<Plan<'_>, RequestError> {
        let facts = Facts::new(request, &self.clients);
        let mut plan = Plan::default();
        for rule in self.rules.iter().filter(|rule| rule.applies(&facts)) {
            let keys = rule.key.keys(&facts, rule.on_missing == OnMissing::Ip)?;
            match rule.on_missing {
                _ if !keys.is_empty() => {}
                OnMissing::Deny => return Ok(Plan { denied_by: Some(rule), ..Plan::default() }),
                OnMissing::Ip => plan.skipped.push(rule.name.clone()),
                OnMissing::Skip => {}
            }
            // Every cost above the greatest count is equally too costly.
            let cost = request.cost.unwrap_or(rule.cost).min(MAX_COUNT + 1);
            for key in keys {
                plan.charges.push(Charge { rule, key, cost, terms: rule.terms.clone() });
            }
            if plan.charges.len() > MAX_CHARGES {
                return Err(RequestError::TooManyCharges);
            }
        }
        Ok(plan)
    }

    /// Whether a rule that matches `request` has its key in the body. If not, the body need not
    /// be read.
    pub fn needs_body(&self, request: &Request<'_>) -> bool {
        let mut readers = self.body_readers.iter().map(|index| &self.rules[*index]).peekable();
        readers.peek().is_some() && {
            let facts = Facts::new(request, &self.clients);
            readers.any(|rule| rule.applies(&facts))
        }
    }
}
