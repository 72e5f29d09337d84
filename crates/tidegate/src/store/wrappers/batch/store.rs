//! What batching needs of a store.

use std::time::Duration;

use smallvec::SmallVec;
use tidegate_core::charge::Charge;
use tokio::time::Instant;

use super::list::{BatchReply, BatchedList};
use crate::store::counters::Unavailable;

/// A store that applies many lists of charges in one call, each list atomically.
pub(crate) trait BatchStore: Send + Sync + 'static {
    /// Where the store keeps a counter.
    type Place: Clone + Send + Sync;
    /// What the store needs in order to look a call up.
    type Call: Send + Sync;

    /// For how long after a call the store can tell what became of it.
    const REMEMBERS_CALLS_FOR: Duration;

    /// Returns the place of each charge's counter.
    fn places(&self, charges: &[Charge<'_>]) -> SmallVec<Self::Place, 3>;

    /// How many lanes there can be. Only lists of one lane can share a call.
    fn lanes(&self) -> usize;

    /// Whether all lists take the first lane at present.
    fn uses_one_lane(&self) -> bool;

    /// The lane of a list whose first counter is at `place`.
    fn lane_of(&self, place: &Self::Place) -> usize;

    /// Applies `lists` in order, and gives up waiting for the reply at `deadline`.
    fn apply_batch(
        &self,
        lane: usize,
        lists: &[BatchedList<Self::Place>],
        deadline: Instant,
    ) -> impl Future<Output = Result<BatchReply, BatchFailure<Self::Call>>> + Send;

    /// Returns the reply to `call` if that has changed anything. Otherwise it makes sure that the
    /// call never will.
    fn resolve(
        &self,
        call: &Self::Call,
    ) -> impl Future<Output = Result<Option<BatchReply>, Unavailable>> + Send;
}

/// Why a [`BatchStore`] has no reply for a call.
pub(crate) enum BatchFailure<C> {
    /// No list was applied.
    NotApplied,
    /// No list was applied, because some of them cannot be. The others can go again by themselves.
    SomeCannotBeApplied,
    /// It is not known whether the lists were applied, or still will be.
    Unknown(C),
}
