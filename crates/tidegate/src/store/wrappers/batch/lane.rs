//! Making the calls of one lane.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, Work};
use super::list::{BatchReply, BatchedList, FULL_BATCH, gather};
use super::store::{BatchFailure, BatchStore};
use crate::store::counters::Unavailable;

/// With this many calls out, only full ones follow.
const EAGER_CALLS: usize = 2;
const MOST_CALLS: usize = 32;
/// How long the backlog waits after a call has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The lists that can share a call.
pub(super) struct Lane<S: BatchStore> {
    pub store: Arc<S>,
    pub number: usize,
    /// How long a list waits for its reply.
    pub timeout: Duration,
    pub backlog: Backlog<S>,
}

type Lists<S> = Vec<BatchedList<<S as BatchStore>::Place>>;

impl<S: BatchStore> Lane<S> {
    /// Sends the lists that arrive in `queue`, until that is closed.
    pub(super) async fn dispatch(&self, queue: &mut mpsc::Receiver<BatchedList<S::Place>>) {
        let mut calls = FuturesUnordered::new();
        let mut answered = VecDeque::new();
        loop {
            // With several lanes the others keep the servers busy, and a second call would halve the batches.
            let eager_calls = if self.store.uses_one_lane() { EAGER_CALLS } else { 1 };
            let may_send = calls.len() < eager_calls
                || (calls.len() < MOST_CALLS && queue.len() >= FULL_BATCH);
            tokio::select! {
                biased;
                Some(answer) = calls.next() => answered.extend(answer),
                first = queue.recv(), if may_send => {
                    let Some(first) = first else { return };
                    let waiting = 1 + queue.len();
                    let behind = std::iter::from_fn(|| queue.try_recv().ok());
                    let lists = gather(std::iter::once(first).chain(behind), waiting);
                    let started = lists.iter().map(|list| list.started).min();
                    calls.push(self.send(lists, started.unwrap_or_else(Instant::now) + self.timeout));
                }
                () = std::future::ready(()), if !answered.is_empty() => {
                    if let Some((lists, reply)) = answered.pop_front() {
                        BatchReply::deliver(reply, lists);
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

    /// Works through the backlog, one call at a time. It never returns.
    pub(super) async fn clear_backlog(&self) {
        loop {
            match self.backlog.next().await {
                Work::Resolve(unknown) => match self.store.resolve(&unknown.call).await {
                    Ok(reply) => {
                        self.backlog.conclude(unknown, reply);
                        continue;
                    }
                    Err(Unavailable) => self.backlog.put_back(unknown),
                },
                Work::Send(lists) => {
                    if let Some((lists, reply)) =
                        self.send(lists, Instant::now() + self.timeout).await
                    {
                        reply.deliver(lists);
                        continue;
                    }
                }
            }
            self.backlog.fail_waiting();
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Returns the lists and their reply, unless they have failed or are already answered.
    async fn send(&self, lists: Lists<S>, deadline: Instant) -> Option<(Lists<S>, BatchReply)> {
        match self.store.apply_batch(self.number, &lists, deadline).await {
            Ok(reply) => return Some((lists, reply)),
            Err(BatchFailure::SomeCannotBeApplied) if lists.len() > 1 => {
                let alone = lists.into_iter().map(|list| self.send_alone(list, deadline));
                Box::pin(join_all(alone)).await;
            }
            Err(failure) => self.note_failure(lists, failure),
        }
        None
    }

    async fn send_alone(&self, list: BatchedList<S::Place>, deadline: Instant) {
        let lists = vec![list];
        match self.store.apply_batch(self.number, &lists, deadline).await {
            Ok(reply) => reply.deliver(lists),
            Err(failure) => self.note_failure(lists, failure),
        }
    }

    fn note_failure(&self, lists: Lists<S>, failure: BatchFailure<S::Call>) {
        match failure {
            BatchFailure::Unknown(call) => self.backlog.add_unknown(call, lists),
            _ => self.backlog.add_unapplied(lists),
        }
    }
}
