//! Explaining how a request would be decided, without charging it.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tidegate_core::decide::{Analysis, Plan, Reason, Standing, Verdict, banned_verdict};
use tidegate_core::policy::Rule;
use tidegate_core::request::Request;

use crate::engine::{Engine, unless_malformed};
use crate::entries::BanEntry;
use crate::error::Error;

/// How a request would be decided, and why.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Explanation {
    /// The verdict that the request would get, before any `max_delay`.
    pub verdict: Verdict,
    /// Whether `max_delay` would delay the request for the verdict's wait, instead of refusing it.
    pub held: bool,
    /// The ban that covers the request.
    pub ban: Option<BanEntry>,
    /// The digest of the policy that was used, as a [`Node`](crate::Node) has it.
    pub policy: String,
    /// How each rule sees the request.
    #[serde(flatten)]
    pub analysis: Analysis,
}

/// Explains `request` under the policy in force.
pub(crate) async fn explain(engine: &Engine, request: &Request<'_>) -> Result<Explanation, Error> {
    let policy = engine.policy.load_full();
    engine.store.catch_up().await;
    let mask = engine.mask();
    let mut plan = Plan::default();
    let (mut analysis, mut looks) = engine.with_request(request, |request, context| {
        plan.fill(&policy, request, context);
        Analysis::new(&policy, request, context, &mask)
    })?;
    let reply = engine.store.apply(&mut looks).await;
    analysis.fill(&looks, &reply);

    plan.only_look();
    let reply = engine.store.apply(&mut plan.charges).await;
    let mut verdict = plan.verdict(&reply);
    let would_delay = |standing: &Standing| {
        let delay = policy.rule(standing.rule()).and_then(Rule::delay);
        verdict.retry_after() <= delay.map(|delay| Duration::from_millis(delay.longest))
    };
    let is_delayed = verdict.reason() == Reason::Limited
        && plan.may_delay()
        && plan.ban().is_none()
        && verdict.standings().iter().all(would_delay);
    if let Some(ban) = plan.ban() {
        verdict = banned_verdict(&policy, ban, &verdict, engine.store.now());
    } else if !is_delayed && !verdict.is_allowed() {
        engine.foresee_penalty(&policy, &plan, &reply, &mut verdict).await;
    }
    Ok(Explanation {
        verdict: unless_malformed(&plan, verdict)?,
        held: is_delayed,
        ban: plan.ban().map(|ban| BanEntry::new(ban, &mask)),
        policy: engine.heartbeat.node().policy,
        analysis,
    })
}
