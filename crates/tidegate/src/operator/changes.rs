//! The [`Operator`] type, and the checks and audit entries that all of its changes need.

use std::collections::HashMap;
use std::time::Duration;

use tidegate_core::records::Record;
use tidegate_core::time::timestamp;

use crate::engine::Engine;
use crate::entries::{Action, AuditEntry};
use crate::error::Error;
use crate::store::Change;

const MAX_REASON_BYTES: usize = 1_000;
/// The longest that a timed ban, override or signal may last.
const MAX_LENGTH: Duration = Duration::from_secs(36_500 * 86_400);
/// A larger batch of overrides or attrs gets one audit entry in all, so that it does not push the
/// other entries out of the trail.
const MAX_AUDITED_SINGLY: usize = 20;

/// Makes changes under one name. They apply on every node, and are added to the audit trail.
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

    /// Fails if the reason is too long to store. Every change calls this first.
    pub(super) fn check_reason(&self) -> Result<(), Error> {
        if self.reason.len() > MAX_REASON_BYTES {
            return Err(Error::Invalid(format!(
                "a reason may be at most {MAX_REASON_BYTES} bytes"
            )));
        }
        Ok(())
    }

    /// Returns the audit entry for a change that this operator makes now.
    pub(super) fn audit_entry(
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

    /// Stores `records`, each with its own audit `entry` or, if they are many, with one entry that
    /// counts them.
    pub(super) async fn store_records(
        &self,
        records: Vec<Record>,
        entry: impl Fn(&Record) -> AuditEntry,
    ) -> Result<(), Error> {
        let count = records.len();
        let mut seen = HashMap::new();
        let conflict = records.iter().find(|record| {
            seen.insert(record.id(), *record).is_some_and(|earlier| earlier != *record)
        });
        if let Some(record) = conflict {
            return Err(Error::Invalid(format!(
                "{} is given twice, with different values",
                entry(record).subject
            )));
        }
        let summary = records.first().filter(|_| count > MAX_AUDITED_SINGLY).map(|first| {
            Change::note(AuditEntry {
                subject: "many".into(),
                detail: Some(format!("{count} at once")),
                ..entry(first)
            })
        });
        let changes = records.into_iter().map(|record| {
            let entry = (count <= MAX_AUDITED_SINGLY).then(|| entry(&record));
            Change::put(record, u64::MAX, entry)
        });
        self.engine.store.commit(changes.chain(summary).collect()).await
    }
}

/// Returns when a change ends that is made `now` and lasts for `length`.
pub(super) fn end_time(now: u64, length: Option<Duration>) -> Result<Option<u64>, Error> {
    match length {
        Some(length) if length.as_millis() == 0 || length > MAX_LENGTH => {
            Err(Error::Invalid("a length of time must be from 1 ms to 100 years".into()))
        }
        _ => Ok(length.map(|length| now + length.as_millis() as u64)),
    }
}

/// Converts every item. If there are several, an error gives the number of the wrong one.
pub(super) fn convert_each<I, T>(
    items: &[I],
    convert: impl Fn(&I) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let numbered = |index: usize, error: Error| {
        if items.len() > 1 { Error::Invalid(format!("item {}: {error}", index + 1)) } else { error }
    };
    items
        .iter()
        .enumerate()
        .map(|(index, item)| convert(item).map_err(|error| numbered(index, error)))
        .collect()
}
