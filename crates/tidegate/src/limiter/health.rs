//! How a limiter and its fleet are doing, and leaving that fleet.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::handle::Limiter;
use crate::engine::Engine;
use crate::error::Error;
use crate::fleet::other_nodes;
use crate::stats::{Node, UpstreamCall};
use crate::store::Extent;
use crate::supervise::restarts;

/// How long a limiter that is closing waits for Redis to get its usage.
const LONGEST_FINISH: Duration = Duration::from_secs(5);

/// How the store is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Why Redis is not being used, if it should be. `on_outage` then decides.
    pub outage: Option<String>,
    /// How many nodes the fleet was last known to have.
    pub fleet_size: u64,
    /// How many calls have carried decisions to Redis.
    pub store_calls: u64,
    /// How many of them failed.
    pub store_errors: u64,
    /// How many decisions this node has made by `on_outage`, wholly or partly, for want of an answer from Redis.
    pub local_decisions: u64,
    /// How often this node has found that Redis lost the counters of a shard: by eviction, a flush,
    /// or a restart without its data.
    pub lost_shards: u64,
    /// How many counters have usage from an outage that this node has yet to add to Redis.
    pub unsent_counters: usize,
    /// How many hits from an outage will never be added to Redis, because too many counters had some.
    pub lost_local_hits: u64,
    /// Why the state folder cannot be written, if it cannot. Changes are then kept in memory.
    pub disk_trouble: Option<String>,
    /// What was lost and what to do, if the state file was damaged when this limiter opened.
    pub damaged_state: Option<String>,
    /// How often the clock of this machine, or of a Redis server, has been seen to jump.
    pub clock_jumps: u64,
    /// The bytes that the memory store takes.
    pub memory_bytes: usize,
    /// The counters that it has.
    pub memory_keys: usize,
    /// How many counters it has dropped early to stay under its cap.
    pub evicted: u64,
    /// How many charges have gone to shared counters because none could be dropped.
    pub overflowed: u64,
    /// How many requests `max_delay` is delaying.
    pub held: usize,
    /// Whether a rule has started as many bans as it may.
    pub too_many_bans: bool,
    /// What a trusted proxy has written in place of a client's address, under the policy in force.
    /// Such clients count as that proxy.
    pub unreadable_address: Option<String>,
    /// How often each background task in this process has panicked and been started again.
    pub task_restarts: BTreeMap<&'static str, u64>,
}

impl Limiter {
    /// How the store is doing.
    pub fn health(&self) -> Health {
        let engine = &self.engine;
        let status = engine.store.status();
        let memory = engine.store.memory.usage();
        let local = engine.store.shared.as_ref().map(|shared| &shared.local);
        let folder = engine.store.folder.as_ref();
        Health {
            outage: status.outage,
            fleet_size: status.size,
            store_calls: status.calls,
            store_errors: status.failed_calls,
            local_decisions: engine.local_decisions.load(Relaxed),
            lost_shards: status.lost_shards,
            unsent_counters: local.map_or(0, |local| local.unsent_counters()),
            lost_local_hits: local.map_or(0, |local| local.lost_hits()),
            disk_trouble: status.disk_trouble.or_else(|| folder?.trouble()),
            damaged_state: folder.and_then(|folder| folder.loss()),
            clock_jumps: engine.store.clock_jumps().count,
            memory_bytes: memory.bytes,
            memory_keys: memory.counters,
            evicted: memory.evicted,
            overflowed: memory.overflowed,
            held: engine.delay_queues.delayed(),
            too_many_bans: engine.store.replica.read().is_full(None, engine.store.now()),
            unreadable_address: engine.unreadable_address.lock().clone(),
            task_restarts: restarts(),
        }
    }

    /// Keys in Redis that cannot be used, and settings of Redis that put limits or latency at risk.
    pub async fn store_warnings(&self) -> Vec<String> {
        match &self.engine.store.fleet {
            Some(fleet) => fleet.warnings().await,
            None => Vec::new(),
        }
    }

    /// The nodes of the fleet, this one first; only this one if Redis cannot be reached.
    pub async fn nodes(&self) -> Vec<Node> {
        let mut nodes = vec![self.engine.heartbeat.node()];
        if let Some(fleet) = &self.engine.store.fleet {
            nodes.extend(other_nodes(&**fleet, &nodes[0]).await);
        }
        nodes
    }

    /// Tells the fleet what is wrong with this node, or that nothing is. It shows in [`Node::trouble`].
    pub fn set_trouble(&self, trouble: Option<String>) {
        self.engine.heartbeat.set_trouble(trouble);
    }

    /// Notes that a proxy in front wrote `entry` in place of a client's address. It shows in
    /// [`Health::unreadable_address`].
    pub fn note_unreadable_address(&self, entry: &str) {
        self.engine.note_unreadable_address(entry);
    }

    /// Starts to time a request to the site, if the policy tests a measured signal.
    pub fn upstream_call(&self) -> Option<UpstreamCall<'_>> {
        self.engine.heartbeat.upstream_call()
    }

    /// Call it last before the program ends. It leaves the fleet or, for the memory store, writes
    /// all counters to the state folder for the next start. Encoding them blocks.
    pub async fn close(&self) -> Result<(), Error> {
        let Engine { store, traffic, heartbeat, .. } = &*self.engine;
        traffic.close_slice(store.now());
        if let Some(saving) = store.save_traffic(traffic) {
            saving.await;
        }
        if let Some(fleet) = &store.fleet {
            self.finish_sending().await;
            fleet.send_traffic(traffic).await;
            fleet.flush_pending_writes().await;
            fleet.leave(&heartbeat.node()).await;
        }
        if let Some(folder) = &store.folder {
            store.memory.save(folder, Extent::All).await?;
        }
        Ok(())
    }

    /// Waits a moment for Redis to get the usage that this node has counted without it.
    async fn finish_sending(&self) {
        let store = &self.engine.store;
        let unsent = || store.shared.as_ref().map_or(0, |shared| shared.local.unsent_counters());
        let deadline = Instant::now() + LONGEST_FINISH;
        while unsent() > 0 && store.status().outage.is_none() && Instant::now() < deadline {
            sleep(Duration::from_millis(10)).await;
        }
        if unsent() > 0 {
            tracing::warn!("stopping with the usage of {} counters not added to Redis", unsent());
        }
    }
}
