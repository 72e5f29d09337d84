//! Decides log entries under one policy.

use std::sync::Arc;

use parking_lot::Mutex;
use tidegate::replay::{Past, Replay};
use tidegate::{Action, AuditEntry, BanEntry, OpenError, Policy, Request, RequestError, Verdict};
use tidegate_core::decide::{Decision, RuleVerdict};
use tidegate_core::key::Subject;
use tidegate_core::policy::Need;
use tidegate_core::request::Range;

use crate::logs::Entry;

const MAX_BANS_LISTED: usize = 100;

/// A policy, and the name by which reports refer to it.
#[derive(Clone)]
pub struct NamedPolicy {
    /// The name in reports, such as that of the policy's file.
    pub name: String,
    /// The policy. A replay uses neither its store nor its listeners.
    pub policy: Policy,
}

/// Decides log entries under one policy, and counts what each rule did.
pub(super) struct PolicyRunner {
    pub name: String,
    pub policy: Policy,
    /// The limiter. It is created at the first request, when the log's fields are known.
    replay: Option<Replay>,
    /// For each rule, the essential fields that the log lacks. A rule with any is not replayed.
    pub set_aside: Vec<Vec<Need>>,
    /// For each rule, how many requests had each [`RuleVerdict`].
    pub rule_verdicts: Vec<[u64; 4]>,
    pub bans: Arc<Mutex<Bans>>,
}

/// The bans that rules have started: the first few, and a count for each rule.
#[derive(Default)]
pub(super) struct Bans {
    pub first: Vec<BanEntry>,
    pub by_rule: hashbrown::HashMap<String, u64>,
}

/// What a policy decided about one log entry.
pub(crate) struct Outcome {
    pub(super) verdict: Result<Verdict, RequestError>,
    /// The subject that was refused, or that was over a shadow or flagging rule.
    pub(super) subject: Option<Subject>,
}

impl PolicyRunner {
    pub(super) fn new(NamedPolicy { name, policy }: NamedPolicy) -> Self {
        let rule_verdicts = vec![[0; 4]; policy.rules().len()];
        Self {
            name,
            policy,
            replay: None,
            set_aside: Vec::new(),
            rule_verdicts,
            bans: Arc::default(),
        }
    }

    #[inline]
    pub(super) fn decide<'n, N: Iterator<Item = &'n Need>>(
        &mut self,
        request: &Request<'_>,
        past: &Past<'_>,
        lacking: impl FnOnce() -> N,
    ) -> Result<Outcome, OpenError> {
        if self.replay.is_none() {
            self.start(&lacking().collect::<Vec<_>>())?;
        }
        let rule_verdicts = &mut self.rule_verdicts;
        let mut subject = None;
        let mut has_passed = false;
        let watch = |decision: Decision<'_, '_>| {
            let mut is_caught = false;
            decision.rule_verdicts(|rule, fate| {
                rule_verdicts[rule.index()][fate as usize] += 1;
                is_caught |= fate != RuleVerdict::Admitted;
            });
            has_passed = decision.verdict.is_allowed();
            if !has_passed {
                subject = decision.refused();
            } else if is_caught || decision.verdict.ticket().is_some() {
                subject = decision.client();
            }
        };
        let verdict = self.replay.as_mut().expect("it has started").decide(request, past, watch);
        // A request that was admitted as a last chance is refused if its response is a failure.
        let late_refusal =
            verdict.as_ref().ok().filter(|verdict| has_passed && !verdict.is_allowed());
        if let Some(rule) = late_refusal.and_then(|refusal| self.policy.rule(refusal.rule()?)) {
            self.rule_verdicts[rule.index()][RuleVerdict::Admitted as usize] -= 1;
            self.rule_verdicts[rule.index()][RuleVerdict::Refused as usize] += 1;
        }
        Ok(Outcome { verdict, subject })
    }

    /// Creates the limiter without the rules that need a field that the log lacks. Such a rule
    /// would refuse the wrong requests, and so distort the figures of the others.
    fn start(&mut self, lacking: &[&Need]) -> Result<(), OpenError> {
        let essential = self.policy.rules().iter().map(|rule| rule.essential_needs());
        self.set_aside = essential
            .map(|needs| needs.into_iter().filter(|need| lacking.contains(&need)).collect())
            .collect();
        let mut policy = self.policy.clone();
        let bans = self.bans.clone();
        for (index, missing) in self.set_aside.iter().enumerate() {
            if !missing.is_empty() {
                policy.disable_rule(index);
            }
        }
        let record_ban = move |entry: &AuditEntry| {
            let Some(ban) = entry.ban.as_ref().filter(|_| entry.action == Action::Ban) else {
                return;
            };
            let mut bans = bans.lock();
            *bans.by_rule.entry_ref(ban.rule.as_deref().unwrap_or_default()).or_default() += 1;
            if bans.first.len() < MAX_BANS_LISTED {
                bans.first.push(ban.clone());
            }
        };
        self.replay = Some(Replay::new(policy, record_ban)?);
        Ok(())
    }
}

impl Outcome {
    #[inline]
    pub(super) fn is_allowed(&self) -> bool {
        self.verdict.as_ref().is_ok_and(Verdict::is_allowed)
    }

    /// Returns the subject of the verdict, or else the entry's peer.
    pub(super) fn client_of(&self, entry: &Entry<'_>) -> Option<Subject> {
        self.subject
            .clone()
            .or_else(|| entry.peer.map(|peer| Subject::Range(Range::of_client(peer))))
    }
}
