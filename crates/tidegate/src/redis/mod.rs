//! The Redis store: counters and records that a fleet shares.

mod call;
mod cluster;
mod dial;
mod dispatcher;
mod fleet;
mod follower;
mod inbox;
mod layout;
mod ledger;
mod link;
mod outage;
mod parts;
mod refusals;
mod router;
mod scripts;
mod sentinel;
mod sweeper;
#[cfg(test)]
mod tests;
mod time;
mod traffic;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue};
use tidegate_core::policy::{RedisUrl, StoreSettings};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::Clock;
use crate::ledger::{Change, Listener, Replica};
use crate::store::SharedMask;
use crate::supervise::supervise;
use dial::{Connector, PATIENCE};
use dispatcher::Lanes;
pub(crate) use fleet::serve_fleet;
use layout::Layout;
use ledger::StreamId;
use refusals::Refusals;
use router::Router;
use scripts::Lua;
use time::StoreTime;

pub(crate) struct RedisStore {
    shared: Arc<Shared>,
    lanes: Lanes,
    refusals: Refusals,
    pub runtime: Handle,
    /// Dropping them ends them.
    _tasks: JoinSet<()>,
}

/// What the store's tasks share.
struct Shared {
    /// The URL without its password.
    name: String,
    router: Router,
    layout: Layout,
    shards: AtomicU16,
    /// The node's own time, which no server's corrects.
    time: StoreTime,
    timeout: Duration,
    /// How many nodes the fleet was last known to have.
    fleet_size: AtomicU64,
    /// How many calls have carried decisions, and how many of them failed.
    calls: [AtomicU64; 2],
    replica: Arc<Replica>,
    mask: SharedMask,
    /// The last change that the copy has; `None` until the first snapshot is read or has failed.
    followed: watch::Sender<Option<StreamId>>,
    listener: Listener,
    /// Changes that hold on this node, and that Redis has yet to get.
    owed: Mutex<VecDeque<Change>>,
}

impl RedisStore {
    pub(crate) fn validate(url: &RedisUrl, settings: &StoreSettings) -> Result<(), String> {
        Connector::new(url, settings).map(drop)
    }

    pub(crate) async fn open(
        url: &RedisUrl,
        settings: &StoreSettings,
        clock: Clock,
        replica: Arc<Replica>,
        mask: SharedMask,
        listener: Listener,
    ) -> Result<Self, String> {
        let runtime = Handle::try_current().map_err(|_| "it needs a Tokio runtime")?;
        let (name, timeout) = (settings.url.to_string(), settings.timeout.duration());
        let shared = Arc::new(Shared {
            router: Router::open(
                name.clone(),
                Connector::new(url, settings)?,
                clock.clone(),
                timeout,
            )
            .await,
            name,
            layout: Layout::new(&settings.prefix),
            shards: settings.shards.into(),
            time: StoreTime::new(clock),
            timeout,
            fleet_size: 1.into(),
            calls: Default::default(),
            replica,
            mask,
            followed: watch::Sender::new(None),
            listener,
            owed: Mutex::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(supervise("cluster map", shared.clone(), |shared| async move {
            if let Some(cluster) = shared.router.cluster() {
                cluster.keep_current().await;
            }
        }));
        tasks.spawn(supervise("records", shared.clone(), follower::keep_following));
        let has_joined = sweeper::join_fleet(&shared).await.is_ok();
        tasks.spawn(supervise("sweeper", shared.clone(), move |shared| {
            sweeper::keep_sweeping(shared, has_joined)
        }));
        if has_joined {
            // This fetches the fleet's mask. If it fails, the next heartbeat does.
            let _ = shared.announce("", None, Duration::ZERO).await;
        }
        if shared.router.link(&shared.layout.records).is_ok_and(|link| !link.is_down()) {
            shared
                .followed
                .subscribe()
                .wait_for(Option::is_some)
                .await
                .map_err(|error| error.to_string())?;
        }
        Ok(Self {
            lanes: Lanes::new(&shared),
            shared,
            refusals: Refusals::default(),
            runtime,
            _tasks: tasks,
        })
    }

    pub(crate) fn now(&self) -> u64 {
        self.shared.now()
    }

    pub(crate) fn outage(&self) -> Option<String> {
        self.shared.router.outage()
    }

    pub(crate) fn fleet_size(&self) -> u64 {
        self.shared.fleet_size.load(Relaxed)
    }

    pub(crate) fn calls(&self) -> [u64; 2] {
        self.shared.calls.each_ref().map(|count| count.load(Relaxed))
    }

    pub(crate) async fn warnings(&self) -> Vec<String> {
        self.shared.router.warnings().await
    }
}

impl Shared {
    /// The time of the server that has the records.
    fn now(&self) -> u64 {
        self.router
            .link(&self.layout.records)
            .map_or_else(|_| self.time.now(), |link| link.time.now())
    }

    /// Runs a command that no request waits for, on the server that has `key`.
    async fn query<T: FromRedisValue>(&self, key: &str, command: &Cmd) -> Result<T, String> {
        self.run(key, None, command).await
    }

    async fn eval<T: FromRedisValue>(
        &self,
        key: &str,
        script: &Lua,
        call: &Cmd,
    ) -> Result<T, String> {
        self.run(key, Some(script), call).await
    }

    async fn run<T: FromRedisValue>(
        &self,
        key: &str,
        script: Option<&Lua>,
        command: &Cmd,
    ) -> Result<T, String> {
        let answer = self
            .router
            .run(key, script, Instant::now() + PATIENCE.max(self.timeout), |_, _| command.clone())
            .await;
        answer.map(|(value, _)| value).map_err(|cause| format!("cannot use {}: {cause}", self.name))
    }
}
