//! The store that a policy names, as the engine uses it.

use std::sync::Arc;

use tidegate_core::charge::{Charge, StoreReply};
use tidegate_core::policy::Policy;

use super::counters::{CallOptions, OnFailure, Unavailable};
use super::fleet::{Fleet, FleetStatus};
use super::memory::{Extent, MemoryStore};
use super::records::{Change, RecordStore, Replica, SharedMask};
use super::shared::{Settlement, SharedCounters};
use super::state_folder::{StateFolder, Write};
use crate::clock::Clock;
use crate::error::Error;
use crate::stats::Traffic;
use crate::steady_time::Jumps;

/// The counters, records and fleet of one limiter.
pub(crate) struct Store {
    /// The counters, unless they are `shared`. Then it decides during an outage.
    pub memory: Arc<MemoryStore>,
    /// The counters of the fleet, behind their wrappers.
    pub shared: Option<SharedCounters>,
    pub records: Arc<dyn RecordStore>,
    /// This node's copy of the records.
    pub replica: Arc<Replica>,
    /// Set if the store is shared.
    pub fleet: Option<Arc<dyn Fleet>>,
    /// Set if the store is in memory, and keeps what must last on disk.
    pub folder: Option<Arc<StateFolder>>,
    pub mask: SharedMask,
    pub clock: Clock,
}

impl Store {
    /// The store's time, as near as the node knows it.
    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.fleet.as_ref().map_or_else(|| self.clock.now(), |fleet| fleet.now())
    }

    /// Whether the counters are anywhere but in this node's memory.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// Applies `charges`. If a shared store does not answer, `on_outage` decides.
    pub(crate) async fn apply(&self, charges: &mut [Charge<'_>]) -> StoreReply {
        self.apply_for(None, charges).await
    }

    /// Like [`apply`](Self::apply), with a `banned_client` as in [`CallOptions`].
    #[inline]
    pub(crate) async fn apply_for(
        &self,
        banned_client: Option<u64>,
        charges: &mut [Charge<'_>],
    ) -> StoreReply {
        match &self.shared {
            Some(shared) if !charges.is_empty() => {
                let options =
                    CallOptions { banned_client, ..CallOptions::new(OnFailure::FallBack) };
                shared
                    .counters
                    .apply_boxed(charges, options)
                    .await
                    .expect("the fallback answers if the store does not")
            }
            _ => self.memory.apply_now(charges),
        }
    }

    /// Applies `charges`, and fails if a shared store does not answer.
    pub(crate) async fn apply_or_fail(
        &self,
        charges: &mut [Charge<'_>],
    ) -> Result<StoreReply, Error> {
        match &self.shared {
            Some(shared) if !charges.is_empty() => {
                let reply =
                    shared.counters.apply_boxed(charges, CallOptions::new(OnFailure::Fail)).await;
                reply.map_err(|Unavailable| Error::Unavailable)
            }
            _ => Ok(self.memory.apply_now(charges)),
        }
    }

    /// Applies `charges` exactly once. In memory that is done at once. For a shared store it returns the
    /// settlement, which need not be waited for.
    pub(crate) fn start_settling(
        &self,
        policy: &Arc<Policy>,
        charges: &[Charge<'_>],
    ) -> Option<Settlement> {
        match &self.shared {
            Some(shared) if !charges.is_empty() => return Some(shared.settle(policy, charges)),
            _ => drop(self.memory.apply_now(charges)),
        }
        None
    }

    /// Applies `charges` exactly once. It returns no reply if a shared store does not answer now, and
    /// gets them later.
    pub(crate) async fn settle(
        &self,
        policy: &Arc<Policy>,
        charges: &[Charge<'_>],
    ) -> Option<StoreReply> {
        match &self.shared {
            Some(shared) if !charges.is_empty() => shared.settle(policy, charges).await?.ok(),
            _ => Some(self.memory.apply_now(charges)),
        }
    }

    /// Applies `charges`, the first of which claims a ticket, as [`SharedCounters::report`] does.
    pub(crate) async fn report(
        &self,
        policy: &Arc<Policy>,
        charges: &[Charge<'_>],
    ) -> Result<StoreReply, Error> {
        match &self.shared {
            Some(shared) if !charges.is_empty() => {
                shared.report(policy, charges).await.map_err(|Unavailable| Error::Unavailable)
            }
            _ => Ok(self.memory.apply_now(charges)),
        }
    }

    /// How this node's clock, and those of a shared store, have jumped.
    pub(crate) fn clock_jumps(&self) -> Jumps {
        self.clock
            .jumps()
            .and(self.fleet.as_ref().map(|fleet| fleet.clock_jumps()).unwrap_or_default())
    }

    /// Makes `changes` for the fleet. When it returns, this node's copy has them.
    pub(crate) async fn commit(&self, changes: Vec<Change>) -> Result<(), Error> {
        Ok(self.records.commit(&changes).await?)
    }

    /// Waits, if the store can be reached, until this node's copy has every change so far.
    pub(crate) async fn catch_up(&self) {
        self.records.catch_up().await;
    }

    /// How a shared store is doing.
    pub(crate) fn status(&self) -> FleetStatus {
        self.fleet.as_ref().map(|fleet| fleet.status()).unwrap_or_default()
    }

    /// Frees all expired records.
    pub(crate) fn free_expired_records(&self) {
        self.replica.prune(self.now(), |expired| {
            if let Some(folder) = &self.folder {
                drop(folder.write(expired.iter().map(|id| Write::Record(*id, None)).collect()));
            }
        });
    }

    /// Writes the durable counters that have changed to the state folder, if there is one. While the
    /// disk has yet to take the last ones, they stay marked as changed.
    pub(crate) fn save_counters(&self) {
        if let Some(folder) = self.folder.as_ref().filter(|folder| !folder.has_unwritten_counters())
        {
            drop(self.memory.save(folder, Extent::Changes));
        }
    }

    /// Writes the traffic figures that have changed to the state folder, if there is one. The future
    /// ends when they are on disk, and need not be polled. The folder's thread logs a failure.
    pub(crate) fn save_traffic(&self, traffic: &Traffic) -> Option<impl Future + use<>> {
        let now = self.now();
        traffic.forget_expired(now);
        let rows = traffic.take_changed_rows().into_iter();
        Some(self.folder.as_ref()?.write(rows.map(|row| Write::Traffic { row, now }).collect()))
    }
}
