//! One request's use of its connection, from its head to the last byte of its response.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use super::occupant::Occupant;

/// How many bytes of request bodies an HTTP/2 client may send before the gate has read them.
pub(crate) const HTTP2_WINDOW: usize = 512 << 10;
/// The memory of a response's head that waits for room in the socket.
const UNSENT_HEAD_MEMORY: usize = 12 << 10;

/// An open request. It ends, and frees its memory, when it is dropped.
pub(crate) struct Exchange {
    /// The request's HTTP/2 stream, or else its connection.
    pub occupant: Arc<Occupant>,
    /// The connection of an HTTP/2 stream.
    http2_connection: Option<Arc<Occupant>>,
    memory: AtomicUsize,
    is_large_upload: AtomicBool,
}

impl Exchange {
    /// Begins a request on an HTTP/1 `connection`. Also returns whether there is `memory` for it.
    pub(crate) fn on_connection(connection: &Arc<Occupant>, memory: usize) -> (Self, bool) {
        Self::begin(connection.clone(), None, memory)
    }

    /// Begins a request on a new stream of an HTTP/2 `connection`. Also returns whether there is
    /// `memory` for it.
    pub(crate) fn on_new_stream(connection: &Arc<Occupant>, memory: usize) -> (Self, bool) {
        connection.usage().begin_request();
        Self::begin(connection.open_stream(), Some(connection.clone()), memory)
    }

    fn begin(
        occupant: Arc<Occupant>,
        http2_connection: Option<Arc<Occupant>>,
        memory: usize,
    ) -> (Self, bool) {
        let mut usage = occupant.usage();
        usage.begin_request();
        let total = occupant.add_memory(&mut usage, memory);
        drop(usage);
        let fits = occupant.confirm_reservation(memory, total);
        let memory = AtomicUsize::new(if fits { memory } else { 0 });
        (Self { occupant, http2_connection, memory, is_large_upload: AtomicBool::new(false) }, fits)
    }

    /// Takes `bytes` of memory until the request ends. Returns whether there is room.
    pub(crate) fn try_reserve_memory(&self, bytes: usize) -> bool {
        let fits = self.occupant.try_reserve_memory(bytes);
        if fits {
            self.memory.fetch_add(bytes, Relaxed);
        }
        fits
    }

    /// Counts `bytes` of memory that are in use already, until the request ends.
    pub(crate) fn count_memory(&self, bytes: usize) {
        self.memory.fetch_add(bytes, Relaxed);
        self.occupant.count_memory(bytes);
    }

    /// Counts the `bytes` that a request that has been turned away takes until its answer is sent.
    pub(crate) fn count_refusal(&self, bytes: usize) {
        if self.http2_connection.is_none() {
            return self.count_memory(bytes);
        }
        self.memory.fetch_add(bytes, Relaxed);
        self.occupant.count_refused_stream(bytes);
    }

    /// Takes the memory for the window of an HTTP/2 connection, which this request's body may fill.
    /// The streams of a connection share one window. Returns whether there is room.
    pub(crate) fn try_reserve_window(&self) -> bool {
        let Some(connection) = &self.http2_connection else { return true };
        let mut usage = connection.usage();
        usage.large_uploads += 1;
        let is_first = usage.large_uploads == 1;
        drop(usage);
        let fits = !is_first || connection.try_reserve_memory(HTTP2_WINDOW);
        if !fits {
            connection.usage().large_uploads -= 1;
        }
        self.is_large_upload.store(fits, Relaxed);
        fits
    }

    /// Records that the client has sent `bytes` of its body, and whether the gate is waiting for more.
    pub(crate) fn note_upload(&self, bytes: usize, is_waiting: bool) {
        let mut usage = self.occupant.usage();
        usage.note_progress(bytes, Instant::now());
        usage.awaits_upload = is_waiting;
    }

    /// Records whether some of the response is ready and waiting for the client to take it.
    pub(crate) fn set_awaits_download(&self, is_waiting: bool) {
        let mut usage = self.occupant.usage();
        usage.note_progress(0, Instant::now());
        usage.awaits_download = is_waiting;
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let now = Instant::now();
        let mut usage = self.occupant.usage();
        usage.end_request(now);
        self.occupant.give_back_memory(usage, *self.memory.get_mut());

        let connection = self.http2_connection.as_ref().unwrap_or(&self.occupant);
        let mut usage = connection.usage();
        if self.http2_connection.is_some() {
            usage.end_request(now);
        }
        if *self.is_large_upload.get_mut() {
            usage.large_uploads -= 1;
            if usage.large_uploads == 0 {
                connection.remove_memory(&mut usage, HTTP2_WINDOW);
            }
        }
        if usage.write_blocked_since.is_some() {
            usage.unsent += UNSENT_HEAD_MEMORY;
            connection.add_memory(&mut usage, UNSENT_HEAD_MEMORY);
        }
    }
}
