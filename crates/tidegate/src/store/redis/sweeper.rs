//! Deleting expired counters, noticing lost ones, and agreeing on the number of shards.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate_core::policy::StoreSettings;
use tokio::time::{Instant, sleep, sleep_until};

use super::client::Client;
use super::connector::RETRY_PAUSE;
use super::layout::{self, META};
use super::scripts::SWEEP;
use crate::store::error::StoreError;

/// The time over which the shards' first sweeps are spread.
const FIRST_SWEEPS_SPAN: Duration = Duration::from_secs(8);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// What one call of `sweep.lua` has found.
pub(super) struct Sweep {
    /// How long to wait before the shard's next sweep.
    pub pause: Duration,
    /// The store's time.
    now: u64,
    /// Whether any node had swept this hash before. A hash that was made anew has not been swept.
    was_swept: bool,
    /// About when the last of its counters expires.
    in_use_until: u64,
}

/// When a shard is next swept, and what its last sweep found.
struct Schedule {
    due: Instant,
    in_use_until: u64,
}

/// Learns the number of shards that the stored counters are spread over.
pub(super) async fn join_fleet(client: &Client) -> Result<(), StoreError> {
    // The first shard records the number, but it may have expired while others have not.
    let metas = (0..client.shards.load(Relaxed)).map(async |shard| {
        let key = client.layout.key(shard.into());
        client.query::<Option<Vec<u8>>>(key, redis::cmd("HGET").arg(key).arg(META)).await
    });
    let metas = join_all(metas).await;
    if let Some(recorded) =
        metas.iter().flatten().flatten().find_map(|meta| layout::recorded_shards(meta))
    {
        adopt_shard_count(client, recorded);
    }
    match sweep(client, 0).await {
        // The other shards must still be swept.
        Err(_) if client.router.unusable_keys().iter().any(|key| key == client.layout.key(0)) => {
            Ok(())
        }
        swept => swept.map(drop),
    }
}

/// Sweeps each shard when it is due. It runs until the task is aborted.
pub(super) async fn keep_sweeping(client: Arc<Client>, mut has_joined: bool) {
    while !has_joined {
        sleep(RETRY_PAUSE).await;
        has_joined = join_fleet(&client).await.is_ok();
    }
    let mut schedules: Vec<Schedule> = Vec::new();
    loop {
        // The first sweeps are staggered, which keeps the calls apart.
        let start = Instant::now();
        let shards = u32::from(client.shards.load(Relaxed));
        schedules.truncate(shards as usize);
        schedules.extend((schedules.len() as u32..shards).map(|shard| Schedule {
            due: start + FIRST_SWEEPS_SPAN * (shard + 1) / shards.max(8),
            in_use_until: 0,
        }));
        let (shard, next) = schedules
            .iter_mut()
            .enumerate()
            .min_by_key(|(_, schedule)| schedule.due)
            .expect("there is a shard");
        if next.due > start {
            sleep_until(next.due).await;
        }
        // The link logs why a call fails.
        let Ok(found) = sweep(&client, shard).await else {
            next.due = Instant::now() + PAUSE_AFTER_FAILURE;
            continue;
        };
        if !found.was_swept && found.now < next.in_use_until {
            client.lost_shards.fetch_add(1, Relaxed);
            tracing::warn!(
                "{} has lost {}, so the clients of that shard start afresh: it was evicted or flushed, Redis \
                 restarted without its data, or its clock jumped ahead",
                client.name,
                client.layout.key(shard)
            );
        }
        *next = Schedule { due: Instant::now() + found.pause, in_use_until: found.in_use_until };
    }
}

/// Deletes some of the expired counters of `shard`.
pub(super) async fn sweep(client: &Client, shard: usize) -> Result<Sweep, StoreError> {
    let key = client.layout.key(shard);
    let mut argument = client.shard_argument(shard);
    argument.0.push(u8::from(shard == 0));
    let (recorded, pause, now, was_swept, in_use_until) =
        client.eval(key, &SWEEP, SWEEP.call(&[key]).arg(argument.0)).await?;
    if shard == 0 {
        adopt_shard_count(client, recorded);
    }
    Ok(Sweep { pause: Duration::from_millis(pause), now, was_swept, in_use_until })
}

/// Makes this node use the number of shards that Redis has `recorded`.
fn adopt_shard_count(client: &Client, recorded: u16) {
    let recorded = recorded.clamp(1, StoreSettings::MAX_SHARDS);
    let ours = client.shards.swap(recorded, Relaxed);
    if ours != recorded {
        tracing::warn!(
            "{} spreads this prefix over {recorded} shards, so this node does too, not over {ours}",
            client.name
        );
    }
}
