//! Starting and lifting bans.

use std::sync::Arc;
use std::time::Duration;

use tidegate_core::key::Subject;
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::records::{Ban, Cause, Record, Scope};

use super::changes::{Operator, convert_each, end_time};
use super::counters::clear_counters;
use super::listing::covering_bans;
use super::naming::named_subjects;
use crate::entries::{Action, AuditEntry, BanEntry};
use crate::error::Error;
use crate::store::Change;

impl Operator<'_> {
    /// Bans each of `subjects` from everything, for `length` or else with no end. Returns the ban
    /// that is then active on each, which is an earlier ban if that one lasts longer.
    pub async fn ban(
        &self,
        subjects: &[impl AsRef<str>],
        length: Option<Duration>,
    ) -> Result<Vec<BanEntry>, Error> {
        let subjects = convert_each(subjects, |text| {
            Ok(named_subjects(self.engine, text.as_ref())?.swap_remove(0))
        })?;
        self.ban_subjects(subjects, length).await
    }

    /// Lifts every ban on `subject`, which may also be a ban's id. It clears the counts that led
    /// to them, and forgets the strikes. Returns the lifted bans.
    pub async fn unban(&self, subject: &str) -> Result<Vec<BanEntry>, Error> {
        let subjects = match self.engine.mask().parse_id(subject) {
            Some(id) => {
                self.engine.store.catch_up().await;
                let records = self.engine.store.replica.read();
                records.ban(id).map(|ban| ban.subject.clone()).into_iter().collect()
            }
            None => named_subjects(self.engine, subject)?,
        };
        self.unban_subjects(&subjects, |_| true).await
    }

    pub(super) async fn ban_subjects(
        &self,
        subjects: Vec<Subject>,
        length: Option<Duration>,
    ) -> Result<Vec<BanEntry>, Error> {
        self.check_reason()?;
        let store = &self.engine.store;
        let mask = self.engine.mask();
        let started = store.now();
        let ends = end_time(started, length)?;
        let cause = Cause::Manual { by: self.name.into(), reason: self.reason.into() };
        let ban = |subject| {
            Arc::new(Ban { subject, scope: Scope::All, started, ends, cause: cause.clone() })
        };
        let bans: Vec<Arc<Ban>> = subjects.into_iter().map(ban).collect();
        let changes = bans.iter().map(|ban| {
            Change::put(Record::Ban(ban.clone()), ban.end(), Some(AuditEntry::of_ban(ban, &mask)))
        });
        store.commit(changes.collect()).await?;

        let policy = self.engine.policy.load();
        let entries = bans.iter().map(|wanted| {
            let active = store.replica.read().ban(wanted.id()).unwrap_or(wanted).clone();
            let longer_ban_note =
                (active.end() > wanted.end()).then_some("an earlier ban is longer, so it stands");
            BanEntry {
                note: ban_warning(&policy, &wanted.subject).or(longer_ban_note).map(String::from),
                ..BanEntry::new(&active, &mask)
            }
        });
        Ok(entries.collect())
    }

    /// Lifts the bans on `subjects`. It also clears the count that led to each ban, if `may_clear`
    /// accepts its rule.
    pub(super) async fn unban_subjects(
        &self,
        subjects: &[Subject],
        may_clear: impl Fn(&Rule) -> bool,
    ) -> Result<Vec<BanEntry>, Error> {
        self.check_reason()?;
        let mask = self.engine.mask();
        let store = &self.engine.store;
        let policy = self.engine.policy.load_full();
        store.catch_up().await;
        let bans: Vec<Arc<Ban>> = subjects
            .iter()
            .flat_map(|subject| store.replica.read().bans().subjects.on(subject).to_vec())
            .collect();
        let covering_ban = |subject: &Subject| {
            covering_bans(&store.replica.read(), subject, store.now(), &mask).into_iter().next()
        };
        if bans.is_empty() {
            let Some(subject) = subjects.first() else {
                return Err(Error::NotFound("there is no ban with this id".into()));
            };
            let name = mask.name(subject);
            return Err(Error::NotFound(match covering_ban(subject) {
                Some(other) => format!(
                    "there is no ban on exactly {name}, but there is one on {}",
                    other.subject
                ),
                None => format!(
                    "there is no ban on {name}; one on a secret or on several parts can be lifted by its id"
                ),
            }));
        }
        // The counts are cleared first, or the client's next request would start the ban again.
        for ban in &bans {
            if let Cause::Rule { rule, key, .. } = &ban.cause
                && let Some(rule) = policy.rule(rule).filter(|rule| may_clear(rule))
            {
                clear_counters(self.engine, rule, key).await?;
            }
        }
        let changes = bans.iter().map(|ban| {
            Change::remove(
                ban.id(),
                AuditEntry {
                    ban: Some(BanEntry::new(ban, &mask)),
                    ..self.audit_entry(Action::Unban, mask.name(&ban.subject), ban.rule(), None)
                },
            )
        });
        store.commit(changes.collect()).await?;
        let entries = bans.iter().map(|ban| {
            let note = covering_ban(&ban.subject)
                .map(|other| format!("the ban on {} still covers it", other.subject));
            BanEntry { note, ..BanEntry::new(ban, &mask) }
        });
        Ok(entries.collect())
    }
}

/// Returns a warning if a ban on `subject` may not do what the operator expects.
fn ban_warning(policy: &Policy, subject: &Subject) -> Option<&'static str> {
    let Subject::Range(range) = subject else { return None };
    if policy.clients.allow.contains(range.first()) {
        Some("clients on the allow list are never banned")
    } else if policy.clients.trusted_proxies.contains(range.first()) {
        Some("this is a trusted proxy: its own requests are now refused")
    } else {
        None
    }
}
