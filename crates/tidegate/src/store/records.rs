//! The records: bans, overrides, attrs and signals. Changes go to a store, and each node keeps a copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tidegate_core::records::{Mask, Record, RecordId, Records};

use super::counters::BoxFuture;
use super::error::StoreError;
use crate::entries::{AuditEntry, Page, Trail};

/// How many entries each audit trail keeps.
pub(crate) const TRAIL_LENGTH: usize = 10_000;
/// How many changes are made at once: few enough to delay neither Redis nor a decision.
pub(crate) const CHANGES_AT_ONCE: usize = 100;

/// Is told of each change that this node has made for the fleet.
pub(crate) type Listener = Arc<dyn Fn(&AuditEntry) + Send + Sync>;

/// A node starts with a mask of its own, and takes the fleet's as soon as the store gives it.
pub(crate) type SharedMask = Arc<arc_swap::ArcSwap<Mask>>;

/// Keeps the records and the audit trails, and keeps this node's [`Replica`] current.
pub(crate) trait RecordStore: Send + Sync {
    /// Makes `changes`. When it returns, they are stored and this node's copy has them.
    fn commit<'a>(&'a self, changes: &'a [Change]) -> BoxFuture<'a, Result<(), StoreError>>;

    /// Starts a rule's ban or throttle: on this node at once, and for the fleet as soon as the store
    /// can be reached. It cannot fail, since a request is waiting.
    fn commit_penalty(&self, change: Change) -> BoxFuture<'_, ()>;

    /// Waits, if the store can be reached, until this node's copy has every change so far.
    fn catch_up(&self) -> BoxFuture<'_, ()>;

    /// Returns up to `length` entries of a trail, newest first, from just after the place `after`.
    fn audit<'a>(
        &'a self,
        trail: Trail,
        after: Option<&'a str>,
        length: usize,
    ) -> BoxFuture<'a, Result<Page<AuditEntry>, StoreError>>;
}

/// A node's copy of the records.
#[derive(Default)]
pub(crate) struct Replica {
    records: RwLock<Records>,
    /// Spares a decision the lock while there is nothing to find.
    any: AtomicBool,
}

/// An edit of one record, an entry for the audit trail, or both.
#[derive(Clone)]
pub(crate) struct Change {
    pub edit: Option<Edit>,
    /// It joins its trail if the edit is made.
    pub entry: Option<AuditEntry>,
}

/// Stores, replaces or removes one record.
#[derive(Clone)]
pub(crate) struct Edit {
    pub id: RecordId,
    /// `None` removes it.
    pub record: Option<Record>,
    /// The edit yields to a present record that ends later than this.
    pub yields_after: u64,
}

impl Replica {
    /// Whether there are no records.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    /// Locks the records for reading, unless there are none.
    #[inline]
    pub(crate) fn if_any(&self) -> Option<RwLockReadGuard<'_, Records>> {
        (!self.is_empty()).then(|| self.read())
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Records> {
        self.records.read()
    }

    pub(crate) fn update<T>(&self, update: impl FnOnce(&mut Records) -> T) -> T {
        let mut records = self.records.write();
        let result = update(&mut records);
        self.any.store(!records.is_empty(), Relaxed);
        // Waiting decisions go before the next part of a bulk change.
        RwLockWriteGuard::unlock_fair(records);
        result
    }

    /// Returns the records whose ids start with `group`. It locks them for a page at a time.
    pub(crate) fn copy_of(&self, group: &[u8]) -> Vec<Record> {
        let (mut copy, mut after) = (Vec::new(), None);
        loop {
            let last = after;
            for (id, record) in self.read().group(group, last).take(10 * CHANGES_AT_ONCE) {
                copy.push(record.clone());
                after = Some(id);
            }
            if after == last {
                return copy;
            }
        }
    }

    /// Drops records that have expired, and tells `dropped` while no other change can be made.
    pub(crate) fn prune(&self, now: u64, dropped: impl Fn(&[RecordId])) {
        while self.if_any().is_some_and(|records| records.expired(now).next().is_some()) {
            self.update(|records| {
                let expired: Vec<RecordId> = records.expired(now).take(CHANGES_AT_ONCE).collect();
                for id in &expired {
                    records.set(*id, None);
                }
                dropped(&expired);
            });
        }
    }
}

impl Change {
    pub(crate) fn put(record: Record, yields_after: u64, entry: Option<AuditEntry>) -> Self {
        Self { edit: Some(Edit { id: record.id(), record: Some(record), yields_after }), entry }
    }

    pub(crate) fn remove(id: RecordId, entry: AuditEntry) -> Self {
        Self { edit: Some(Edit { id, record: None, yields_after: u64::MAX }), entry: Some(entry) }
    }

    /// A change that removes a record unless it lasts beyond `now`. It has no entry in the audit trail.
    pub(crate) fn forget_if_ended(id: RecordId, now: u64) -> Self {
        Self { edit: Some(Edit { id, record: None, yields_after: now }), entry: None }
    }

    /// A change that only adds `entry` to the audit trail.
    pub(crate) fn note(entry: AuditEntry) -> Self {
        Self { edit: None, entry: Some(entry) }
    }

    /// Makes the edit, and returns false if it yields or has nothing to remove. `records.lua` decides the same for Redis.
    pub(crate) fn apply(&self, records: &mut Records) -> bool {
        let Some(Edit { id, record, yields_after }) = &self.edit else { return true };
        let made =
            records.get(*id).map_or(record.is_some(), |present| present.end() <= *yields_after);
        if made {
            records.set(*id, record.clone());
        }
        made
    }
}
