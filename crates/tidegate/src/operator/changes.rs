//! The operator, and what all of its changes share.

use std::collections::HashMap;
use std::time::Duration;

use tidegate_core::records::Record;
use tidegate_core::time::timestamp;

use crate::engine::Engine;
use crate::entries::{Action, AuditEntry};
use crate::error::Error;
use crate::store::Change;

const LONGEST_REASON: usize = 1_000;
const LONGEST_CHANGE: Duration = Duration::from_secs(36_500 * 86_400);
/// More overrides or attrs at once are one entry of the audit trail, or they would flush it.
const MOST_ITEMIZED: usize = 20;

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
    pub(super) engine: &'a Engine,
    pub(super) name: &'a str,
    pub(super) reason: &'a str,
}

impl<'a> Operator<'a> {
    pub(crate) fn new(engine: &'a Engine, name: &'a str) -> Self {
        Self { engine, name, reason: "" }
    }

    /// Gives the changes a reason, of at most 1,000 bytes.
    pub fn because(self, reason: &'a str) -> Self {
        Self { reason: reason.trim(), ..self }
    }

    pub(super) fn engine(&self) -> Result<&'a Engine, Error> {
        match self.reason.len() > LONGEST_REASON {
            true => Err(Error::Invalid(format!("a reason may be at most {LONGEST_REASON} bytes"))),
            false => Ok(self.engine),
        }
    }

    pub(super) fn entry(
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
    pub(super) async fn store_all(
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
pub(super) fn ends(now: u64, length: Option<Duration>) -> Result<Option<u64>, Error> {
    match length {
        Some(length) if length.as_millis() == 0 || length > LONGEST_CHANGE => {
            Err(Error::Invalid("a length of time must be from 1 ms to 100 years".into()))
        }
        _ => Ok(length.map(|length| now + length.as_millis() as u64)),
    }
}

/// Makes something of every item, or else says which one is wrong.
pub(super) fn each<I, T>(
    items: &[I],
    make: impl Fn(&I) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let numbered = |index: usize, error: Error| {
        if items.len() > 1 { Error::Invalid(format!("item {}: {error}", index + 1)) } else { error }
    };
    items
        .iter()
        .enumerate()
        .map(|(index, item)| make(item).map_err(|error| numbered(index, error)))
        .collect()
}
