//! Detects connections that are idle, or whose client has stalled.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, sleep};

use crate::body::{Body, BodyError};

/// How many times a connection is checked within its shortest timeout.
const CHECKS_PER_TIMEOUT: u32 = 8;

/// How long a connection may go without progress.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// How long a client may take to send its first headers, or to read each part of a response.
    pub client: Duration,
    /// How long a connection may stay open between requests.
    pub idle: Duration,
}

/// Counters that show whether one connection is making progress.
#[derive(Default)]
pub(super) struct Activity {
    /// How many requests have a response that is not completely sent.
    open: AtomicUsize,
    /// How many of the open requests are waiting for the gate or the upstream.
    busy: AtomicUsize,
    /// Increases whenever a request starts, ends or makes progress.
    events: AtomicUsize,
}

/// Tracks one request until its response is completely sent. It wraps the response's body.
pub(super) struct Exchange {
    activity: Arc<Activity>,
    busy: bool,
    body: Body,
}

impl Timeouts {
    /// Returns the timeouts for a connection that is shutting down. If the process is stopping, the
    /// last response may still be in transit, so the connection gets longer.
    pub(super) fn closing(self, is_stopping: bool) -> Self {
        Self {
            idle: if is_stopping { self.client } else { self.idle.min(Duration::from_secs(1)) },
            ..self
        }
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { client: Duration::from_secs(30), idle: Duration::from_secs(75) }
    }
}

impl Activity {
    pub(super) fn begin(self: &Arc<Self>) -> Exchange {
        self.open.fetch_add(1, Relaxed);
        let mut exchange = Exchange { activity: self.clone(), busy: false, body: Body::empty() };
        exchange.set_busy(true);
        exchange
    }

    /// Returns whether a request is open, or the first has not arrived. A connection that stalls in
    /// that state is dropped without a graceful shutdown.
    pub(super) fn awaits_client(&self) -> bool {
        self.open.load(Relaxed) > 0 || self.events.load(Relaxed) == 0
    }

    /// Completes when the connection has made no progress for longer than its timeout.
    pub(super) async fn stalled(&self, timeouts: Timeouts) {
        let mut last_events = self.events.load(Relaxed);
        let mut last_change = Instant::now();
        loop {
            sleep(timeouts.client.min(timeouts.idle) / CHECKS_PER_TIMEOUT).await;
            let events = self.events.load(Relaxed);
            if events != last_events || self.busy.load(Relaxed) > 0 {
                last_events = events;
                last_change = Instant::now();
            }
            let timeout = if self.awaits_client() { timeouts.client } else { timeouts.idle };
            if last_change.elapsed() >= timeout {
                return;
            }
        }
    }
}

impl Exchange {
    pub(super) fn respond(mut self, body: Body) -> Self {
        self.body = body;
        self.set_busy(false);
        self
    }

    fn set_busy(&mut self, busy: bool) {
        self.activity.events.fetch_add(1, Relaxed);
        match (std::mem::replace(&mut self.busy, busy), busy) {
            (false, true) => self.activity.busy.fetch_add(1, Relaxed),
            (true, false) => self.activity.busy.fetch_sub(1, Relaxed),
            _ => 0,
        };
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.set_busy(false);
        self.activity.open.fetch_sub(1, Relaxed);
    }
}

impl hyper::body::Body for Exchange {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        self.set_busy(polled.is_pending());
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
