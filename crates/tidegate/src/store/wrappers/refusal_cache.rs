//! Answering a flood of refused requests without the shared store.

use tidegate_core::charge::{Charge, StoreReply};

use super::refusals::Refusals;
use crate::store::counters::{CallOptions, CounterStore, Unavailable};

/// Repeats a recent refusal of the store inside, in place of asking it again.
pub(crate) struct RefusalCache<S> {
    pub inner: S,
    pub refusals: Refusals,
}

impl<S: CounterStore> CounterStore for RefusalCache<S> {
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        let sent = self.refusals.micros(options.started);
        if let Some(reply) = self.refusals.recall(charges, options.banned_client, sent) {
            return Ok(reply);
        }
        let reply = self.inner.apply(charges, options).await?;
        self.refusals.learn(charges, &reply, options.banned_client, sent);
        Ok(reply)
    }
}
