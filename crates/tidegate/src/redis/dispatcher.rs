//! Sends the decisions that are waiting as one script call.
//!
//! There is no timer: a lone decision goes at once, and batches form only while calls are out.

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

pub(super) async fn dispatch(shared: Arc<Shared>, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let mut calls = FuturesUnordered::new();
    loop {
        let may_send =
            calls.len() < EAGER_CALLS || (calls.len() < MOST_CALLS && jobs.len() >= FULL_BATCH);
        tokio::select! {
            biased;
            Some(()) = calls.next() => {}
            first = jobs.recv(), if may_send => {
                let Some(first) = first else { return };
                calls.push(send(&shared, batch(first, &mut jobs)));
            }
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

async fn send(shared: &Shared, mut batch: Vec<Job>) {
    let now = Instant::now();
    batch.retain(|job| job.deadline > now);
    let Some(deadline) = batch.iter().map(|job| job.deadline).min() else { return };
    let Some(mut session) = shared.link.session(deadline).await else { return };
    match timeout_at(deadline, exchange(shared, &mut session, batch, deadline)).await {
        Ok(Ok(())) => {}
        Ok(Err(cause)) => session.fail(cause),
        Err(_) => session.fail(NO_ANSWER.into()),
    }
}

async fn exchange(
    shared: &Shared,
    session: &mut Session,
    batch: Vec<Job>,
    deadline: Instant,
) -> Result<(), String> {
    loop {
        let decisions = batch.iter().map(|job| &job.items[..]);
        let call = call::encode(
            decisions,
            &shared.layout,
            shared.shards.load(Relaxed),
            &shared.time.times(deadline),
        );
        let reply: Vec<u8> =
            call.invoke_async(&mut session.connection).await.map_err(|error| explain(&error))?;
        let (now, mut readings) = call::decode(&reply).ok_or("its reply is empty")?;
        shared.time.observe(now);
        // Redis's clock has jumped, and nothing was written: it is safe to send the call again.
        if readings.len() == 0 {
            continue;
        }
        for job in batch {
            let readings = readings.by_ref().take(job.items.len()).collect();
            // The caller may have gone.
            let _ = job.reply.send(Outcome { now, readings });
        }
        return Ok(());
    }
}
