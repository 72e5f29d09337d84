//! How a connection or stream gets the right to keep a socket open.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::ledger::Resource;
use super::occupant::Occupant;

/// How often a new connection that is waiting for room looks for one to close.
const CONNECTION_RETRY: Duration = Duration::from_millis(20);
/// A client that has this many connections or sockets is no newcomer, and gets no special favours.
const ENOUGH_CONNECTIONS: usize = 3;
/// How much longer a client with fewer connections than that may wait for another.
const NEWCOMER_GRACE: Duration = Duration::from_millis(150);
/// How long a request waits for an upstream socket before it looks for one to close.
const SOCKET_RETRY: Duration = Duration::from_millis(100);

/// The right to keep one socket open, until it is dropped.
pub(crate) struct SocketPermit {
    occupant: Arc<Occupant>,
    kind: SocketKind,
}

#[derive(Clone, Copy, PartialEq)]
enum SocketKind {
    /// One of the listener's connections.
    Connection,
    /// One of its upstream sockets.
    Upstream,
    /// One of its connections, in place of an upstream socket.
    Borrowed,
}

/// Counts a request as waiting for an upstream socket, until it is dropped.
struct SocketWaiter<'o>(&'o Occupant);

impl Occupant {
    /// Claims one of the listener's connections, and closes others to make room. If it can close
    /// none, a client that has some already waits until `deadline`. Any other waits until there is room.
    /// `is_backlogged` says that more connections are probably waiting behind this one.
    pub(crate) async fn claim_connection(
        self: &Arc<Self>,
        deadline: Instant,
        is_backlogged: bool,
    ) -> Option<SocketPermit> {
        if let Some(permit) = self.try_claim_connection(SocketKind::Connection) {
            return Some(permit);
        }
        let capacity = &self.capacity;
        let client = self.usage().client;
        let held = capacity.note_claim(Resource::Connections, client, 1);
        let deadline = match held {
            0 => None,
            ENOUGH_CONNECTIONS.. => Some(deadline),
            _ => Some(deadline + NEWCOMER_GRACE),
        };
        loop {
            // A closed connection is free only once its task has run, so a flood needs several at a time.
            let batch = 0..=if is_backlogged { capacity.limits.connections / 32 } else { 0 };
            let closed = batch.take_while(|_| capacity.close_expendable(Resource::Connections));
            let has_closed =
                closed.count() > 0 || capacity.close_from_heaviest(Resource::Connections, held + 1);
            if !has_closed && deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                capacity.note_turned_away(Resource::Connections);
                return None;
            }
            if let Ok(permit) = timeout(CONNECTION_RETRY, capacity.free_connections.acquire()).await
            {
                permit.ok()?.forget();
                // The wait for room was not the client's doing.
                self.usage().since = Instant::now();
                return Some(SocketPermit::new(self, SocketKind::Connection));
            }
        }
    }

    /// Claims a socket to the site, if one is free.
    pub(crate) fn try_claim_upstream_socket(self: &Arc<Self>) -> Option<SocketPermit> {
        let was_free = self.capacity.upstream_sockets.try_take();
        was_free.then(|| SocketPermit::new(self, SocketKind::Upstream))
    }

    /// Waits up to `max_wait` for a socket to the site, and closes others to make room.
    pub(crate) async fn wait_for_upstream_socket(
        self: &Arc<Self>,
        max_wait: Duration,
    ) -> Option<SocketPermit> {
        let capacity = &self.capacity;
        let client = self.usage().client;
        let held = capacity.note_claim(Resource::UpstreamSockets, client, 1);
        let mut place = capacity.upstream_sockets.join(held);
        let _waiter = SocketWaiter::new(self);
        let started = Instant::now();
        capacity.close_expendable(Resource::UpstreamSockets);
        while started.elapsed() < max_wait {
            let served = capacity.upstream_sockets.served();
            if timeout(SOCKET_RETRY, place.take_socket()).await.is_ok() {
                return Some(SocketPermit::new(self, SocketKind::Upstream));
            }
            capacity.note_shortage(Resource::UpstreamSockets);
            // The client's earlier requests may have ended by now, or it may have sent more.
            let held = capacity.held_by(Resource::UpstreamSockets, client).saturating_sub(1);
            place.rank_again(held);
            let is_line_stuck = capacity.upstream_sockets.served() == served;
            if is_line_stuck && let Some(permit) = self.borrow_connection(held) {
                return Some(permit);
            }
            if !capacity.close_expendable(Resource::UpstreamSockets) {
                // The sockets go to the clients that hold least, so in a crowd no holder has many.
                let claimed = if is_line_stuck { held } else { held + 1 };
                capacity.close_from_heaviest(Resource::UpstreamSockets, claimed);
            }
        }
        capacity.note_turned_away(Resource::UpstreamSockets);
        None
    }

    /// Takes a connection in place of an upstream socket, for a client that has `held` few sockets.
    /// Long polls and event streams may have them all, while connections are plenty.
    fn borrow_connection(self: &Arc<Self>, held: usize) -> Option<SocketPermit> {
        let free = self.capacity.free_connections.available_permits();
        let may_borrow = held < ENOUGH_CONNECTIONS && free > self.capacity.limits.connections / 8;
        may_borrow.then(|| self.try_claim_connection(SocketKind::Borrowed))?
    }

    fn try_claim_connection(self: &Arc<Self>, kind: SocketKind) -> Option<SocketPermit> {
        self.capacity.free_connections.try_acquire().ok()?.forget();
        Some(SocketPermit::new(self, kind))
    }
}

impl SocketPermit {
    /// Returns the permit for a socket that has been taken from the listener's.
    fn new(occupant: &Arc<Occupant>, kind: SocketKind) -> Self {
        let mut usage = occupant.usage();
        usage.upstream_sockets += usize::from(kind == SocketKind::Upstream);
        usage.connections += usize::from(kind != SocketKind::Upstream);
        usage.borrowed_sockets += usize::from(kind == SocketKind::Borrowed);
        Self { occupant: occupant.clone(), kind }
    }

    /// Returns how many more sockets to the site may be open, idle ones included.
    pub(crate) fn spare_upstream_sockets(&self) -> usize {
        self.occupant.capacity.upstream_sockets.free()
    }
}

impl Drop for SocketPermit {
    fn drop(&mut self) {
        let capacity = &self.occupant.capacity;
        let mut usage = self.occupant.usage();
        let client = usage.surveyed_client();
        usage.upstream_sockets -= usize::from(self.kind == SocketKind::Upstream);
        usage.connections -= usize::from(self.kind != SocketKind::Upstream);
        usage.borrowed_sockets -= usize::from(self.kind == SocketKind::Borrowed);
        drop(usage);
        if self.kind != SocketKind::Connection {
            capacity.note_release(Resource::UpstreamSockets, client, 1);
        }
        if self.kind == SocketKind::Upstream {
            capacity.upstream_sockets.give_back();
        } else {
            capacity.note_release(Resource::Connections, client, 1);
            capacity.free_connections.add_permits(1);
        }
    }
}

impl<'o> SocketWaiter<'o> {
    fn new(occupant: &'o Occupant) -> Self {
        occupant.usage().awaited_sockets += 1;
        Self(occupant)
    }
}

impl Drop for SocketWaiter<'_> {
    fn drop(&mut self) {
        self.0.usage().awaited_sockets -= 1;
    }
}
