//! A node's duties to its fleet: its heartbeat, and the measured signals.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidegate_core::records::Mask;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::inbox::keep_inbox;
use super::scripts::NODES;
use super::{RedisStore, Shared};
use crate::engine::Engine;
use crate::heartbeat::{self, BEAT, Node};
use crate::supervise::supervise;

/// A node that measures nothing says that it is alive only this often.
const QUIET_BEAT: Duration = Duration::from_secs(2);
/// The fleet counts as smaller only after this long, since an outage silences nodes that are alive.
const SHRINKS_AFTER: Duration = Duration::from_secs(10);
pub(crate) fn serve_fleet(engine: &Arc<Engine>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    if let Some(redis) = engine.store.redis() {
        let parts = || (engine.clone(), redis.shared.clone());
        tasks.spawn(supervise("heartbeat", parts(), |(engine, shared)| {
            keep_beating(engine, shared)
        }));
        tasks.spawn(supervise("inbox", parts(), |(engine, shared)| keep_inbox(engine, shared)));
        tasks.spawn(supervise("traffic", engine.clone(), keep_sending_traffic));
    }
    tasks
}

impl RedisStore {
    pub(crate) async fn nodes(&self) -> Result<Vec<Node>, String> {
        self.shared.announce("", None, 2 * QUIET_BEAT).await
    }

    pub(crate) async fn leave(&self, own: &Node) {
        self.shared.write_owed().await;
        // Otherwise it is forgotten a few seconds later.
        let _ = self.shared.announce(&own.id, None, Duration::ZERO).await;
    }
}

impl Shared {
    /// Returns the nodes that have been heard from `within` a time, and takes the fleet's mask.
    pub(super) async fn announce(
        &self,
        id: &str,
        node: Option<&Node>,
        within: Duration,
    ) -> Result<Vec<Node>, String> {
        let mut call = NODES.call(&[&self.layout.nodes, &self.layout.secrets]);
        let own_secret = *self.mask.load().secret();
        call.arg(id).arg(super::ledger::json(node)).arg(within.as_millis() as u64).arg(&own_secret);
        let reply: Vec<Vec<u8>> = self.eval(&self.layout.nodes, &NODES, &call).await?;
        let (secret, nodes) = reply.split_first().ok_or("the reply has no secret")?;
        if let Some(secret) = secret.as_array().filter(|secret| **secret != own_secret) {
            self.mask.store(Arc::new(Mask::new(*secret)));
        }
        Ok(nodes.iter().filter_map(|node| serde_json::from_slice(node).ok()).collect())
    }
}

/// Of the nodes that measure, the one with the least id writes the signals, so all read the same.
async fn keep_beating(engine: Arc<Engine>, shared: Arc<Shared>) {
    let mut smaller_since: Option<Instant> = None;
    let mut told: Option<(Node, Instant)> = None;
    loop {
        let node = engine.heartbeat.beat();
        if node.load.is_some()
            || told
                .as_ref()
                .is_none_or(|(told, when)| *told != node || when.elapsed() >= QUIET_BEAT)
        {
            // The link logs why Redis fails, and the next beat tries again.
            if let Ok(nodes) = shared.announce(&node.id, Some(&node), 2 * QUIET_BEAT).await {
                let size = nodes.len().max(1) as u64;
                let is_smaller = size < shared.fleet_size.load(Relaxed);
                smaller_since = smaller_since.filter(|_| is_smaller);
                if !is_smaller
                    || smaller_since.get_or_insert_with(Instant::now).elapsed() >= SHRINKS_AFTER
                {
                    shared.fleet_size.store(size, Relaxed);
                }
                let leader =
                    nodes.iter().filter(|other| other.load.is_some()).map(|other| &other.id).min();
                if leader == Some(&node.id) {
                    let signals =
                        heartbeat::measured_signals(&nodes, &shared.replica.read(), shared.now());
                    let _ = shared.commit(&signals).await;
                }
                told = Some((node, Instant::now()));
            }
        }
        shared.write_owed().await;
        sleep(BEAT).await;
    }
}

async fn keep_sending_traffic(engine: Arc<Engine>) {
    while let Some(redis) = engine.store.redis() {
        sleep(BEAT).await;
        redis.send_traffic(&engine.traffic).await;
    }
}
