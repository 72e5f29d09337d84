//! What must last: bans, overrides, attrs, signals and the audit trail. Changes go to the store, and each node keeps a copy.

mod entries;
pub(crate) mod local;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tidegate_core::records::{Record, RecordId, Records};

pub use entries::{Action, AuditEntry, BanEntry, Page, Trail};

/// How many entries each audit trail keeps.
pub(crate) const TRAIL_LENGTH: usize = 10_000;
/// How many changes are made at once: few enough to hold neither Redis nor a decision up.
pub(crate) const CHANGES_AT_ONCE: usize = 100;

/// Is told of each change that this node has made for the fleet.
pub(crate) type Listener = Arc<dyn Fn(&AuditEntry) + Send + Sync>;

/// A node's copy of the records.
#[derive(Default)]
pub(crate) struct Replica {
    records: RwLock<Records>,
    /// Spares a decision the lock while there is nothing to find.
    any: AtomicBool,
}

#[derive(Clone)]
pub(crate) struct Change {
    pub edit: Option<Edit>,
    /// It joins its trail if the edit is made.
    pub entry: Option<AuditEntry>,
}

#[derive(Clone)]
pub(crate) struct Edit {
    pub id: RecordId,
    /// `None` removes it.
    pub record: Option<Record>,
    /// The edit yields to a present record that ends later than this.
    pub yields_after: u64,
}

impl Replica {
    #[inline]
    pub(crate) fn if_any(&self) -> Option<RwLockReadGuard<'_, Records>> {
        self.any.load(Relaxed).then(|| self.read())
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

    /// Drops records that have expired, and tells `dropped` while no other change can be made.
    pub(crate) fn prune(&self, now: u64, dropped: impl Fn(&[RecordId])) {
        while self.if_any().is_some_and(|records| records.expired(now).next().is_some()) {
            self.update(|records| {
                let expired: Vec<RecordId> = records.expired(now).take(CHANGES_AT_ONCE).collect();
                expired.iter().for_each(|id| records.set(*id, None));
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

    /// One that only joins the audit trail.
    pub(crate) fn note(entry: AuditEntry) -> Self {
        Self { edit: None, entry: Some(entry) }
    }

    /// False if it yields, or has nothing to remove. `ledger.lua` decides the same for Redis.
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
