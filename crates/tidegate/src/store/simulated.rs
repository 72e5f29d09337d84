//! A shared store for the simulation: a memory store behind a network that delays and drops calls, and
//! loses their replies. A node reaches it through the same wrappers as it does Redis.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use fastrand::Rng;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tidegate_core::charge::{Charge, CounterKind};
use tidegate_core::key::Key;
use tidegate_core::policy::{Policy, RuleId};
use tidegate_core::records::Mask;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::counters::Unavailable;
use super::facade::Store;
use super::local_records::LocalRecords;
use super::memory::MemoryStore;
use super::records::{Listener, Replica};
use super::shared::SharedCounters;
use super::wrappers::{
    BatchFailure, BatchItem, BatchReply, BatchStore, BatchedList, LocalCounting,
};
use crate::clock::Clock;

/// How long a node waits for the store.
pub(crate) const TIMEOUT: Duration = Duration::from_millis(100);
const MAX_MEMORY: usize = 1 << 24;

/// What goes wrong between some nodes and some shards, for a while.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub kind: FaultKind,
    /// From the start of the simulation.
    pub during: Range<Duration>,
    /// `None` is all of them.
    pub node: Option<usize>,
    pub shard: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FaultKind {
    /// Calls fail at once.
    Down,
    /// Calls never arrive.
    DropsCalls,
    /// Calls are applied, and their replies never arrive.
    LosesReplies,
    /// Calls arrive some time after the fault has ended, however late that is.
    Pause,
}

/// The store that the nodes share.
pub(crate) struct Server {
    pub counters: MemoryStore,
    /// With more than one, a call has the counters of only one.
    shards: usize,
    faults: Vec<Fault>,
    start: Instant,
    /// Has every rule that a node can have. A store needs only their ids.
    policy: Policy,
    calls: Mutex<Calls>,
}

struct Calls {
    rng: Rng,
    count: u64,
    receipts: BTreeMap<u64, BatchReply>,
    fences: BTreeSet<u64>,
}

/// One node's way to the [`Server`].
pub(crate) struct Connection {
    server: Arc<Server>,
    node: usize,
    /// Once it is set, nothing that the node does reaches the server.
    pub has_crashed: AtomicBool,
}

type Place = (RuleId, CounterKind, Key);

impl Server {
    pub(crate) fn new(
        policy: Policy,
        shards: usize,
        faults: Vec<Fault>,
        clock: Clock,
        rng: Rng,
    ) -> Self {
        Self {
            counters: MemoryStore::new(MAX_MEMORY, clock).unwrap(),
            shards,
            faults,
            start: Instant::now(),
            policy,
            calls: Calls { rng, count: 0, receipts: BTreeMap::new(), fences: BTreeSet::new() }
                .into(),
        }
    }

    fn shard_of(&self, key: &Key) -> usize {
        key.as_bytes().last().map_or(0, |last| usize::from(*last) % self.shards)
    }

    fn apply(&self, call: u64, lists: &[SmallVec<BatchItem<Place>, 1>]) -> Option<BatchReply> {
        let mut calls = self.calls.lock();
        if calls.fences.contains(&call) {
            return None;
        }
        let mut whole = BatchReply { now: 0, readings: Vec::new() };
        for items in lists {
            let charges = items.iter().cloned().map(
                |BatchItem { place: (rule, kind, key), op, cost, terms }| {
                    let rule = self.policy.rule_by_id(rule.0).unwrap();
                    Charge { rule, kind, key, op, cost, terms, in_memory: false }
                },
            );
            let reply = self.counters.apply_now(&charges.collect::<Vec<_>>());
            whole.now = reply.now;
            whole.readings.extend(reply.readings);
        }
        calls.receipts.insert(call, whole.clone());
        Some(whole)
    }

    fn delay(&self, most_millis: u64) -> Duration {
        Duration::from_millis(self.calls.lock().rng.u64(0..=most_millis))
    }
}

impl Connection {
    /// Opens the store of the node with this number, in a fleet of `nodes`.
    pub(crate) fn open(
        server: &Arc<Server>,
        (node, nodes): (usize, usize),
        clock: &Clock,
        listener: Listener,
    ) -> (Arc<Self>, Store) {
        let connection = Arc::new(Self { server: server.clone(), node, has_crashed: false.into() });
        let memory = Arc::new(MemoryStore::new(MAX_MEMORY, clock.clone()).unwrap());
        let fleet_size = Arc::new(AtomicU64::new(nodes as u64));
        let local = LocalCounting::new(memory.clone(), fleet_size, MAX_MEMORY, clock.clone());
        let server = server.clone();
        let shard_of = move |key: &Key| server.shard_of(key);
        let shared = SharedCounters::new(
            connection.clone(),
            shard_of,
            local,
            TIMEOUT,
            clock.clone(),
            Handle::current(),
        );
        let replica = Arc::new(Replica::default());
        let store = Store {
            memory,
            shared: Some(shared),
            records: Arc::new(LocalRecords::open(None, replica.clone(), listener).unwrap()),
            replica,
            fleet: None,
            folder: None,
            mask: Arc::new(ArcSwap::from_pointee(Mask::new([0; 32]))),
            clock: clock.clone(),
        };
        (connection, store)
    }

    fn fault(&self, shard: usize) -> Option<&Fault> {
        let now = self.server.start.elapsed();
        self.server.faults.iter().find(|fault| {
            fault.during.contains(&now)
                && fault.node.is_none_or(|node| node == self.node)
                && fault.shard.is_none_or(|faulty| faulty == shard)
        })
    }

    fn is_down(&self, shard: usize) -> bool {
        self.has_crashed.load(Relaxed)
            || self.fault(shard).is_some_and(|fault| fault.kind == FaultKind::Down)
    }

    /// Has the server do `work`, as far as the network lets it. Returns `None` at `deadline`.
    async fn call<T: Send + 'static>(
        &self,
        shard: usize,
        deadline: Instant,
        work: impl FnOnce(&Server) -> T + Send + 'static,
    ) -> Option<T> {
        let (server, fault) = (self.server.clone(), self.fault(shard).cloned());
        let in_transit = tokio::spawn(async move {
            match &fault {
                Some(Fault { kind: FaultKind::DropsCalls, .. }) => return None,
                Some(Fault { kind: FaultKind::Pause, during, .. }) => {
                    sleep_until(server.start + during.end + server.delay(80)).await;
                }
                _ => sleep(server.delay(2)).await,
            }
            let reply = work(&server);
            sleep(server.delay(2)).await;
            fault.is_none_or(|fault| fault.kind != FaultKind::LosesReplies).then_some(reply)
        });
        let reply = timeout_at(deadline, in_transit).await.ok().and_then(Result::unwrap);
        if reply.is_none() {
            sleep_until(deadline).await;
        }
        reply
    }
}

impl BatchStore for Connection {
    type Place = Place;
    /// The call's number, and its shard.
    type Call = (u64, usize);

    const REMEMBERS_CALLS_FOR: Duration = Duration::from_hours(1);

    fn places(&self, charges: &[Charge<'_>]) -> SmallVec<Place, 3> {
        charges.iter().map(|charge| (charge.rule.id(), charge.kind, charge.key.clone())).collect()
    }

    fn lanes(&self) -> usize {
        self.server.shards
    }

    fn uses_one_lane(&self) -> bool {
        self.server.shards == 1
    }

    fn lane_of(&self, (.., key): &Place) -> usize {
        self.server.shard_of(key)
    }

    async fn apply_batch(
        &self,
        lane: usize,
        lists: &[BatchedList<Place>],
        deadline: Instant,
    ) -> Result<BatchReply, BatchFailure<Self::Call>> {
        if self.is_down(lane) {
            return Err(BatchFailure::NotApplied);
        }
        let number = {
            let mut calls = self.server.calls.lock();
            calls.count += 1;
            calls.count
        };
        let lists: Vec<_> = lists.iter().map(|list| list.items.clone()).collect();
        let reply = self.call(lane, deadline, move |server| server.apply(number, &lists)).await;
        reply.flatten().ok_or(BatchFailure::Unknown((number, lane)))
    }

    async fn resolve(
        &self,
        &(number, shard): &Self::Call,
    ) -> Result<Option<BatchReply>, Unavailable> {
        if self.is_down(shard) {
            return Err(Unavailable);
        }
        let resolve = move |server: &Server| {
            let mut calls = server.calls.lock();
            calls.fences.insert(number);
            calls.receipts.get(&number).cloned()
        };
        self.call(shard, Instant::now() + TIMEOUT, resolve).await.ok_or(Unavailable)
    }
}
