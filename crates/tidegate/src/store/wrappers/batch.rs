//! Sending the lists of charges that are waiting as one call.
//!
//! There is no timer: a lone list goes at once, and batches form only while calls are out.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use smallvec::SmallVec;
use tidegate_core::charge::{Charge, Op, StoreReply};
use tidegate_core::counter::{Reading, Terms};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::Instant;

use crate::store::counters::{CallOptions, CounterStore, Unavailable};
use crate::supervise::supervise;

/// A call is closed at this many charges, so that it occupies the store for a fraction of a millisecond.
const FULL_CALL: usize = 256;
/// A call is also closed at this many lists, so that the node prepares one while the store works on another.
const FULL_BATCH: usize = 128;
/// With this many calls out, only full ones follow.
const EAGER_CALLS: usize = 2;
const MOST_CALLS: usize = 32;
/// More lists than this in a lane could not be applied in time, so they fail at once.
const LONGEST_QUEUE: usize = 65_536;

/// A store that applies many lists of charges in one call, each list atomically.
pub(crate) trait BatchStore: Send + Sync + 'static {
    /// Where the store keeps a counter.
    type Place: Clone + Send + Sync;

    /// Returns the place of each charge's counter.
    fn places(&self, charges: &[Charge<'_>]) -> SmallVec<Self::Place, 3>;

    /// How many lanes there can be. Only lists of one lane can share a call.
    fn lanes(&self) -> usize;

    /// Whether all lists take the first lane at present.
    fn uses_one_lane(&self) -> bool;

    /// The lane of a list whose first counter is at `place`.
    fn lane_of(&self, place: &Self::Place) -> usize;

    /// Applies `lists` in order. After `deadline` it must change nothing.
    fn apply_batch(
        &self,
        lane: usize,
        lists: &[BatchedList<Self::Place>],
        deadline: Instant,
    ) -> impl Future<Output = Result<BatchReply, BatchFailure>> + Send;
}

/// A charge that borrows nothing, so that it can wait in a queue.
pub(crate) struct BatchItem<P> {
    pub place: P,
    pub op: Op,
    pub cost: u64,
    pub terms: Terms,
}

/// A list of charges that waits for its reply. If the call fails, it is dropped unanswered.
pub(crate) struct BatchedList<P> {
    pub items: SmallVec<BatchItem<P>, 1>,
    deadline: Instant,
    reply: oneshot::Sender<StoreReply>,
}

/// What a [`BatchStore`] returns for one call.
pub(crate) struct BatchReply {
    /// The store's time.
    pub now: u64,
    /// A reading for each item of each list, in order.
    pub readings: Vec<Reading>,
}

/// Why a [`BatchStore`] has no reply for a call.
pub(crate) enum BatchFailure {
    /// It is not known whether the lists were applied.
    Unavailable,
    /// None was applied, because some of them cannot be. The others can go again by themselves.
    NoneApplied,
}

/// Makes a [`BatchStore`] a [`CounterStore`], by gathering the lists that wait at the same time.
pub(crate) struct Batch<S: BatchStore> {
    store: Arc<S>,
    /// The queue of each lane. Its task starts with its first list.
    lanes: Vec<OnceLock<mpsc::Sender<BatchedList<S::Place>>>>,
    timeout: Duration,
    runtime: Handle,
}

/// Waits for the reply to a list that takes slots. If it is dropped first, it gives them back.
struct SlotGuard<'b, S: BatchStore> {
    reply: Option<oneshot::Receiver<StoreReply>>,
    /// The list's items, each with whether it takes a slot.
    items: Vec<(BatchItem<S::Place>, bool)>,
    queue: &'b mpsc::Sender<BatchedList<S::Place>>,
    batch: &'b Batch<S>,
}

impl<P> BatchItem<P> {
    pub(crate) fn new(charge: &Charge<'_>, place: P) -> Self {
        let cost = if charge.op == Op::Read { 0 } else { charge.cost };
        Self { place, op: charge.op, cost, terms: charge.terms }
    }
}

impl<S: BatchStore> Batch<S> {
    /// A list waits for at most `timeout`. The lanes' tasks run on `runtime`.
    pub(crate) fn new(store: Arc<S>, timeout: Duration, runtime: Handle) -> Self {
        Self {
            lanes: (0..store.lanes()).map(|_| OnceLock::new()).collect(),
            store,
            timeout,
            runtime,
        }
    }

    fn queue(&self, lane: usize) -> &mpsc::Sender<BatchedList<S::Place>> {
        self.lanes[lane].get_or_init(|| {
            let (queue, waiting) = mpsc::channel(LONGEST_QUEUE);
            let state = (self.store.clone(), Arc::new(Mutex::new(waiting)));
            self.runtime.spawn(supervise("decisions", state, move |(store, waiting)| async move {
                dispatch(&*store, lane, &mut *waiting.lock().await).await;
            }));
            queue
        })
    }
}

impl<S: BatchStore> CounterStore for Batch<S> {
    /// All of `charges` must be of one lane.
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions,
    ) -> Result<StoreReply, Unavailable> {
        let (sender, reply) = oneshot::channel();
        let guard = {
            let places = self.store.places(charges);
            let queue = self.queue(self.store.lane_of(&places[0]));
            let items = || {
                charges
                    .iter()
                    .zip(&places)
                    .map(|(charge, place)| BatchItem::new(charge, place.clone()))
            };
            let list = BatchedList {
                items: items().collect(),
                deadline: options.started + self.timeout,
                reply: sender,
            };
            queue.try_send(list).map_err(|_| Unavailable)?;
            charges.iter().any(Charge::takes_slot).then(|| {
                let items = items().zip(charges.iter().map(Charge::takes_slot)).collect();
                SlotGuard { reply: None, items, queue, batch: self }
            })
        };
        let Some(mut guard) = guard else { return reply.await.map_err(|_| Unavailable) };
        let reply = guard.reply.insert(reply).await;
        guard.reply = None;
        reply.map_err(|_| Unavailable)
    }
}

impl<S: BatchStore> Drop for SlotGuard<'_, S> {
    fn drop(&mut self) {
        let Some(reply) = self.reply.take() else { return };
        let items = std::mem::take(&mut self.items);
        let queue = self.queue.clone();
        let timeout = self.batch.timeout;
        self.batch.runtime.spawn(async move {
            let Ok(StoreReply { now, readings }) = reply.await else { return };
            let mut taken = SmallVec::new();
            for ((item, takes_slot), reading) in items.into_iter().zip(readings) {
                let fits = item.terms.fits(reading.used, item.cost);
                if !fits && item.op.gates() {
                    return;
                }
                if fits && takes_slot {
                    taken.push(BatchItem { op: Op::TakeBack(now), ..item });
                }
            }
            if !taken.is_empty() {
                let deadline = Instant::now() + timeout;
                // If this is lost, their lease frees them.
                let _ = queue.try_send(BatchedList {
                    items: taken,
                    deadline,
                    reply: oneshot::channel().0,
                });
            }
        });
    }
}

/// Sends the lists of one lane, until its queue is closed.
async fn dispatch<S: BatchStore>(
    store: &S,
    lane: usize,
    queue: &mut mpsc::Receiver<BatchedList<S::Place>>,
) {
    let mut calls = FuturesUnordered::new();
    let mut answered = VecDeque::new();
    loop {
        // With several lanes the others keep the servers busy, and a second call would halve the batches.
        let eager_calls = if store.uses_one_lane() { EAGER_CALLS } else { 1 };
        let may_send =
            calls.len() < eager_calls || (calls.len() < MOST_CALLS && queue.len() >= FULL_BATCH);
        tokio::select! {
            biased;
            Some(answer) = calls.next() => answered.extend(answer),
            first = queue.recv(), if may_send => {
                let Some(first) = first else { return };
                calls.push(send(store, lane, gather(first, queue)));
            }
            () = std::future::ready(()), if !answered.is_empty() => {
                if let Some((lists, reply)) = answered.pop_front() {
                    deliver(lists, reply);
                }
                // Calls that are answered together would also be sent together, and the store and
                // the node would take turns. So the first batch's callers get a head start.
                if !answered.is_empty() {
                    tokio::task::yield_now().await;
                }
            }
        }
    }
}

/// Returns `first` and the lists behind it that fit in one call.
fn gather<P>(
    first: BatchedList<P>,
    queue: &mut mpsc::Receiver<BatchedList<P>>,
) -> Vec<BatchedList<P>> {
    let mut charges = first.items.len();
    let mut lists = Vec::with_capacity(FULL_BATCH.min(1 + queue.len()));
    lists.push(first);
    while lists.len() < FULL_BATCH
        && charges < FULL_CALL
        && let Ok(list) = queue.try_recv()
    {
        charges += list.items.len();
        lists.push(list);
    }
    lists
}

/// Returns the lists and their reply, unless they have failed or are already answered.
async fn send<S: BatchStore>(
    store: &S,
    lane: usize,
    lists: Vec<BatchedList<S::Place>>,
) -> Option<(Vec<BatchedList<S::Place>>, BatchReply)> {
    let deadline = lists.iter().map(|list| list.deadline).min()?;
    match store.apply_batch(lane, &lists, deadline).await {
        Ok(reply) => return Some((lists, reply)),
        Err(BatchFailure::NoneApplied) if lists.len() > 1 => {
            Box::pin(join_all(lists.into_iter().map(|list| send_alone(store, lane, list)))).await;
        }
        Err(_) => {}
    }
    None
}

async fn send_alone<S: BatchStore>(store: &S, lane: usize, list: BatchedList<S::Place>) {
    let lists = vec![list];
    if let Ok(reply) = store.apply_batch(lane, &lists, lists[0].deadline).await {
        deliver(lists, reply);
    }
}

fn deliver<P>(lists: Vec<BatchedList<P>>, reply: BatchReply) {
    let mut readings = reply.readings.into_iter();
    for list in lists {
        let readings = readings.by_ref().take(list.items.len()).collect();
        // The caller may have gone.
        let _ = list.reply.send(StoreReply { now: reply.now, readings });
    }
}
