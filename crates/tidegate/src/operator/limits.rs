//! Setting, removing and listing overrides.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::live::{Amount, Override, Record, RecordId, Tier};
use tidegate_core::{Key, Rule, timestamp};

use super::{Operator, each, ends};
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
        let entry = |record: &Record| {
            entry_of(record)
                .filter(|entry| rule.is_none_or(|rule| entry.rule.eq_ignore_ascii_case(rule)))
        };
        self.engine().list(&Override::group(rule), after, length, entry).await
    }
}

impl Operator<'_> {
    /// Sets overrides of `rule`: all of them, or none if one is wrong. Usage so far is kept.
    pub async fn set_limits(&self, rule: &str, limits: &[KeyLimit]) -> Result<(), Error> {
        let (now, policy) = (self.engine()?.store.now(), self.engine.policy.load_full());
        let rule = policy.find_rule(rule).map_err(Error::NotFound)?;
        let records = each(limits, |limit| {
            let amount = limit.count.parse()?;
            if matches!(amount, Amount::Count(count) if count > rule.greatest_count()) {
                return Err(format!("this rule counts to at most {}", rule.greatest_count()));
            }
            let change = Override::new(
                rule,
                key_of(rule, &limit.key)?,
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
        let ids = match (policy.find_rule(rule), rule.trim().parse::<RecordId>()) {
            (Ok(rule), _) => {
                Override::possible_ids(&policy, rule, key_of(rule, key).map_err(Error::Invalid)?)
            }
            (Err(_), Ok(id)) => vec![id],
            (Err(advice), Err(_)) => return Err(Error::NotFound(advice)),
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
        Ok(records.iter().filter_map(entry_of).collect())
    }

    pub(super) fn limit_entry(&self, action: Action, record: &Record) -> AuditEntry {
        let limit = entry_of(record).expect("it is an override");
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
}

impl From<&Override> for LimitEntry {
    fn from(change: &Override) -> Self {
        Self {
            id: change.id().to_string(),
            rule: change.rule.to_string(),
            subject: change.key.as_ref().map(|key| key.subject.to_string()),
            count: change.amount.to_string(),
            ends: change.ends.map(timestamp),
            by: change.by.to_string(),
            throttle: change.tier == Tier::Throttle,
        }
    }
}

fn entry_of(record: &Record) -> Option<LimitEntry> {
    if let Record::Override(change) = record { Some((&**change).into()) } else { None }
}

fn key_of(rule: &Rule, values: &[impl AsRef<str>]) -> Result<Option<Key>, String> {
    (!values.is_empty()).then(|| rule.key().key(values, None)).transpose()
}
