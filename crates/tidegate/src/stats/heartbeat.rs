//! What a node tells the fleet about itself, and the measured signals that are computed from that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tidegate_core::policy::Policy;
use tidegate_core::records::{Record, Records, Signal};

/// The time between two heartbeats.
pub(crate) const BEAT: Duration = Duration::from_millis(500);
/// The load is averaged over this many beats, so that one slow answer moves no limit.
const BEATS_AVERAGED: usize = 10;
/// How long a measured signal lasts if no node renews it, in milliseconds.
const SIGNAL_LIFETIME_MS: u64 = 5_000;

/// A node of the fleet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Node {
    /// A random id, which the node picks when it starts.
    pub id: String,
    /// The node's host name and process id.
    pub name: String,
    /// The node's version of Tidegate.
    pub version: String,
    /// A digest of the node's rules and `[clients]`, which is the same on nodes that decide alike.
    pub policy: String,
    /// What is wrong with the node, such as a policy file that does not load.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
    /// The node's load. It is given only while its policy tests a measured signal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) load: Option<Load>,
}

/// Times one request to the site, for the measured signals. Dropping it ends the request.
#[must_use]
pub struct UpstreamCall<'a> {
    heartbeat: &'a Heartbeat,
    started: Instant,
}

/// Measures the node's load, for what it tells the fleet twice a second.
pub(crate) struct Heartbeat {
    node: Mutex<Node>,
    is_measuring: AtomicBool,
    requests: AtomicU64,
    in_flight: AtomicU64,
    answers: AtomicU64,
    errors: AtomicU64,
    latency_micros: AtomicU64,
    /// The latest beats, the oldest first.
    beats: Mutex<VecDeque<Beat>>,
}

/// The load between two heartbeats.
struct Beat {
    ended: Instant,
    load: Load,
}

/// A node's load, as sums that can be added up over nodes. In a [`Node`], all but `in_flight` are for one second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Load {
    requests: f64,
    in_flight: f64,
    answers: f64,
    errors: f64,
    latency_ms: f64,
}

impl Heartbeat {
    pub(crate) fn new(policy: &Policy) -> Result<Self, getrandom::Error> {
        let node = Node {
            id: format!("{:016x}", getrandom::u64()?),
            name: format!(
                "{} (process {})",
                gethostname::gethostname().to_string_lossy(),
                std::process::id()
            ),
            version: env!("CARGO_PKG_VERSION").into(),
            policy: String::new(),
            trouble: None,
            load: None,
        };
        let heartbeat = Self {
            node: node.into(),
            is_measuring: AtomicBool::new(false),
            requests: AtomicU64::new(0),
            in_flight: AtomicU64::new(0),
            answers: AtomicU64::new(0),
            errors: AtomicU64::new(0),
            latency_micros: AtomicU64::new(0),
            beats: Mutex::default(),
        };
        heartbeat.follow(policy);
        Ok(heartbeat)
    }

    /// Updates the node's digest, and whether it measures its load, for a new `policy`.
    pub(crate) fn follow(&self, policy: &Policy) {
        let fingerprint = policy.fingerprint();
        self.node.lock().policy = fingerprint;
        self.is_measuring
            .store(Signal::MEASURED.iter().any(|name| policy.tests_signal(name)), Relaxed);
    }

    #[inline]
    pub(crate) fn count_request(&self) {
        if self.is_measuring.load(Relaxed) {
            self.requests.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn upstream_call(&self) -> Option<UpstreamCall<'_>> {
        self.is_measuring.load(Relaxed).then(|| {
            self.in_flight.fetch_add(1, Relaxed);
            UpstreamCall { heartbeat: self, started: Instant::now() }
        })
    }

    pub(crate) fn set_trouble(&self, trouble: Option<String>) {
        self.node.lock().trouble = trouble;
    }

    pub(crate) fn node(&self) -> Node {
        self.node.lock().clone()
    }

    /// Ends the current beat, and returns the node with its load up to now.
    pub(crate) fn beat(&self) -> Node {
        let take = |counter: &AtomicU64| counter.swap(0, Relaxed) as f64;
        let latest = Load {
            requests: take(&self.requests),
            in_flight: self.in_flight.load(Relaxed) as f64,
            answers: take(&self.answers),
            errors: take(&self.errors),
            latency_ms: take(&self.latency_micros) / 1000.0,
        };
        let mut beats = self.beats.lock();
        if !self.is_measuring.load(Relaxed) {
            beats.clear();
            return self.node();
        }
        beats.push_back(Beat { ended: Instant::now(), load: latest });
        if beats.len() > BEATS_AVERAGED + 1 {
            beats.pop_front();
        }
        // The oldest only marks where the others start: it may have been measured in part.
        let sum = beats.iter().skip(1).fold(Load::default(), |sum, beat| sum.plus(&beat.load, 1.0));
        let load = (beats.len() > 1).then(|| Load {
            in_flight: sum.in_flight / (beats.len() - 1) as f64,
            ..Load::default().plus(&sum, 1.0 / beats[0].ended.elapsed().as_secs_f64())
        });
        Node { load, ..self.node() }
    }
}

/// Returns the new values of the measured signals, from the loads of `nodes`.
pub(crate) fn measured_signals(nodes: &[Node], records: &Records, now: u64) -> Vec<Record> {
    let sum = nodes
        .iter()
        .flat_map(|node| &node.load)
        .fold(Load::default(), |sum, load| sum.plus(load, 1.0));
    let per_answer = |total: f64| if sum.answers > 0.0 { total / sum.answers } else { 0.0 };
    let values = [sum.requests, sum.in_flight, per_answer(sum.latency_ms), per_answer(sum.errors)];
    let signals = Signal::MEASURED.into_iter().zip(values).map(|(name, value)| {
        Signal::new(
            name,
            (value * 1e4).round() / 1e4,
            Some(now + SIGNAL_LIFETIME_MS),
            records.signal(name, now),
        )
    });
    signals.map(|signal| Record::Signal(Arc::new(signal))).collect()
}

impl Load {
    /// Returns this load with `weight` times `other` added.
    fn plus(self, other: &Self, weight: f64) -> Self {
        Self {
            requests: self.requests + other.requests * weight,
            in_flight: self.in_flight + other.in_flight * weight,
            answers: self.answers + other.answers * weight,
            errors: self.errors + other.errors * weight,
            latency_ms: self.latency_ms + other.latency_ms * weight,
        }
    }
}

impl UpstreamCall<'_> {
    /// Leaves out the time before `start`, such as that of a client's upload.
    pub fn count_from(&mut self, start: Instant) {
        self.started = start;
    }

    /// Ends the request as an error: a 5xx, or no answer.
    pub fn fail(self) {
        self.heartbeat.errors.fetch_add(1, Relaxed);
    }
}

impl Drop for UpstreamCall<'_> {
    fn drop(&mut self) {
        self.heartbeat.in_flight.fetch_sub(1, Relaxed);
        self.heartbeat.answers.fetch_add(1, Relaxed);
        self.heartbeat.latency_micros.fetch_add(self.started.elapsed().as_micros() as u64, Relaxed);
    }
}
