//! For support: finding all that blocks a client, and lifting it.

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
use super::listing::covering;
use crate::engine::Engine;
use crate::entries::{Action, BanEntry, LimitEntry};
use crate::error::Error;
use crate::store::Change;

/// All that is known of a client.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Findings {
    /// Whether a ban, a limit or the deny list would refuse it now.
    pub blocked: bool,
    /// If it is not, but some of its requests would be refused and others not: what in a request decides that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depends_on: Option<String>,
    /// Its keys.
    pub keys: Vec<ClientKey>,
    /// Whether it is on the policy's deny list.
    pub denied: bool,
    /// The bans that cover it.
    pub bans: Vec<BanEntry>,
    /// Its usage under each rule that counts one of its keys, and under a site-wide rule that blocks.
    pub usage: Vec<Usage>,
    /// The overrides and throttles of its keys.
    pub overrides: Vec<LimitEntry>,
    /// Its attributes.
    pub attrs: Vec<AttrEntry>,
    /// Other keys of its refused requests. They may be a stranger's, so they are not forgiven with it.
    pub related: Vec<ClientKey>,
}

/// One key of a client.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ClientKey {
    /// In words.
    pub subject: String,
    /// What names it in a call.
    pub handle: String,
    /// Whether it is blocked by itself.
    pub blocked: bool,
}

/// What was lifted, and how the client stands now.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Forgiveness {
    /// The bans.
    pub bans: Vec<BanEntry>,
    /// The counters, as they were.
    pub cleared: Vec<Usage>,
    /// The throttles.
    pub throttles: Vec<LimitEntry>,
    /// The client afterwards. What concerns others too, or was set as its limit, still blocks.
    pub now: Findings,
}

impl Operator<'_> {
    /// Lifts a client's own bans and throttles, and clears the counts that block it or hold its
    /// failures. Quotas of a day or more stay as they are.
    pub async fn forgive(&self, client: &str) -> Result<Forgiveness, Error> {
        self.forgive_under(client, |rule| !rule.is_quota()).await
    }

    /// Does what [`forgive`](Self::forgive) does, and also gives back the quotas that the client has used up.
    pub async fn forgive_with_quotas(&self, client: &str) -> Result<Forgiveness, Error> {
        self.forgive_under(client, |_| true).await
    }

    async fn forgive_under(
        &self,
        client: &str,
        may_clear: impl Fn(&Rule) -> bool,
    ) -> Result<Forgiveness, Error> {
        let (engine, policy) = (self.engine()?, self.engine.policy.load_full());
        let client = identify(engine, client).await?;

        let mut banned: Vec<Subject> =
            client.own.iter().filter(|subject| !subject.is_everyone()).cloned().collect();
        let counters = counters(&policy, &banned);

        // The counts go first, or the client's next request would start a ban again.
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
            let is_in_the_way =
                usage.blocks || usage.depends_on.is_some() || rule.counts_failures();
            if usage.used > 0 && is_in_the_way {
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
                self.limit_entry(Action::LimitUnset, &Record::Override(throttle.clone())),
            )
        });
        engine.store.commit(removals.collect()).await?;

        // A rule may have banned the client's subnet.

        for subject in counters.iter().map(|(rule, key)| Subject::new(rule.key(), key)) {
            let is_by_rule = engine
                .store
                .replica
                .read()
                .bans()
                .subjects
                .on(&subject)
                .iter()
                .any(|ban| ban.rule().is_some());
            banned.extend((is_by_rule && !banned.contains(&subject)).then_some(subject));
        }
        let bans = match self.unban_subjects(&banned, may_clear).await {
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
        findings.usage.extend((usage.blocks || usage.depends_on.is_some()).then_some(usage));
    }
    if !findings.blocked {
        findings.depends_on = findings.usage.iter().find_map(|usage| usage.depends_on.clone());
    }
    Ok(findings)
}

async fn findings_on(
    engine: &Engine,
    policy: &Policy,
    own: &[Subject],
    counts: &[(RuleId, u64)],
) -> Result<Findings, Error> {
    let mask = engine.mask();
    let subjects = &with_attrs(engine, policy, own);
    let (counters, mut usage) = (counters(policy, subjects), Vec::new());
    for (rule, key) in &counters {
        let counted =
            usage_of(engine, policy, rule, key.clone(), own, count_under(rule, counts)).await?;
        // An address counts under a rule for other keys only when it sends none.
        let stands_in = !rule.key().is_address() && Subject::new(rule.key(), key).range().is_some();
        usage.extend(
            (!stands_in || counted.used > 0).then_some(Usage { bans: Vec::new(), ..counted }),
        );
    }
    let overrides = overrides_of(engine, policy, &counters)
        .iter()
        .map(|change| LimitEntry::new(change, policy, &mask))
        .collect();
    let (records, now) = (engine.store.replica.read(), engine.store.now());
    // A ban on `global` covers every client.
    let everyone = policy.subjects("global").unwrap_or_default();
    let mut bans = Vec::new();
    subjects
        .iter()
        .chain(&everyone)
        .flat_map(|subject| covering(&records, subject, now, &mask))
        .for_each(|ban| bans.extend((!bans.contains(&ban)).then_some(ban)));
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

/// A client's keys, and the attrs that operators have attached to them, such as its customer.
fn with_attrs(engine: &Engine, policy: &Policy, own: &[Subject]) -> Vec<Subject> {
    let mut subjects = own.to_vec();
    for (name, value) in known_attrs(own.iter(), Some(&engine.store.replica.read())) {
        let spellings = policy.subjects(&format!("attr.{name}={value}")).unwrap_or_default();
        subjects.extend(spellings.into_iter().filter(|subject| !own.contains(subject)));
    }
    subjects
}

fn overrides_of(engine: &Engine, policy: &Policy, counters: &[(&Rule, Key)]) -> Vec<Arc<Override>> {
    let (records, now) = (engine.store.replica.read(), engine.store.now());
    let ids = counters.iter().flat_map(|(rule, key)| policy.override_ids(rule, Some(key.clone())));
    let active = ids.filter_map(|id| records.get(id)).filter(|record| now < record.end());
    active
        .filter_map(
            |record| {
                if let Record::Override(change) = record { Some(change.clone()) } else { None }
            },
        )
        .collect()
}

fn count_under(rule: &Rule, counts: &[(RuleId, u64)]) -> Option<u64> {
    counts.iter().rfind(|(id, _)| *id == rule.id()).map(|(_, count)| *count)
}

fn counters<'p>(policy: &'p Policy, subjects: &[Subject]) -> Vec<(&'p Rule, Key)> {
    let mut counters: Vec<(&Rule, Key)> = Vec::new();
    for rule in policy.rules() {
        for key in subjects
            .iter()
            .filter_map(|subject| subject.key_under(rule.key(), rule.falls_back_to_address()))
        {
            if !counters
                .iter()
                .rev()
                .take(subjects.len())
                .any(|(known, other)| known.id() == rule.id() && *other == key)
            {
                counters.push((rule, key));
            }
        }
    }
    counters
}
