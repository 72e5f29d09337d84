//! Opening the Redis store, and putting its wrappers round it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_core::key::Key;
use tidegate_core::policy::{RedisUrl, StoreSettings};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::client::{Client, RedisStore};
use super::connector::Connector;
use super::follower::keep_following;
use super::layout::Layout;
use super::receipts::Receipts;
use super::router::Router;
use super::saved_copy::SavedCopy;
use super::saving::{keep_saving, restore_pending_writes};
use super::sweeper::{join_fleet, keep_sweeping};
use crate::clock::Clock;
use crate::store::error::StoreError;
use crate::store::facade::Store;
use crate::store::memory::MemoryStore;
use crate::store::records::{Listener, SharedMask};
use crate::store::shared::SharedCounters;
use crate::store::wrappers::LocalCounting;
use crate::supervise::supervise;

/// Checks the certificates that `settings` name.
pub(crate) fn validate(url: &RedisUrl, settings: &StoreSettings) -> Result<(), StoreError> {
    Connector::new(url, settings).map(drop)
}

/// Opens the store. It opens even if Redis does not answer, and `memory` then decides.
pub(crate) async fn open(
    url: &RedisUrl,
    settings: &StoreSettings,
    memory: MemoryStore,
    mask: SharedMask,
    clock: Clock,
    listener: Listener,
) -> Result<Store, StoreError> {
    let redis = Arc::new(connect(url, settings, mask.clone(), clock.clone(), listener).await?);
    let memory = Arc::new(memory);
    let client = redis.client.clone();
    let fleet_size = client.fleet_size.clone();
    let local =
        LocalCounting::new(memory.clone(), fleet_size, settings.max_memory.0, clock.clone());
    let shard_of = move |key: &Key| {
        if client.router.needs_a_call_for_each_shard() {
            client.layout.place_of_key(key).shard(client.shards.load(Relaxed))
        } else {
            0
        }
    };
    let (timeout, runtime) = (redis.client.timeout, redis.runtime.clone());
    let shared =
        SharedCounters::new(redis.client.clone(), shard_of, local, timeout, clock.clone(), runtime);

    Ok(Store {
        memory,
        shared: Some(shared),
        replica: redis.client.replica.clone(),
        records: redis.clone(),
        fleet: Some(redis),
        folder: None,
        mask,
        clock,
    })
}

/// Connects, starts the background tasks, and waits for the first copy of the records.
pub(super) async fn connect(
    url: &RedisUrl,
    settings: &StoreSettings,
    mask: SharedMask,
    clock: Clock,
    listener: Listener,
) -> Result<RedisStore, StoreError> {
    let runtime = Handle::try_current().map_err(|_| StoreError::NoRuntime)?;
    let name = settings.url.to_string();
    let timeout = settings.timeout.duration();
    let client = Arc::new(Client {
        router: Router::open(name.clone(), Connector::new(url, settings)?, clock.clone(), timeout)
            .await,
        receipts: Receipts::new(StoreSettings::MAX_SHARDS.into())?,
        saved_copy: settings
            .state_dir
            .as_ref()
            .map(|folder| SavedCopy::new(folder, &name, &settings.prefix)),
        name,
        layout: Layout::new(&settings.prefix),
        shards: settings.shards.into(),
        clock,
        timeout,
        fleet_size: Arc::new(AtomicU64::new(1)),
        calls: AtomicU64::new(0),
        failed_calls: AtomicU64::new(0),
        lost_shards: AtomicU64::new(0),
        replica: Arc::default(),
        mask,
        followed: watch::Sender::new(None),
        listener,
        pending_writes: Mutex::default(),
    });

    let mut tasks = JoinSet::new();
    tasks.spawn(supervise("cluster map", client.clone(), |client| async move {
        if let Some(cluster) = client.router.cluster() {
            cluster.keep_current().await;
        }
    }));
    restore_pending_writes(&client).await;
    tasks.spawn(supervise("records", client.clone(), keep_following));
    let has_joined = join_fleet(&client).await.is_ok();
    tasks.spawn(supervise("sweeper", client.clone(), move |client| {
        keep_sweeping(client, has_joined)
    }));
    if has_joined {
        // This fetches the fleet's mask. If it fails, the next heartbeat does.
        let _ = client.announce("", None, Duration::ZERO).await;
    }
    // It fails only if the sender is gone, and the client owns that.
    let _ = client.followed.subscribe().wait_for(Option::is_some).await;
    tasks.spawn(supervise("saved copy", client.clone(), keep_saving));
    Ok(RedisStore { client, runtime, _tasks: tasks })
}
