//! Queueing a list of charges, and waiting for its reply.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smallvec::SmallVec;
use tidegate_core::charge::{Charge, StoreReply};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinSet;

use super::backlog::Backlog;
use super::lane::Lane;
use super::list::{BatchItem, BatchedList, LONGEST_QUEUE};
use super::store::BatchStore;
use crate::store::counters::{CallOptions, CounterStore, OnFailure, Unavailable};
use crate::supervise::supervise;

/// Makes a [`BatchStore`] a [`CounterStore`], by gathering the lists that wait at the same time.
pub(crate) struct Batch<S: BatchStore> {
    store: Arc<S>,
    /// A lane starts with its first list.
    lanes: Vec<OnceLock<RunningLane<S>>>,
    timeout: Duration,
    runtime: Handle,
}

struct RunningLane<S: BatchStore> {
    /// Dropping it ends the task that reads it.
    queue: mpsc::Sender<BatchedList<S::Place>>,
    lane: Arc<Lane<S>>,
    _backlog_task: JoinSet<()>,
}

/// Waits for the reply to a list that takes slots. If it is dropped first, it gives them back.
struct SlotGuard<'b, S: BatchStore> {
    reply: Option<oneshot::Receiver<StoreReply>>,
    items: SmallVec<BatchItem<S::Place>, 1>,
    /// For each item, whether it takes a slot.
    takes_slot: Vec<bool>,
    lane: &'b Arc<Lane<S>>,
    runtime: &'b Handle,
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

    fn lane(&self, number: usize) -> &RunningLane<S> {
        self.lanes[number].get_or_init(|| {
            let (store, timeout) = (self.store.clone(), self.timeout);
            let lane = Arc::new(Lane { store, number, timeout, backlog: Backlog::new() });
            let (queue, waiting) = mpsc::channel(LONGEST_QUEUE);
            let state = (lane.clone(), Arc::new(Mutex::new(waiting)));
            self.runtime.spawn(supervise("decisions", state, |(lane, waiting)| async move {
                lane.dispatch(&mut *waiting.lock().await).await;
            }));
            let mut backlog_task = JoinSet::new();
            let clear_backlog = |lane: Arc<Lane<S>>| async move { lane.clear_backlog().await };
            backlog_task.spawn_on(supervise("backlog", lane.clone(), clear_backlog), &self.runtime);
            RunningLane { queue, lane, _backlog_task: backlog_task }
        })
    }
}

impl<S: BatchStore> CounterStore for Batch<S> {
    /// All of `charges` must be of one lane.
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        let (sender, reply) = oneshot::channel();
        let guard = {
            let places = self.store.places(charges);
            let RunningLane { queue, lane, .. } = self.lane(self.store.lane_of(&places[0]));
            let items =
                charges.iter().zip(places).map(|(charge, place)| BatchItem::new(charge, place));
            let list = BatchedList::new(items.collect(), options, sender);
            let guard = charges.iter().any(Charge::takes_slot).then(|| SlotGuard {
                reply: None,
                items: list.items.clone(),
                takes_slot: charges.iter().map(Charge::takes_slot).collect(),
                lane,
                runtime: &self.runtime,
            });
            if matches!(options.on_failure, OnFailure::FindOut) {
                lane.backlog.add(list);
            } else if let Err(full) = queue.try_send(list) {
                lane.backlog.add_unapplied([full.into_inner()]);
            }
            guard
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
        let takes_slot = std::mem::take(&mut self.takes_slot);
        let lane = self.lane.clone();
        self.runtime.spawn(async move {
            // If the call fails, the backlog takes back whatever it has recorded.
            if let Ok(reply) = reply.await
                && let Some(undoing) =
                    BatchedList::undoing(items, &reply, |index| takes_slot[index])
            {
                lane.backlog.add(undoing);
            }
        });
    }
}
