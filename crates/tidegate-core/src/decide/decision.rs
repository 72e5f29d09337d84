//! A decision as statistics see it: what each rule did, and to whom.

use super::plan::Plan;
use super::verdict::{Reason, Verdict};
use crate::charge::{Charge, CounterKind, StoreReply};
use crate::key::Subject;
use crate::policy::{Mode, Policy, Rule};
use crate::request::Range;

/// A verdict, and all that it came from.
#[derive(Clone, Copy)]
pub struct Decision<'d, 'p> {
    /// The policy in force.
    pub policy: &'d Policy,
    /// The request's charges.
    pub plan: &'d Plan<'p>,
    /// What the store read.
    pub reply: &'d StoreReply,
    /// The answer.
    pub verdict: &'d Verdict,
}

/// What one rule did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleVerdict {
    /// It counted a request that passed.
    Admitted,
    /// It refused the request, or its ban did.
    Refused,
    /// It is a shadow, and would have refused it.
    ShadowRefused,
    /// It let the request pass, flagged.
    Flagged,
}

impl<'d> Decision<'d, '_> {
    /// Whether no rule refused the request, but it is rejected as malformed.
    #[inline]
    pub fn is_malformed(&self) -> bool {
        self.plan.malformed().is_some() && self.verdict.is_allowed()
    }

    /// Calls `each` with every rule that took part in the verdict. A rule that would have admitted
    /// a refused request took no part.
    #[inline]
    pub fn rule_verdicts(&self, mut each: impl FnMut(&'d Rule, RuleVerdict)) {
        if !self.verdict.is_allowed() {
            let others = self.verdict.standings().iter().skip(1).map(|standing| standing.rule());
            for name in self.verdict.rule().into_iter().chain(others) {
                if let Some(rule) = self.rule_named(name) {
                    each(rule, RuleVerdict::Refused);
                }
            }
            return;
        }
        if let Some(malformed) = self.plan.malformed() {
            if let Some(rule) = malformed.rule {
                each(rule, RuleVerdict::Refused);
            }
            return;
        }

        let usages = self.plan.charges.iter().filter(|charge| charge.kind == CounterKind::Usage);
        let rules = usages.map(|charge| charge.rule).chain(self.plan.would_deny().iter().copied());
        let mut previous = None;
        for rule in rules {
            // A rule's charges lie together.
            if previous.replace(rule.index) == Some(rule.index) {
                continue;
            }
            let verdict = match rule.mode {
                Mode::Flag if self.verdict.flagged().any(|name| name == rule.name) => {
                    RuleVerdict::Flagged
                }
                Mode::Shadow if self.verdict.shadow_refused().any(|name| name == rule.name) => {
                    RuleVerdict::ShadowRefused
                }
                _ => RuleVerdict::Admitted,
            };
            each(rule, verdict);
        }
    }

    /// The rule that the verdict names. It is usually that of the first charge, which saves a look-up.
    #[inline]
    fn rule_named(&self, name: &str) -> Option<&'d Rule> {
        let first = self.plan.charges.first().map(|charge| charge.rule);
        first.filter(|rule| rule.name == name).or_else(|| self.policy.rule(name))
    }

    /// Whom a refusal is on: the ban's subject, the refusing rule's key, or else the client.
    pub fn refused(&self) -> Option<Subject> {
        if let Some(ban) = self.plan.ban() {
            return Some(ban.subject.clone());
        }
        let mut charges = self.plan.charges.iter().zip(&self.reply.readings);
        let refusing = charges.find(|(charge, reading)| {
            !charge.fits(reading) && Some(charge.rule.name()) == self.verdict.rule()
        });
        refusing
            .filter(|_| self.verdict.reason() != Reason::Outage)
            .and_then(|(charge, _)| subject(charge))
            .or_else(|| self.address())
    }

    /// The client's address, and the first of its other keys.
    pub fn senders(&self) -> impl Iterator<Item = Subject> {
        let keyed =
            self.plan.charges.iter().filter(|charge| !charge.key.has_address()).find_map(subject);
        self.address().into_iter().chain(keyed.or_else(|| self.plan.banned_keys().first().cloned()))
    }

    /// Who sent the request: its address, or else the first key that it was counted under.
    pub fn client(&self) -> Option<Subject> {
        self.address().or_else(|| self.plan.charges.iter().find_map(subject))
    }

    fn address(&self) -> Option<Subject> {
        self.plan.client.map(|client| Subject::Range(Range::of_client(client)))
    }
}

/// A site-wide key is nobody.
fn subject(charge: &Charge<'_>) -> Option<Subject> {
    Some(Subject::new(&charge.rule.key, &charge.key)).filter(|subject| !subject.is_everyone())
}
