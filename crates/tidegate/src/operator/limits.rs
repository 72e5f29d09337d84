//! Setting, removing and listing overrides.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::records::{Amount, Mask, Override, Record, Tier};
use tidegate_core::request::parse_address;
use tidegate_core::time::timestamp;

use super::{Operator, each, ends};
use crate::engine::Engine;
use crate::ledger::{Action, AuditEntry, Change, Page};
use crate::{Error, Limiter};

/// An override to set.
#[derive(Clone, Debug)]
pub struct KeyLimit {
    key: Vec<String>,
    count: String,
    length: Option<Duration>,
}

/// An override.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LimitEntry {
    /// It can be removed by this, even once its rule is gone.
    pub id: String,
    /// The rule.
    pub rule: String,
    /// The key, unless it is for the whole rule.
    pub subject: Option<String>,
    /// What names that key in a call.
    #[serde(default)]
    pub handle: Option<String>,
    /// A count or a percentage.
    pub count: String,
    /// When it ends, if it does.
    #[schemars(with = "Option<String>")]
    pub ends: Option<Timestamp>,
    /// The operator, or for a throttle the rule, that set it.
    pub by: String,
    /// Whether it is a throttle.
    pub throttle: bool,
}

/// Whom an override is for, and what they get now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct OverrideEffect {
    /// The rule.
    pub rule: String,
    /// The key, unless it is for the whole rule.
    pub subject: Option<String>,
    /// The count in force, with all else that has a say in it.
    pub limit: u64,
    /// The rule's limit in words with that count, such as `10 per minute`.
    pub limit_in_words: String,
    /// Where that count comes from, step by step.
    pub sources: Vec<String>,
    /// What the operator may not expect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl KeyLimit {
    /// `key` has a value for each part of the rule's key, or none for the whole rule. `count` is
    /// such as `500` or `50%`. Without a `length` it has no end.
    pub fn new(
        key: impl IntoIterator<Item = impl Into<String>>,
        count: impl ToString,
        length: Option<Duration>,
    ) -> Self {
        Self { key: key.into_iter().map(Into::into).collect(), count: count.to_string(), length }
    }
}

impl Limiter {
    /// A page of the overrides, of all rules or of one, as [`bans`](Self::bans) gives one.
    pub async fn limits(
        &self,
        rule: Option<&str>,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<LimitEntry>, Error> {
        let policy = self.policy();
        let entry = |record: &Record, mask: &Mask| {
            entry_of(record, &policy, mask)
                .filter(|entry| rule.is_none_or(|rule| entry.rule.eq_ignore_ascii_case(rule)))
        };
        self.engine().list(&Override::group(rule), after, length, entry).await
    }

    /// Whom `key` names under `rule`, as in a [`KeyLimit`], and the count in force for them.
    pub fn override_effect(
        &self,
        rule: &str,
        key: &[impl AsRef<str>],
    ) -> Result<OverrideEffect, Error> {
        let (engine, policy) = (self.engine(), self.policy());
        let rule = policy.find_rule(rule).map_err(|error| Error::NotFound(error.to_string()))?;
        let named = engine.overridden_key(rule, key).map_err(Error::Invalid)?;
        let subject = named.as_ref().map(|key| Subject::new(rule.key(), key));
        let forecast = engine.at_this_moment(|context| {
            policy.forecast(rule, &named.unwrap_or_default(), &[], None, context)
        });
        let is_text = subject.as_ref().is_some_and(|subject| subject.range().is_none());
        let note = match key {
            _ if !forecast.can_match() => {
                Some("the rule never counts this client, so this has no effect".into())
            }
            _ if rule.is_shadow() => Some("the rule is a shadow, so it refuses nobody".into()),
            [only] if is_text && parse_address(only.as_ref()).is_some() => Some(format!(
                "this is for a {} that reads {1}; for requests from that address that have none, give the key as ip={1}",
                rule.key(),
                only.as_ref().trim(),
            )),
            _ => None,
        };
        Ok(OverrideEffect {
            rule: rule.name().into(),
            subject: subject.map(|subject| engine.mask().name(&subject)),
            limit: forecast.count,
            limit_in_words: rule.count_in_words(forecast.count),
            sources: forecast.sources,
            note,
        })
    }
}

impl Operator<'_> {
    /// Sets overrides of `rule`: all of them, or none if one is wrong. Usage so far is kept.
    pub async fn set_limits(&self, rule: &str, limits: &[KeyLimit]) -> Result<(), Error> {
        let (now, policy) = (self.engine()?.store.now(), self.engine.policy.load_full());
        let rule = policy.find_rule(rule).map_err(|error| Error::NotFound(error.to_string()))?;
        // A key may be the id of a record that another node has only just stored.
        self.engine.store.catch_up().await;
        let records = each(limits, |limit| {
            let amount = limit.count.parse::<Amount>().map_err(|error| error.to_string())?;
            if matches!(amount, Amount::Count(count) if count > rule.greatest_count()) {
                return Err(format!("this rule counts to at most {}", rule.greatest_count()));
            }
            let change = rule.new_override(
                self.engine.overridden_key(rule, &limit.key)?,
                amount,
                ends(now, limit.length)?,
                self.name,
            );
            Ok(Record::Override(Arc::new(change)))
        })?;
        self.store_all(records, |record| self.limit_entry(Action::LimitSet, record)).await
    }

    /// Removes the overrides and throttles of `key`, or with no key those of the whole rule. With
    /// `only_timed`, a lasting one stays. `rule` may also be an override's id. Returns what went.
    pub async fn unset_limit(
        &self,
        rule: &str,
        key: &[impl AsRef<str>],
        only_timed: bool,
    ) -> Result<Vec<LimitEntry>, Error> {
        let (store, policy) = (&self.engine()?.store, self.engine.policy.load_full());
        let ids = match (policy.find_rule(rule), self.engine.mask().parse_id(rule)) {
            (Ok(rule), _) => policy
                .override_ids(rule, self.engine.overridden_key(rule, key).map_err(Error::Invalid)?),
            (Err(_), Some(id)) => vec![id],
            (Err(advice), None) => return Err(Error::NotFound(advice.to_string())),
        };
        store.catch_up().await;
        let found = ids.into_iter().filter_map(|id| store.replica.read().get(id).cloned());
        let goes = |record: &Record| matches!(record, Record::Override(change) if !(only_timed && change.tier == Tier::Lasting));
        let records: Vec<Record> = found.filter(goes).collect();
        if records.is_empty() {
            return Err(Error::NotFound("there is no such override".into()));
        }
        store
            .commit(
                records
                    .iter()
                    .map(|record| {
                        Change::remove(record.id(), self.limit_entry(Action::LimitUnset, record))
                    })
                    .collect(),
            )
            .await?;
        Ok(records
            .iter()
            .filter_map(|record| entry_of(record, &policy, &self.engine.mask()))
            .collect())
    }

    pub(super) fn limit_entry(&self, action: Action, record: &Record) -> AuditEntry {
        let limit = entry_of(record, &self.engine.policy.load(), &self.engine.mask())
            .expect("it is an override");
        self.entry(
            action,
            limit.subject.as_deref().unwrap_or("all keys"),
            Some(&limit.rule),
            Some(limit.detail()),
        )
    }
}

impl LimitEntry {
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

impl Engine {
    /// The key that `values` name, or `None` for the whole rule if there are none.
    fn overridden_key(
        &self,
        rule: &Rule,
        values: &[impl AsRef<str>],
    ) -> Result<Option<Key>, String> {
        (!values.is_empty()).then(|| self.key_of(rule, values, None)).transpose()
    }
}

/// Whom an override is for. It stores only the sources of its key, so how they are normalized
/// comes from its rule.
pub(super) fn subject_of(change: &Override, policy: &Policy) -> Option<Subject> {
    match (change.subject()?, policy.rule(&change.rule)) {
        (Subject::Key(spec, key), Some(rule)) if spec.to_string() == rule.key().to_string() => {
            Some(Subject::Key(rule.key().clone(), key))
        }
        (subject, _) => Some(subject),
    }
}

fn entry_of(record: &Record, policy: &Policy, mask: &Mask) -> Option<LimitEntry> {
    if let Record::Override(change) = record {
        Some(LimitEntry::new(change, policy, mask))
    } else {
        None
    }
}
