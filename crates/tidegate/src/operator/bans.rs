//! Starting, lifting and listing bans.

use std::sync::Arc;
use std::time::Duration;

use tidegate_core::key::Subject;
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::records::{Ban, Cause, Record, Scope};

use super::changes::{Operator, each, ends};
use super::counters::clear_counters;
use super::listing::covering;
use super::naming::named_subjects;
use crate::entries::{Action, AuditEntry, BanEntry};
use crate::error::Error;
use crate::store::Change;

impl Operator<'_> {
    /// Bans each of `subjects` from everything, for `length` or else with no end. Returns the ban
    /// that then stands on each, which is an earlier one if that is longer.
    pub async fn ban(
        &self,
        subjects: &[impl AsRef<str>],
        length: Option<Duration>,
    ) -> Result<Vec<BanEntry>, Error> {
        self.ban_subjects(
            each(subjects, |text| Ok(named_subjects(self.engine, text.as_ref())?.swap_remove(0)))?,
            length,
        )
        .await
    }

    /// Lifts every ban on `subject`, which may also be a ban's id. It clears the counts that led
    /// to them, and forgets the strikes. Returns the bans.
    pub async fn unban(&self, subject: &str) -> Result<Vec<BanEntry>, Error> {
        let subjects = match self.engine.mask().parse_id(subject) {
            Some(id) => {
                self.engine.store.catch_up().await;
                self.engine
                    .store
                    .replica
                    .read()
                    .ban(id)
                    .map(|ban| ban.subject.clone())
                    .into_iter()
                    .collect()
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
        let store = &self.engine()?.store;
        let mask = self.engine.mask();
        let started = store.now();
        let ends = ends(started, length)?;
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
            let standing = store.replica.read().ban(wanted.id()).unwrap_or(wanted).clone();
            let kept =
                (standing.end() > wanted.end()).then_some("an earlier ban is longer, so it stands");
            BanEntry {
                note: caution(&policy, &wanted.subject).or(kept).map(String::from),
                ..BanEntry::new(&standing, &mask)
            }
        });
        Ok(entries.collect())
    }

    /// Lifts the bans on `subjects`, and clears the counts behind them under the rules that it `may_clear`.
    pub(super) async fn unban_subjects(
        &self,
        subjects: &[Subject],
        may_clear: impl Fn(&Rule) -> bool,
    ) -> Result<Vec<BanEntry>, Error> {
        let mask = self.engine.mask();
        let (store, policy) = (&self.engine()?.store, self.engine.policy.load_full());
        store.catch_up().await;
        let bans: Vec<Arc<Ban>> = subjects
            .iter()
            .flat_map(|subject| store.replica.read().bans().subjects.on(subject).to_vec())
            .collect();
        let other_ban = |subject| {
            covering(&store.replica.read(), subject, store.now(), &mask)
                .into_iter()
                .next()
                .map(|ban| ban.subject)
        };
        if bans.is_empty() {
            return Err(Error::NotFound(
                match subjects.first().map(|subject| (mask.name(subject), other_ban(subject))) {
                    None => "there is no ban with this id".into(),
                    Some((subject, Some(other))) => {
                        format!("there is no ban on exactly {subject}, but there is one on {other}")
                    }
                    Some((subject, None)) => format!(
                        "there is no ban on {subject}; one on a secret or on several parts can be lifted by its id"
                    ),
                },
            ));
        }
        // The counts go first, or the client's next request would start the ban again.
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
                    ..self.entry(Action::Unban, mask.name(&ban.subject), ban.rule(), None)
                },
            )
        });
        store.commit(changes.collect()).await?;
        let note = |ban: &'_ Ban| {
            covering(&store.replica.read(), &ban.subject, store.now(), &mask)
                .first()
                .map(|other| format!("the ban on {} still covers it", other.subject))
        };
        Ok(bans
            .iter()
            .map(|ban| BanEntry { note: note(ban), ..BanEntry::new(ban, &mask) })
            .collect())
    }
}

fn caution(policy: &Policy, subject: &Subject) -> Option<&'static str> {
    let Subject::Range(range) = subject else { return None };
    let clients = &policy.clients;
    (clients.allow.contains(range.first()).then_some("clients on the allow list are never banned"))
        .or(clients
            .trusted_proxies
            .contains(range.first())
            .then_some("this is a trusted proxy: its own requests are now refused"))
}
