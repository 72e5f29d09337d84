//! The fleet's ledger: making changes, and reading the audit trails.

use std::str::FromStr;

use tokio::time::timeout;

use super::dial::PATIENCE;
use super::scripts::LEDGER;
use super::{RedisStore, Shared};
use crate::Error;
use crate::ledger::{AuditEntry, CHANGES_AT_ONCE, Change, Edit, Page, TRAIL_LENGTH, Trail};

/// The id of an entry of a stream. The default is before all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamId(u64, u64);

/// An entry's id, and its fields and values in turn.
pub(super) type StreamEntry = (String, Vec<String>);

impl RedisStore {
    pub(crate) async fn commit(&self, changes: &[Change]) -> Result<(), String> {
        let shared = &self.shared;
        for some in changes.chunks(CHANGES_AT_ONCE) {
            let made = shared.commit(some).await?;
            for (change, made) in some.iter().zip(made) {
                let Some(Edit { id, record: None, .. }) = change.edit else { continue };
                shared
                    .owed
                    .lock()
                    .retain(|owed| owed.edit.as_ref().is_none_or(|edit| edit.id != id));
                // What Redis had yet to get is on this node alone, so no change will come to remove it.
                if !made {
                    shared.replica.update(|live| change.apply(live));
                }
            }
        }
        self.catch_up().await;
        Ok(())
    }

    /// The request waits for the write only as long as for a decision. The write goes on.
    pub(crate) async fn commit_at_once(&self, change: Change) {
        let shared = self.shared.clone();
        if shared.replica.update(|live| change.apply(live)) {
            let writing = self.runtime.spawn(async move {
                if shared.commit(std::slice::from_ref(&change)).await.is_err() {
                    shared.owed.lock().push_back(change);
                }
            });
            // The change holds on this node regardless.
            let _ = timeout(self.shared.timeout, writing).await;
        }
    }

    pub(crate) async fn catch_up(&self) {
        let records = &self.shared.layout.records;
        let head = self
            .shared
            .query::<Option<String>>(records, redis::cmd("HGET").arg(records).arg("head"))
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
            .query(&self.shared.layout.records, read.arg("-").arg("COUNT").arg(length + 1))
            .await
            .map_err(Error::Store)?;
        // A newer node may have written entries that this one cannot read.
        let parse = |(id, fields): StreamEntry| {
            (id, fields.get(1).and_then(|json| serde_json::from_str(json).ok()))
        };
        let Page { items, next } = Page::of(entries.into_iter().map(parse), length);
        Ok(Page { items: items.into_iter().flatten().collect(), next })
    }
}

impl Shared {
    /// Writes as much as Redis takes of what this node owes it.
    pub(super) async fn write_owed(&self) {
        let now = self.now();
        let is_current = |change: &Change| {
            change
                .edit
                .iter()
                .flat_map(|edit| &edit.record)
                .all(|record| record.expires().is_none_or(|expires| now < expires))
        };
        self.owed.lock().retain(is_current);
        loop {
            // They stay owed until they are written, so that a new snapshot keeps them.
            let some: Vec<Change> =
                self.owed.lock().iter().take(CHANGES_AT_ONCE).cloned().collect();
            if some.is_empty() || self.commit(&some).await.is_err() {
                return;
            }
            let id = |change: &Change| change.edit.as_ref().map(|edit| edit.id);
            let mut owed = self.owed.lock();
            some.iter()
                .for_each(|written| drop(owed.pop_front_if(|first| id(first) == id(written))));
        }
    }

    pub(super) async fn commit(&self, changes: &[Change]) -> Result<Vec<bool>, String> {
        let layout = &self.layout;
        let [operators, rules] = &layout.trails;
        let mut call = LEDGER.call(&[
            &layout.records,
            &layout.expiries,
            &layout.changes,
            operators,
            rules,
            &layout.secrets,
        ]);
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
        let made: Vec<bool> = self.eval(&layout.records, &LEDGER, &call).await?;
        let entries = changes
            .iter()
            .zip(&made)
            .filter(|(_, made)| **made)
            .filter_map(|(change, _)| change.entry.as_ref());
        entries.for_each(|entry| (self.listener)(entry));
        Ok(made)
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

pub(super) fn json(value: Option<&impl serde::Serialize>) -> String {
    text(value.map(|value| serde_json::to_string(value).expect("records have only string keys")))
}
