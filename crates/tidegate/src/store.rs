//! The one face that the two stores show the rest of the library.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tidegate_core::charge::{Charge, StoreReply};
use tidegate_core::policy::{Policy, StoreSettings, StoreUrl};
use tidegate_core::records::Mask;
use tokio::runtime::Handle;

use crate::ledger::local::LocalLedger;
use crate::ledger::{AuditEntry, Change, Listener, Page, Replica, Trail};
use crate::memory::MemoryStore;
#[cfg(feature = "redis")]
use crate::redis::RedisStore;
use crate::state::{StateFolder, Write};
use crate::traffic::Traffic;
use crate::traffic::history::{Frame, Place};
use crate::{Clock, Error, Health, Node};

/// A node starts with a mask of its own, and takes the fleet's as soon as the store gives it.
pub(crate) type SharedMask = Arc<ArcSwap<Mask>>;

pub(crate) struct Store {
    /// With Redis, it decides when a call fails.
    pub memory: MemoryStore,
    pub replica: Arc<Replica>,
    pub mask: SharedMask,
    kind: Kind,
    pub clock: Clock,
}

enum Kind {
    Memory(Box<LocalLedger>),
    #[cfg(feature = "redis")]
    Redis(Box<RedisStore>),
}

impl Store {
    pub(crate) fn validate(settings: &StoreSettings) -> Result<(), String> {
        match &settings.url {
            StoreUrl::Memory => Ok(()),
            #[cfg(feature = "redis")]
            StoreUrl::Redis(url) => RedisStore::validate(url, settings),
            #[cfg(not(feature = "redis"))]
            StoreUrl::Redis(_) => Err("turn on the `redis` feature of the tidegate crate".into()),
        }
    }

    pub(crate) async fn open(
        policy: &Policy,
        clock: Clock,
        listener: Listener,
    ) -> Result<Self, String> {
        let settings = &policy.store;
        // With the feature, opening Redis makes the same checks.
        #[cfg(not(feature = "redis"))]
        Self::validate(settings)?;
        let mut memory = MemoryStore::new(settings.max_memory.0, clock.clone())?;
        let replica = Arc::new(Replica::default());
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| error.to_string())?;
        let mask = Arc::new(ArcSwap::from_pointee(Mask::new(secret)));
        let kind = match &settings.url {
            #[cfg(feature = "redis")]
            StoreUrl::Redis(url) => Kind::Redis(Box::new(
                RedisStore::open(
                    url,
                    settings,
                    clock.clone(),
                    replica.clone(),
                    mask.clone(),
                    listener,
                )
                .await?,
            )),
            _ => {
                let ledger = LocalLedger::open(open_folder(policy)?, replica.clone(), listener)?;
                if let Some(folder) = ledger.folder() {
                    mask.store(Arc::new(Mask::new(folder.mask_secret(&secret)?)));
                    // Restoring deletes the saved counters, so it comes last.
                    memory.restore(folder)?;
                }
                Kind::Memory(Box::new(ledger))
            }
        };
        Ok(Self { memory, replica, mask, kind, clock })
    }

    /// The store's time, as near as the node knows it.
    pub(crate) fn now(&self) -> u64 {
        match &self.kind {
            Kind::Memory(_) => self.clock.now(),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.now(),
        }
    }

    /// Whether counters are anywhere but in `memory`.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        !matches!(self.kind, Kind::Memory(_))
    }

    /// Where Redis's tasks run. The memory store needs none.
    pub(crate) fn runtime(&self) -> Option<&Handle> {
        match &self.kind {
            Kind::Memory(_) => None,
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => Some(&redis.runtime),
        }
    }

    /// Applies charges in the store that the policy names.
    pub(crate) async fn apply(&self, charges: &mut [Charge<'_>]) -> Result<StoreReply, Error> {
        self.try_apply(charges, false).await.ok_or(Error::Unavailable)
    }

    /// The same, or by `on_outage` if that store fails.
    pub(crate) async fn apply_anywhere(&self, charges: &mut [Charge<'_>]) -> StoreReply {
        self.try_apply(charges, true).await.expect("on_outage always decides")
    }

    async fn try_apply(&self, charges: &mut [Charge<'_>], _falls_back: bool) -> Option<StoreReply> {
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis().filter(|_| !charges.is_empty()) {
            return redis.apply(charges, &self.memory, _falls_back).await;
        }
        Some(self.memory.apply(charges))
    }

    pub(crate) async fn warnings(&self) -> Vec<String> {
        match &self.kind {
            Kind::Memory(_) => Vec::new(),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.warnings().await,
        }
    }

    /// When it returns, this node's copy has the changes.
    pub(crate) async fn commit(&self, changes: Vec<Change>) -> Result<(), Error> {
        let committed = match &self.kind {
            Kind::Memory(ledger) => ledger.commit(&changes).await,
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.commit(&changes).await,
        };
        committed.map_err(Error::Store)
    }

    /// Makes a rule's change: on this node at once, and for the fleet if the store can be reached.
    pub(crate) async fn commit_at_once(&self, change: Change) {
        match &self.kind {
            // The folder's thread logs a failure.
            Kind::Memory(ledger) => drop(ledger.commit(&[change]).await),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.commit_at_once(change).await,
        }
    }

    /// Waits, if the store can be reached, until this node's copy has every change so far.
    pub(crate) async fn catch_up(&self) {
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis() {
            redis.catch_up().await;
        }
    }

    pub(crate) async fn audit(
        &self,
        trail: Trail,
        after: Option<&str>,
        length: usize,
    ) -> Result<Page<AuditEntry>, Error> {
        match &self.kind {
            Kind::Memory(ledger) => {
                let after = after.map(str::parse).transpose().map_err(|_| Error::bad_place())?;
                Ok(ledger.audit(trail, after, length))
            }
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.audit(trail, after, length).await,
        }
    }

    pub(crate) async fn sleep_until(&self, time: u64) {
        self.clock.sleep_until(time, time.saturating_sub(self.now())).await;
    }

    pub(crate) async fn other_nodes(&self, own: &Node) -> Vec<Node> {
        let mut nodes: Vec<Node> = match &self.kind {
            Kind::Memory(_) => Vec::new(),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => redis.nodes().await.unwrap_or_default(),
        };
        nodes.retain(|node| node.id != own.id);
        nodes
    }

    /// `None` if there is no fleet, or Redis gives no answer.
    pub(crate) async fn fleet_frames(
        &self,
        _own: &Traffic,
        _charted: &[Place],
        _ranked: &[Place],
    ) -> Option<(Vec<Frame>, Vec<Frame>)> {
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis() {
            redis.send_traffic(_own).await;
            return redis.frames(_charted, _ranked).await.ok();
        }
        None
    }

    /// What other nodes have noted under the slots of references.
    pub(crate) async fn fleet_notes(&self, _slots: &[u64]) -> Result<Vec<String>, Error> {
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis() {
            return redis.notes(_slots).await.map_err(Error::Store);
        }
        Ok(Vec::new())
    }

    pub(crate) async fn close(&self, _own: &Node, _traffic: &Traffic) -> Result<(), String> {
        #[cfg(feature = "redis")]
        if let Some(redis) = self.redis() {
            redis.send_traffic(_traffic).await;
            redis.leave(_own).await;
        }
        self.folder().map_or(Ok(()), |folder| self.memory.save(folder))
    }

    pub(crate) fn free_expired(&self, tick: usize) {
        self.memory.sweep(tick);
        self.replica.prune(self.now(), |expired| {
            let removals = || expired.iter().map(|id| Write::Record(*id, None)).collect();
            drop(self.folder().map(|folder| folder.writer().write(removals())));
        });
    }

    pub(crate) fn health(&self) -> Health {
        let (outage, fleet_size, [store_calls, store_errors]) = match &self.kind {
            Kind::Memory(_) => (None, 1, [0; 2]),
            #[cfg(feature = "redis")]
            Kind::Redis(redis) => (redis.outage(), redis.fleet_size(), redis.calls()),
        };
        let too_many_bans = self.replica.read().is_full(None);
        Health {
            outage,
            fleet_size,
            store_calls,
            store_errors,
            too_many_bans,
            ..self.memory.health()
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn redis(&self) -> Option<&RedisStore> {
        if let Kind::Redis(redis) = &self.kind { Some(redis) } else { None }
    }

    pub(crate) fn folder(&self) -> Option<&StateFolder> {
        match &self.kind {
            Kind::Memory(ledger) => ledger.folder(),
            #[cfg(feature = "redis")]
            Kind::Redis(_) => None,
        }
    }
}

/// A policy that can make no ban needs no set-up: without its default folder, it loses counts and throttles.
fn open_folder(policy: &Policy) -> Result<Option<StateFolder>, String> {
    let can_ban = policy.store.needs_state_dir || policy.rules().iter().any(|rule| rule.bans());
    match policy.store.state_dir.as_deref().map(StateFolder::open).transpose() {
        Err(error) if policy.store.state_dir_is_default && !can_ban => {
            tracing::warn!("{error}; counts will not outlast this process");
            Ok(None)
        }
        opened => opened,
    }
}
