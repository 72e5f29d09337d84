//! Applying a batch of decisions with one call of `decide.lua`, and finding out what became of one.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;
use tidegate_core::charge::Charge;
use tidegate_core::policy::StoreSettings;
use tokio::time::Instant;

use super::call::{self, Packer, Reply};
use super::client::Client;
use super::failure::RedisFailure;
use super::layout::{self, Place};
use super::link::Link;
use super::receipts::CallId;
use super::scripts::{DECIDE, RESOLVE};
use crate::store::counters::Unavailable;
use crate::store::wrappers::{BatchFailure, BatchReply, BatchStore, BatchedList};

/// A call that got no reply.
pub(super) struct UnansweredCall {
    pub id: CallId,
    /// The shards that it would change, starting with the one in which it looks for its fence.
    pub shards: Vec<usize>,
}

impl BatchStore for Client {
    type Place = Place;
    type Call = UnansweredCall;

    /// A receipt lasts an hour: see `layout.lua`.
    const REMEMBERS_CALLS_FOR: Duration = Duration::from_mins(55);

    fn places(&self, charges: &[Charge<'_>]) -> SmallVec<Place, 3> {
        self.layout.places(charges)
    }

    fn lanes(&self) -> usize {
        StoreSettings::MAX_SHARDS.into()
    }

    fn uses_one_lane(&self) -> bool {
        !self.router.needs_a_call_for_each_shard()
    }

    fn lane_of(&self, place: &Place) -> usize {
        if self.uses_one_lane() { 0 } else { place.shard(self.shards.load(Relaxed)) }
    }

    async fn apply_batch(
        &self,
        lane: usize,
        lists: &[BatchedList<Place>],
        deadline: Instant,
    ) -> Result<BatchReply, BatchFailure<UnansweredCall>> {
        let id = self.receipts.next_call(lane);
        let reply = self.decide(lane, lists, deadline, &id).await;
        self.calls.fetch_add(1, Relaxed);
        reply.map_err(|failure| {
            self.failed_calls.fetch_add(1, Relaxed);
            let shard_count = self.shards.load(Relaxed);
            let mut met = BTreeSet::new();
            let items = lists.iter().flat_map(|list| &list.items);
            let shards: Vec<usize> = items
                .map(|item| item.place.shard(shard_count))
                .filter(|shard| met.insert(*shard))
                .collect();
            match failure {
                RedisFailure::Unanswered(_) => BatchFailure::Unknown(UnansweredCall { id, shards }),
                // A script reads all its shards before it writes to any.
                RedisFailure::WrongType(_) if shards.len() > 1 => BatchFailure::SomeCannotBeApplied,
                _ => BatchFailure::NotApplied,
            }
        })
    }

    async fn resolve(&self, call: &UnansweredCall) -> Result<Option<BatchReply>, Unavailable> {
        let keys: Vec<&str> = call.shards.iter().map(|shard| self.layout.key(*shard)).collect();
        let mut argument = self.shard_argument(call.shards[0]);
        argument.0.extend(call.id.fence);
        let mut command = RESOLVE.call(&keys);
        command.arg(argument.0).arg(&call.id.receipt);
        // The link logs why a call fails.
        let reply: Option<Vec<u8>> =
            self.eval(keys[0], &RESOLVE, &command).await.map_err(|_| Unavailable)?;
        Ok(reply.and_then(|reply| call::decode(&reply)).map(|reply| reply.batch))
    }
}

impl Client {
    /// Returns the start of the argument of a script that may have to make the hash of `shard`.
    pub(super) fn shard_argument(&self, shard: usize) -> Packer {
        let mut argument = Packer(Vec::new());
        argument
            .doubles([self.clock.manual_now().unwrap_or(0), self.time_at(self.layout.key(shard))]);
        argument.shorts([self.shards.load(Relaxed).into()]);
        argument.0.extend(layout::slack(shard).to_le_bytes());
        argument
    }

    /// The link logs why a call fails.
    async fn decide(
        &self,
        lane: usize,
        lists: &[BatchedList<Place>],
        deadline: Instant,
        id: &CallId,
    ) -> Result<BatchReply, RedisFailure> {
        // Shards that the newer nodes have yet to write are left alone too.
        if let Some(cause) =
            self.router.link(self.layout.key(0)).ok().and_then(|link| link.newer_format())
        {
            return Err(cause);
        }
        let encode = |link: &Link, deadline| {
            let decisions = lists.iter().map(|list| &list.items[..]);
            let times = link.time.times(deadline);
            call::encode(decisions, &self.layout, self.shards.load(Relaxed), &times, id)
        };
        // With no readings, nothing was written, because Redis's clock has jumped or this node was
        // paused before it sent the call. It can go again.
        for _ in 0..2 {
            let asked = Instant::now();
            let (packed, link): (Vec<u8>, _) =
                self.router.run(self.layout.key(lane), Some(&DECIDE), deadline, encode).await?;
            let Reply { batch, is_time_read } = call::decode(&packed)
                .ok_or_else(|| RedisFailure::Other("its reply is empty".into()))?;
            if is_time_read {
                link.time.observe(batch.now, asked);
            } else if let Some(stamp) = batch.readings.iter().map(|reading| reading.stamp).max() {
                link.time.observe_stamp(stamp, batch.now);
            }
            if !batch.readings.is_empty() {
                return Ok(batch);
            }
        }
        Err(RedisFailure::Timeout)
    }
}
