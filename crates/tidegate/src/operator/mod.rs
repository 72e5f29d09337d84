//! What operators look at and change.

mod attrs;
mod bans;
mod counters;
mod identify;
#[cfg(feature = "redis")]
mod inbox;
mod limits;
mod signals;
mod support;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tidegate_core::key::{Key, Subject};
use tidegate_core::policy::Rule;
use tidegate_core::records::{Mask, Record, RecordId};
use tidegate_core::time::timestamp;

use crate::engine::Engine;
use crate::ledger::{Action, AuditEntry, Change, Page, Trail};
use crate::{Error, Limiter};
pub use attrs::{AttrEffect, AttrEntry, SubjectAttrs};
pub use counters::{CounterName, Explanation, Usage};
pub use limits::{KeyLimit, LimitEntry, OverrideEffect};
pub use signals::SignalEntry;
pub use support::{ClientKey, Findings, Forgiveness};

const LONGEST_REASON: usize = 1_000;
const LONGEST_PAGE: usize = 1_000;
const LONGEST_CHANGE: Duration = Duration::from_secs(36_500 * 86_400);
/// More overrides or attrs at once are one entry of the audit trail, or they would flush it.
const MOST_ITEMIZED: usize = 20;
const UNKNOWN_ID: &str = "no ban, override or attr has this id: it may have ended or been removed";

/// Someone who makes changes, which hold on every node and join the audit trail.
///
/// A *subject* is `203.0.113.7`, `203.0.113.0/24`, or a key in any spelling, such as
/// `query.user=alice`. The parts of a key are joined by `&`. The `handle` or the `id` of a listed
/// ban, override or attr stands for its subject.
///
/// ```
/// # use std::time::Duration;
/// # use tidegate::{KeyLimit, Limiter, Reason, Request};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::from_toml("rule = [{ name = 'api', key = 'attr.user', limit = '100/1m' }]").await?;
/// let operator = limiter.operator("on-call").because("scraping");
/// let hour = Some(Duration::from_secs(3600));
///
/// operator.ban(&["203.0.113.0/24"], hour).await?;
/// assert_eq!(limiter.check(&Request::new().ip([203, 0, 113, 7])).await?.reason(), Reason::Banned);
///
/// operator.set_limits("api", &[KeyLimit::new(["alice"], "10%", hour)]).await?;
/// assert_eq!(limiter.check(&Request::new().attr("user", "alice")).await?.limit(), Some(10));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Operator<'a> {
    engine: &'a Engine,
    name: &'a str,
    reason: &'a str,
}

impl Limiter {
    /// Makes changes under this name.
    pub fn operator<'a>(&'a self, name: &'a str) -> Operator<'a> {
        Operator { engine: self.engine(), name, reason: "" }
    }

    /// A page of an audit trail, newest first, as [`bans`](Self::bans) gives one.
    pub async fn audit(
        &self,
        trail: Trail,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AuditEntry>, Error> {
        let mut page = self.engine().store.audit(trail, after, page_length(length)).await?;
        let mask = self.engine().mask();
        for entry in &mut page.items {
            entry.mask_plain_digests(&mask);
        }
        Ok(page)
    }
}

impl Engine {
    pub(crate) fn mask(&self) -> Arc<Mask> {
        self.store.mask.load_full()
    }

    /// What an operator's `text` can mean as a subject.
    fn subjects(&self, text: &str) -> Result<Vec<Subject>, String> {
        if let Some(subject) = self.subject_of_id(text)? {
            return Ok(vec![subject]);
        }
        let mask = self.store.mask.load();
        if mask.parse_id(text).is_some() {
            return Err(UNKNOWN_ID.into());
        }
        mask.unseal(text)
            .and_then(|text| self.policy.load().subjects(&text))
            .map_err(|error| error.to_string())
    }

    /// The subject of the ban, override or attr whose id is `text`. `None` if `text` may be a key's value.
    fn subject_of_id(&self, text: &str) -> Result<Option<Subject>, String> {
        let Some(id) = self.store.mask.load().parse_id(text) else { return Ok(None) };
        let record = self.store.replica.read().get(id).cloned();
        let subject = match record {
            Some(Record::Override(change)) => limits::subject_of(&change, &self.policy.load()),
            Some(record) => record.subject(),
            // Many API keys have the form of a plain id. An encrypted id can be nothing else.
            None if text.trim().parse::<RecordId>().is_ok() => return Ok(None),
            None => return Err(UNKNOWN_ID.into()),
        };
        subject.map(Some).ok_or_else(|| {
            "this is the id of an override for a whole rule, so it names no client or key".into()
        })
    }

    /// The key of `rule` that an operator's `values` name.
    fn key_of(
        &self,
        rule: &Rule,
        values: &[impl AsRef<str>],
        address: Option<IpAddr>,
    ) -> Result<Key, String> {
        for value in values {
            let Some(subject) = self.subject_of_id(value.as_ref())? else { continue };
            if values.len() > 1 {
                return Err("an id stands for a whole key, so give no other part with it".into());
            }
            return rule
                .key()
                .key(&[subject.plain_handle()], address)
                .map_err(|error| error.to_string());
        }
        match values {
            [only] => self
                .store
                .mask
                .load()
                .unseal(only.as_ref())
                .and_then(|only| rule.key().key(&[only], address)),
            _ => rule.key().key(values, address),
        }
        .map_err(|error| error.to_string())
    }

    /// A page of the records in a group that `entry` makes something of.
    async fn list<T>(
        &self,
        group: &[u8],
        after: Option<&str>,
        length: usize,
        entry: impl Fn(&Record, &Mask) -> Option<T>,
    ) -> Result<Page<T>, Error> {
        let mask = self.mask();
        let after = after.map(|id| mask.parse_id(id).ok_or_else(Error::bad_place)).transpose()?;
        self.store.catch_up().await;
        let (now, records) = (self.store.now(), self.store.replica.read());
        let holding = records.group(group, after).filter(|(_, record)| now < record.end());
        Ok(Page::of(
            holding.filter_map(|(id, record)| {
                Some((mask.id(id, record.subject().as_ref()), entry(record, &mask)?))
            }),
            page_length(length),
        ))
    }
}

impl<'a> Operator<'a> {
    /// Gives the changes a reason, of at most 1,000 bytes.
    pub fn because(self, reason: &'a str) -> Self {
        Self { reason: reason.trim(), ..self }
    }

    fn engine(&self) -> Result<&'a Engine, Error> {
        match self.reason.len() > LONGEST_REASON {
            true => Err(Error::Invalid(format!("a reason may be at most {LONGEST_REASON} bytes"))),
            false => Ok(self.engine),
        }
    }

    fn entry(
        &self,
        action: Action,
        subject: impl ToString,
        rule: Option<&str>,
        detail: Option<String>,
    ) -> AuditEntry {
        AuditEntry {
            time: timestamp(self.engine.store.now()),
            by: Some(self.name.into()),
            action,
            subject: subject.to_string(),
            rule: rule.map(String::from),
            detail,
            reason: Some(self.reason.to_owned()).filter(|reason| !reason.is_empty()),
            ban: None,
        }
    }

    /// Stores records, each with its own `entry` or, if they are many, with one that counts them.
    async fn store_all(
        &self,
        records: Vec<Record>,
        entry: impl Fn(&Record) -> AuditEntry,
    ) -> Result<(), Error> {
        let (count, mut seen) = (records.len(), HashMap::new());
        let conflict = records.iter().find(|record| {
            seen.insert(record.id(), *record).is_some_and(|earlier| earlier != *record)
        });
        if let Some(record) = conflict {
            return Err(Error::Invalid(format!(
                "{} is given twice, with different values",
                entry(record).subject
            )));
        }
        let summary = records.first().filter(|_| count > MOST_ITEMIZED).map(|first| {
            Change::note(AuditEntry {
                subject: "many".into(),
                detail: Some(format!("{count} at once")),
                ..entry(first)
            })
        });
        let changes = records.into_iter().map(|record| {
            let entry = (count <= MOST_ITEMIZED).then(|| entry(&record));
            Change::put(record, u64::MAX, entry)
        });
        self.engine.store.commit(changes.chain(summary).collect()).await
    }
}

/// When a change that is made `now` for `length` ends.
fn ends(now: u64, length: Option<Duration>) -> Result<Option<u64>, String> {
    match length {
        Some(length) if length.as_millis() == 0 || length > LONGEST_CHANGE => {
            Err("a length of time must be from 1 ms to 100 years".into())
        }
        _ => Ok(length.map(|length| now + length.as_millis() as u64)),
    }
}

/// Makes something of every item, or else says which one is wrong.
fn each<I, T>(items: &[I], make: impl Fn(&I) -> Result<T, String>) -> Result<Vec<T>, Error> {
    let named = |index: usize, cause| {
        if items.len() > 1 { format!("item {}: {cause}", index + 1) } else { cause }
    };
    items
        .iter()
        .enumerate()
        .map(|(index, item)| make(item).map_err(|cause| Error::Invalid(named(index, cause))))
        .collect()
}

fn page_length(wanted: usize) -> usize {
    wanted.clamp(1, LONGEST_PAGE)
}
