//! Setting and removing overrides.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::Key;
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::records::{Amount, Mask, Record, Tier};

use super::changes::{Operator, convert_each, end_time};
use super::naming::key_of;
use crate::engine::Engine;
use crate::entries::{Action, AuditEntry, LimitEntry};
use crate::error::Error;
use crate::store::Change;

/// An override to set.
#[derive(Clone, Debug)]
pub struct KeyLimit {
    key: Vec<String>,
    count: String,
    length: Option<Duration>,
}

/// Whom an override is for, and what they get now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct OverrideEffect {
    /// The rule's name.
    pub rule: String,
    /// The key, unless the override is for the whole rule.
    pub subject: Option<String>,
    /// The count in force, after all other overrides, throttles and `when`s.
    pub limit: u64,
    /// The rule's limit in words with the count in force, such as `10 per minute`.
    pub limit_in_words: String,
    /// Where the count in force comes from, step by step.
    pub sources: Vec<String>,
    /// A warning, if the override may not do what the operator expects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl KeyLimit {
    /// Describes an override. `key` has a value for each part of the rule's key, or none for the
    /// whole rule. `count` is a count or a percentage, such as `500` or `50%`. Without a `length`
    /// the override is permanent.
    pub fn new(
        key: impl IntoIterator<Item = impl Into<String>>,
        count: impl ToString,
        length: Option<Duration>,
    ) -> Self {
        Self { key: key.into_iter().map(Into::into).collect(), count: count.to_string(), length }
    }
}

impl Operator<'_> {
    /// Sets overrides of `rule`: all of them, or none if one is wrong. Usage so far is kept.
    pub async fn set_limits(&self, rule: &str, limits: &[KeyLimit]) -> Result<(), Error> {
        self.check_reason()?;
        let now = self.engine.store.now();
        let policy = self.engine.policy.load_full();
        let rule = policy.find_rule(rule)?;
        if rule.denies() {
            let message =
                "this rule denies requests, and has no count: let a client off with its `except`";
            return Err(Error::Invalid(message.into()));
        }
        // A key may be the id of a record that another node has only just stored.
        self.engine.store.catch_up().await;
        let records = convert_each(limits, |limit| {
            let amount = limit.count.parse::<Amount>()?;
            if matches!(amount, Amount::Count(count) if count > rule.greatest_count()) {
                return Err(Error::Invalid(format!(
                    "this rule counts to at most {}",
                    rule.greatest_count()
                )));
            }
            let change = rule.new_override(
                overridden_key(self.engine, rule, &limit.key)?,
                amount,
                end_time(now, limit.length)?,
                self.name,
            );
            Ok(Record::Override(Arc::new(change)))
        })?;
        self.store_records(records, |record| self.limit_audit_entry(Action::LimitSet, record)).await
    }

    /// Removes the overrides and throttles of `key`, or with no key those of the whole rule. With
    /// `only_timed`, a permanent override stays. `rule` may also be an override's id. Returns the
    /// removed overrides.
    pub async fn unset_limit(
        &self,
        rule: &str,
        key: &[impl AsRef<str>],
        only_timed: bool,
    ) -> Result<Vec<LimitEntry>, Error> {
        self.check_reason()?;
        let store = &self.engine.store;
        let policy = self.engine.policy.load_full();
        let ids = match (policy.find_rule(rule), self.engine.mask().parse_id(rule)) {
            (Ok(rule), _) => policy.override_ids(rule, overridden_key(self.engine, rule, key)?),
            (Err(_), Some(id)) => vec![id],
            (Err(unknown_rule), None) => return Err(unknown_rule.into()),
        };
        store.catch_up().await;
        let found = ids.into_iter().filter_map(|id| store.replica.read().get(id).cloned());
        let is_to_remove = |record: &Record| match record {
            Record::Override(change) => !(only_timed && change.tier == Tier::Lasting),
            _ => false,
        };
        let records: Vec<Record> = found.filter(is_to_remove).collect();
        if records.is_empty() {
            return Err(Error::NotFound("there is no such override".into()));
        }
        let removals = records.iter().map(|record| {
            Change::remove(record.id(), self.limit_audit_entry(Action::LimitUnset, record))
        });
        store.commit(removals.collect()).await?;
        let mask = self.engine.mask();
        Ok(records.iter().filter_map(|record| limit_entry_of(record, &policy, &mask)).collect())
    }

    /// Returns the audit entry for setting or removing `record`, which must be an override.
    pub(super) fn limit_audit_entry(&self, action: Action, record: &Record) -> AuditEntry {
        let limit = limit_entry_of(record, &self.engine.policy.load(), &self.engine.mask())
            .expect("it is an override");
        self.audit_entry(
            action,
            limit.subject.as_deref().unwrap_or("all keys"),
            Some(&limit.rule),
            Some(limit.detail()),
        )
    }
}

/// Returns the key that `values` name, or `None` for the whole rule if there are none.
pub(crate) fn overridden_key(
    engine: &Engine,
    rule: &Rule,
    values: &[impl AsRef<str>],
) -> Result<Option<Key>, Error> {
    (!values.is_empty()).then(|| key_of(engine, rule, values, None)).transpose()
}

/// Returns `record` as operators see it, if it is an override.
pub(crate) fn limit_entry_of(record: &Record, policy: &Policy, mask: &Mask) -> Option<LimitEntry> {
    if let Record::Override(change) = record {
        Some(LimitEntry::new(change, policy, mask))
    } else {
        None
    }
}
