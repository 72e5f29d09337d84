//! Finds connections on which the client is the one who keeps us waiting.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, sleep};

use crate::body::{Body, BodyError};

/// A timeout is noticed within one part in this many.
const LOOKS: u32 = 8;

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    /// For the first request's head, and for taking each part of a response.
    pub client: Duration,
    /// Between requests.
    pub idle: Duration,
}

/// What goes on in one connection.
#[derive(Default)]
pub(super) struct Activity {
    /// Requests whose response has not all been handed over.
    open: AtomicUsize,
    /// Those of them that wait for the gate or the upstream.
    busy: AtomicUsize,
    events: AtomicUsize,
}

/// One request, until the last of its response is handed over.
pub(super) struct Exchange {
    activity: Arc<Activity>,
    busy: bool,
    body: Body,
}

impl Timeouts {
    /// For a connection that has been told to close. When the process stops, its last response
    /// may still be on its way out.
    pub(super) fn closing(self, process_stops: bool) -> Self {
        Self {
            idle: if process_stops { self.client } else { self.idle.min(Duration::from_secs(1)) },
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

    /// In mid-exchange, or before the first request: such a client is owed no goodbye.
    pub(super) fn awaits_client(&self) -> bool {
        self.open.load(Relaxed) > 0 || self.events.load(Relaxed) == 0
    }

    /// Returns once nothing has happened for too long.
    pub(super) async fn stalled(&self, timeouts: Timeouts) {
        let (mut seen, mut since) = (self.events.load(Relaxed), Instant::now());
        loop {
            sleep(timeouts.client.min(timeouts.idle) / LOOKS).await;
            let events = self.events.load(Relaxed);
            if events != seen || self.busy.load(Relaxed) > 0 {
                (seen, since) = (events, Instant::now());
            }
            if since.elapsed() >= if self.awaits_client() { timeouts.client } else { timeouts.idle }
            {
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
