//! Which keys one server cannot take in the same call.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::Value;
use redis::aio::MultiplexedConnection;
use tokio::time::Instant;

use super::connector::{LONG_TIMEOUT, within};
use super::failure::RedisFailure;
use super::scripts::PROBE;

/// How long a key counts as unusable after that was last seen.
const UNUSABLE_FOR: Duration = Duration::from_secs(3);

/// What has been found out about the keys that a server takes.
#[derive(Default)]
pub(super) struct KeyLimits {
    /// Whether the server is several behind one address, and so refuses a script with keys in
    /// different slots.
    is_sharded: AtomicBool,
    /// Whether the probe has had its answer on this connection. A server that is still loading gives none.
    is_probed: AtomicBool,
    /// The shards' keys that hold the wrong type of value, each with when that was last seen.
    unusable: Mutex<BTreeMap<String, Instant>>,
    /// Whether any key is `unusable`, so that a decision need not lock them.
    has_unusable: AtomicBool,
}

impl KeyLimits {
    /// Whether a call must keep to one shard: the server takes no more, or one shard would fail the others.
    #[inline]
    pub(super) fn need_a_call_for_each_shard(&self) -> bool {
        self.is_sharded.load(Relaxed) || self.has_unusable.load(Relaxed)
    }

    /// The keys that were lately found to hold the wrong type of value.
    pub(super) fn unusable(&self) -> Vec<String> {
        self.unusable.lock().keys().cloned().collect()
    }

    /// Notes that `key` holds the wrong type of value. Returns whether that is news.
    pub(super) fn note_unusable(&self, key: &str) -> bool {
        let mut keys = self.unusable.lock();
        self.has_unusable.store(true, Relaxed);
        keys.insert(key.into(), Instant::now()).is_none()
    }

    pub(super) fn forget_mended(&self) {
        let mut keys = self.unusable.lock();
        keys.retain(|_, seen| seen.elapsed() < UNUSABLE_FOR);
        self.has_unusable.store(!keys.is_empty(), Relaxed);
    }

    /// Notes that the server has refused a script with keys in different slots.
    pub(super) fn note_sharded(&self) {
        self.is_sharded.store(true, Relaxed);
    }

    /// A new connection may lead to another kind of server.
    pub(super) fn note_new_connection(&self) {
        self.is_probed.store(false, Relaxed);
    }

    /// Finds out, unless that is known, whether the server runs a script with one key but not with two
    /// in different slots. Hosted services word that error in their own ways, so any will do.
    pub(super) async fn probe(
        &self,
        connection: &mut MultiplexedConnection,
        prefix: &str,
    ) -> Result<(), RedisFailure> {
        if self.is_probed.load(Relaxed) {
            return Ok(());
        }
        let [first, second] = [1, 2].map(|tag| format!("{prefix}:probe:{{{tag}}}"));
        let mut probes = redis::pipe();
        for command in [PROBE.load(), PROBE.call(&[&first]), PROBE.call(&[&first, &second])] {
            probes.add_command(command);
        }
        let replies = within(LONG_TIMEOUT, connection.send_packed_commands(&probes, 1, 2)).await?;
        if let [Value::Int(_), with_two_keys] = &replies[..] {
            self.is_sharded.store(matches!(with_two_keys, Value::ServerError(_)), Relaxed);
            self.is_probed.store(true, Relaxed);
        }
        Ok(())
    }
}
