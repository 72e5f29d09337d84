//! A node's share of the upkeep: deleting expired counters, and agreeing on the number of shards.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep_until, timeout};

use super::Shared;
use super::call::Packer;
use super::layout::{self, META};
use super::link::{NO_ANSWER, PATIENCE, explain};
use super::scripts::SWEEP;

const FIRST_TURNS: Duration = Duration::from_secs(8);

/// Learns the store's time, and the number of shards that the stored counters are spread over.
pub(super) async fn join_fleet(
    shared: &Shared,
    connection: &mut MultiplexedConnection,
) -> RedisResult<()> {
    // The first shard records the number, but it may have expired while others have not.
    let mut metas = redis::pipe();
    for shard in 0..shared.shards.load(Relaxed) {
        metas.cmd("HGET").arg(shared.layout.key(shard.into())).arg(META);
    }
    let metas: Vec<Option<Vec<u8>>> = metas.query_async(connection).await?;
    if let Some(recorded) = metas.iter().flatten().find_map(|meta| layout::recorded_shards(meta)) {
        adopt(shared, recorded);
    }
    sweep(shared, connection, 0).await.map(drop)
}

/// Returns only when a call fails, with the cause.
pub(super) async fn keep_sweeping(
    shared: &Shared,
    mut connection: MultiplexedConnection,
) -> String {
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
        match timeout(PATIENCE, sweep(shared, &mut connection, shard)).await {
            Ok(Ok(pause)) => *next = Instant::now() + pause,
            Ok(Err(error)) => return explain(&error),
            Err(_) => return NO_ANSWER.into(),
        }
    }
}

/// One step of sweeping. Returns how long to wait before this shard's next.
pub(super) async fn sweep(
    shared: &Shared,
    connection: &mut MultiplexedConnection,
    shard: usize,
) -> RedisResult<Duration> {
    let mut argument = Packer(Vec::new());
    argument.doubles([shared.time.given().unwrap_or(0)]);
    argument.shorts([shared.shards.load(Relaxed).into()]);
    argument.0.extend(layout::slack(shard).to_le_bytes());
    argument.0.push(u8::from(shard == 0));
    let mut call = SWEEP.key(shared.layout.key(shard));
    let (now, recorded, pause) = call.arg(argument.0).invoke_async(connection).await?;
    shared.time.observe(now);
    if shard == 0 {
        adopt(shared, recorded);
    }
    Ok(Duration::from_millis(pause))
}

fn adopt(shared: &Shared, recorded: u16) {
    let recorded = recorded.clamp(1, tidegate_core::policy::StoreSettings::MAX_SHARDS);
    let ours = shared.shards.swap(recorded, Relaxed);
    if ours != recorded {
        tracing::warn!(
            "{} spreads this prefix over {recorded} shards, so this node does too, not over {ours}",
            shared.name
        );
    }
}
