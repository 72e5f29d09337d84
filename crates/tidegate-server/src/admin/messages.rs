//! The request and response bodies of the admin API, which the operator's commands use too.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use tidegate::{
    AttrEffect, CounterName, Node, OverrideEffect, Period, SignalEntry, SubjectAttrs, Trail,
};

/// Selects one page of a list.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
    /// The `next` value of the previous page.
    pub after: Option<String>,
    /// How many items to return, up to 1,000. The default is 100.
    pub limit: Option<usize>,
    /// Which audit trail to list. Other lists ignore it.
    pub trail: Trail,
    /// Lists only the overrides of this rule. Other lists ignore it.
    pub rule: Option<String>,
    /// Lists only items that contain this text, ignoring case. A page may then be longer than
    /// `limit`, or be empty and still have a `next`.
    pub q: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TrafficQuery {
    pub period: Period,
}

/// Names the client to look up.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "OfClient")]
pub struct ClientQuery {
    /// The code on a refusal, or a subject.
    pub client: String,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Lifts a client's bans and throttles, and clears the counts that block it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Forgive {
    /// The code on a refusal, or a subject.
    pub client: String,
    /// Also give back the quotas of a day or more that the client has used up.
    #[serde(default)]
    pub quotas: bool,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// The user to whom the token belongs.
#[derive(Serialize, JsonSchema)]
pub(crate) struct User {
    pub name: String,
    pub role: String,
}

/// Bans subjects from all requests.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddBans {
    /// Addresses, ranges, or keys such as `query.user=alice`.
    pub subjects: Vec<String>,
    /// How long it lasts, such as `30m`. The default is no end.
    #[serde(rename = "for")]
    pub length: Option<String>,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Names the subject to look up or change.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "OfSubject")]
pub struct SubjectQuery {
    /// An address, a range, or a key such as `query.user=alice`.
    pub subject: String,
    /// Which attrs to remove. The default is all. Other calls ignore it.
    #[serde(default)]
    pub names: Vec<String>,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Sets overrides of one rule's count.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetLimits {
    /// The rule's name.
    pub rule: String,
    /// The overrides to set.
    pub limits: Vec<LimitOverride>,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// One override of a rule's count.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "OneLimit")]
pub struct LimitOverride {
    /// The key's value, with one string for each part.
    #[serde(default)]
    pub key: Vec<String>,
    /// The new count, such as 500, or a share of the usual count, such as "50%".
    #[serde(deserialize_with = "number_or_text")]
    #[schemars(extend("type" = ["string", "integer"]))]
    pub count: String,
    /// How long it lasts, such as `30m`. The default is no end.
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub length: Option<String>,
}

/// Removes the overrides and throttles of one key, or of a whole rule.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnsetLimit {
    /// The rule's name.
    pub rule: String,
    /// The key's value, with one string for each part.
    #[serde(default)]
    pub key: Vec<String>,
    /// Removes only temporary overrides, and leaves a permanent one in place.
    #[serde(default)]
    pub only_timed: bool,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Attaches attrs to subjects.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetAttrs {
    /// The subjects, each with its attrs.
    pub subjects: Vec<SubjectAttrs>,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Names the signal whose value is removed.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "OfSignal")]
pub struct UnsetSignal {
    /// The signal's name.
    pub name: String,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Gives a signal a value.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetSignal {
    /// The signal's name.
    pub name: String,
    /// The number that `when` conditions compare.
    pub value: f64,
    /// How long it lasts, such as `30m`. The default is no end.
    #[serde(rename = "for")]
    pub length: Option<String>,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// Names the counter of one key under one rule.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Counter {
    /// The rule's name.
    pub rule: String,
    /// The key's value, with one string for each part.
    #[serde(default)]
    pub key: Vec<String>,
    /// The address that is used in place of a missing part of the key.
    pub ip: Option<IpAddr>,
    /// Why the change is made, for the audit trail.
    #[serde(default)]
    pub reason: String,
}

/// The health of one node, and the list of the fleet's nodes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// The version of Tidegate that this node runs.
    pub version: String,
    /// How many seconds ago this node started.
    pub uptime_s: u64,
    /// False while this node drains before it stops.
    pub ready: bool,
    /// The store's URL, or `memory`.
    pub store: String,
    /// Why the store cannot be used, during an outage.
    pub outage: Option<String>,
    /// How many nodes share the store.
    pub fleet_size: u64,
    /// How many rules the policy has.
    pub rules: usize,
    /// How many bans are active.
    pub bans: usize,
    /// How many counters are in this node's memory.
    pub memory_keys: usize,
    /// How many bytes the counters in memory use.
    pub memory_bytes: usize,
    /// How many requests `max_delay` is delaying now.
    #[serde(rename = "held")]
    pub delayed: usize,
    /// How many requests each shadow rule would have refused on this node.
    pub shadow_refused: BTreeMap<String, u64>,
    /// The first 100 signals that have a value.
    pub signals: Vec<SignalEntry>,
    /// The fleet's nodes, starting with this one.
    pub nodes: Vec<Node>,
    /// Problems that need an operator's attention.
    pub warnings: Vec<String>,
    /// Notes on rules that a listener cannot enforce by itself.
    pub notes: Vec<String>,
}

/// The items that a call found or changed.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}Items")]
pub(crate) struct Items<T> {
    pub items: Vec<T>,
}

/// The result of setting overrides or attrs.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Done")]
pub struct SetOutcome {
    /// How many overrides or attrs were set.
    pub set: usize,
    /// For overrides: the first 20 keys, and the limit that each now has.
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
