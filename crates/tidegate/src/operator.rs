//! What operators look at and change.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_core::ban::{Ban, Cause, Scope};
use tidegate_core::live::{Live, Record, RecordId};
use tidegate_core::{Cell, Key, Op, Rule, Standing, Subject};

use crate::ledger::{Action, AuditEntry, BanEntry, Change, Edit, Page, Trail, timestamp};
use crate::limiter::Engine;
use crate::{Error, Limiter};

const LONGEST_REASON: usize = 1_000;
const LONGEST_PAGE: usize = 1_000;
const LONGEST_BAN: Duration = Duration::from_secs(36_500 * 86_400);

/// Someone who makes changes, which hold on every node and join the audit trail.
///
/// A *subject* is `203.0.113.7`, `203.0.113.0/24`, or a key in any spelling, such as
/// `query.user=alice`. The parts of a key are joined by `&`.
///
/// ```
/// # use std::time::Duration;
/// # use tidegate::{Limiter, Reason, Request};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = Limiter::from_toml("").await?;
/// let operator = limiter.operator("on-call").because("scraping");
/// operator.ban(&["203.0.113.0/24"], Some(Duration::from_secs(3600))).await?;
///
/// let verdict = limiter.check(&Request::new().ip([203, 0, 113, 7])).await?;
/// assert_eq!(verdict.reason(), Reason::Banned);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Operator<'a> {
    limiter: &'a Limiter,
    name: &'a str,
    reason: &'a str,
}

/// One key under one rule.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CounterName {
    /// The rule's name.
    pub rule: String,
    /// A value for each part of its key, in any spelling.
    pub key: Vec<String>,
    /// The address that stands in for any part that is left out or empty.
    pub ip: Option<IpAddr>,
}

/// How much of its limit a key has used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The rule.
    pub rule: String,
    /// The key.
    pub subject: String,
    /// The count in force.
    pub limit: u64,
    /// How much counts now.
    pub used: u64,
    /// How much of that is reserved by attempts in flight.
    pub in_flight: u64,
    /// How much more may be used now.
    pub remaining: u64,
    /// How long until more comes.
    pub reset_after_ms: u64,
    /// The bans on the key.
    pub bans: Vec<BanEntry>,
}

impl Limiter {
    /// Makes changes under this name.
    pub fn operator<'a>(&'a self, name: &'a str) -> Operator<'a> {
        Operator { limiter: self, name, reason: "" }
    }

    /// Up to `length` (at most 1,000) of the bans that hold, from this node's copy. `after` is the
    /// `next` of the page before.
    pub async fn bans(&self, after: Option<&str>, length: usize) -> Result<Page<BanEntry>, Error> {
        let place = |text: &str| {
            text.split_once('-').and_then(|(started, id)| started.parse().ok().zip(id.parse().ok()))
        };
        let after = after.map(|text| place(text).ok_or_else(Error::bad_place)).transpose()?;
        self.0.store.catch_up().await;
        let (now, live) = (self.0.store.now(), self.0.store.replica.read());
        let holding = live.bans().newest_first(after).filter(|ban| ban.holds_at(now));
        Ok(Page::of(
            holding.map(|ban| (format!("{}-{}", ban.started, ban.id()), (&**ban).into())),
            length.clamp(1, LONGEST_PAGE),
        ))
    }

    /// How many bans hold.
    pub fn ban_count(&self) -> usize {
        let now = self.0.store.now();
        self.0
            .store
            .replica
            .read()
            .bans()
            .newest_first(None)
            .filter(|ban| ban.holds_at(now))
            .count()
    }

    /// A page of an audit trail, as [`bans`](Self::bans) gives one.
    pub async fn audit(
        &self,
        trail: Trail,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AuditEntry>, Error> {
        self.0.store.audit(trail, after, length.clamp(1, LONGEST_PAGE)).await
    }

    /// Looks at a counter, and charges nothing.
    pub async fn usage(&self, counter: &CounterName) -> Result<Usage, Error> {
        let Engine { store, .. } = &*self.0;
        let (rule, key) = self.0.find(counter)?;
        let looks =
            [Cell::Usage, Cell::Pending].map(|cell| rule.charge(cell, key.clone(), Op::Look, 0));
        let outcome = store.apply(&looks).await?;
        store.catch_up().await;
        let (used, subject) = (outcome.readings[0].used, Subject::new(rule.key(), &key));
        let standing = Standing::new(&looks[0], &outcome.readings[0], true, outcome.now);
        Ok(Usage {
            rule: rule.name().into(),
            subject: subject.to_string(),
            limit: standing.limit(),
            used,
            in_flight: used - outcome.settled(&looks, 0),
            remaining: standing.remaining(),
            reset_after_ms: standing.reset_after().unwrap_or_default().as_millis() as u64,
            bans: covering(&store.replica.read(), &subject, outcome.now),
        })
    }
}

impl<'a> Operator<'a> {
    /// Gives the changes a reason, of at most 1,000 bytes.
    pub fn because(self, reason: &'a str) -> Self {
        Self { reason: reason.trim(), ..self }
    }

    /// Bans each of `subjects` from everything, for `length` or else with no end. Returns the ban
    /// that then stands on each, which is an earlier one if that is longer.
    pub async fn ban(
        &self,
        subjects: &[impl AsRef<str>],
        length: Option<Duration>,
    ) -> Result<Vec<BanEntry>, Error> {
        let Engine { policy, store, .. } = self.engine()?;
        if length.is_some_and(|length| length.as_millis() == 0 || length > LONGEST_BAN) {
            return Err(Error::Invalid("a ban's length must be from 1 ms to 100 years".into()));
        }
        let started = store.now();
        let (mut changes, mut ids) = (Vec::new(), Vec::new());
        for text in subjects.iter().map(AsRef::as_ref) {
            let subject = policy.subjects(text).map_err(Error::Invalid)?.swap_remove(0);
            let cause = Cause::Manual { by: self.name.into(), reason: self.reason.into() };
            let ban = Ban {
                subject,
                scope: Scope::All,
                started,
                ends: length.map(|length| started + length.as_millis() as u64),
                cause,
            };
            let (id, yields_after, entry) = (ban.id(), ban.end(), Some(AuditEntry::of_ban(&ban)));
            changes.push(Change {
                edit: Some(Edit { id, record: Some(Record::Ban(Arc::new(ban))), yields_after }),
                entry,
            });
            ids.push(id);
        }
        store.commit(changes).await?;
        Ok(ids
            .into_iter()
            .filter_map(|id| ban_with(&store.replica.read(), id))
            .map(|ban| (&*ban).into())
            .collect())
    }

    /// Lifts every ban on `subject`, which may also be a ban's id. It clears the counts that led
    /// to them, and forgets the strikes. Returns the bans.
    pub async fn unban(&self, subject: &str) -> Result<Vec<BanEntry>, Error> {
        let Engine { policy, store, .. } = self.engine()?;
        store.catch_up().await;
        let subjects = match subject.trim().parse::<RecordId>() {
            Ok(id) => ban_with(&store.replica.read(), id)
                .map(|ban| ban.subject.clone())
                .into_iter()
                .collect(),
            Err(_) => policy.subjects(subject).map_err(Error::Invalid)?,
        };
        let bans: Vec<Arc<Ban>> = subjects
            .iter()
            .flat_map(|subject| store.replica.read().bans().on(subject).to_vec())
            .collect();
        if bans.is_empty() {
            return Err(Error::NotFound(not_banned(
                &store.replica.read(),
                subjects.first(),
                store.now(),
            )));
        }
        // The counts go first, or the client's next request would start the ban again.
        for ban in &bans {
            if let Cause::Rule { rule, key, .. } = &ban.cause
                && let Some(rule) = policy.rule(rule)
            {
                self.limiter.0.clear(rule, key).await?;
            }
        }
        let changes = bans.iter().map(|ban| Change {
            edit: Some(Edit { id: ban.id(), record: None, yields_after: u64::MAX }),
            entry: Some(AuditEntry {
                ban: Some((&**ban).into()),
                ..self.entry(Action::Unban, &ban.subject, ban.rule())
            }),
        });
        store.commit(changes.collect()).await?;
        Ok(bans.iter().map(|ban| (&**ban).into()).collect())
    }

    /// Clears a counter, and returns its usage afterwards. Bans stay.
    pub async fn reset(&self, counter: &CounterName) -> Result<Usage, Error> {
        let engine = self.engine()?;
        let (rule, key) = engine.find(counter)?;
        engine.clear(rule, &key).await?;
        let entry = self.entry(Action::Reset, &Subject::new(rule.key(), &key), Some(rule.name()));
        engine.store.commit(vec![Change { edit: None, entry: Some(entry) }]).await?;
        self.limiter.usage(counter).await
    }

    fn engine(&self) -> Result<&'a Engine, Error> {
        match self.reason.len() > LONGEST_REASON {
            true => Err(Error::Invalid(format!("a reason may be at most {LONGEST_REASON} bytes"))),
            false => Ok(&self.limiter.0),
        }
    }

    fn entry(&self, action: Action, subject: &Subject, rule: Option<&str>) -> AuditEntry {
        AuditEntry {
            time: timestamp(self.limiter.0.store.now()),
            by: Some(self.name.into()),
            action,
            subject: subject.to_string(),
            rule: rule.map(String::from),
            reason: Some(self.reason.to_owned()).filter(|reason| !reason.is_empty()),
            ban: None,
        }
    }
}

impl Engine {
    fn find(&self, counter: &CounterName) -> Result<(&Rule, Key), Error> {
        let rule = self.policy.find_rule(&counter.rule).map_err(Error::NotFound)?;
        Ok((rule, rule.key().key(&counter.key, counter.ip).map_err(Error::Invalid)?))
    }

    async fn clear(&self, rule: &Rule, key: &Key) -> Result<(), Error> {
        let clears = [Cell::Usage, Cell::Pending, Cell::Failures]
            .map(|cell| rule.charge(cell, key.clone(), Op::Clear, 0));
        // What was counted there during an outage would count again in the next.
        self.store.memory.apply(&clears);
        self.store.apply(&clears).await.map(drop)
    }
}

fn ban_with(live: &Live, id: RecordId) -> Option<Arc<Ban>> {
    live.get(id).map(|Record::Ban(ban)| ban.clone())
}

/// The bans that hold on a subject, or on a range around it.
fn covering(live: &Live, subject: &Subject, now: u64) -> Vec<BanEntry> {
    let bans: Vec<&Arc<Ban>> = match subject {
        Subject::Range(range) => live.bans().around(range.first()).collect(),
        Subject::Key(..) => live.bans().on(subject).iter().collect(),
    };
    bans.into_iter().filter(|ban| ban.holds_at(now)).map(|ban| (&**ban).into()).collect()
}

fn not_banned(live: &Live, subject: Option<&Subject>, now: u64) -> String {
    let Some(subject) = subject else { return "there is no ban with this id".into() };
    match covering(live, subject, now).first() {
        Some(other) => {
            format!("there is no ban on exactly {subject}, but there is one on {}", other.subject)
        }
        None => format!("there is no ban on {subject}"),
    }
}
