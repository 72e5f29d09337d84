//! The fleet's records in Redis: making changes, and reading the audit trails.

use tokio::time::timeout;

use super::client::{Client, RedisStore};
use super::connector::LONG_TIMEOUT;
use super::scripts::RECORDS;
use super::stream::{StreamEntry, StreamId};
use crate::entries::{AuditEntry, Page, Trail};
use crate::store::counters::BoxFuture;
use crate::store::error::StoreError;
use crate::store::records::{CHANGES_AT_ONCE, Change, Edit, RecordStore, TRAIL_LENGTH};

impl RecordStore for RedisStore {
    fn commit<'a>(&'a self, changes: &'a [Change]) -> BoxFuture<'a, Result<(), StoreError>> {
        Box::pin(async {
            for batch in changes.chunks(CHANGES_AT_ONCE) {
                let made = self.client.commit(batch).await?;
                for (change, made) in batch.iter().zip(made) {
                    self.client.cancel_pending_write(change, made);
                }
            }
            self.catch_up().await;
            Ok(())
        })
    }

    /// Applies a ban or throttle on this node, and writes it to Redis. The request waits for the
    /// write only as long as for a decision, and the write then goes on without it.
    fn commit_penalty(&self, change: Change) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let client = self.client.clone();
            if !client.replica.update(|records| change.apply(records)) {
                return;
            }
            let writing = self.runtime.spawn(async move {
                if client.commit(std::slice::from_ref(&change)).await.is_err() {
                    client.pending_writes.lock().push_back(change);
                    client.note_unsaved_change();
                }
            });
            // The change applies on this node regardless.
            let _ = timeout(self.client.timeout, writing).await;
        })
    }

    fn catch_up(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let key = &self.client.layout.records;
            let head = self
                .client
                .query::<Option<String>>(key, redis::cmd("HGET").arg(key).arg("head"))
                .await;
            if let Some(head) = head.ok().flatten().as_deref().and_then(StreamId::parse) {
                let mut followed = self.client.followed.subscribe();
                // At worst the copy is a moment old.
                let _ = timeout(LONG_TIMEOUT, followed.wait_for(|seen| *seen >= Some(head))).await;
            }
        })
    }

    fn audit<'a>(
        &'a self,
        trail: Trail,
        after: Option<&'a str>,
        length: usize,
    ) -> BoxFuture<'a, Result<Page<AuditEntry>, StoreError>> {
        Box::pin(async move {
            let newest = match after {
                Some(after) => format!("({}", StreamId::parse(after).ok_or(StoreError::BadPlace)?),
                None => "+".into(),
            };
            let layout = &self.client.layout;
            let stream = match trail {
                Trail::Operators => &layout.operators_trail,
                Trail::Rules => &layout.rules_trail,
            };
            let mut read = redis::cmd("XREVRANGE");
            read.arg(stream).arg(newest).arg("-").arg("COUNT").arg(length + 1);
            let entries: Vec<StreamEntry> = self.client.query(stream, &read).await?;
            // A newer node may have written entries that this one cannot read.
            let parse = |(id, fields): StreamEntry| {
                (id, fields.get(1).and_then(|json| serde_json::from_str(json).ok()))
            };
            let Page { items, next } = Page::of(entries.into_iter().map(parse), length);
            Ok(Page { items: items.into_iter().flatten().collect(), next })
        })
    }
}

impl Client {
    /// If `change` is a removal, keeps a pending write from bringing the record back. `made` says
    /// whether Redis had the record.
    fn cancel_pending_write(&self, change: &Change, made: bool) {
        let Some(Edit { id, record: None, .. }) = change.edit else { return };
        self.pending_writes
            .lock()
            .retain(|pending| pending.edit.as_ref().is_none_or(|edit| edit.id != id));
        // A record that Redis never got is on this node alone, so no change will come to remove it.
        if !made {
            self.replica.update(|records| change.apply(records));
        }
        self.note_unsaved_change();
    }

    /// Writes as many of the pending changes as Redis takes.
    pub(super) async fn flush_pending_writes(&self) {
        let now = self.now();
        let is_current = |change: &Change| {
            let record = change.edit.as_ref().and_then(|edit| edit.record.as_ref());
            record.and_then(|record| record.expires()).is_none_or(|expires| now < expires)
        };
        self.pending_writes.lock().retain(is_current);
        loop {
            // Changes stay pending until they are written, so that a new snapshot keeps them.
            let batch: Vec<Change> =
                self.pending_writes.lock().iter().take(CHANGES_AT_ONCE).cloned().collect();
            if batch.is_empty() || self.commit(&batch).await.is_err() {
                return;
            }
            let id = |change: &Change| change.edit.as_ref().map(|edit| edit.id);
            let mut pending_writes = self.pending_writes.lock();
            for written in &batch {
                pending_writes.pop_front_if(|first| id(first) == id(written));
            }
            self.note_unsaved_change();
        }
    }

    /// Makes `changes` in one call, and returns for each whether it was made.
    pub(super) async fn commit(&self, changes: &[Change]) -> Result<Vec<bool>, StoreError> {
        let layout = &self.layout;
        let mut call = RECORDS.call(&[
            &layout.records,
            &layout.expiries,
            &layout.changes,
            &layout.operators_trail,
            &layout.rules_trail,
            &layout.secrets,
        ]);
        call.arg(self.clock.manual_now().unwrap_or(0)).arg(self.now()).arg(TRAIL_LENGTH);
        for Change { edit, entry } in changes {
            let record = edit.as_ref().and_then(|edit| edit.record.as_ref());
            call.arg(text_or_empty(edit.as_ref().map(|Edit { id, .. }| id)))
                .arg(json_or_empty(record));
            call.arg(text_or_empty(record.map(|record| record.end())))
                .arg(text_or_empty(record.and_then(|record| record.expires())));
            call.arg(text_or_empty(edit.as_ref().map(|edit| edit.yields_after)));
            call.arg(text_or_empty(entry.as_ref().map(|entry| entry.trail() as u8)))
                .arg(json_or_empty(entry.as_ref()));
        }
        let made: Vec<bool> = self.eval(&layout.records, &RECORDS, &call).await?;
        for (change, was_made) in changes.iter().zip(&made) {
            if *was_made && let Some(entry) = &change.entry {
                (self.listener)(entry);
            }
        }
        Ok(made)
    }
}

fn text_or_empty(value: Option<impl ToString>) -> String {
    value.map_or_else(String::new, |value| value.to_string())
}

pub(super) fn json_or_empty(value: Option<&impl serde::Serialize>) -> String {
    text_or_empty(
        value.map(|value| serde_json::to_string(value).expect("records have only string keys")),
    )
}
