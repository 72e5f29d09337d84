//! A summary of a rule, from which the dashboard describes it in any language.

use schemars::JsonSchema;
use serde::Serialize;

use super::describe::describe_rule;
use crate::policy::{Mode, Rule};

/// A rule's main facts, and the whole of it in English.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Outline {
    name: String,
    description: String,
    key: String,
    count: u64,
    /// Null for requests in flight.
    period_ms: Option<u64>,
    algorithm: &'static str,
    /// `refuse`, `flag`, `deny` or `shadow`.
    action: &'static str,
    /// Its methods, hosts and paths.
    matches: Vec<String>,
    /// Whether it denies all that it matches, or as a shadow would. It then has no count.
    denies: bool,
    counts_failures: bool,
    /// For each strike; null has no end.
    bans_ms: Vec<Option<u64>>,
    /// Whether the description has conditions or costs that these fields leave out.
    has_more: bool,
}

impl Outline {
    /// Summarizes `rule`.
    pub fn new(rule: &Rule) -> Self {
        let matches = rule.matcher.iter().flat_map(|matcher| {
            matcher
                .methods
                .iter()
                .chain(&matcher.hosts)
                .cloned()
                .chain(matcher.paths.iter().map(|path| path.written().into()))
        });
        let lengths = rule
            .ban_policy
            .iter()
            .filter(|_| rule.bans())
            .flat_map(|ban_policy| &ban_policy.lengths);
        let is_narrowed = rule
            .matcher
            .as_ref()
            .is_some_and(|matcher| matcher.addresses.is_some() || !matcher.fields.is_empty());
        let is_tuned = !rule.whens.is_empty()
            || rule.throttle.is_some()
            || rule.delay.is_some()
            || rule.cost != 1
            || rule.is_provisional();
        Self {
            name: rule.name().into(),
            description: describe_rule(rule),
            key: rule.key.to_string(),
            count: rule.limit.count,
            period_ms: (!rule.counts_slots()).then_some(rule.terms.period),
            algorithm: rule.algorithm.name(),
            action: match rule.mode {
                Mode::Refuse if rule.denies => "deny",
                Mode::Refuse => "refuse",
                Mode::Flag => "flag",
                Mode::Shadow => "shadow",
            },
            matches: matches.collect(),
            denies: rule.denies,
            counts_failures: rule.counts_failures(),
            bans_ms: lengths.map(|length| length.map(|length| length.millis())).collect(),
            has_more: is_narrowed || is_tuned || !rule.exceptions.is_empty(),
        }
    }
}
