//! A node's share of the upkeep: deleting expired counters, and agreeing on the number of shards.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate_core::policy::StoreSettings;
use tokio::time::{Instant, sleep, sleep_until};

use super::Shared;
use super::call::Packer;
use super::dial::RETRY_PAUSE;
use super::layout::{self, META};
use super::scripts::SWEEP;

const FIRST_TURNS: Duration = Duration::from_secs(8);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Learns the number of shards that the stored counters are spread over.
pub(super) async fn join_fleet(shared: &Shared) -> Result<(), String> {
    // The first shard records the number, but it may have expired while others have not.
    let metas = (0..shared.shards.load(Relaxed)).map(async |shard| {
        let key = shared.layout.key(shard.into());
        shared.query::<Option<Vec<u8>>>(key, redis::cmd("HGET").arg(key).arg(META)).await
    });
    let metas = join_all(metas).await;
    if let Some(recorded) =
        metas.iter().flatten().flatten().find_map(|meta| layout::recorded_shards(meta))
    {
        adopt(shared, recorded);
    }
    sweep(shared, 0).await.map(drop)
}

/// Runs until the task is aborted.
pub(super) async fn keep_sweeping(shared: Arc<Shared>, mut joined: bool) {
    while !joined {
        sleep(RETRY_PAUSE).await;
        joined = join_fleet(&shared).await.is_ok();
    }
    let mut due: Vec<Instant> = Vec::new();
    loop {
        // The first turns are staggered, which keeps the calls apart.
        let (start, shards) = (Instant::now(), u32::from(shared.shards.load(Relaxed)));
        due.truncate(shards as usize);
        due.extend(
            (due.len() as u32..shards)
                .map(|shard| start + FIRST_TURNS * (shard + 1) / shards.max(8)),
        );
        let (shard, next) =
            due.iter_mut().enumerate().min_by_key(|(_, due)| **due).expect("there is a shard");
        if *next > start {
            sleep_until(*next).await;
        }
        // The link logs why a call fails.
        let pause = sweep(&shared, shard).await.unwrap_or(AFTER_FAILURE);
        *next = Instant::now() + pause;
    }
}

/// One step of sweeping. Returns how long to wait before this shard's next.
pub(super) async fn sweep(shared: &Shared, shard: usize) -> Result<Duration, String> {
    let (key, mut argument) = (shared.layout.key(shard), Packer(Vec::new()));
    argument.doubles([shared.time.given().unwrap_or(0)]);
    argument.shorts([shared.shards.load(Relaxed).into()]);
    argument.0.extend(layout::slack(shard).to_le_bytes());
    argument.0.push(u8::from(shard == 0));
    let (recorded, pause) = shared.eval(key, &SWEEP, SWEEP.call(&[key]).arg(argument.0)).await?;
    if shard == 0 {
        adopt(shared, recorded);
    }
    Ok(Duration::from_millis(pause))
}

fn adopt(shared: &Shared, recorded: u16) {
    let recorded = recorded.clamp(1, StoreSettings::MAX_SHARDS);
    let ours = shared.shards.swap(recorded, Relaxed);
    if ours != recorded {
        tracing::warn!(
            "{} spreads this prefix over {recorded} shards, so this node does too, not over {ours}",
            shared.name
        );
    }
}
