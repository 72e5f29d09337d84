//! The totals of one listener, and the closing of connections to keep them within its limits.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use slab::Slab;
use tidegate_core::request::Range;
use tokio::sync::Semaphore;

use super::limits::Limits;
use super::socket_queue::SocketQueue;
use super::survey::{Holding, Survey};
use super::usage::{Order, Timeouts, Usage};
use crate::log_throttle::LogThrottle;

/// How long a survey is used. It visits every occupant, so a flood must not cause one each time.
const SURVEY_LIFETIME: Duration = Duration::from_millis(50);
const WARNING_LIFETIME: Duration = Duration::from_hours(1);
/// A client that holds more sockets or memory than this is heavy: one visitor needs no more.
const LIGHT_SOCKETS: usize = 16;
const LIGHT_MEMORY: usize = 4 << 20;

/// The sockets and the memory of one listener, and who holds them.
pub(crate) struct Capacity {
    /// The listener's table in the policy, such as `proxy`.
    pub listener: &'static str,
    pub limits: Limits,
    pub(super) free_connections: Semaphore,
    pub(super) upstream_sockets: SocketQueue,
    /// The bytes held by all the occupants that have not been told to close.
    pub(super) memory: AtomicUsize,
    pub(super) records: Mutex<Slab<Arc<Record>>>,
    surveys: Mutex<HashMap<Resource, (Instant, Survey<Candidate>)>>,
    closed_for_room: AtomicUsize,
    turned_away: AtomicUsize,
    /// When each resource was last short.
    shortages: Mutex<BTreeMap<Resource, Instant>>,
    shortage_log: LogThrottle,
}

/// What a listener is using, for the metrics.
pub(crate) struct Load {
    pub connections: usize,
    pub upstream_sockets: usize,
    pub memory: usize,
    /// How many connections and streams have been closed to make room.
    pub closed_for_room: usize,
    /// How many connections and requests have been turned away for lack of room.
    pub turned_away: usize,
}

/// The part of a connection or stream that its listener can see.
pub(super) struct Record {
    pub usage: Mutex<Usage>,
    /// Whether the order in `usage` is no longer to serve. Its task checks this whenever it runs.
    pub has_order: AtomicBool,
    /// For an HTTP/2 stream, the connection that carries it.
    pub connection: Option<Arc<Record>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Resource {
    Connections,
    UpstreamSockets,
    Memory,
}

/// A record as a survey found it.
pub(super) struct Candidate {
    record: Arc<Record>,
    /// How many requests it had had. If it has had more since, it is no longer idle.
    requests: u64,
}

impl Capacity {
    pub(crate) fn new(listener: &'static str, limits: Limits) -> Self {
        Self {
            listener,
            limits,
            free_connections: Semaphore::new(limits.connections),
            upstream_sockets: SocketQueue::new(limits.upstream_sockets),
            memory: AtomicUsize::new(0),
            records: Mutex::default(),
            surveys: Mutex::default(),
            closed_for_room: AtomicUsize::new(0),
            turned_away: AtomicUsize::new(0),
            shortages: Mutex::default(),
            shortage_log: LogThrottle::default(),
        }
    }

    pub(crate) fn load(&self) -> Load {
        Load {
            connections: self.limits.connections - self.free_connections.available_permits(),
            upstream_sockets: self.limits.upstream_sockets - self.upstream_sockets.free(),
            memory: self.memory.load(Relaxed),
            closed_for_room: self.closed_for_room.load(Relaxed),
            turned_away: self.turned_away.load(Relaxed),
        }
    }

    /// Returns a warning for each resource that has been short in the last hour.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let shortages = self.shortages.lock();
        let recent = shortages.iter().filter(|(_, time)| time.elapsed() < WARNING_LIFETIME);
        recent.map(|(resource, _)| self.describe_shortage(*resource)).collect()
    }

    /// Closes the connections and streams whose time is up. While the gate `is_stopping`, it tells
    /// the others to finish.
    pub(crate) fn enforce_timeouts(&self, timeouts: Timeouts, is_stopping: bool) {
        let now = Instant::now();
        for record in self.all_records() {
            let order = record.usage.lock().order_due(timeouts, is_stopping, now);
            if order != Order::Serve {
                self.give_order(&record, order);
            }
        }
    }

    /// Counts a claim on a `resource` that is short, and returns how much of it `client` holds.
    pub(super) fn note_claim(
        &self,
        resource: Resource,
        client: Option<Range>,
        amount: usize,
    ) -> usize {
        self.survey(resource).note_claim(client, amount)
    }

    /// Closes one holder of `resource` that has kept the gate waiting. Returns whether there was one.
    pub(super) fn close_expendable(&self, resource: Resource) -> bool {
        let mut survey = self.survey(resource);
        let mut candidates = std::iter::from_fn(|| survey.take_expendable());
        candidates.any(|Candidate { record, requests }| {
            let is_unchanged = record.usage.lock().requests == requests;
            is_unchanged && self.close_for_room(&record, resource)
        })
    }

    /// Closes one holder of `resource` whose client holds far more than `claimant`. Returns whether
    /// there was one.
    pub(super) fn close_from_heaviest(&self, resource: Resource, claimant: Option<Range>) -> bool {
        let mut survey = self.survey(resource);
        let mut candidates = std::iter::from_fn(|| survey.take_from_heaviest(claimant));
        candidates.any(|candidate| self.close_for_room(&candidate.record, resource))
    }

    /// Closes a connection or stream, and returns whether that frees any of `resource`.
    pub(super) fn close_for_room(&self, record: &Record, resource: Resource) -> bool {
        let is_holder = resource.held_by(&record.usage.lock()) > 0;
        let has_closed = is_holder && self.give_order(record, Order::Close);
        if has_closed {
            self.closed_for_room.fetch_add(1, Relaxed);
            self.note_shortage(resource);
        }
        has_closed
    }

    /// Counts a connection or request that gets none of `resource`.
    pub(super) fn note_turned_away(&self, resource: Resource) {
        self.turned_away.fetch_add(1, Relaxed);
        self.note_shortage(resource);
    }

    /// Passes `order` to the task of `record`. Returns whether the order is new to it.
    fn give_order(&self, record: &Record, order: Order) -> bool {
        let mut usage = record.usage.lock();
        if order <= usage.order {
            return false;
        }
        if order == Order::Close {
            self.memory.fetch_sub(usage.memory, Relaxed);
        }
        usage.order = order;
        record.has_order.store(true, Release);
        let task = usage.task.clone();
        let has_task_ended = usage.has_task_ended;
        drop(usage);

        if let Some(task) = task {
            task.wake();
        }
        // The stream's last data is queued in its connection, and can no longer be withdrawn.
        if let Some(connection) = record.connection.as_ref().filter(|_| has_task_ended) {
            self.give_order(connection, order);
        }
        true
    }

    fn survey(&self, resource: Resource) -> MappedMutexGuard<'_, Survey<Candidate>> {
        MutexGuard::map(self.surveys.lock(), |surveys| {
            surveys.retain(|_, (taken, _)| taken.elapsed() < SURVEY_LIFETIME);
            let take = || {
                let survey = Survey::new(self.holdings(resource), self.light_share(resource));
                (Instant::now(), survey)
            };
            &mut surveys.entry(resource).or_insert_with(take).1
        })
    }

    fn holdings(&self, resource: Resource) -> Vec<Holding<Candidate>> {
        let now = Instant::now();
        let mut holdings = Vec::new();
        // An HTTP/2 connection has waited for as long as the liveliest of its streams.
        let mut stream_waits = HashMap::new();
        for record in self.all_records() {
            let usage = record.usage.lock();
            if usage.order == Order::Close {
                continue;
            }
            let wait = usage.wait(now);
            if let Some(connection) = record.connection.as_ref().filter(|_| usage.open_requests > 0)
            {
                let liveliest = stream_waits.entry(Arc::as_ptr(connection)).or_insert(wait);
                *liveliest = wait.livelier(*liveliest);
            }
            holdings.push(Holding {
                occupant: Candidate { record: record.clone(), requests: usage.requests },
                client: usage.client,
                amount: resource.held_by(&usage),
                awaited: if resource == Resource::UpstreamSockets {
                    usage.awaited_sockets
                } else {
                    0
                },
                wait,
            });
        }
        for holding in &mut holdings {
            if let Some(wait) = stream_waits.get(&Arc::as_ptr(&holding.occupant.record)) {
                holding.wait = *wait;
            }
        }
        holdings
    }

    fn all_records(&self) -> Vec<Arc<Record>> {
        self.records.lock().iter().map(|(_, record)| record.clone()).collect()
    }

    fn light_share(&self, resource: Resource) -> usize {
        match resource {
            Resource::Connections => LIGHT_SOCKETS.min(self.limits.connections / 2),
            Resource::UpstreamSockets => LIGHT_SOCKETS.min(self.limits.upstream_sockets / 2),
            Resource::Memory => LIGHT_MEMORY.min(self.limits.memory.0 / 4),
        }
    }

    fn note_shortage(&self, resource: Resource) {
        self.shortages.lock().insert(resource, Instant::now());
        if self.shortage_log.should_log() {
            tracing::warn!("{}", self.describe_shortage(resource));
        }
    }

    fn describe_shortage(&self, resource: Resource) -> String {
        let Limits { connections, upstream_sockets, memory } = self.limits;
        let raise_files = "raise the limit on open files";
        let (limit, remedy) = match resource {
            Resource::Connections => (format!("{connections} connections"), raise_files),
            Resource::UpstreamSockets => {
                (format!("{upstream_sockets} sockets to the site"), raise_files)
            }
            Resource::Memory if self.listener == "proxy" => {
                (format!("{memory} of memory"), "raise proxy.max_memory")
            }
            Resource::Memory => (format!("{memory} of memory"), "spread it over more nodes"),
        };
        format!(
            "the {} listener has reached its limit of {limit}, and has closed or turned away the \
             clients that held most. If that was ordinary traffic, {remedy}",
            self.listener
        )
    }
}

impl Record {
    pub(super) fn order(&self) -> Order {
        if self.has_order.load(Acquire) { self.usage.lock().order } else { Order::Serve }
    }
}

impl Resource {
    fn held_by(self, usage: &Usage) -> usize {
        match self {
            Self::Connections => usage.connections,
            Self::UpstreamSockets => usage.upstream_sockets,
            Self::Memory => usage.memory,
        }
    }
}
