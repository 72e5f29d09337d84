//! Deleting expired counters, and agreeing on the number of shards.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate_core::policy::StoreSettings;
use tokio::time::{Instant, sleep, sleep_until};

use super::call::Packer;
use super::client::Client;
use super::connector::RETRY_PAUSE;
use super::layout::{self, META};
use super::scripts::SWEEP;
use crate::store::error::StoreError;

/// The time over which the shards' first sweeps are spread.
const FIRST_SWEEPS_SPAN: Duration = Duration::from_secs(8);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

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
    sweep(client, 0).await.map(drop)
}

/// Sweeps each shard when it is due. It runs until the task is aborted.
pub(super) async fn keep_sweeping(client: Arc<Client>, mut has_joined: bool) {
    while !has_joined {
        sleep(RETRY_PAUSE).await;
        has_joined = join_fleet(&client).await.is_ok();
    }
    let mut due: Vec<Instant> = Vec::new();
    loop {
        // The first sweeps are staggered, which keeps the calls apart.
        let start = Instant::now();
        let shards = u32::from(client.shards.load(Relaxed));
        due.truncate(shards as usize);
        due.extend(
            (due.len() as u32..shards)
                .map(|shard| start + FIRST_SWEEPS_SPAN * (shard + 1) / shards.max(8)),
        );
        let (shard, next) =
            due.iter_mut().enumerate().min_by_key(|(_, due)| **due).expect("there is a shard");
        if *next > start {
            sleep_until(*next).await;
        }
        // The link logs why a call fails.
        let pause = sweep(&client, shard).await.unwrap_or(PAUSE_AFTER_FAILURE);
        *next = Instant::now() + pause;
    }
}

/// Deletes some of the expired counters of `shard`. Returns how long to wait before its next sweep.
pub(super) async fn sweep(client: &Client, shard: usize) -> Result<Duration, StoreError> {
    let key = client.layout.key(shard);
    let mut argument = Packer(Vec::new());
    argument.doubles([client.clock.manual_now().unwrap_or(0)]);
    argument.shorts([client.shards.load(Relaxed).into()]);
    argument.0.extend(layout::slack(shard).to_le_bytes());
    argument.0.push(u8::from(shard == 0));
    let (recorded, pause) = client.eval(key, &SWEEP, SWEEP.call(&[key]).arg(argument.0)).await?;
    if shard == 0 {
        adopt_shard_count(client, recorded);
    }
    Ok(Duration::from_millis(pause))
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
