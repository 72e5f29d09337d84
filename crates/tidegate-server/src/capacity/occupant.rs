//! A connection or stream that uses a listener: what it records, and how it learns that it must close.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use tidegate_core::request::Range;

use super::ledger::{Capacity, Record, Resource};
use super::usage::{Instruction, Usage};

/// One connection or HTTP/2 stream of a listener. Dropping it frees its memory.
pub(crate) struct Occupant {
    pub(super) capacity: Arc<Capacity>,
    pub(super) record: Arc<Record>,
    /// Its key among the capacity's records.
    key: usize,
}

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

    /// Counts this occupant against the `client` that a trusted proxy has named, until its next request.
    pub(crate) fn set_forwarded_client(&self, client: IpAddr) {
        let mut usage = self.usage();
        usage.client = Some(Range::of_client(client));
        usage.is_client_forwarded = true;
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

    pub(super) fn usage(&self) -> MutexGuard<'_, Usage> {
        self.record.usage.lock()
    }

    fn is_closed(&self) -> bool {
        self.record.instruction() == Instruction::Close
    }
}

impl Drop for Occupant {
    fn drop(&mut self) {
        let mut usage = self.usage();
        // A survey may still have the record, and must find nothing to close.
        let was_counted =
            std::mem::replace(&mut usage.instruction, Instruction::Close) != Instruction::Close;
        let (client, memory) = (usage.client, std::mem::take(&mut usage.memory));
        drop(usage);
        if was_counted {
            self.capacity.memory.fetch_sub(memory, Relaxed);
            self.capacity.note_release(Resource::Memory, client, memory);
        }
        self.capacity.records.lock().remove(self.key);
    }
}
