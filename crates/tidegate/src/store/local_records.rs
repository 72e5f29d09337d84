//! The records of the memory store. The node's copy is the original, and the state folder keeps it.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::counters::BoxFuture;
use super::error::StoreError;
use super::records::{CHANGES_AT_ONCE, Change, Listener, RecordStore, Replica, TRAIL_LENGTH};
use super::state_folder::{StateFolder, Write};
use crate::entries::{AuditEntry, Page, Trail};

pub(super) struct LocalRecords {
    replica: Arc<Replica>,
    /// Each trail's entries with their numbers, oldest first.
    trails: Mutex<[VecDeque<(u64, AuditEntry)>; 2]>,
    folder: Option<Arc<StateFolder>>,
    listener: Listener,
}

impl LocalRecords {
    /// Reads the records and the trails from `folder`, if there is one.
    pub(super) fn open(
        folder: Option<Arc<StateFolder>>,
        replica: Arc<Replica>,
        listener: Listener,
    ) -> Result<Self, StoreError> {
        let mut trails = [VecDeque::new(), VecDeque::new()];
        if let Some(folder) = &folder {
            replica.update(|records| {
                folder.read_records(|id, record| records.set(id, Some(record)))
            })?;
            folder.read_audit(|number, entry| {
                trails[entry.trail() as usize].push_back((number, entry))
            })?;
        }
        Ok(Self { replica, trails: trails.into(), folder, listener })
    }

    /// Adds `entry` to its trail, and returns its number there.
    fn append(&self, entry: &AuditEntry) -> u64 {
        let trail = &mut self.trails.lock()[entry.trail() as usize];
        let number = trail.back().map_or(0, |(last, _)| last + 1);
        trail.push_back((number, entry.clone()));
        if trail.len() > TRAIL_LENGTH {
            trail.pop_front();
        }
        number
    }

    /// Adds the entries of the changes that were `made` to their trails, and returns what to write to disk.
    fn writes_for(&self, made: &[&Change]) -> Vec<Write> {
        let mut writes = Vec::new();
        for Change { edit, entry } in made {
            if let Some(edit) = edit {
                writes.push(Write::Record(edit.id, edit.record.clone()));
            }
            if let Some(entry) = entry {
                writes.push(Write::Audit(self.append(entry), Box::new(entry.clone())));
            }
        }
        writes
    }
}

impl RecordStore for LocalRecords {
    fn commit<'a>(&'a self, changes: &'a [Change]) -> BoxFuture<'a, Result<(), StoreError>> {
        Box::pin(async {
            let mut on_disk = Vec::new();
            for some in changes.chunks(CHANGES_AT_ONCE) {
                // The lock on the copy also puts the writes in order.
                let made = self.replica.update(|records| {
                    let made: Vec<&Change> =
                        some.iter().filter(|change| change.apply(records)).collect();
                    let writes = self.writes_for(&made);
                    on_disk.extend(self.folder.as_ref().map(|folder| folder.write(writes)));
                    made
                });
                for entry in made.iter().flat_map(|change| &change.entry) {
                    (self.listener)(entry);
                }
            }
            for written in on_disk {
                written.await.map_err(|cause| StoreError::NotOnDisk(cause.into()))?;
            }
            Ok(())
        })
    }

    fn commit_penalty(&self, change: Change) -> BoxFuture<'_, ()> {
        // The folder's thread logs a failure, and tries again.
        Box::pin(async {
            let changes = [change];
            let commit = self.commit(&changes);
            if self.folder.as_ref().is_some_and(|folder| folder.trouble().is_some()) {
                // The first poll makes the change. No request waits for a disk that is failing.
                drop(commit.now_or_never());
            } else {
                drop(commit.await);
            }
        })
    }

    fn catch_up(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn audit<'a>(
        &'a self,
        trail: Trail,
        after: Option<&'a str>,
        length: usize,
    ) -> BoxFuture<'a, Result<Page<AuditEntry>, StoreError>> {
        Box::pin(async move {
            let after: Option<u64> =
                after.map(str::parse).transpose().map_err(|_| StoreError::BadPlace)?;
            let trails = self.trails.lock();
            let newest_first = trails[trail as usize].iter().rev();
            let older =
                newest_first.skip_while(|(number, _)| after.is_some_and(|after| *number >= after));
            Ok(Page::of(older.map(|(number, entry)| (number.to_string(), entry.clone())), length))
        })
    }
}
