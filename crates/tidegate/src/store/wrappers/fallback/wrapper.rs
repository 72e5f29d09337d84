//! Choosing between the shared store and the node's memory.

use std::sync::Arc;

use tidegate_core::charge::{Charge, StoreReply};

use super::local::LocalCounting;
use crate::store::counters::{CallOptions, CounterStore, OnFailure, Unavailable};

/// Applies charges in the node's memory when the store inside does not answer. It also settles what
/// was reserved there.
pub(crate) struct Fallback<S> {
    pub inner: S,
    pub local: Arc<LocalCounting>,
}

impl<S: CounterStore> CounterStore for Fallback<S> {
    /// Either all of `charges` are `in_memory`, or none is.
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        let is_sending_local_usage = matches!(options.on_failure, OnFailure::FindOut);
        let is_local = charges[0].in_memory
            || (!is_sending_local_usage && self.local.has_hits_to_refund(charges));
        if !is_local {
            let reply = self.inner.apply(charges, options).await;
            if let Ok(reply) = &reply {
                self.local.note_reply(charges, reply);
            }
            if reply.is_ok() || !matches!(options.on_failure, OnFailure::FallBack) {
                return reply;
            }
        }
        Ok(self.local.apply(charges))
    }
}
