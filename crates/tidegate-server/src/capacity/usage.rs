//! What one connection or stream holds, and how long it has been waiting for its client.

use std::task::Waker;
use std::time::{Duration, Instant};

use tidegate_core::request::Range;

use super::survey::Wait;

/// A transfer that is slower than this, in bytes a second, falls behind and counts as stalled.
const MIN_RATE: u64 = 16 << 10;
/// How far a transfer can fall behind, or get ahead. A socket takes data in bursts, so even a fast
/// transfer has pauses.
const MAX_LAG: Duration = Duration::from_secs(2);
/// How long an idle connection has to say goodbye.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// How long a connection may go without progress.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// How long a client may take to send its first headers, or to read each part of a response.
    pub client: Duration,
    /// How long a connection may stay open between requests.
    pub idle: Duration,
}

/// What the task of a connection or stream has been told to do.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Instruction {
    Serve,
    /// Finish the open requests, take no more, and close.
    Finish,
    Close,
}

/// The state of one connection or HTTP/2 stream.
pub(super) struct Usage {
    /// Whom it is counted against. A trusted proxy's connection has none until it names a client.
    pub client: Option<Range>,
    /// Whether a request has named that client, so that the next request may be another's.
    pub is_client_forwarded: bool,
    /// In bytes.
    pub memory: usize,
    pub connections: usize,
    pub upstream_sockets: usize,
    /// How many upstream sockets it is waiting for.
    pub awaited_sockets: usize,
    /// How many of its `connections` stand in for upstream sockets.
    pub borrowed_sockets: usize,

    /// How many requests it has had.
    pub requests: u64,
    /// How many of those have a body or a response that is not completely transferred.
    pub open_requests: usize,
    /// How many of its HTTP/2 streams may fill the connection's window with their bodies.
    pub large_uploads: usize,
    pub awaits_upload: bool,
    pub awaits_download: bool,
    pub is_tunnel: bool,
    /// Since when the socket to the client has been full, if it is.
    pub write_blocked_since: Option<Instant>,
    /// The part of `memory` for responses that have ended while the socket was full.
    pub unsent: usize,
    /// Whether the client may still be sending a body that nobody reads.
    pub has_unread_input: bool,

    /// When it last made progress, or began to wait for its client.
    pub since: Instant,
    /// How far its transfer was behind the minimum rate at that time.
    lag: Duration,
    /// How far its transfer was ahead of that rate.
    lead: Duration,

    pub instruction: Instruction,
    /// Wakes its task for a new instruction.
    pub task: Option<Waker>,
    /// Wakes the task that forwards its request, if that is another one.
    pub forwarding_task: Option<Waker>,
    pub has_task_ended: bool,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { client: Duration::from_secs(30), idle: Duration::from_secs(75) }
    }
}

impl Usage {
    pub(super) fn new(client: Option<Range>, now: Instant) -> Self {
        Self {
            client,
            is_client_forwarded: false,
            memory: 0,
            connections: 0,
            upstream_sockets: 0,
            awaited_sockets: 0,
            borrowed_sockets: 0,
            requests: 0,
            open_requests: 0,
            large_uploads: 0,
            awaits_upload: false,
            awaits_download: false,
            is_tunnel: false,
            write_blocked_since: None,
            unsent: 0,
            has_unread_input: false,
            since: now,
            lag: Duration::ZERO,
            lead: Duration::ZERO,
            instruction: Instruction::Serve,
            task: None,
            forwarding_task: None,
            has_task_ended: false,
        }
    }

    /// Returns whom a survey counts it against. Surveys leave out what has been told to close.
    pub(super) fn surveyed_client(&self) -> Option<Range> {
        self.client.filter(|_| self.instruction != Instruction::Close)
    }

    pub(super) fn begin_request(&mut self) {
        self.client.take_if(|_| self.is_client_forwarded);
        self.requests += 1;
        self.open_requests += 1;
        self.lag = Duration::ZERO;
        self.lead = Duration::ZERO;
        self.awaits_download = false;
    }

    pub(super) fn end_request(&mut self, now: Instant) {
        self.open_requests -= 1;
        self.since = now;
        if self.open_requests == 0 {
            self.forwarding_task = None;
            self.awaits_upload = false;
            self.awaits_download = false;
        }
    }

    /// Records that `bytes` have been transferred since the last call.
    pub(super) fn note_progress(&mut self, bytes: usize, now: Instant) {
        if self.awaits_transfer() {
            self.lag += now.saturating_duration_since(self.since);
        }
        let earned = Duration::from_micros(bytes as u64 * 1_000_000 / MIN_RATE);
        let (lag, lead) = (self.lag, self.lead + earned);
        self.lag = lag.saturating_sub(lead).min(MAX_LAG);
        self.lead = lead.saturating_sub(lag).min(MAX_LAG);
        self.since = now;
    }

    /// Returns what it wants from its client, and for how long it has waited.
    pub(super) fn wait(&self, now: Instant) -> Wait {
        let waited = now.saturating_duration_since(self.since);
        if self.is_tunnel {
            Wait::ForTransfer(waited.min(MAX_LAG))
        } else if self.awaits_transfer() {
            Wait::ForTransfer((self.lag + waited).saturating_sub(self.lead).min(MAX_LAG))
        } else if self.open_requests == 0 {
            Wait::ForRequest(waited)
        } else if self.awaited_sockets > 0 {
            Wait::ForSocket
        } else {
            Wait::None
        }
    }

    /// Returns the instruction that its timeouts call for. An upload has a timer of its own, since it
    /// gets a 408.
    pub(super) fn instruction_due(
        &self,
        timeouts: Timeouts,
        is_stopping: bool,
        now: Instant,
    ) -> Instruction {
        if self.is_tunnel {
            return Instruction::Serve;
        }
        let waited = now.saturating_duration_since(self.since);
        let is_idle = self.open_requests == 0 && self.requests > 0;
        let awaits_client = self.awaits_download || self.requests == 0 || (is_idle && is_stopping);
        if (awaits_client && waited >= timeouts.client)
            || (is_idle && !is_stopping && waited >= timeouts.idle + CLOSING_TIME)
        {
            Instruction::Close
        } else if is_stopping || (is_idle && waited >= timeouts.idle) {
            Instruction::Finish
        } else {
            Instruction::Serve
        }
    }

    fn awaits_transfer(&self) -> bool {
        self.awaits_upload || self.awaits_download
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the wait of an upload that sends `bytes` every 100 ms for ten seconds.
    fn wait_after_sending(bytes: usize) -> Wait {
        let mut now = Instant::now();
        let mut usage = Usage::new(None, now);
        usage.begin_request();
        usage.awaits_upload = true;
        for _ in 0..100 {
            now += Duration::from_millis(100);
            usage.note_progress(bytes, now);
        }
        usage.wait(now)
    }

    #[test]
    fn a_trickle_counts_as_stalled_and_a_steady_upload_does_not() {
        assert_eq!(wait_after_sending(1), Wait::ForTransfer(MAX_LAG));
        assert_eq!(wait_after_sending(2_000), Wait::ForTransfer(Duration::ZERO));
    }

    #[test]
    fn only_time_spent_waiting_for_the_client_runs_out() {
        let start = Instant::now();
        let due = |usage: &Usage, seconds| {
            usage.instruction_due(Timeouts::default(), false, start + Duration::from_secs(seconds))
        };
        let mut usage = Usage::new(None, start);
        assert_eq!([due(&usage, 29), due(&usage, 30)], [Instruction::Serve, Instruction::Close]);
        usage.begin_request();
        assert_eq!(due(&usage, 1_000), Instruction::Serve);
        usage.awaits_download = true;
        assert_eq!([due(&usage, 29), due(&usage, 30)], [Instruction::Serve, Instruction::Close]);
        usage.end_request(start);
        assert_eq!(
            [74, 75, 76].map(|at| due(&usage, at)),
            [Instruction::Serve, Instruction::Finish, Instruction::Close]
        );
    }
}
