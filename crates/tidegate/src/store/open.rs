//! Opening the store that a policy names.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tidegate_core::policy::{Policy, StoreSettings, StoreUrl};
use tidegate_core::records::Mask;

use super::error::StoreError;
use super::facade::Store;
use super::local_records::LocalRecords;
use super::memory::MemoryStore;
use super::records::{Listener, Replica, SharedMask};
use super::state_folder::{SecretName, StateFolder};
use crate::clock::Clock;

/// Finds what would keep the store from opening, without touching it.
pub(crate) fn validate_store(settings: &StoreSettings) -> Result<(), StoreError> {
    match &settings.url {
        StoreUrl::Memory => Ok(()),
        #[cfg(feature = "redis")]
        StoreUrl::Redis(url) => super::redis::validate(url, settings),
        #[cfg(not(feature = "redis"))]
        StoreUrl::Redis(_) => Err(StoreError::RedisNotBuilt),
    }
}

/// Opens the store of `policy`, and reads its records. `listener` hears of each change that this
/// node makes.
pub(crate) async fn open_store(
    policy: &Policy,
    clock: Clock,
    listener: Listener,
) -> Result<Store, StoreError> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    let mask = Arc::new(ArcSwap::from_pointee(Mask::new(secret)));
    let memory = MemoryStore::new(policy.store.max_memory.0, clock.clone())?;
    match &policy.store.url {
        StoreUrl::Memory => open_in_memory(policy, memory, mask, clock, listener),
        #[cfg(feature = "redis")]
        StoreUrl::Redis(url) => {
            super::redis::open(url, &policy.store, memory, mask, clock, listener).await
        }
        #[cfg(not(feature = "redis"))]
        StoreUrl::Redis(_) => Err(StoreError::RedisNotBuilt),
    }
}

fn open_in_memory(
    policy: &Policy,
    mut memory: MemoryStore,
    mask: SharedMask,
    clock: Clock,
    listener: Listener,
) -> Result<Store, StoreError> {
    let folder = open_folder(policy)?.map(Arc::new);
    let replica = Arc::new(Replica::default());
    let records = Arc::new(LocalRecords::open(folder.clone(), replica.clone(), listener)?);
    if let Some(folder) = &folder {
        mask.store(Arc::new(Mask::new(folder.secret(SecretName::Mask)?)));
        memory.restore(folder)?;
    }
    Ok(Store {
        memory: Arc::new(memory),
        shared: None,
        records,
        replica,
        fleet: None,
        folder,
        mask,
        clock,
    })
}

/// A policy that can make no ban needs no set-up: without its default folder, it loses only counts
/// and throttles.
fn open_folder(policy: &Policy) -> Result<Option<StateFolder>, StoreError> {
    let can_ban = policy.store.needs_state_dir || policy.rules().iter().any(|rule| rule.bans());
    match policy.store.state_dir.as_deref().map(StateFolder::open).transpose() {
        Err(error) if policy.store.state_dir_is_default && !can_ban => {
            tracing::warn!("{error}; counts will not outlast this process");
            Ok(None)
        }
        opened => opened,
    }
}
