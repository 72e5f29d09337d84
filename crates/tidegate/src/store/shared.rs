//! Counters that several nodes share, with the wrappers round them.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_core::charge::{Charge, StoreReply};
use tidegate_core::key::Key;
use tidegate_core::policy::Policy;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::counters::{AnyCounterStore, CallOptions, OnFailure, Unavailable};
use super::wrappers::{
    Batch, BatchStore, Fallback, LocalCounting, Partition, RefusalCache, Refusals,
};
use crate::clock::Clock;

/// How many reports that have failed a node keeps, so that it knows them when they are sent again.
const MOST_FAILED_REPORTS: usize = 10_000;

/// The settlement of a report that has failed. A retry takes it out once it has ended.
type FailedReport = Arc<tokio::sync::Mutex<Option<Settlement>>>;

/// A fleet's counters, as one node uses them.
pub(crate) struct SharedCounters {
    pub counters: Arc<dyn AnyCounterStore>,
    /// What decides during an outage.
    pub local: Arc<LocalCounting>,
    /// The settlements whose callers were told to try again, by the tag of their ticket's marker.
    failed_reports: Mutex<BTreeMap<u128, FailedReport>>,
    timeout: Duration,
    runtime: Handle,
}

/// Charges that are applied exactly once, however long the store takes, and even if this is dropped.
///
/// As a future it waits for the first try. It gives `None` if that has failed, and the settlement goes on.
#[derive(Debug)]
pub(crate) struct Settlement {
    task: JoinHandle<Result<StoreReply, Unavailable>>,
    failed: Pin<Box<OwnedNotified>>,
}

impl SharedCounters {
    /// Puts the wrappers round `store`. `shard_of` is as in [`Partition`].
    pub(crate) fn new<S: BatchStore>(
        store: Arc<S>,
        shard_of: impl Fn(&Key) -> usize + Send + Sync + 'static,
        local: LocalCounting,
        timeout: Duration,
        clock: Clock,
        runtime: Handle,
    ) -> Self {
        let local = Arc::new(local);
        let counters = Batch::new(store, timeout, runtime.clone());
        let counters = Fallback { inner: counters, local: local.clone() };
        let counters = Partition { inner: counters, shard_of };
        let counters = Arc::new(RefusalCache { inner: counters, refusals: Refusals::new(clock) });
        Self { counters, local, failed_reports: Mutex::default(), timeout, runtime }
    }

    /// Starts to apply one or more `charges`, which were planned under `policy`.
    pub(crate) fn settle(&self, policy: &Arc<Policy>, charges: &[Charge<'_>]) -> Settlement {
        let detached: Vec<_> = charges.iter().map(Charge::detach).collect();
        let failed = Arc::new(Notify::new());
        let (policy, counters, on_failure) =
            (policy.clone(), self.counters.clone(), failed.clone());
        let task = self.runtime.spawn(async move {
            let mut charges: Vec<_> =
                detached.into_iter().map(|charge| charge.attach(&policy)).collect();
            counters
                .apply_boxed(&mut charges, CallOptions::new(OnFailure::KeepTrying(&on_failure)))
                .await
        });
        Settlement { task, failed: Box::pin(failed.notified_owned()) }
    }

    /// Applies `charges`, the first of which claims a ticket. If that has failed on this node before, it
    /// is still under way, and this waits for it. The reply then has only the claim's reading.
    pub(crate) async fn report(
        &self,
        policy: &Arc<Policy>,
        charges: &[Charge<'_>],
    ) -> Result<StoreReply, Unavailable> {
        let ticket = charges[0].tag();
        let earlier = self.failed_reports.lock().get(&ticket).cloned();
        if let Some(earlier) = earlier {
            let ending = async {
                let mut earlier = earlier.lock().await;
                let ended = flatten((&mut earlier.as_mut()?.task).await);
                *earlier = None;
                self.failed_reports.lock().remove(&ticket);
                Some(ended)
            };
            // Otherwise another retry has had that answer, and this one finds the ticket settled.
            if let Some(ended) = timeout(self.timeout, ending).await.map_err(|_| Unavailable)? {
                let mut reply = ended?;
                reply.readings.truncate(1);
                return Ok(reply);
            }
        }
        let mut settlement = self.settle(policy, charges);
        (&mut settlement).await.unwrap_or_else(|| {
            let mut failed_reports = self.failed_reports.lock();
            if failed_reports.len() >= MOST_FAILED_REPORTS {
                failed_reports.pop_first();
            }
            failed_reports.insert(ticket, Arc::new(Some(settlement).into()));
            Err(Unavailable)
        })
    }
}

impl Future for Settlement {
    type Output = Option<Result<StoreReply, Unavailable>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match Pin::new(&mut self.task).poll(context) {
            Poll::Ready(result) => Poll::Ready(Some(flatten(result))),
            Poll::Pending => self.failed.as_mut().poll(context).map(|()| None),
        }
    }
}

/// A task fails only as its runtime stops.
fn flatten<E>(
    result: Result<Result<StoreReply, Unavailable>, E>,
) -> Result<StoreReply, Unavailable> {
    result.unwrap_or(Err(Unavailable))
}
