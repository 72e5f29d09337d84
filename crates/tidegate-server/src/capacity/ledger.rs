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
use super::survey::{Holding, Survey, Wait};
use super::usage::{Instruction, Timeouts, Usage};
use crate::log_throttle::LogThrottle;

/// How long a survey is used. It visits every occupant, so a flood must not cause one each time.
const MIN_SURVEY_LIFETIME: Duration = Duration::from_millis(50);
/// A survey is also used for this many times as long as it took.
const SURVEY_LIFETIME_FACTOR: u32 = 5;
/// A newcomer that finds no room can have a survey replaced early, but not before it is this old.
const MIN_SURVEY_AGE: Duration = Duration::from_millis(10);
/// The data of a closed stream is dropped only as its connection writes. These are how long that
/// connection's socket may have been full already, and how long the data may then stay.
const MAX_WRITE_BLOCK: Duration = Duration::from_millis(100);
const MAX_DROP_TIME: Duration = Duration::from_secs(1);
/// How long after a shortage the listener still acts as if it were short.
const SHORTAGE_LIFETIME: Duration = Duration::from_secs(2);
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
    surveys: Mutex<HashMap<Resource, LatestSurvey>>,
    /// Whether there may be any surveys. It saves locking them while there is plenty of room.
    has_surveys: AtomicBool,
    closed_for_room: AtomicUsize,
    turned_away: AtomicUsize,
    /// When each resource was last short.
    shortages: Mutex<BTreeMap<Resource, Instant>>,
    /// Whether any resource has been short in the last few seconds.
    pub(super) is_short: AtomicBool,
    shortage_log: LogThrottle,
}

/// What a listener is using, for the metrics.
pub(crate) struct Load {
    pub connections: usize,
    pub upstream_sockets: usize,
    /// How many requests are waiting for an upstream socket.
    pub waiting_for_socket: usize,
    pub memory: usize,
    /// How many connections and streams have been closed to make room.
    pub closed_for_room: usize,
    /// How many connections and requests have been turned away for lack of room.
    pub turned_away: usize,
}

/// The part of a connection or stream that its listener can see.
pub(super) struct Record {
    pub usage: Mutex<Usage>,
    /// Whether the instruction in `usage` is no longer to serve. Its task checks this whenever it runs.
    pub has_instruction: AtomicBool,
    /// How many pieces of its responses have been handed to hyper, and not yet sent or dropped.
    pub queued_pieces: AtomicUsize,
    /// For an HTTP/2 stream, the connection that carries it.
    pub connection: Option<Arc<Record>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Resource {
    Connections,
    UpstreamSockets,
    Memory,
}

struct LatestSurvey {
    survey: Survey<Candidate>,
    /// From when a newcomer that finds no room can have another taken.
    renewable: Instant,
    expires: Instant,
}

/// A record as a survey found it.
pub(super) struct Candidate {
    record: Arc<Record>,
    /// How many requests it had had. If it has had more since, it is no longer idle.
    requests: u64,
    state: SurveyedState,
}

#[derive(Clone, Copy)]
enum SurveyedState {
    /// It was waiting for the rules or the site.
    Busy,
    /// It was waiting for its client, or for a socket.
    Waiting,
    /// It is an HTTP/2 connection, and all its streams were waiting.
    StreamsWaiting,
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
            has_surveys: AtomicBool::new(false),
            closed_for_room: AtomicUsize::new(0),
            turned_away: AtomicUsize::new(0),
            shortages: Mutex::default(),
            is_short: AtomicBool::new(false),
            shortage_log: LogThrottle::default(),
        }
    }

    pub(crate) fn load(&self) -> Load {
        Load {
            connections: self.limits.connections - self.free_connections.available_permits(),
            upstream_sockets: self.limits.upstream_sockets - self.upstream_sockets.free(),
            waiting_for_socket: self.upstream_sockets.waiting(),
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
        let is_short = self.shortages.lock().values().any(|time| now < *time + SHORTAGE_LIFETIME);
        self.is_short.store(is_short, Relaxed);
        drop(self.current_surveys(now));
        for record in self.all_records() {
            let usage = record.usage.lock();
            let instruction = usage.instruction_due(timeouts, is_stopping, now);
            let is_overdue =
                usage.instruction == Instruction::Close && now > usage.since + MAX_DROP_TIME;
            drop(usage);
            if let Some(connection) = record.connection_with_its_data().filter(|_| is_overdue) {
                self.instruct(connection, Instruction::Close);
            } else if instruction != Instruction::Serve {
                self.instruct(&record, instruction);
            }
        }
    }

    /// Closes all the connections and streams. Returns whether any has yet to end.
    pub(crate) fn close_all(&self) -> bool {
        let records = self.all_records();
        for record in &records {
            self.instruct(record, Instruction::Close);
        }
        !records.is_empty()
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

    /// Returns how much memory `client` holds, with the `bytes` that one of its occupants has just added.
    pub(super) fn note_added_memory(&self, client: Option<Range>, bytes: usize) -> usize {
        if let Some(latest) = self.current_surveys(Instant::now()).get_mut(&Resource::Memory) {
            return latest.survey.note_claim(client, bytes) + bytes;
        }
        // A new survey finds those bytes by itself.
        self.held_by(Resource::Memory, client).max(bytes)
    }

    /// Returns how much of a `resource` that is short `client` holds or is waiting for.
    pub(super) fn held_by(&self, resource: Resource, client: Option<Range>) -> usize {
        self.survey(resource).held_by(client)
    }

    /// Counts an `amount` of `resource` that `client` has given back. A visitor that makes one
    /// request after another would otherwise seem to hold them all at once.
    #[inline]
    pub(super) fn note_release(&self, resource: Resource, client: Option<Range>, amount: usize) {
        if let Some(client) = client.filter(|_| self.has_surveys.load(Relaxed))
            && let Some(latest) = self.surveys.lock().get_mut(&resource)
        {
            latest.survey.note_release(client, amount);
        }
    }

    /// Drops the survey of `resource`, which knows nothing of the occupants that came after it. One
    /// that is very recent stays, so that surveys take at most half of the time.
    pub(super) fn discard_stale_survey(&self, resource: Resource) {
        let now = Instant::now();
        self.surveys.lock().retain(|of, latest| *of != resource || now < latest.renewable);
    }

    /// Closes one holder of `resource` that has kept the gate waiting. Returns whether there was one.
    pub(super) fn close_expendable(&self, resource: Resource) -> bool {
        self.close_first(resource, Survey::take_expendable)
    }

    /// Closes one holder of `resource` whose client holds over twice the `claimed` amount. Returns whether
    /// there was one.
    pub(super) fn close_from_heaviest(&self, resource: Resource, claimed: usize) -> bool {
        self.close_first(resource, |survey| survey.take_from_heaviest(claimed))
    }

    /// Takes candidates from the survey of `resource` until it can close one. Returns whether it has.
    fn close_first(
        &self,
        resource: Resource,
        take: impl Fn(&mut Survey<Candidate>) -> Option<Candidate>,
    ) -> bool {
        let mut survey = self.survey(resource);
        std::iter::from_fn(|| take(&mut survey)).any(|candidate| {
            candidate.is_unchanged() && self.close_for_room(&candidate.record, resource)
        })
    }

    /// Closes a connection or stream, and returns whether that frees any of `resource`.
    pub(super) fn close_for_room(&self, record: &Record, resource: Resource) -> bool {
        let is_holder = resource.held_by(&record.usage.lock()) > 0;
        let has_closed = is_holder && self.instruct(record, Instruction::Close);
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

    /// Passes `instruction` to the task of `record`. Returns whether the instruction is new to it.
    fn instruct(&self, record: &Record, instruction: Instruction) -> bool {
        let mut usage = record.usage.lock();
        if instruction <= usage.instruction {
            return false;
        }
        if instruction == Instruction::Close {
            self.memory.fetch_sub(usage.memory, Relaxed);
            usage.since = Instant::now();
        }
        usage.instruction = instruction;
        record.has_instruction.store(true, Release);
        let tasks = [usage.task.clone(), usage.forwarding_task.clone()];
        let has_task_ended = usage.has_task_ended;
        drop(usage);

        for task in tasks.into_iter().flatten() {
            task.wake();
        }
        if let Some(connection) = record.connection_with_its_data() {
            // Once its task has ended, a stream can no longer be reset.
            let blocked_since = connection.usage.lock().write_blocked_since;
            if has_task_ended
                || blocked_since.is_some_and(|since| since.elapsed() > MAX_WRITE_BLOCK)
            {
                self.instruct(connection, instruction);
            }
        }
        true
    }

    /// Drops the surveys that have expired by `now`, and returns the others.
    fn current_surveys(&self, now: Instant) -> MutexGuard<'_, HashMap<Resource, LatestSurvey>> {
        let mut surveys = self.surveys.lock();
        surveys.retain(|_, latest| now < latest.expires);
        self.has_surveys.store(!surveys.is_empty(), Relaxed);
        surveys
    }

    fn survey(&self, resource: Resource) -> MappedMutexGuard<'_, Survey<Candidate>> {
        MutexGuard::map(self.current_surveys(Instant::now()), |surveys| {
            self.has_surveys.store(true, Relaxed);
            let now = Instant::now();
            let take = || {
                let survey = Survey::new(self.holdings(resource), self.light_share(resource));
                let time_taken = now.elapsed();
                LatestSurvey {
                    survey,
                    renewable: now + MIN_SURVEY_AGE.max(2 * time_taken),
                    expires: now + MIN_SURVEY_LIFETIME.max(time_taken * SURVEY_LIFETIME_FACTOR),
                }
            };
            &mut surveys.entry(resource).or_insert_with(take).survey
        })
    }

    fn holdings(&self, resource: Resource) -> Vec<Holding<Candidate>> {
        let now = Instant::now();
        let mut holdings = Vec::new();
        // An HTTP/2 connection has waited for as long as the liveliest of its streams.
        let mut stream_waits = HashMap::new();
        for record in self.all_records() {
            let usage = record.usage.lock();
            if usage.instruction == Instruction::Close {
                continue;
            }
            let wait = usage.wait(now);
            if let Some(connection) = record.connection.as_ref().filter(|_| usage.open_requests > 0)
            {
                let liveliest = stream_waits.entry(Arc::as_ptr(connection)).or_insert(wait);
                *liveliest = wait.livelier(*liveliest);
            }
            holdings.push(Holding {
                occupant: Candidate {
                    record: record.clone(),
                    requests: usage.requests,
                    state: SurveyedState::Waiting,
                },
                client: usage.client,
                amount: resource.held_by(&usage),
                awaited: if resource == Resource::UpstreamSockets {
                    usage.awaited_sockets + usage.borrowed_sockets
                } else {
                    0
                },
                wait,
            });
        }
        for holding in &mut holdings {
            if let Some(wait) = stream_waits.get(&Arc::as_ptr(&holding.occupant.record)) {
                holding.wait = *wait;
                holding.occupant.state = SurveyedState::StreamsWaiting;
            }
            if holding.wait == Wait::None {
                holding.occupant.state = SurveyedState::Busy;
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

    pub(super) fn note_shortage(&self, resource: Resource) {
        self.shortages.lock().insert(resource, Instant::now());
        self.is_short.store(true, Relaxed);
        if self.shortage_log.should_log() {
            tracing::warn!("{}", self.describe_shortage(resource));
        }
    }

    fn describe_shortage(&self, resource: Resource) -> String {
        let Limits { connections, upstream_sockets, memory, memory_remedy } = self.limits;
        let raise_files = "raise the limit on open files";
        let (limit, remedy) = match resource {
            Resource::Connections => (format!("{connections} connections"), raise_files),
            Resource::UpstreamSockets => {
                (format!("{upstream_sockets} sockets to the site"), raise_files)
            }
            Resource::Memory => (format!("{memory} of memory"), memory_remedy),
        };
        format!(
            "the {} listener has reached its limit of {limit}, so the clients that held most \
             have been delayed, closed or turned away. If that was ordinary traffic, {remedy}",
            self.listener
        )
    }
}

impl Candidate {
    /// Returns false if it was waiting when the survey was taken, and has gone on since.
    fn is_unchanged(&self) -> bool {
        let usage = self.record.usage.lock();
        match self.state {
            SurveyedState::Busy => true,
            _ if usage.requests != self.requests => false,
            SurveyedState::Waiting => usage.wait(Instant::now()) != Wait::None,
            SurveyedState::StreamsWaiting => true,
        }
    }
}

impl Record {
    /// Returns the connection of an HTTP/2 stream, if some of the stream's data is queued in it.
    fn connection_with_its_data(&self) -> Option<&Self> {
        self.connection.as_deref().filter(|_| self.queued_pieces.load(Relaxed) > 0)
    }

    pub(super) fn instruction(&self) -> Instruction {
        if self.has_instruction.load(Acquire) {
            self.usage.lock().instruction
        } else {
            Instruction::Serve
        }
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
