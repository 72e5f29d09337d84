//! How a connection or stream claims sockets and memory, and learns that it must close.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tidegate_core::request::Range;
use tokio::time::timeout;

use super::ledger::{Capacity, Record, Resource};
use super::usage::{Instruction, Usage};

/// How often a new connection that is waiting for room looks for one to close.
const CONNECTION_RETRY: Duration = Duration::from_millis(20);
/// A client that has this many connections or sockets is no newcomer, and gets no special favours.
const ENOUGH_CONNECTIONS: usize = 3;
/// How much longer a client with fewer connections than that may wait for another.
const NEWCOMER_GRACE: Duration = Duration::from_millis(150);
/// A client that holds no more memory than this is worth a new survey before it is turned away.
const NEWCOMER_MEMORY: usize = 256 << 10;
/// How long a request waits for an upstream socket before it looks for one to close.
const SOCKET_RETRY: Duration = Duration::from_millis(100);

/// One connection or HTTP/2 stream of a listener. Dropping it frees its memory.
pub(crate) struct Occupant {
    capacity: Arc<Capacity>,
    record: Arc<Record>,
    /// Its key among the capacity's records.
    key: usize,
}

/// The right to keep one socket open, until it is dropped.
pub(crate) struct SocketPermit {
    occupant: Arc<Occupant>,
    is_upstream: bool,
}

/// Counts a request as waiting for an upstream socket, until it is dropped.
struct SocketWaiter<'o>(&'o Occupant);

impl Occupant {
    /// Registers a connection that is counted against `client`.
    pub(crate) fn of_connection(capacity: &Arc<Capacity>, client: Option<IpAddr>) -> Arc<Self> {
        Self::register(capacity, client.map(Range::of_client), None)
    }

    /// Registers a new stream of this HTTP/2 connection.
    pub(super) fn open_stream(&self) -> Arc<Self> {
        let client = self.usage().client;
        Self::register(&self.capacity, client, Some(self.record.clone()))
    }

    fn register(
        capacity: &Arc<Capacity>,
        client: Option<Range>,
        connection: Option<Arc<Record>>,
    ) -> Arc<Self> {
        let usage = Mutex::new(Usage::new(client, Instant::now()));
        let record = Arc::new(Record {
            usage,
            has_instruction: AtomicBool::new(false),
            queued_pieces: AtomicUsize::new(0),
            connection,
        });
        let key = capacity.records.lock().insert(record.clone());
        Arc::new(Self { capacity: capacity.clone(), record, key })
    }

    /// Counts this occupant against `client` from now on.
    pub(crate) fn set_client(&self, client: IpAddr) {
        self.usage().client = Some(Range::of_client(client));
    }

    /// Runs the occupant's `work` until it ends, or the occupant is told to close.
    pub(crate) async fn run<T>(&self, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        self.usage().task = Some(task);
        let output = poll_fn(|context| {
            if self.is_closed() { Poll::Ready(None) } else { work.as_mut().poll(context).map(Some) }
        })
        .await;
        let mut usage = self.usage();
        usage.task = None;
        usage.has_task_ended = output.is_some();
        output
    }

    /// Waits for `work`, unless the occupant is told to take no more requests. It must be called
    /// within [`run`](Self::run).
    pub(crate) async fn unless_finishing<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Pending if self.record.instruction() != Instruction::Serve => Poll::Ready(None),
            polled => polled.map(Some),
        })
        .await
    }

    /// Waits until the occupant is told to close. Unlike [`run`](Self::run), it is for the task that
    /// forwards a request, which may go on after its client has hung up.
    pub(crate) fn poll_closed(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut usage = self.usage();
        if usage.instruction == Instruction::Close {
            return Poll::Ready(());
        }
        if !usage.task.as_ref().is_some_and(|task| task.will_wake(context.waker())) {
            usage.forwarding_task = Some(context.waker().clone());
        }
        Poll::Pending
    }

    pub(crate) fn is_listener_short_of_room(&self) -> bool {
        self.capacity.is_short.load(Relaxed)
    }

    /// Records that a piece of a response has been handed to hyper.
    pub(crate) fn note_piece_queued(&self) {
        self.record.queued_pieces.fetch_add(1, Relaxed);
    }

    /// Records that hyper has sent or dropped a piece of a response.
    pub(crate) fn note_piece_gone(&self) {
        self.record.queued_pieces.fetch_sub(1, Relaxed);
    }

    /// Returns whether the client may still be sending a body that nobody reads.
    pub(crate) fn has_unread_input(&self) -> bool {
        self.usage().has_unread_input
    }

    /// Records that the rest of a request will not be read.
    pub(crate) fn note_unread_input(&self) {
        self.usage().has_unread_input = true;
    }

    /// Returns whether the gate goes on reading from the client once it has stopped writing.
    pub(crate) fn reads_after_shutdown(&self) -> bool {
        let usage = self.usage();
        usage.has_unread_input || usage.is_tunnel
    }

    /// Records that the connection has become a WebSocket, which has no timeout.
    pub(crate) fn become_tunnel(&self) {
        self.usage().is_tunnel = true;
    }

    /// Records that `bytes` have gone to or come from the client.
    pub(crate) fn note_progress(&self, bytes: usize) {
        self.usage().note_progress(bytes, Instant::now());
    }

    /// Records whether the socket to the client is full.
    pub(crate) fn set_write_blocked(&self, is_blocked: bool) {
        let mut usage = self.usage();
        usage.write_blocked_since = is_blocked.then(Instant::now);
        if !is_blocked {
            let sent = std::mem::take(&mut usage.unsent);
            self.remove_memory(&mut usage, sent);
        }
    }

    /// Claims one of the listener's connections, and closes others to make room. If it can close
    /// none, a client that has some already waits until `deadline`. Any other waits until there is room.
    /// `is_backlogged` says that more connections are probably waiting behind this one.
    pub(crate) async fn claim_connection(
        self: &Arc<Self>,
        deadline: Instant,
        is_backlogged: bool,
    ) -> Option<SocketPermit> {
        let capacity = &self.capacity;
        if let Ok(permit) = capacity.free_connections.try_acquire() {
            permit.forget();
            return Some(self.permit(false));
        }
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
                return Some(self.permit(false));
            }
        }
    }

    /// Claims a socket to the site, if one is free.
    pub(crate) fn try_claim_upstream_socket(self: &Arc<Self>) -> Option<SocketPermit> {
        self.capacity.upstream_sockets.try_take().then(|| self.permit(true))
    }

    /// Waits up to `max_wait` for a socket to the site, and closes others to make room.
    pub(crate) async fn wait_for_upstream_socket(
        self: &Arc<Self>,
        max_wait: Duration,
    ) -> Option<SocketPermit> {
        let capacity = &self.capacity;
        let client = self.usage().client;
        let mut held = capacity.note_claim(Resource::UpstreamSockets, client, 1);
        let mut place = capacity.upstream_sockets.join(held);
        let _waiter = SocketWaiter::new(self);
        let started = Instant::now();
        let mut is_line_stuck = false;
        while started.elapsed() < max_wait {
            // Most sockets are soon free by themselves, so a busy one is closed only after a wait.
            if !capacity.close_expendable(Resource::UpstreamSockets)
                && started.elapsed() >= SOCKET_RETRY
            {
                // The sockets go to the clients that hold least, so in a crowd no holder has many.
                let claimed = if is_line_stuck { held } else { held + 1 };
                capacity.close_from_heaviest(Resource::UpstreamSockets, claimed);
            }
            let served = capacity.upstream_sockets.served();
            if timeout(SOCKET_RETRY, place.take_socket()).await.is_ok() {
                return Some(self.permit(true));
            }
            // The survey had counted the client's earlier requests, which may have ended by now.
            held = capacity.note_claim(Resource::UpstreamSockets, client, 0).saturating_sub(1);
            place.move_up(held);
            is_line_stuck = capacity.upstream_sockets.served() == served;
            // Long polls and event streams may have all the sockets, while connections are plenty.
            if held < ENOUGH_CONNECTIONS
                && is_line_stuck
                && capacity.free_connections.available_permits() > capacity.limits.connections / 8
                && let Ok(permit) = capacity.free_connections.try_acquire()
            {
                permit.forget();
                return Some(self.permit(false));
            }
        }
        capacity.note_turned_away(Resource::UpstreamSockets);
        None
    }

    /// Takes `bytes` of the listener's memory, and closes others to make room. Returns whether it
    /// has. The last sixteenth is kept for [`count_memory`](Self::count_memory). The more a client holds, the
    /// less it can have of the sixteenth before that, so there is still room for a newcomer.
    pub(crate) fn try_reserve_memory(&self, bytes: usize) -> bool {
        let total = self.add_memory(&mut self.usage(), bytes);
        self.confirm_reservation(bytes, total)
    }

    /// Completes a reservation of `bytes` that has brought the listener's memory to `total`.
    #[inline]
    pub(super) fn confirm_reservation(&self, bytes: usize, total: usize) -> bool {
        let budget = self.capacity.limits.memory.0;
        total <= budget - budget / 8 || self.make_room_for_reservation(bytes)
    }

    #[cold]
    fn make_room_for_reservation(&self, bytes: usize) -> bool {
        let budget = self.capacity.limits.memory.0;
        let client = self.usage().client;
        let held = self.capacity.note_claim(Resource::Memory, client, bytes);
        let kept_for_others = (16 * (held + bytes)).min(budget / 16);
        let limit = budget - budget / 16 - kept_for_others;
        let mut fits = self.make_room_below(limit);
        if !fits && held + bytes <= NEWCOMER_MEMORY {
            self.capacity.expire_survey(Resource::Memory);
            fits = self.make_room_below(limit);
        }
        if !fits {
            self.release_memory(bytes);
            self.capacity.note_turned_away(Resource::Memory);
        }
        fits
    }

    /// Counts `bytes` of memory that are in use already. If there is no room, the occupant is closed.
    pub(crate) fn count_memory(&self, bytes: usize) {
        let budget = self.capacity.limits.memory.0;
        let total = self.add_memory(&mut self.usage(), bytes);
        if total > budget && !self.make_room_below(budget) {
            self.capacity.close_for_room(&self.record, Resource::Memory);
        }
    }

    /// Gives back `bytes` of memory.
    pub(crate) fn release_memory(&self, bytes: usize) {
        self.remove_memory(&mut self.usage(), bytes);
    }

    /// Closes others until the listener's memory is at most `limit`. Returns whether it is.
    fn make_room_below(&self, limit: usize) -> bool {
        let capacity = &self.capacity;
        let client = self.usage().client;
        let held = capacity.note_claim(Resource::Memory, client, 0);
        while capacity.memory.load(Relaxed) > limit {
            if !capacity.close_expendable(Resource::Memory)
                && !capacity.close_from_heaviest(Resource::Memory, held)
            {
                return false;
            }
        }
        true
    }

    /// Adds to the occupant's memory, and returns the listener's total.
    pub(super) fn add_memory(&self, usage: &mut Usage, bytes: usize) -> usize {
        usage.memory += bytes;
        if usage.instruction == Instruction::Close {
            return 0;
        }
        self.capacity.memory.fetch_add(bytes, Relaxed) + bytes
    }

    pub(super) fn remove_memory(&self, usage: &mut Usage, bytes: usize) {
        usage.memory -= bytes;
        if usage.instruction != Instruction::Close {
            self.capacity.memory.fetch_sub(bytes, Relaxed);
        }
    }

    pub(super) fn usage(&self) -> MutexGuard<'_, Usage> {
        self.record.usage.lock()
    }

    fn is_closed(&self) -> bool {
        self.record.instruction() == Instruction::Close
    }

    /// Returns the permit for a socket that has been taken from the listener's.
    fn permit(self: &Arc<Self>, is_upstream: bool) -> SocketPermit {
        let mut usage = self.usage();
        if is_upstream {
            usage.upstream_sockets += 1;
        } else {
            usage.connections += 1;
        }
        SocketPermit { occupant: self.clone(), is_upstream }
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        let mut usage = self.usage();
        let memory = usage.memory;
        self.remove_memory(&mut usage, memory);
        // A survey may still have the record, and must find nothing to close.
        usage.instruction = Instruction::Close;
        drop(usage);
        self.capacity.records.lock().remove(self.key);
    }
}

impl SocketPermit {
    /// Returns how many more sockets to the site may be open, idle ones included.
    pub(crate) fn spare_upstream_sockets(&self) -> usize {
        self.occupant.capacity.upstream_sockets.free()
    }
}

impl Drop for SocketPermit {
    fn drop(&mut self) {
        let capacity = &self.occupant.capacity;
        if self.is_upstream {
            self.occupant.usage().upstream_sockets -= 1;
            capacity.upstream_sockets.give_back();
        } else {
            self.occupant.usage().connections -= 1;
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
