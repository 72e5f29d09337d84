//! `why` and `forgive`: finding all that blocks a client, and lifting it.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::decide::known_attrs;
use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::{Policy, Rule, RuleId};
use tidegate_core::records::{Override, Record, Tier};

use super::attrs::AttrEntry;
use super::changes::Operator;
use super::counters::{CounterName, Usage, usage_of};
use super::identify::{Client, identify};
use super::listing::covering_bans;
use crate::engine::Engine;
use crate::entries::{Action, BanEntry, LimitEntry};
use crate::error::Error;
use crate::store::Change;

/// All that is known of a client.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Findings {
    /// Whether a ban, a limit or the deny list would refuse the client now.
    pub blocked: bool,
    /// If the client is not blocked, but only some of its requests would pass: what in a request
    /// decides that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depends_on: Option<String>,
    /// The client's keys.
    pub keys: Vec<ClientKey>,
    /// Whether the client is on the policy's deny list.
    pub denied: bool,
    /// The active bans that cover the client.
    pub bans: Vec<BanEntry>,
    /// The client's usage under each rule that counts one of its keys, and under any site-wide rule
    /// that blocks it.
    pub usage: Vec<Usage>,
    /// The overrides and throttles of the client's keys.
    pub overrides: Vec<LimitEntry>,
    /// The client's attributes.
    pub attrs: Vec<AttrEntry>,
    /// Other keys that the client's refused requests carried. They may belong to someone else, so
    /// they are not forgiven with the client.
    pub related: Vec<ClientKey>,
}

/// One key of a client.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ClientKey {
    /// The key, as lists show it.
    pub subject: String,
    /// Text that stands for the key in a call, even if the key is a secret.
    pub handle: String,
    /// Whether a request with only this key would be refused.
    pub blocked: bool,
}

/// What forgiving a client has lifted, and what is known of the client afterwards.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Forgiveness {
    /// The bans that were lifted.
    pub bans: Vec<BanEntry>,
    /// The counters that were cleared, with their usage from before.
    pub cleared: Vec<Usage>,
    /// The throttles that were removed.
    pub throttles: Vec<LimitEntry>,
    /// The client afterwards. A ban or count that it shares with others still blocks it, and so
    /// does an override.
    pub now: Findings,
}

impl Operator<'_> {
    /// Lifts a client's own bans and throttles, and clears the counts that block it or contain its
    /// failures. Quotas of a day or more stay as they are.
    pub async fn forgive(&self, client: &str) -> Result<Forgiveness, Error> {
        self.forgive_under(client, |rule| !rule.is_quota()).await
    }

    /// Does what [`forgive`](Self::forgive) does, and also gives back the quotas that the client has used up.
    pub async fn forgive_with_quotas(&self, client: &str) -> Result<Forgiveness, Error> {
        self.forgive_under(client, |_| true).await
    }

    /// Forgives `client`, and clears its counts only under the rules that `may_clear` accepts.
    async fn forgive_under(
        &self,
        client: &str,
        may_clear: impl Fn(&Rule) -> bool,
    ) -> Result<Forgiveness, Error> {
        self.check_reason()?;
        let engine = self.engine;
        let policy = engine.policy.load_full();
        let client = identify(engine, client).await?;

        let mut to_unban: Vec<Subject> =
            client.own.iter().filter(|subject| !subject.is_everyone()).cloned().collect();
        let counters = counters_of(&policy, &to_unban);

        // The counts are cleared first, or the client's next request would start a ban again.
        let mut cleared = Vec::new();
        for (rule, key) in counters.iter().filter(|(rule, _)| may_clear(rule)) {
            let usage = usage_of(
                engine,
                &policy,
                rule,
                key.clone(),
                &client.own,
                count_under(rule, &client.counts),
            )
            .await?;
            let can_block = usage.blocks || usage.depends_on.is_some() || rule.counts_failures();
            if usage.used > 0 && can_block {
                self.reset(&CounterName {
                    rule: usage.rule.clone(),
                    key: vec![usage.handle.clone()],
                    ip: None,
                })
                .await?;
                cleared.push(Usage { bans: Vec::new(), ..usage });
            }
        }
        let throttles: Vec<Arc<Override>> = overrides_of(engine, &policy, &counters)
            .into_iter()
            .filter(|change| change.tier == Tier::Throttle)
            .collect();
        let removals = throttles.iter().map(|throttle| {
            Change::remove(
                throttle.id(),
                self.limit_audit_entry(Action::LimitUnset, &Record::Override(throttle.clone())),
            )
        });
        engine.store.commit(removals.collect()).await?;

        // A rule may have banned the client's subnet.
        for subject in counters.iter().map(|(rule, key)| Subject::new(rule.key(), key)) {
            let records = engine.store.replica.read();
            let is_banned_by_rule =
                records.bans().subjects.on(&subject).iter().any(|ban| ban.rule().is_some());
            if is_banned_by_rule && !to_unban.contains(&subject) {
                to_unban.push(subject);
            }
        }
        let bans = match self.unban_subjects(&to_unban, may_clear).await {
            Err(Error::NotFound(_)) => Vec::new(),
            lifted => lifted?,
        };
        let throttles = throttles
            .iter()
            .map(|throttle| LimitEntry::new(throttle, &policy, &engine.mask()))
            .collect();
        Ok(Forgiveness { bans, cleared, throttles, now: findings(engine, &client).await? })
    }
}

/// Returns all that is known of `client`.
pub(crate) async fn findings(engine: &Engine, client: &Client) -> Result<Findings, Error> {
    let policy = engine.policy.load_full();
    let mask = engine.mask();
    let mut findings = findings_on(engine, &policy, &client.own, &client.counts).await?;
    for (list, subjects) in
        [(&mut findings.keys, &client.own), (&mut findings.related, &client.related)]
    {
        for subject in subjects {
            let blocked =
                findings_on(engine, &policy, std::slice::from_ref(subject), &client.counts)
                    .await?
                    .blocked;
            list.push(ClientKey {
                subject: mask.name(subject),
                handle: mask.handle(subject),
                blocked,
            });
        }
    }
    for rule in policy.rules().iter().filter(|rule| rule.key().is_empty()) {
        let usage = usage_of(
            engine,
            &policy,
            rule,
            Key::default(),
            &client.own,
            count_under(rule, &client.counts),
        )
        .await?;
        findings.blocked |= usage.blocks;
        if usage.blocks || usage.depends_on.is_some() {
            findings.usage.push(usage);
        }
    }
    if !findings.blocked {
        findings.depends_on = findings.usage.iter().find_map(|usage| usage.depends_on.clone());
    }
    Ok(findings)
}

/// Returns what applies to the subjects in `own`. It leaves out site-wide rules, and the lists of
/// keys.
async fn findings_on(
    engine: &Engine,
    policy: &Policy,
    own: &[Subject],
    counts: &[(RuleId, u64)],
) -> Result<Findings, Error> {
    let mask = engine.mask();
    let subjects = with_attrs(engine, policy, own);
    let counters = counters_of(policy, &subjects);
    let mut usage = Vec::new();
    for (rule, key) in &counters {
        let counted =
            usage_of(engine, policy, rule, key.clone(), own, count_under(rule, counts)).await?;
        // An address counts under a rule for other keys only when it sends none.
        let is_stand_in =
            !rule.key().is_address() && Subject::new(rule.key(), key).range().is_some();
        if !is_stand_in || counted.used > 0 {
            usage.push(Usage { bans: Vec::new(), ..counted });
        }
    }
    let overrides = overrides_of(engine, policy, &counters)
        .iter()
        .map(|change| LimitEntry::new(change, policy, &mask))
        .collect();
    let records = engine.store.replica.read();
    let now = engine.store.now();
    // A ban on `global` covers every client.
    let everyone = policy.subjects("global").unwrap_or_default();
    let mut bans = Vec::new();
    for subject in subjects.iter().chain(&everyone) {
        for ban in covering_bans(&records, subject, now, &mask) {
            if !bans.contains(&ban) {
                bans.push(ban);
            }
        }
    }
    let attrs = subjects
        .iter()
        .flat_map(|subject| records.attrs().on(subject))
        .map(|attr| AttrEntry::new(attr, &mask))
        .collect();
    let addresses = || subjects.iter().filter_map(Subject::range).map(|range| range.first());
    let denied = addresses().any(|address| policy.clients.denies(address));
    let is_allowed = !denied && addresses().any(|address| policy.clients.allow.contains(address));
    let blocked =
        denied || (!is_allowed && (!bans.is_empty() || usage.iter().any(|usage| usage.blocks)));
    Ok(Findings {
        blocked,
        depends_on: None,
        keys: Vec::new(),
        denied,
        bans,
        usage,
        overrides,
        attrs,
        related: Vec::new(),
    })
}

/// Returns a client's keys, and the attrs that operators have attached to them, such as its customer.
fn with_attrs(engine: &Engine, policy: &Policy, own: &[Subject]) -> Vec<Subject> {
    let mut subjects = own.to_vec();
    for (name, value) in known_attrs(own.iter(), Some(&engine.store.replica.read())) {
        let spellings = policy.subjects(&format!("attr.{name}={value}")).unwrap_or_default();
        subjects.extend(spellings.into_iter().filter(|subject| !own.contains(subject)));
    }
    subjects
}

/// Returns the active overrides and throttles of `counters`.
fn overrides_of(engine: &Engine, policy: &Policy, counters: &[(&Rule, Key)]) -> Vec<Arc<Override>> {
    let records = engine.store.replica.read();
    let now = engine.store.now();
    let ids = counters.iter().flat_map(|(rule, key)| policy.override_ids(rule, Some(key.clone())));
    let active = ids.filter_map(|id| records.get(id)).filter(|record| now < record.end());
    active
        .filter_map(|record| match record {
            Record::Override(change) => Some(change.clone()),
            _ => None,
        })
        .collect()
}

/// Returns the count that `rule` had for a refused request, if `counts` records it.
fn count_under(rule: &Rule, counts: &[(RuleId, u64)]) -> Option<u64> {
    counts.iter().rfind(|(id, _)| *id == rule.id()).map(|(_, count)| *count)
}

/// Returns each rule that counts one of `subjects`, with the key that it counts.
fn counters_of<'p>(policy: &'p Policy, subjects: &[Subject]) -> Vec<(&'p Rule, Key)> {
    let mut counters: Vec<(&Rule, Key)> = Vec::new();
    for rule in policy.rules() {
        for subject in subjects {
            let Some(key) = subject.key_under(rule.key(), rule.falls_back_to_address()) else {
                continue;
            };
            // This rule's counters are the last in the list, and it has at most one for each subject.
            let mut latest = counters.iter().rev().take(subjects.len());
            if !latest.any(|(known, other)| known.id() == rule.id() && *other == key) {
                counters.push((rule, key));
            }
        }
    }
    counters
}
