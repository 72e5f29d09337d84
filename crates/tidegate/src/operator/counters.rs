//! Looking at counters, and clearing them.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::charge::{Charge, CounterKind, Op};
use tidegate_core::config::describe_rule;
use tidegate_core::decide::{ExpectedVerdict, Forecast, standing_of};
use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::{Policy, Rule};

use super::changes::Operator;
use super::listing::covering_bans;
use super::naming::key_of;
use crate::engine::Engine;
use crate::entries::{Action, BanEntry};
use crate::error::Error;
use crate::store::Change;

/// Names a counter: one key under one rule.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CounterName {
    /// The rule's name.
    pub rule: String,
    /// A value for each part of the rule's key, in any spelling.
    pub key: Vec<String>,
    /// The address that stands in for any part that is left out or empty.
    pub ip: Option<IpAddr>,
}

/// How much of its limit a key has used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// The rule's name.
    pub rule: String,
    /// The key, as lists show it.
    pub subject: String,
    /// The count in force, for a request that carries nothing but the key.
    pub limit: u64,
    /// Where the count in force came from, step by step.
    pub sources: Vec<String>,
    /// Text that stands for the key in a call, even if the key is a secret.
    pub handle: String,
    /// Whether the rule would refuse the key's next request.
    pub blocks: bool,
    /// If the rule would refuse some of the key's requests and admit others under a higher count,
    /// what in a request decides that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub depends_on: Option<String>,
    /// With `depends_on`, the highest count that one of the key's requests can have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub highest_limit: Option<u64>,
    /// Whether a request that the rule refuses also starts a ban.
    #[serde(default)]
    pub refusal_bans: bool,
    /// Whether the rule refuses all that it matches, whoever sends it, as a trap does. That does
    /// not block the key.
    #[serde(default)]
    pub refuses_everyone: bool,
    /// If the rule has `action = "deny"`, and so has no count, which requests it denies, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub denial: Option<String>,
    /// Whether the rule is a quota of a day or more, which forgiving leaves unless it is told otherwise.
    #[serde(default)]
    pub is_quota: bool,
    /// How much of the limit is used now.
    pub used: u64,
    /// How much of `used` is reserved by attempts that are not yet settled.
    pub in_flight: u64,
    /// How much more may be used now.
    pub remaining: u64,
    /// How long until more may be used, in milliseconds.
    pub reset_after_ms: u64,
    /// The active bans that cover the key.
    pub bans: Vec<BanEntry>,
}

impl Operator<'_> {
    /// Clears a counter, and returns its usage afterwards. It lifts no ban.
    pub async fn reset(&self, counter: &CounterName) -> Result<Usage, Error> {
        self.check_reason()?;
        let engine = self.engine;
        let policy = engine.policy.load_full();
        let (rule, key) = counter.find(engine, &policy)?;
        clear_counters(engine, rule, &key).await?;
        let entry = self.audit_entry(
            Action::Reset,
            engine.mask().name(&Subject::new(rule.key(), &key)),
            Some(rule.name()),
            None,
        );
        engine.store.commit(vec![Change::note(entry)]).await?;
        counter_usage(engine, counter).await
    }
}

impl CounterName {
    /// Returns the rule and the key that this names.
    pub(super) fn find<'p>(
        &self,
        engine: &Engine,
        policy: &'p Policy,
    ) -> Result<(&'p Rule, Key), Error> {
        let rule = policy.find_rule(&self.rule)?;
        Ok((rule, key_of(engine, rule, &self.key, self.ip)?))
    }
}

/// Clears all that `rule` has counted for `key`.
pub(super) async fn clear_counters(engine: &Engine, rule: &Rule, key: &Key) -> Result<(), Error> {
    let clear = |kind| Charge::new(rule, kind, key.clone(), Op::Clear, 0, rule.limit().count);
    let mut clears = [CounterKind::Usage, CounterKind::Pending, CounterKind::Failures].map(clear);
    // What this node counted in memory during an outage would count again in the next one.
    engine.store.memory.apply_now(&clears);
    engine.store.apply_or_fail(&mut clears).await?;
    // This reaches the disk before the command's audit entry does, which the caller waits for.
    if let Some(folder) = &engine.store.folder {
        engine.store.memory.save_key(folder, key);
    }
    Ok(())
}

/// Returns the usage of the counter that an operator has named.
pub(crate) async fn counter_usage(engine: &Engine, counter: &CounterName) -> Result<Usage, Error> {
    let policy = engine.policy.load_full();
    let (rule, key) = counter.find(engine, &policy)?;
    engine.store.catch_up().await;
    usage_of(engine, &policy, rule, key, &[], None).await
}

/// Returns the usage of `key`, for a client that also has the keys in `client`. `refused_with` is the
/// count that applied to the one request that is being asked about.
pub(super) async fn usage_of(
    engine: &Engine,
    policy: &Policy,
    rule: &Rule,
    key: Key,
    client: &[Subject],
    refused_with: Option<u64>,
) -> Result<Usage, Error> {
    let forecast = engine
        .with_context(|context| Forecast::new(policy, rule, &key, client, refused_with, context));
    let mut looks = [
        (CounterKind::Usage, forecast.count),
        (CounterKind::Pending, forecast.count),
        (CounterKind::Usage, forecast.lowest),
        (CounterKind::Usage, forecast.highest),
    ]
    .map(|(kind, count)| Charge::new(rule, kind, key.clone(), Op::Look, 0, count));
    let reply = engine.store.apply_or_fail(&mut looks).await?;
    let [usage_look, _, lowest_look, highest_look] = &looks;
    let [usage, _, under_lowest, under_highest] = &reply.readings[..] else {
        unreachable!("a store gives one reading for each charge");
    };
    let expected = forecast.expected_verdict(
        (lowest_look, under_lowest),
        (highest_look, under_highest),
        reply.now,
    );
    let standing = standing_of(usage_look, usage, reply.now);
    let subject = Subject::new(rule.key(), &key);
    let mask = engine.mask();
    Ok(Usage {
        rule: rule.name().into(),
        subject: mask.name(&subject),
        sources: if rule.denies() { Vec::new() } else { forecast.sources },
        denial: rule.denies().then(|| describe_rule(rule)),
        handle: mask.handle(&subject),
        blocks: expected == ExpectedVerdict::Blocks,
        depends_on: (expected == ExpectedVerdict::Depends).then_some(forecast.deciding),
        highest_limit: (expected == ExpectedVerdict::Depends).then_some(forecast.highest),
        refusal_bans: rule.bans(),
        refuses_everyone: expected == ExpectedVerdict::Closed,
        is_quota: rule.is_quota(),
        limit: standing.limit(),
        used: usage.used,
        in_flight: usage.used - reply.settled(&looks, 0),
        remaining: standing.remaining(),
        reset_after_ms: standing.reset_after().unwrap_or_default().as_millis() as u64,
        bans: covering_bans(&engine.store.replica.read(), &subject, reply.now, &mask),
    })
}
