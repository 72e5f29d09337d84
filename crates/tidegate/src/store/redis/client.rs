//! What all parts of the Redis store share: the router to the servers, and the layout of the keys.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::connector::LONG_TIMEOUT;
use super::failure::RedisFailure;
use super::layout::Layout;
use super::receipts::Receipts;
use super::router::Router;
use super::saved_copy::SavedCopy;
use super::scripts::Lua;
use super::stream::StreamId;
use crate::clock::Clock;
use crate::store::error::StoreError;
use crate::store::records::{Change, Listener, Replica, SharedMask};

/// The records and the fleet in Redis.
pub(super) struct RedisStore {
    pub client: Arc<Client>,
    pub runtime: Handle,
    /// The tasks that keep the client current. Dropping them ends them.
    pub _tasks: JoinSet<()>,
}

/// A node's access to one prefix in Redis.
pub(super) struct Client {
    /// The URL without its password.
    pub name: String,
    pub router: Router,
    pub layout: Layout,
    /// How many hashes the counters are spread over.
    pub shards: AtomicU16,
    pub clock: Clock,
    /// How long a decision may wait for Redis.
    pub timeout: Duration,
    /// How many nodes the fleet was last known to have.
    pub fleet_size: Arc<AtomicU64>,
    /// How many calls have carried decisions.
    pub calls: AtomicU64,
    /// How many of those calls failed.
    pub failed_calls: AtomicU64,
    /// How often this node has found that a hash of counters was lost before its counters expired.
    pub lost_shards: AtomicU64,
    pub replica: Arc<Replica>,
    pub mask: SharedMask,
    /// The last change that the replica has. It is `None` until the first snapshot is read or has failed.
    pub followed: watch::Sender<Option<StreamId>>,
    pub listener: Listener,
    /// Changes that apply on this node, and that Redis has yet to get.
    pub pending_writes: Mutex<VecDeque<Change>>,
    pub receipts: Receipts,
    /// Where the node keeps the records and the fleet's size, if it has a state folder.
    pub saved_copy: Option<SavedCopy>,
}

impl Client {
    /// Returns the time of the server that has the records.
    pub(super) fn now(&self) -> u64 {
        self.time_at(&self.layout.records)
    }

    /// Returns the time of the server that has `key` or, if none is known, the node's own.
    pub(super) fn time_at(&self, key: &str) -> u64 {
        self.router.link(key).map_or_else(|_| self.clock.now(), |link| link.time.now())
    }

    /// Runs a command that no request waits for, on the server that has `key`.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        key: &str,
        command: &Cmd,
    ) -> Result<T, StoreError> {
        self.run(key, None, command).await
    }

    /// Runs a `call` of `script` that no request waits for, on the server that has `key`.
    pub(super) async fn eval<T: FromRedisValue>(
        &self,
        key: &str,
        script: &Lua,
        call: &Cmd,
    ) -> Result<T, StoreError> {
        self.run(key, Some(script), call).await
    }

    /// Notes that the records, the pending writes or the fleet's size are not as they were last saved.
    pub(super) fn note_unsaved_change(&self) {
        if let Some(saved_copy) = &self.saved_copy {
            saved_copy.note_change();
        }
    }

    /// Returns the error for `failure`, which names this store.
    pub(super) fn error(&self, failure: RedisFailure) -> StoreError {
        StoreError::Shared { store: self.name.clone(), cause: Arc::new(failure) }
    }

    async fn run<T: FromRedisValue>(
        &self,
        key: &str,
        script: Option<&Lua>,
        command: &Cmd,
    ) -> Result<T, StoreError> {
        let deadline = Instant::now() + LONG_TIMEOUT.max(self.timeout);
        let answer = self.router.run(key, script, deadline, |_, _| command.clone()).await;
        answer.map(|(value, _)| value).map_err(|failure| self.error(failure))
    }
}
