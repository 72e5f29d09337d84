//! Applying a batch of decisions with one call of `decide.lua`.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use tidegate_core::charge::Charge;
use tidegate_core::policy::StoreSettings;
use tokio::time::Instant;

use super::call;
use super::client::Client;
use super::layout::Place;
use super::link::Link;
use super::scripts::DECIDE;
use crate::store::counters::Unavailable;
use crate::store::wrappers::{BatchReply, BatchStore, BatchedList};

impl BatchStore for Client {
    type Place = Place;

    fn places(&self, charges: &[Charge<'_>]) -> SmallVec<Place, 3> {
        self.layout.places(charges)
    }

    /// On a cluster a call may use one key, so each shard is a lane.
    fn lanes(&self) -> usize {
        if self.router.cluster().is_some() { StoreSettings::MAX_SHARDS.into() } else { 1 }
    }

    fn lane_of(&self, place: &Place) -> usize {
        if self.router.cluster().is_some() { place.shard(self.shards.load(Relaxed)) } else { 0 }
    }

    async fn apply_batch(
        &self,
        lane: usize,
        lists: &[BatchedList<Place>],
        deadline: Instant,
    ) -> Result<BatchReply, Unavailable> {
        let reply = self.decide(lane, lists, deadline).await;
        self.calls.fetch_add(1, Relaxed);
        if reply.is_none() {
            self.failed_calls.fetch_add(1, Relaxed);
        }
        reply.ok_or(Unavailable)
    }
}

impl Client {
    /// Returns `None` if the call fails. The link logs why.
    async fn decide(
        &self,
        lane: usize,
        lists: &[BatchedList<Place>],
        deadline: Instant,
    ) -> Option<BatchReply> {
        // Shards that the newer nodes have yet to write are left alone too.
        if self.router.link(self.layout.key(0)).is_ok_and(|link| link.has_newer_format()) {
            return None;
        }
        let encode = |link: &Link, deadline| {
            let decisions = lists.iter().map(|list| &list.items[..]);
            call::encode(
                decisions,
                &self.layout,
                self.shards.load(Relaxed),
                &link.time.times(deadline),
            )
        };
        // With no readings, Redis's clock has jumped and nothing was written: the call can go again.
        for _ in 0..2 {
            let (packed, link): (Vec<u8>, _) = self
                .router
                .run(self.layout.key(lane), Some(&DECIDE), deadline, encode)
                .await
                .ok()?;
            let reply = call::decode(&packed)?;
            link.time.observe(reply.now);
            if !reply.readings.is_empty() {
                return Some(reply);
            }
        }
        None
    }
}
