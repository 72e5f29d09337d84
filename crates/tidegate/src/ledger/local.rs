//! The ledger of the memory store: the node's copy is the original, and the state folder keeps it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{AuditEntry, CHANGES_AT_ONCE, Change, Listener, Page, Replica, TRAIL_LENGTH, Trail};
use crate::state::{StateFolder, Write};

pub(crate) struct LocalLedger {
    replica: Arc<Replica>,
    /// Each trail's entries with their numbers, oldest first.
    trails: Mutex<[VecDeque<(u64, AuditEntry)>; 2]>,
    folder: Option<StateFolder>,
    listener: Listener,
}

impl LocalLedger {
    pub(crate) fn open(
        folder: Option<StateFolder>,
        replica: Arc<Replica>,
        listener: Listener,
    ) -> Result<Self, String> {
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

    pub(crate) fn folder(&self) -> Option<&StateFolder> {
        self.folder.as_ref()
    }

    /// Makes the changes, and returns once they are on disk.
    pub(crate) async fn commit(&self, changes: &[Change]) -> Result<(), String> {
        let mut on_disk = Vec::new();
        for some in changes.chunks(CHANGES_AT_ONCE) {
            // The lock on the copy also puts the writes in order.
            let made: Vec<&Change> = self.replica.update(|records| {
                let made: Vec<&Change> =
                    some.iter().filter(|change| change.apply(records)).collect();
                let mut writes = Vec::new();
                for Change { edit, entry } in &made {
                    writes.extend(
                        edit.iter().map(|edit| Write::Record(edit.id, edit.record.clone())),
                    );
                    writes.extend(
                        entry
                            .iter()
                            .map(|entry| Write::Audit(self.append(entry), Box::new(entry.clone()))),
                    );
                }
                on_disk.extend(self.folder.as_ref().map(|folder| folder.writer().write(writes)));
                made
            });
            made.iter().flat_map(|change| &change.entry).for_each(|entry| (self.listener)(entry));
        }
        for written in on_disk {
            written.await?;
        }
        Ok(())
    }

    pub(crate) fn audit(
        &self,
        trail: Trail,
        after: Option<u64>,
        length: usize,
    ) -> Page<AuditEntry> {
        let trails = self.trails.lock();
        let older = trails[trail as usize]
            .iter()
            .rev()
            .skip_while(|(number, _)| after.is_some_and(|after| *number >= after));
        Page::of(older.map(|(number, entry)| (number.to_string(), entry.clone())), length)
    }

    fn append(&self, entry: &AuditEntry) -> u64 {
        let trail = &mut self.trails.lock()[entry.trail() as usize];
        let number = trail.back().map_or(0, |(last, _)| last + 1);
        trail.push_back((number, entry.clone()));
        if trail.len() > TRAIL_LENGTH {
            trail.pop_front();
        }
        number
    }
}
