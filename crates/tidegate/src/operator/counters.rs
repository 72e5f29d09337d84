//! Looking at counters, and clearing them.

use std::net::IpAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::charge::{CounterKind, Op};
use tidegate_core::decide::{Analysis, ExpectedVerdict, Plan, Reason, Standing, Verdict};
use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::request::Request;

use super::Operator;
use super::bans::covering;
use crate::engine::{Engine, unless_malformed};
use crate::ledger::{Action, BanEntry, Change};
use crate::{Error, Limiter};

/// One key under one rule.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CounterName {
    /// The rule's name.
    pub rule: String,
    /// A value for each part of its key, in any spelling.
    pub key: Vec<String>,
    /// The address that stands in for any part that is left out or empty.
    pub ip: Option<IpAddr>,
}

/// How much of its limit a key has used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// The rule.
    pub rule: String,
    /// The key.
    pub subject: String,
    /// The count in force, for a request that carries nothing but the key.
    pub limit: u64,
    /// Where that count came from, step by step.
    pub sources: Vec<String>,
    /// What names the key in a call.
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
    /// Whether the rule is a quota of a day or more, which forgiving leaves unless it is told otherwise.
    #[serde(default)]
    pub is_quota: bool,
    /// How much counts now.
    pub used: u64,
    /// How much of that is reserved by attempts in flight.
    pub in_flight: u64,
    /// How much more may be used now.
    pub remaining: u64,
    /// How long until more comes.
    pub reset_after_ms: u64,
    /// The bans on the key.
    pub bans: Vec<BanEntry>,
}

/// What would become of a request, and why.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Explanation {
    /// The verdict that it would get, before any `max_delay`.
    pub verdict: Verdict,
    /// Whether `max_delay` would hold it for that wait, instead of refusing it.
    pub held: bool,
    /// The ban that covers it.
    pub ban: Option<BanEntry>,
    /// The digest of the policy that this is from, as a [`Node`](crate::Node) has it.
    pub policy: String,
    /// How each rule sees it.
    #[serde(flatten)]
    pub analysis: Analysis,
}

impl Limiter {
    /// Looks at a counter, and charges nothing.
    pub async fn usage(&self, counter: &CounterName) -> Result<Usage, Error> {
        self.engine().usage(counter).await
    }

    /// Says which rules match `request`, which counts apply and why. It charges nothing.
    pub async fn explain(&self, request: &Request<'_>) -> Result<Explanation, Error> {
        let engine = self.engine();
        let (policy, mut plan) = (engine.policy.load_full(), Plan::default());
        engine.store.catch_up().await;
        let mask = engine.mask();
        let parsed = engine.parse_body(request);
        let (mut analysis, mut looks) =
            engine.with_body(request, parsed.as_deref(), |request, context| {
                policy.plan(request, context, &mut plan);
                policy.analyse(request, context, &mask)
            })?;
        let reply = engine.store.apply_anywhere(&mut looks).await;
        analysis.fill(&looks, &reply);
        plan.only_look();
        let reply = engine.store.apply_anywhere(&mut plan.charges).await;
        let mut verdict = plan.verdict(&reply);
        let may_hold = |standing: &Standing| {
            let longest = policy
                .rule(standing.rule())
                .and_then(Rule::delay)
                .map(|delay| Duration::from_millis(delay.longest));
            verdict.retry_after() <= longest
        };
        let held = verdict.reason() == Reason::Limited
            && plan.may_hold()
            && plan.ban().is_none()
            && verdict.standings().iter().all(may_hold);
        if let Some(ban) = plan.ban() {
            verdict = engine.banned(ban, verdict.fits_at(), engine.store.now());
        } else if !held && !verdict.is_allowed() {
            verdict = engine.foresee_punishment(&plan, &reply, verdict).await;
        }
        let ban = plan.ban().map(|ban| BanEntry::new(ban, &mask));
        let verdict = unless_malformed(&plan, verdict)?;
        Ok(Explanation { verdict, held, ban, policy: engine.heartbeat.node().policy, analysis })
    }
}

impl Operator<'_> {
    /// Clears a counter, and returns its usage afterwards. Bans stay.
    pub async fn reset(&self, counter: &CounterName) -> Result<Usage, Error> {
        let (engine, policy) = (self.engine()?, self.engine.policy.load_full());
        let (rule, key) = counter.find(engine, &policy)?;
        engine.clear(rule, &key).await?;
        let entry = self.entry(
            Action::Reset,
            engine.mask().name(&Subject::new(rule.key(), &key)),
            Some(rule.name()),
            None,
        );
        engine.store.commit(vec![Change::note(entry)]).await?;
        engine.usage(counter).await
    }
}

impl CounterName {
    pub(super) fn find<'p>(
        &self,
        engine: &Engine,
        policy: &'p Policy,
    ) -> Result<(&'p Rule, Key), Error> {
        let rule =
            policy.find_rule(&self.rule).map_err(|error| Error::NotFound(error.to_string()))?;
        Ok((rule, engine.key_of(rule, &self.key, self.ip).map_err(Error::Invalid)?))
    }
}

impl Engine {
    pub(super) async fn clear(&self, rule: &Rule, key: &Key) -> Result<(), Error> {
        let clear = |kind| rule.charge(kind, key.clone(), Op::Clear, 0, rule.limit().count);
        let mut clears =
            [CounterKind::Usage, CounterKind::Pending, CounterKind::Failures].map(clear);
        // What was counted there during an outage would count again in the next.
        self.store.memory.apply(&clears);
        self.store.apply(&mut clears).await.map(drop)
    }

    async fn usage(&self, counter: &CounterName) -> Result<Usage, Error> {
        let policy = self.policy.load_full();
        let (rule, key) = counter.find(self, &policy)?;
        self.store.catch_up().await;
        self.usage_of(&policy, rule, key, &[], None).await
    }

    /// The usage of `key`, for a client that also has the keys in `client`. `refused_with` is the
    /// count that applied to the one request that is being asked about.
    pub(super) async fn usage_of(
        &self,
        policy: &Policy,
        rule: &Rule,
        key: Key,
        client: &[Subject],
        refused_with: Option<u64>,
    ) -> Result<Usage, Error> {
        let forecast = self
            .at_this_moment(|context| policy.forecast(rule, &key, client, refused_with, context));
        let mut looks = [
            (CounterKind::Usage, forecast.count),
            (CounterKind::Pending, forecast.count),
            (CounterKind::Usage, forecast.lowest),
            (CounterKind::Usage, forecast.highest),
        ]
        .map(|(kind, count)| rule.charge(kind, key.clone(), Op::Look, 0, count));
        let reply = self.store.apply(&mut looks).await?;
        let readings = &reply.readings;
        let prospect =
            forecast.prospect((&looks[2], &readings[2]), (&looks[3], &readings[3]), reply.now);
        let standing = Standing::new(&looks[0], &readings[0], true, reply.now);
        let subject = Subject::new(rule.key(), &key);
        let mask = self.mask();
        Ok(Usage {
            rule: rule.name().into(),
            subject: mask.name(&subject),
            sources: forecast.sources,
            handle: mask.handle(&subject),
            blocks: prospect == ExpectedVerdict::Blocks,
            depends_on: (prospect == ExpectedVerdict::Depends).then_some(forecast.deciding),
            highest_limit: (prospect == ExpectedVerdict::Depends).then_some(forecast.highest),
            refusal_bans: rule.bans(),
            refuses_everyone: prospect == ExpectedVerdict::Closed,
            is_quota: rule.is_quota(),
            limit: standing.limit(),
            used: readings[0].used,
            in_flight: readings[0].used - reply.settled(&looks, 0),
            remaining: standing.remaining(),
            reset_after_ms: standing.reset_after().unwrap_or_default().as_millis() as u64,
            bans: covering(&self.store.replica.read(), &subject, reply.now, &mask),
        })
    }
}
