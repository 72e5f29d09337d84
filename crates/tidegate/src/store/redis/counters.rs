//! Applying a batch of decisions with one call of `decide.lua`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;
use tidegate_core::charge::Charge;
use tidegate_core::policy::StoreSettings;
use tokio::time::Instant;

use super::call;
use super::client::Client;
use super::failure::RedisFailure;
use super::layout::Place;
use super::link::Link;
use super::scripts::DECIDE;
use crate::store::wrappers::{BatchFailure, BatchReply, BatchStore, BatchedList};

impl BatchStore for Client {
    type Place = Place;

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
    ) -> Result<BatchReply, BatchFailure> {
        let reply = self.decide(lane, lists, deadline).await;
        self.calls.fetch_add(1, Relaxed);
        reply.map_err(|failure| {
            self.failed_calls.fetch_add(1, Relaxed);
            let shard_count = self.shards.load(Relaxed);
            let mut shards =
                lists.iter().flat_map(|list| &list.items).map(|item| item.place.shard(shard_count));
            let first = shards.next();
            // A script reads all its shards before it writes to any.
            if matches!(failure, RedisFailure::WrongType(_))
                && shards.any(|shard| Some(shard) != first)
            {
                BatchFailure::NoneApplied
            } else {
                BatchFailure::Unavailable
            }
        })
    }
}

impl Client {
    /// The link logs why a call fails.
    async fn decide(
        &self,
        lane: usize,
        lists: &[BatchedList<Place>],
        deadline: Instant,
    ) -> Result<BatchReply, RedisFailure> {
        // Shards that the newer nodes have yet to write are left alone too.
        if let Some(cause) =
            self.router.link(self.layout.key(0)).ok().and_then(|link| link.newer_format())
        {
            return Err(cause);
        }
        let sent_time = AtomicU64::new(0);
        let encode = |link: &Link, deadline| {
            let times = link.time.times(deadline);
            sent_time.store(times.now, Relaxed);
            let decisions = lists.iter().map(|list| &list.items[..]);
            call::encode(decisions, &self.layout, self.shards.load(Relaxed), &times)
        };
        // With no readings, nothing was written, because Redis's clock has jumped or this node was
        // paused before it sent the call. It can go again.
        for _ in 0..2 {
            let (packed, link): (Vec<u8>, _) =
                self.router.run(self.layout.key(lane), Some(&DECIDE), deadline, encode).await?;
            let reply = call::decode(&packed)
                .ok_or_else(|| RedisFailure::Other("its reply is empty".into()))?;
            // A script that may not ask for the time gives this node's own estimate back.
            if reply.now != sent_time.load(Relaxed) {
                link.time.observe(reply.now);
            }
            if !reply.readings.is_empty() {
                return Ok(reply);
            }
        }
        Err(RedisFailure::Timeout)
    }
}
