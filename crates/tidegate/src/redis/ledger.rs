//! The fleet's ledger: making changes, and reading the audit trails.

use std::str::FromStr;

use redis::{Cmd, FromRedisValue};
use tokio::time::{Instant, timeout, timeout_at};

use super::link::{NO_ANSWER, PATIENCE, explain};
use super::scripts::LEDGER;
use super::{RedisStore, Shared};
use crate::Error;
use crate::ledger::{AuditEntry, Change, Edit, Page, TRAIL_LENGTH, Trail};

/// The id of an entry of a stream. The default is before all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamId(u64, u64);

/// An entry's id, and its fields and values in turn.
pub(super) type StreamEntry = (String, Vec<String>);

impl RedisStore {
    pub(crate) async fn commit(&self, changes: Vec<Change>) -> Result<Vec<bool>, String> {
        let made = self.shared.commit(&changes).await?;
        // A ban that began during an outage is on this node alone, so no change will come to lift it.
        let unmade =
            changes.iter().zip(&made).filter(|(_, made)| !**made).map(|(change, _)| change);
        let removals =
            unmade.filter(|change| change.edit.as_ref().is_some_and(|edit| edit.record.is_none()));
        self.shared.replica.update(|live| removals.for_each(|removal| _ = removal.apply(live)));
        Ok(made)
    }

    /// The request waits for the write only as long as for a decision. The write goes on.
    pub(crate) async fn commit_at_once(&self, change: Change) {
        let shared = self.shared.clone();
        if shared.replica.update(|live| change.apply(live)) {
            let writing = self.runtime.spawn(async move { shared.commit(&[change]).await });
            // The link logs why Redis fails, and the change holds on this node regardless.
            let _ = timeout(self.shared.timeout, writing).await;
        }
    }

    pub(crate) async fn catch_up(&self) {
        let head = self
            .shared
            .query::<Option<String>>(
                redis::cmd("HGET").arg(&self.shared.layout.records).arg("head"),
            )
            .await;
        if let Some(head) = head.ok().flatten().and_then(|head| head.parse().ok()) {
            // At worst the copy is a moment old.
            let _ = timeout(
                PATIENCE,
                self.shared.followed.subscribe().wait_for(|seen| *seen >= Some(head)),
            )
            .await;
        }
    }

    pub(crate) async fn audit(
        &self,
        trail: Trail,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AuditEntry>, Error> {
        let after = after.map(StreamId::from_str).transpose().map_err(|()| Error::bad_place())?;
        let mut read = redis::cmd("XREVRANGE");
        read.arg(&self.shared.layout.trails[trail as usize])
            .arg(after.map_or("+".into(), |after| format!("({after}")));
        let entries: Vec<StreamEntry> = self
            .shared
            .query(read.arg("-").arg("COUNT").arg(length + 1))
            .await
            .map_err(Error::Store)?;
        let parse =
            |(id, fields): StreamEntry| Some((id, serde_json::from_str(fields.get(1)?).ok()?));
        Ok(Page::of(entries.into_iter().filter_map(parse), length))
    }
}

impl Shared {
    async fn commit(&self, changes: &[Change]) -> Result<Vec<bool>, String> {
        let layout = &self.layout;
        let mut call = LEDGER.key(&layout.records);
        call.key(&layout.expiries).key(&layout.changes).key(&layout.trails);
        call.arg(self.time.given().unwrap_or(0)).arg(TRAIL_LENGTH);
        for Change { edit, entry } in changes {
            let record = edit.as_ref().and_then(|edit| edit.record.as_ref());
            call.arg(text(edit.as_ref().map(|Edit { id, .. }| id))).arg(json(record));
            call.arg(text(record.map(|record| record.end())))
                .arg(text(record.and_then(|record| record.expires())));
            call.arg(text(edit.as_ref().map(|edit| edit.yields_after)));
            call.arg(text(entry.as_ref().map(|entry| entry.trail() as u8)))
                .arg(json(entry.as_ref()));
        }
        let made: Vec<bool> =
            self.call(async |connection| call.invoke_async(connection).await).await?;
        let entries = changes
            .iter()
            .zip(&made)
            .filter(|(_, made)| **made)
            .filter_map(|(change, _)| change.entry.as_ref());
        entries.for_each(|entry| (self.listener)(entry));
        Ok(made)
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, String> {
        self.call(async |connection| command.query_async(connection).await).await
    }

    async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut redis::aio::MultiplexedConnection) -> redis::RedisResult<T>,
    ) -> Result<T, String> {
        let deadline = Instant::now() + PATIENCE.max(self.timeout);
        let answer = match self.link.session(deadline).await {
            Some(mut session) => match timeout_at(deadline, call(&mut session.connection)).await {
                Ok(answer) => answer.map_err(|error| explain(&error)),
                Err(_) => Err(NO_ANSWER.into()),
            },
            None => Err(self.link.outage().unwrap_or(NO_ANSWER.into())),
        };
        answer.map_err(|cause| format!("cannot use {}: {cause}", self.name))
    }
}

impl FromStr for StreamId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (time, sequence) = text.split_once('-').ok_or(())?;
        time.parse()
            .ok()
            .zip(sequence.parse().ok())
            .map(|(time, sequence)| Self(time, sequence))
            .ok_or(())
    }
}

impl std::fmt::Display for StreamId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

fn text(value: Option<impl ToString>) -> String {
    value.map_or_else(String::new, |value| value.to_string())
}

fn json(value: Option<&impl serde::Serialize>) -> String {
    text(value.map(|value| serde_json::to_string(value).expect("records have only string keys")))
}
