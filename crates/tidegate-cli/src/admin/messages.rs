//! What the admin API and the operator's commands say to each other.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use tidegate::{
    AttrEffect, CounterName, Node, OverrideEffect, Page, Period, SignalEntry, SubjectAttrs, Trail,
};

use crate::gate::Gate;
use crate::reply::Fault;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListQuery {
    /// The `next` of the page before.
    pub after: Option<String>,
    /// How many items, up to 1,000. The default is 100.
    pub limit: Option<usize>,
    /// For the audit trail.
    pub trail: Trail,
    /// For overrides.
    pub rule: Option<String>,
    /// Only items that hold this text, in any case. A page may then be longer, or empty with a `next`.
    pub q: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TrafficQuery {
    pub period: Period,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OfClient {
    /// The code on a refusal, or a subject.
    pub client: String,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Forgive {
    /// The code on a refusal, or a subject.
    pub client: String,
    /// Also give back the quotas of a day or more that the client has used up.
    #[serde(default)]
    pub quotas: bool,
    #[serde(default)]
    pub reason: String,
}

/// Whose the token is.
#[derive(Serialize, JsonSchema)]
pub(crate) struct User {
    pub name: String,
    pub role: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AddBans {
    pub subjects: Vec<String>,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OfSubject {
    pub subject: String,
    /// Of attrs.
    #[serde(default)]
    pub names: Vec<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SetLimits {
    pub rule: String,
    pub limits: Vec<OneLimit>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OneLimit {
    #[serde(default)]
    pub key: Vec<String>,
    /// Such as 500 or "50%".
    #[serde(deserialize_with = "number_or_text")]
    #[schemars(extend("type" = ["string", "integer"]))]
    pub count: String,
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub length: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UnsetLimit {
    pub rule: String,
    #[serde(default)]
    pub key: Vec<String>,
    #[serde(default)]
    pub only_timed: bool,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SetAttrs {
    pub subjects: Vec<SubjectAttrs>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OfSignal {
    pub name: String,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SetSignal {
    pub name: String,
    pub value: f64,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Counter {
    pub rule: String,
    #[serde(default)]
    pub key: Vec<String>,
    pub ip: Option<IpAddr>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Status {
    pub version: String,
    pub uptime_s: u64,
    pub ready: bool,
    pub store: String,
    pub outage: Option<String>,
    pub fleet_size: u64,
    pub rules: usize,
    pub bans: usize,
    pub memory_keys: usize,
    pub memory_bytes: usize,
    /// How many requests `max_delay` is holding.
    pub held: usize,
    /// How many requests each shadow rule would have refused on this node.
    pub shadow_refused: BTreeMap<String, u64>,
    pub signals: Vec<SignalEntry>,
    /// This one first.
    pub nodes: Vec<Node>,
    pub warnings: Vec<String>,
    /// The rules that a listener cannot enforce by itself.
    pub notes: Vec<String>,
}

/// What a change was made to.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}Items")]
pub(crate) struct Items<T> {
    pub items: Vec<T>,
}

/// How many were set.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Done {
    pub set: usize,
    /// For overrides: whom the first 20 are for, and what they get now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<OverrideEffect>,
    /// For attrs: the first 20 subjects, and what looks like a mistake in each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subjects: Vec<AttrEffect>,
}

impl ListQuery {
    /// The page that `list` gives or, for a search, what is found in some of them.
    pub(super) async fn page<T: Serialize>(
        self,
        list: impl AsyncFn(Option<&str>, usize) -> Result<Page<T>, tidegate::Error>,
    ) -> Result<Page<T>, Fault> {
        const PAGES_SEARCHED: usize = 200;
        const SEARCHED_AT_ONCE: usize = 250;
        let length = self.limit.unwrap_or(100).min(1_000);
        let Some(wanted) =
            self.q.map(|text| text.trim().to_lowercase()).filter(|text| !text.is_empty())
        else {
            return Ok(list(self.after.as_deref(), length).await?);
        };
        let mut found = Page { items: Vec::new(), next: self.after };
        for _ in 0..PAGES_SEARCHED {
            let page = list(found.next.as_deref(), SEARCHED_AT_ONCE).await?;
            found.items.extend(
                page.items.into_iter().filter(|item| holds(&serde_json::json!(item), &wanted)),
            );
            found.next = page.next;
            if found.next.is_none() || found.items.len() >= length {
                break;
            }
        }
        Ok(found)
    }
}

impl From<&Counter> for CounterName {
    fn from(counter: &Counter) -> Self {
        Self { rule: counter.rule.clone(), key: counter.key.clone(), ip: counter.ip }
    }
}

impl Status {
    pub(super) async fn of(gate: &Gate) -> Result<Self, Fault> {
        let (nodes, signals) =
            (gate.limiter.nodes().await, gate.limiter.signals(None, 100).await?.items);
        let (policy, health) = (gate.limiter.policy(), gate.limiter.health());
        let differing = nodes.iter().filter(|node| node.policy != nodes[0].policy);
        let differing = differing.map(|node| format!("the node {} has another policy", node.name));
        let troubles = nodes[1..]
            .iter()
            .filter_map(|node| Some(format!("the node {}: {}", node.name, node.trouble.as_ref()?)));
        let differing = differing.chain(troubles).collect();
        let store_warnings = gate.limiter.store_warnings().await;
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_s: gate.started.elapsed().as_secs(),
            ready: !gate.is_draining(),
            store: policy.store.url.to_string(),
            rules: policy.rules().len(),
            bans: gate.limiter.ban_count(),
            memory_keys: health.memory_keys,
            memory_bytes: health.memory_bytes,
            held: health.held,
            fleet_size: health.fleet_size,
            shadow_refused: gate
                .limiter
                .totals()
                .into_iter()
                .flat_map(|totals| totals.rules)
                .map(|(rule, counts)| (rule, counts[2]))
                .filter(|(_, count)| *count > 0)
                .collect(),
            signals,
            nodes,
            warnings: [gate.warnings(&health), differing, store_warnings, policy.warnings()]
                .concat(),
            notes: policy.notes(),
            outage: health.outage,
        })
    }
}

/// Ids and handles hold any short text by chance.
fn holds(item: &serde_json::Value, wanted: &str) -> bool {
    let mut fields = item
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| !["id", "handle"].contains(&name.as_str()));
    fields.any(|(_, value)| value.as_str().is_some_and(|text| text.to_lowercase().contains(wanted)))
}

fn number_or_text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(match serde_json::Value::deserialize(input)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    })
}
