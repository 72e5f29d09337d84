//! Opening a limiter.

use std::sync::Arc;

use tidegate_core::policy::Policy;

use crate::Limiter;
use crate::engine::Engine;
use crate::heartbeat::Heartbeat;
use crate::ledger::{AuditEntry, Listener};
use crate::store::Store;
use crate::traffic::Traffic;
use crate::upkeep::Background;
use crate::{Clock, OpenError};

/// A limiter that is not yet open.
#[must_use]
pub struct Builder {
    policy: Policy,
    clock: Clock,
    listener: Listener,
    keeps_traffic: bool,
}

impl Builder {
    pub(crate) fn new(policy: Policy) -> Self {
        Self { policy, clock: Clock::default(), listener: Arc::new(|_| {}), keeps_traffic: false }
    }

    /// Goes by `clock` instead of the store's own.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Calls `listener` for each change that this node makes, so once in the fleet. It must not
    /// block.
    pub fn on_change(self, listener: impl Fn(&AuditEntry) + Send + Sync + 'static) -> Self {
        Self { listener: Arc::new(listener), ..self }
    }

    /// Keeps figures on the traffic in memory too, unless `store.keep_traffic` is false.
    #[doc(hidden)]
    pub fn keep_traffic(self) -> Self {
        Self { keeps_traffic: true, ..self }
    }

    /// Finds what would keep the store from opening, without touching it.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), OpenError> {
        Store::validate(&self.policy.store).map_err(|cause| self.failed(cause))
    }

    /// Opens the store, and reads its bans. Redis needs a Tokio runtime, and the limiter opens
    /// even if it does not answer. A `rediss` URL installs rustls's default provider, if there is none.
    pub async fn open(self) -> Result<Limiter, OpenError> {
        let url = self.policy.store.url.to_string();
        let engine = self.engine().await?;
        let upkeep =
            Background::start(&engine).map_err(|cause| OpenError::Store { store: url, cause })?;
        Ok(Limiter { engine, _upkeep: Arc::new(upkeep) })
    }

    pub(crate) async fn engine(self) -> Result<Arc<Engine>, OpenError> {
        let store = Store::open(&self.policy, self.clock.clone(), self.listener.clone()).await;
        let store = store.map_err(|cause| self.failed(cause))?;
        let heartbeat = Heartbeat::new(&self.policy).map_err(|cause| self.failed(cause))?;
        let keeps_figures =
            self.policy.store.keep_traffic.unwrap_or(store.is_shared() || self.keeps_traffic);
        let traffic = Traffic::open(keeps_figures, store.folder(), store.now())
            .map_err(|cause| self.failed(cause))?;
        let (policy, ban_waits, queues) =
            (Arc::new(self.policy).into(), Default::default(), Default::default());
        Ok(Arc::new(Engine {
            policy,
            store,
            heartbeat,
            ban_waits,
            queues,
            traffic,
            unreadable_address: Default::default(),
        }))
    }

    fn failed(&self, cause: String) -> OpenError {
        OpenError::Store { store: self.policy.store.url.to_string(), cause }
    }
}
