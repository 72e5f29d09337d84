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

use tidegate_core::live::Record;
use tidegate_core::{Key, Mask, Rule, Subject, timestamp};

use crate::engine::Engine;
use crate::ledger::{Action, AuditEntry, Change, Page, Trail};
use crate::{Error, Limiter};
pub use attrs::{AttrEntry, SubjectAttrs};
pub use counters::{CounterName, Explanation, Usage};
pub use limits::{KeyLimit, LimitEntry, OverrideEffect};
pub use signals::SignalEntry;
pub use support::{ClientKey, Findings, Forgiveness};

const LONGEST_REASON: usize = 1_000;
const LONGEST_PAGE: usize = 1_000;
const LONGEST_CHANGE: Duration = Duration::from_secs(36_500 * 86_400);
/// More overrides or attrs at once are one entry of the audit trail, or they would flush it.
const MOST_ITEMIZED: usize = 20;

/// Someone who makes changes, which hold on every node and join the audit trail.
///
/// A *subject* is `203.0.113.7`, `203.0.113.0/24`, or a key in any spelling, such as
/// `query.user=alice`. The parts of a key are joined by `&`.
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
        self.policy.load().subjects(&self.store.mask.load().unseal(text)?)
    }

    /// The key of `rule` that an operator's `values` name.
    fn key_of(
        &self,
        rule: &Rule,
        values: &[impl AsRef<str>],
        address: Option<IpAddr>,
    ) -> Result<Key, String> {
        match values {
            [only] => rule.key().key(&[self.store.mask.load().unseal(only.as_ref())?], address),
            _ => rule.key().key(values, address),
        }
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
        let (now, live) = (self.store.now(), self.store.replica.read());
        let holding = live.group(group, after).filter(|(_, record)| now < record.end());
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
