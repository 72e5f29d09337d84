//! A node's duties to its fleet: its heartbeat, the measured signals, and the inbox.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::dial::{PATIENCE, within};
use super::scripts::NODES;
use super::{RedisStore, Shared};
use crate::engine::Engine;
use crate::pulse::{self, BEAT, Node};

/// A node that measures nothing says that it is alive only this often.
const QUIET_BEAT: Duration = Duration::from_secs(2);
/// The fleet counts as smaller only after this long, since an outage silences nodes that are alive.
const SHRINKS_AFTER: Duration = Duration::from_secs(10);
/// How long one node has the inbox to itself. It stops taking entries long before.
const LEASE: Duration = Duration::from_secs(3);
/// For so many milliseconds, an entry for a rule that a node lacks is left to the others: during a
/// deploy their policies differ.
const LEFT_FOR_OTHERS: u64 = 600;
const INBOX_WAIT: Duration = Duration::from_secs(4);

/// An entry's id, and its fields and values in turn.
type Entry = (String, Vec<Vec<u8>>);

pub(crate) fn serve_fleet(engine: &Arc<Engine>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    if let Some(redis) = engine.store.redis() {
        tasks.spawn(keep_beating(engine.clone(), redis.shared.clone()));
        tasks.spawn(keep_inbox(engine.clone(), redis.shared.clone()));
        tasks.spawn(keep_sending_traffic(engine.clone()));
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
    /// Returns the nodes that have been heard from `within` a time.
    async fn announce(
        &self,
        id: &str,
        node: Option<&Node>,
        within: Duration,
    ) -> Result<Vec<Node>, String> {
        let mut call = NODES.call(&[&self.layout.nodes]);
        call.arg(id).arg(super::ledger::json(node)).arg(within.as_millis() as u64);
        let nodes: Vec<String> = self.eval(&self.layout.nodes, &NODES, &call).await?;
        Ok(nodes.iter().filter_map(|node| serde_json::from_str(node).ok()).collect())
    }
}

/// Of the nodes that measure, the one with the least id writes the signals, so all read the same.
async fn keep_beating(engine: Arc<Engine>, shared: Arc<Shared>) {
    let mut smaller_since: Option<Instant> = None;
    let mut told: Option<(Node, Instant)> = None;
    loop {
        let node = engine.pulse.beat();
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
                        pulse::measured_signals(&nodes, &shared.replica.read(), shared.now());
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

async fn keep_inbox(engine: Arc<Engine>, shared: Arc<Shared>) {
    let mut reported = None;
    loop {
        let Err(cause) = match shared.router.connect(&shared.layout.inbox).await {
            Ok(connection) => read_inbox(&engine, &shared, connection).await,
            Err(cause) => Err(cause),
        };
        if shared.router.pause_after_failure().await && reported.as_ref() != Some(&cause) {
            tracing::warn!("cannot read {}, and will try again: {cause}", shared.layout.inbox);
            reported = Some(cause);
        }
    }
}

/// An entry is deleted once it is carried out, and only the holder of the lease takes any, so they
/// apply in order. If that node dies half way, another repeats the entry, to the same effect.
async fn read_inbox(
    engine: &Engine,
    shared: &Shared,
    mut blocked: MultiplexedConnection,
) -> Result<std::convert::Infallible, String> {
    let (inbox, lease) = (&shared.layout.inbox, &shared.layout.inbox_lease);
    loop {
        let mut wait = redis::cmd("XREAD");
        wait.arg("COUNT")
            .arg(1)
            .arg("BLOCK")
            .arg(INBOX_WAIT.as_millis() as u64)
            .arg("STREAMS")
            .arg(inbox)
            .arg(0);
        if within::<redis::Value>(INBOX_WAIT + PATIENCE, wait.query_async(&mut blocked)).await?
            == redis::Value::Nil
        {
            continue;
        }
        let began = Instant::now();
        if !shared
            .query::<bool>(
                lease,
                redis::cmd("SET")
                    .arg(lease)
                    .arg(1)
                    .arg("NX")
                    .arg("PX")
                    .arg(LEASE.as_millis() as u64),
            )
            .await?
        {
            sleep(Duration::from_millis(20)).await;
            continue;
        }
        let entries: Vec<Entry> = shared
            .query(inbox, redis::cmd("XRANGE").arg(inbox).arg("-").arg("+").arg("COUNT").arg(200))
            .await?;
        let mut leaves_it = false;
        for (id, fields) in entries.iter().take_while(|_| began.elapsed() < LEASE / 6) {
            let age =
                id.split('-').next().and_then(|time| shared.now().checked_sub(time.parse().ok()?));
            leaves_it = engine.lacks_rule(fields) && age.is_some_and(|age| age < LEFT_FOR_OTHERS);
            if leaves_it {
                break;
            }
            engine.obey(id, fields).await.map_err(|error| error.to_string())?;
            shared.query::<()>(inbox, redis::cmd("XDEL").arg(inbox).arg(id)).await?;
        }
        if began.elapsed() < LEASE / 2 {
            shared.query::<()>(lease, redis::cmd("DEL").arg(lease)).await?;
        }
        if leaves_it {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
