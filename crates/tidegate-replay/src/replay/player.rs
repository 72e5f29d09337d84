//! One policy, deciding the entries of a log.

use std::sync::Arc;

use parking_lot::Mutex;
use tidegate::{
    Action, AuditEntry, BanEntry, OpenError, Past, Policy, Rehearsal, Request, RequestError,
    Verdict,
};
use tidegate_core::policy::Need;
use tidegate_core::request::Range;
use tidegate_core::{Decision, Fate, Subject};

use crate::logs::Entry;

const MOST_BANS_LISTED: usize = 100;

/// A policy, and the name by which reports refer to it.
#[derive(Clone)]
pub struct NamedPolicy {
    /// The name in reports, such as that of the policy's file.
    pub name: String,
    /// The policy. A replay uses neither its store nor its listeners.
    pub policy: Policy,
}

/// Decides log entries under one policy, and counts what each rule did.
pub(super) struct Player {
    pub name: String,
    pub policy: Policy,
    /// It starts at the first request, when it is known what the log can tell.
    rehearsal: Option<Rehearsal>,
    /// For each rule, what it could not do without.
    pub set_aside: Vec<Vec<Need>>,
    /// For each rule, by [`Fate`].
    pub fates: Vec<[u64; 4]>,
    pub bans: Arc<Mutex<Bans>>,
}

#[derive(Default)]
pub(super) struct Bans {
    pub first: Vec<BanEntry>,
    pub by_rule: hashbrown::HashMap<String, u64>,
}

pub(crate) struct Played {
    pub(super) verdict: Result<Verdict, RequestError>,
    /// Whom a refusal is on, or whom a shadow or flagging rule has caught.
    pub(super) subject: Option<Subject>,
}

impl Player {
    pub(super) fn new(NamedPolicy { name, policy }: NamedPolicy) -> Self {
        let fates = vec![[0; 4]; policy.rules().len()];
        Self { name, policy, rehearsal: None, set_aside: Vec::new(), fates, bans: Arc::default() }
    }

    #[inline]
    pub(super) fn play<'n, N: Iterator<Item = &'n Need>>(
        &mut self,
        request: &Request<'_>,
        past: &Past<'_>,
        lacking: impl FnOnce() -> N,
    ) -> Result<Played, OpenError> {
        if self.rehearsal.is_none() {
            self.start(&lacking().collect::<Vec<_>>())?;
        }
        let (fates, mut subject, mut has_passed) = (&mut self.fates, None, false);
        let watch = |decision: Decision<'_, '_>| {
            let mut is_caught = false;
            decision.fates(|rule, fate| {
                fates[rule.index()][fate as usize] += 1;
                is_caught |= fate != Fate::Admitted;
            });
            has_passed = decision.verdict.is_allowed();
            if !has_passed {
                subject = decision.refused();
            } else if is_caught || decision.verdict.ticket().is_some() {
                subject = decision.client();
            }
        };
        let verdict = self.rehearsal.as_mut().expect("it has started").decide(request, past, watch);
        // A last chance that fails is refused after all.
        let turned = verdict.as_ref().ok().filter(|verdict| has_passed && !verdict.is_allowed());
        if let Some(rule) = turned.and_then(|refusal| self.policy.rule(refusal.rule()?)) {
            self.fates[rule.index()][Fate::Admitted as usize] -= 1;
            self.fates[rule.index()][Fate::Refused as usize] += 1;
        }
        Ok(Played { verdict, subject })
    }

    /// A rule that cannot tell what to count would refuse the wrong requests, and so skew the others.
    fn start(&mut self, lacking: &[&Need]) -> Result<(), OpenError> {
        let essential = self.policy.rules().iter().map(|rule| rule.essential_needs());
        self.set_aside = essential
            .map(|needs| needs.into_iter().filter(|need| lacking.contains(&need)).collect())
            .collect();
        let (mut policy, bans) = (self.policy.clone(), self.bans.clone());
        (0..self.set_aside.len())
            .filter(|index| !self.set_aside[*index].is_empty())
            .for_each(|index| policy.set_aside(index));
        let note = move |entry: &AuditEntry| {
            let Some(ban) = entry.ban.as_ref().filter(|_| entry.action == Action::Ban) else {
                return;
            };
            let mut bans = bans.lock();
            *bans.by_rule.entry_ref(ban.rule.as_deref().unwrap_or_default()).or_default() += 1;
            if bans.first.len() < MOST_BANS_LISTED {
                bans.first.push(ban.clone());
            }
        };
        self.rehearsal = Some(Rehearsal::new(policy, note)?);
        Ok(())
    }
}

impl Played {
    #[inline]
    pub(super) fn is_allowed(&self) -> bool {
        self.verdict.as_ref().is_ok_and(Verdict::is_allowed)
    }

    /// Whom it is on, or else the entry's peer.
    pub(super) fn who(&self, entry: &Entry<'_>) -> Option<Subject> {
        self.subject
            .clone()
            .or_else(|| entry.peer.map(|peer| Subject::Range(Range::of_client(peer))))
    }
}
