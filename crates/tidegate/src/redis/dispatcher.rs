//! Sends the decisions that are waiting as one script call.
//!
//! There is no timer: a lone decision goes at once, and batches form only while calls are out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smallvec::SmallVec;
use tidegate_core::Outcome;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::Shared;
use super::call::{self, Item};
use super::link::{NO_ANSWER, Session, explain};

/// A call is closed at this many charges, so that it holds Redis for a fraction of a millisecond.
const FULL_CALL: usize = 256;
/// And at this many decisions, so that the node prepares one call while Redis works on another.
const FULL_BATCH: usize = 128;
/// With this many calls out, only full ones follow.
const EAGER_CALLS: usize = 2;
const MOST_CALLS: usize = 32;

/// A decision that waits for Redis. It is dropped unanswered if the call fails.
pub(super) struct Job {
    pub items: SmallVec<[Item; 1]>,
    pub deadline: Instant,
    pub reply: oneshot::Sender<Outcome>,
}

/// A batch, and what Redis said of it.
struct Answered {
    batch: Vec<Job>,
    reply: Vec<u8>,
}

pub(super) async fn dispatch(shared: Arc<Shared>, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let mut calls = FuturesUnordered::new();
    let mut answered = VecDeque::new();
    loop {
        let may_send =
            calls.len() < EAGER_CALLS || (calls.len() < MOST_CALLS && jobs.len() >= FULL_BATCH);
        tokio::select! {
            biased;
            Some(answer) = calls.next() => answered.extend(answer),
            first = jobs.recv(), if may_send => {
                let Some(first) = first else { return };
                calls.push(send(&shared, batch(first, &mut jobs)));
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
            let _ = job.reply.send(Outcome { now, readings });
        }
    }
}

fn batch(first: Job, waiting: &mut mpsc::UnboundedReceiver<Job>) -> Vec<Job> {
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

async fn send(shared: &Shared, batch: Vec<Job>) -> Option<Answered> {
    let deadline = batch.iter().map(|job| job.deadline).min()?;
    let (mut session, deadline) = match shared.link.healthy_session() {
        // If they have waited, it was for this node and not for Redis. Deciding them in memory
        // would admit too many, just when the load is highest.
        Some(session) => (session, deadline.max(Instant::now() + shared.timeout / 2)),
        None => (shared.link.session(deadline).await?, deadline),
    };
    let reply = timeout_at(deadline, exchange(shared, &mut session, &batch, deadline)).await;
    let reply = reply
        .unwrap_or_else(|_| Err(NO_ANSWER.into()))
        .map_err(|cause| session.fail(cause))
        .ok()??;
    Some(Answered { batch, reply })
}

/// `None` if Redis is full.
async fn exchange(
    shared: &Shared,
    session: &mut Session,
    batch: &[Job],
    deadline: Instant,
) -> Result<Option<Vec<u8>>, String> {
    loop {
        let decisions = batch.iter().map(|job| &job.items[..]);
        let call = call::encode(
            decisions,
            &shared.layout,
            shared.shards.load(Relaxed),
            &shared.time.times(deadline),
        );
        let reply = call.invoke_async::<Vec<u8>>(&mut session.connection).await;
        shared
            .link
            .set_full(&shared.name, reply.as_ref().is_err_and(|error| error.code() == Some("OOM")));
        let reply = match reply {
            Err(error) if error.code() == Some("OOM") => return Ok(None),
            reply => reply.map_err(|error| explain(&error))?,
        };
        let (now, readings) = call::decode(&reply)
            .map(|(now, readings)| (now, readings.len()))
            .ok_or("its reply is empty")?;
        shared.time.observe(now);
        // With no readings, Redis's clock has jumped and nothing was written: the call can go again.
        if readings > 0 {
            return Ok(Some(reply));
        }
    }
}
