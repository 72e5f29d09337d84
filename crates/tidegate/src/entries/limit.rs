//! An override as operators see it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::Subject;
use tidegate_core::policy::Policy;
use tidegate_core::records::{Mask, Override, Tier};
use tidegate_core::time::timestamp;

/// An override or a throttle, as lists show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LimitEntry {
    /// The override's id. It can be removed by this id, even once its rule is gone.
    pub id: String,
    /// The rule's name.
    pub rule: String,
    /// The key, unless the override is for the whole rule.
    pub subject: Option<String>,
    /// Text that stands for the key in a call, even if the key is a secret.
    #[serde(default)]
    pub handle: Option<String>,
    /// A count or a percentage.
    pub count: String,
    /// When the override ends, if it does.
    #[schemars(with = "Option<String>")]
    pub ends: Option<Timestamp>,
    /// The operator, or for a throttle the rule, that set the override.
    pub by: String,
    /// Whether this is a throttle, which a rule has set.
    pub throttle: bool,
}

impl LimitEntry {
    /// Describes the count and its end for the audit trail.
    pub(crate) fn detail(&self) -> String {
        self.ends.map_or(self.count.clone(), |ends| format!("{} until {ends:.0}", self.count))
    }

    pub(crate) fn new(change: &Override, policy: &Policy, mask: &Mask) -> Self {
        let subject = subject_of(change, policy);
        Self {
            id: mask.id(change.id(), subject.as_ref()),
            rule: change.rule.to_string(),
            subject: subject.as_ref().map(|subject| mask.name(subject)),
            handle: subject.as_ref().map(|subject| mask.handle(subject)),
            count: change.amount.to_string(),
            ends: change.ends.map(timestamp),
            by: change.by.to_string(),
            throttle: change.tier == Tier::Throttle,
        }
    }
}

/// Returns whom an override is for. An override stores only the sources of its key, so their
/// normalization is taken from its rule.
pub(crate) fn subject_of(change: &Override, policy: &Policy) -> Option<Subject> {
    match (change.subject()?, policy.rule(&change.rule)) {
        (Subject::Key(spec, key), Some(rule)) if spec.to_string() == rule.key().to_string() => {
            Some(Subject::Key(rule.key().clone(), key))
        }
        (subject, _) => Some(subject),
    }
}
