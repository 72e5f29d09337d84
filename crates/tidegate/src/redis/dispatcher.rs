//! Sends the decisions that are waiting as one script call.
//!
//! There is no timer: a lone decision goes at once, and batches form only while calls are out.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smallvec::SmallVec;
use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::policy::StoreSettings;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::Instant;

use super::call::{self, Item};
use super::layout::Place;
use super::link::Link;
use super::scripts::DECIDE;
use super::{RedisStore, Shared};
use crate::supervise::supervise;

/// A call is closed at this many charges, so that it holds Redis for a fraction of a millisecond.
const FULL_CALL: usize = 256;
/// And at this many decisions, so that the node prepares one call while Redis works on another.
const FULL_BATCH: usize = 128;
/// With this many calls out, only full ones follow.
const EAGER_CALLS: usize = 2;
const MOST_CALLS: usize = 32;
/// More decisions than this in a lane could not be made in time, and `on_outage` gets them at once.
const LONGEST_QUEUE: usize = 65_536;

/// The queues of waiting decisions: one, or on a cluster one for each shard, since a call there
/// has one key.
pub(super) struct Lanes(Vec<OnceLock<mpsc::Sender<Job>>>);

/// A decision that waits for Redis. It is dropped unanswered if the call fails.
struct Job {
    items: SmallVec<[Item; 1]>,
    deadline: Instant,
    reply: oneshot::Sender<StoreReply>,
}

/// A call that may take slots. If it is dropped before its outcome, it gives them back.
struct Taking<'s> {
    outcome: Option<oneshot::Receiver<StoreReply>>,
    /// Each with whether it is a slot.
    items: Vec<(Item, bool)>,
    jobs: &'s mpsc::Sender<Job>,
    store: &'s RedisStore,
}

/// A batch, and what Redis said of it.
struct Answered {
    batch: Vec<Job>,
    reply: Vec<u8>,
}

impl Lanes {
    pub(super) fn new(shared: &Shared) -> Self {
        let lanes = if shared.router.cluster().is_some() { StoreSettings::MAX_SHARDS } else { 1 };
        Self((0..lanes).map(|_| OnceLock::new()).collect())
    }

    pub(super) fn of(&self, place: Place, shards: u16) -> usize {
        if self.0.len() == 1 { 0 } else { place.shard(shards) }
    }

    /// Applies charges that are all of one lane. `None` if Redis gives no answer in time.
    pub(super) async fn ask(
        &self,
        store: &RedisStore,
        charges: &[Charge<'_>],
        places: &[Place],
        deadline: Instant,
    ) -> Option<StoreReply> {
        let lane = self.of(places[0], store.shared.shards.load(Relaxed));
        let jobs = self.0[lane].get_or_init(|| {
            let (jobs, waiting) = mpsc::channel(LONGEST_QUEUE);
            let state = (store.shared.clone(), Arc::new(Mutex::new(waiting)));
            store.runtime.spawn(supervise(
                "decisions",
                state,
                move |(shared, waiting)| async move {
                    dispatch(shared, lane, &mut *waiting.lock().await).await;
                },
            ));
            jobs
        });
        let items = || charges.iter().zip(places).map(|(charge, place)| Item::new(charge, *place));
        let (reply, outcome) = oneshot::channel();
        jobs.try_send(Job { items: items().collect(), deadline, reply }).ok()?;
        if !charges.iter().any(takes_slot) {
            return outcome.await.ok();
        }
        let items = items().zip(charges.iter().map(takes_slot)).collect();
        let mut taking = Taking { outcome: Some(outcome), items, jobs, store };
        let outcome = taking.outcome.as_mut()?.await.ok();
        taking.outcome = None;
        outcome
    }
}

impl Drop for Taking<'_> {
    fn drop(&mut self) {
        let Some(outcome) = self.outcome.take() else { return };
        let (items, jobs, timeout) =
            (std::mem::take(&mut self.items), self.jobs.clone(), self.store.shared.timeout);
        self.store.runtime.spawn(async move {
            let Ok(StoreReply { now, readings }) = outcome.await else { return };
            let mut taken = SmallVec::new();
            for ((item, is_slot), reading) in items.into_iter().zip(readings) {
                match item.terms.fits(reading.used, item.cost) {
                    false if item.op.gates() => return,
                    true if is_slot => taken.push(Item { op: Op::TakeBack(now), ..item }),
                    _ => {}
                }
            }
            let job = Job {
                items: taken,
                deadline: Instant::now() + timeout,
                reply: oneshot::channel().0,
            };
            if !job.items.is_empty() {
                // If it is lost, their lease frees them.
                let _ = jobs.try_send(job);
            }
        });
    }
}

pub(super) fn takes_slot(charge: &Charge<'_>) -> bool {
    charge.rule.counts_slots()
        && charge.kind == CounterKind::Usage
        && matches!(charge.op, Op::Charge | Op::Try)
}

async fn dispatch(shared: Arc<Shared>, lane: usize, jobs: &mut mpsc::Receiver<Job>) {
    // A cluster's other lanes keep its servers busy, and a second call would halve the batches.
    let eager = if shared.router.cluster().is_some() { 1 } else { EAGER_CALLS };
    let mut calls = FuturesUnordered::new();
    let mut answered = VecDeque::new();
    loop {
        let may_send =
            calls.len() < eager || (calls.len() < MOST_CALLS && jobs.len() >= FULL_BATCH);
        tokio::select! {
            biased;
            Some(answer) = calls.next() => answered.extend(answer),
            first = jobs.recv(), if may_send => {
                let Some(first) = first else { return };
                calls.push(counted(&shared, send(&shared, lane, batch(first, jobs))));
            }
            () = std::future::ready(()), if !answered.is_empty() => {
                answered.pop_front().into_iter().for_each(Answered::deliver);
                // Calls that are answered together would also be sent together, and Redis and
                // the node would take turns. So the first batch's callers get a head start.
                if !answered.is_empty() {
                    tokio::task::yield_now().await;
                }
            }
        }
    }
}

impl Answered {
    fn deliver(self) {
        let Some((now, mut readings)) = call::decode(&self.reply) else { return };
        for job in self.batch {
            let readings = readings.by_ref().take(job.items.len()).collect();
            // The caller may have gone.
            let _ = job.reply.send(StoreReply { now, readings });
        }
    }
}

fn batch(first: Job, waiting: &mut mpsc::Receiver<Job>) -> Vec<Job> {
    let mut charges = first.items.len();
    let mut batch = Vec::with_capacity(FULL_BATCH.min(1 + waiting.len()));
    batch.push(first);
    while batch.len() < FULL_BATCH
        && charges < FULL_CALL
        && let Ok(job) = waiting.try_recv()
    {
        charges += job.items.len();
        batch.push(job);
    }
    batch
}

async fn counted(
    shared: &Shared,
    call: impl Future<Output = Option<Answered>>,
) -> Option<Answered> {
    let answer = call.await;
    shared
        .calls
        .iter()
        .take(1 + usize::from(answer.is_none()))
        .for_each(|count| _ = count.fetch_add(1, Relaxed));
    answer
}

async fn send(shared: &Shared, lane: usize, batch: Vec<Job>) -> Option<Answered> {
    let deadline = batch.iter().map(|job| job.deadline).min()?;
    // Shards that the newer nodes have yet to write are left alone too.
    if shared.router.link(shared.layout.key(0)).is_ok_and(|link| link.has_newer_format()) {
        return None;
    }
    let call = |link: &Link, deadline| {
        let decisions = batch.iter().map(|job| &job.items[..]);
        call::encode(
            decisions,
            &shared.layout,
            shared.shards.load(Relaxed),
            &link.time.times(deadline),
        )
    };
    // With no readings, Redis's clock has jumped and nothing was written: the call can go again.
    for _ in 0..2 {
        let (reply, link): (Vec<u8>, _) =
            shared.router.run(shared.layout.key(lane), Some(&DECIDE), deadline, call).await.ok()?;
        let (now, readings) = call::decode(&reply).map(|(now, readings)| (now, readings.len()))?;
        link.time.observe(now);
        if readings > 0 {
            return Some(Answered { batch, reply });
        }
    }
    None
}
