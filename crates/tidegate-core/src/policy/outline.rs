//! A rule as a dashboard needs it, to say it in any language.

use schemars::JsonSchema;
use serde::Serialize;

use super::rule::{Mode, Rule};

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
    /// `refuse`, `flag` or `shadow`.
    action: &'static str,
    /// Its methods, hosts and paths.
    matches: Vec<String>,
    counts_failures: bool,
    /// For each strike; null has no end.
    bans_ms: Vec<Option<u64>>,
    /// Whether the description has conditions or costs that these fields leave out.
    has_more: bool,
}

impl Rule {
    /// Its main facts.
    pub fn outline(&self) -> Outline {
        let matches = self.matcher.iter().flat_map(|matcher| {
            matcher
                .methods
                .iter()
                .chain(&matcher.hosts)
                .cloned()
                .chain(matcher.paths.iter().map(|path| path.written().into()))
        });
        let lengths = self
            .ban_policy
            .iter()
            .filter(|_| self.bans())
            .flat_map(|ban_policy| &ban_policy.lengths);
        let is_narrowed = self
            .matcher
            .as_ref()
            .is_some_and(|matcher| matcher.addresses.is_some() || !matcher.fields.is_empty());
        let is_tuned = !self.whens.is_empty()
            || self.throttle.is_some()
            || self.delay.is_some()
            || self.cost != 1
            || self.is_provisional();
        Outline {
            name: self.name().into(),
            description: self.to_string(),
            key: self.key.to_string(),
            count: self.limit.count,
            period_ms: (!self.counts_slots()).then_some(self.terms.period),
            algorithm: self.algorithm.name(),
            action: match self.mode {
                Mode::Refuse => "refuse",
                Mode::Flag => "flag",
                Mode::Shadow => "shadow",
            },
            matches: matches.collect(),
            counts_failures: self.counts_failures(),
            bans_ms: lengths.map(|length| length.map(|length| length.millis())).collect(),
            has_more: is_narrowed || is_tuned || !self.exceptions.is_empty(),
        }
    }
}
