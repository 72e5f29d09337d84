//! Idle connections that wait for the next request.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::connector::Connector;

/// Servers close a connection that has been idle for a second or more: gunicorn after two, Node and
/// Apache after five. One that is given up sooner is never closed just as a request is sent.
const MAX_IDLE: Duration = Duration::from_millis(750);
/// A private connection may be signed in, so it is kept for longer, and from the end of its response.
const MAX_PRIVATE_IDLE: Duration = Duration::from_secs(4);

/// Idle connections to any number of servers.
#[derive(Default)]
pub(crate) struct Pool {
    idle: Mutex<Idle>,
    /// Whether the pool belongs to one client, whose share its idle connections then count towards.
    is_private: bool,
}

#[derive(Default)]
struct Idle {
    /// The one that was used last is at the back.
    connections: VecDeque<Box<Connection>>,
    /// Whether a task is closing those that have been idle for too long.
    is_watched: bool,
}

impl Pool {
    /// Returns a pool for the connections of one client.
    pub(crate) fn private() -> Self {
        Self { idle: Mutex::default(), is_private: true }
    }

    /// Takes a connection to the server of `connector` that is safe to use at the time `now`.
    pub(super) fn take(&self, connector: &Arc<Connector>, now: Instant) -> Option<Box<Connection>> {
        loop {
            let mut idle = self.idle.lock();
            let mut connections = idle.connections.iter();
            let index = connections.rposition(|idle| Arc::ptr_eq(&idle.connector, connector))?;
            let mut connection = idle.connections.remove(index)?;
            drop(idle);
            if self.is_fresh(&connection, now) && connection.is_ready() {
                return Some(connection);
            }
        }
    }

    pub(super) fn put(self: &Arc<Self>, mut connection: Box<Connection>) {
        if self.is_private {
            connection.last_response = Instant::now();
        }
        // The next request in line must find the connection when it gets the permit.
        let _permit = connection.permit.take_if(|_| !self.is_private);
        let mut idle = self.idle.lock();
        idle.connections.push_back(connection);
        if !std::mem::replace(&mut idle.is_watched, true) {
            tokio::spawn(close_when_stale(Arc::downgrade(self), self.max_idle()));
        }
    }

    /// Closes the oldest connections until at most `count` are idle.
    pub(crate) fn shrink_to(&self, count: usize) {
        let connections = &mut self.idle.lock().connections;
        connections.drain(..connections.len().saturating_sub(count));
    }

    fn is_fresh(&self, connection: &Connection, now: Instant) -> bool {
        now < connection.last_response + self.max_idle()
    }

    fn max_idle(&self) -> Duration {
        if self.is_private { MAX_PRIVATE_IDLE } else { MAX_IDLE }
    }
}

/// Closes the connections of `pool` that have been idle for too long, until it has none.
async fn close_when_stale(pool: Weak<Pool>, interval: Duration) {
    loop {
        sleep(interval).await;
        let Some(pool) = pool.upgrade() else { return };
        let now = Instant::now();
        let mut idle = pool.idle.lock();
        idle.connections.retain(|connection| pool.is_fresh(connection, now));
        if idle.connections.is_empty() {
            idle.is_watched = false;
            return;
        }
    }
}
