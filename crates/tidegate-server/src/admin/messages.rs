//! What the admin API and the operator's commands say to each other.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use tidegate::{
    AttrEffect, CounterName, Node, OverrideEffect, Period, SignalEntry, SubjectAttrs, Trail,
};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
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
pub struct OfClient {
    /// The code on a refusal, or a subject.
    pub client: String,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Forgive {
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
pub struct AddBans {
    pub subjects: Vec<String>,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfSubject {
    pub subject: String,
    /// Of attrs.
    #[serde(default)]
    pub names: Vec<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetLimits {
    pub rule: String,
    pub limits: Vec<OneLimit>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OneLimit {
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
pub struct UnsetLimit {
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
pub struct SetAttrs {
    pub subjects: Vec<SubjectAttrs>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfSignal {
    pub name: String,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSignal {
    pub name: String,
    pub value: f64,
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Counter {
    pub rule: String,
    #[serde(default)]
    pub key: Vec<String>,
    pub ip: Option<IpAddr>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status {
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
    /// How many requests `max_delay` is delaying now.
    #[serde(rename = "held")]
    pub delayed: usize,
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
pub struct Done {
    pub set: usize,
    /// For overrides: whom the first 20 are for, and what they get now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub items: Vec<OverrideEffect>,
    /// For attrs: the first 20 subjects, and what looks like a mistake in each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subjects: Vec<AttrEffect>,
}

impl From<&Counter> for CounterName {
    fn from(counter: &Counter) -> Self {
        Self { rule: counter.rule.clone(), key: counter.key.clone(), ip: counter.ip }
    }
}

fn number_or_text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(match serde_json::Value::deserialize(input)? {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    })
}
