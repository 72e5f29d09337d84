//! The boundary between the engine and whatever keeps the counters.

use std::pin::Pin;

use tidegate_core::charge::{Charge, StoreReply};
use tokio::time::Instant;

/// A boxed future, for the traits that are used as objects.
pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Keeps counters. A wrapper is a `CounterStore` that has another inside it.
pub(crate) trait CounterStore: Send + Sync {
    /// Applies one or more `charges` atomically: if any does not fit, none has effect. A store that
    /// applies other terms or operations than those given writes them back to `charges`.
    fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions,
    ) -> impl Future<Output = Result<StoreReply, Unavailable>> + Send;
}

/// A [`CounterStore`] as an object. Wrappers are generic, so a call is boxed only once.
pub(crate) trait AnyCounterStore: Send + Sync {
    /// Calls [`CounterStore::apply`].
    fn apply_boxed<'a>(
        &'a self,
        charges: &'a mut [Charge<'_>],
        options: CallOptions,
    ) -> BoxFuture<'a, Result<StoreReply, Unavailable>>;
}

/// What the wrappers need to know of one call.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only Redis has wrappers"))]
pub(crate) struct CallOptions {
    /// When the call began. The store's timeout counts from then.
    pub started: Instant,
    /// Whether `on_outage` decides if the store does not answer.
    pub may_fall_back: bool,
    /// For a request that a ban covers, a hash of the ban's subject. Its charges only look.
    pub banned_client: Option<u64>,
}

/// The store gave no answer in time. It is not known whether the charges were applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unavailable;

impl CallOptions {
    /// The options of a call that begins now.
    pub(crate) fn new(may_fall_back: bool) -> Self {
        Self { started: Instant::now(), may_fall_back, banned_client: None }
    }
}

impl<S: CounterStore> AnyCounterStore for S {
    fn apply_boxed<'a>(
        &'a self,
        charges: &'a mut [Charge<'_>],
        options: CallOptions,
    ) -> BoxFuture<'a, Result<StoreReply, Unavailable>> {
        Box::pin(self.apply(charges, options))
    }
}
