//! The boundary between the engine and whatever keeps the counters.

use std::pin::Pin;
use std::sync::Arc;

use tidegate_core::charge::{Charge, StoreReply};
use tokio::sync::Notify;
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
        options: CallOptions<'_>,
    ) -> impl Future<Output = Result<StoreReply, Unavailable>> + Send;
}

/// A [`CounterStore`] as an object. Wrappers are generic, so a call is boxed only once.
pub(crate) trait AnyCounterStore: Send + Sync {
    /// Calls [`CounterStore::apply`].
    fn apply_boxed<'a>(
        &'a self,
        charges: &'a mut [Charge<'_>],
        options: CallOptions<'a>,
    ) -> BoxFuture<'a, Result<StoreReply, Unavailable>>;
}

/// What the wrappers need to know of one call.
#[derive(Clone, Copy)]
pub(crate) struct CallOptions<'a> {
    /// When the call began. The store's timeout counts from then.
    pub started: Instant,
    pub on_failure: OnFailure<'a>,
    /// For a request that a ban covers, a hash of the ban's subject. Its charges only look.
    pub banned_client: Option<u64>,
}

/// What happens to a list of charges if the store does not answer in time.
#[derive(Clone, Copy)]
pub(crate) enum OnFailure<'a> {
    /// `on_outage` decides. If the store has recorded the list after all, that is taken back.
    FallBack,
    /// The call fails. If the store has recorded the list after all, that is taken back.
    Fail,
    /// This is notified, and the call goes on until the list has been applied, exactly once. That
    /// happens even if the call is dropped after its first poll.
    KeepTrying(&'a Arc<Notify>),
    /// The call goes on until it is known whether the list was applied, and fails if it was not.
    FindOut,
}

/// The store gave no answer in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unavailable;

impl<'a> CallOptions<'a> {
    /// The options of a call that begins now.
    pub(crate) fn new(on_failure: OnFailure<'a>) -> Self {
        Self { started: Instant::now(), on_failure, banned_client: None }
    }
}

impl<S: CounterStore> AnyCounterStore for S {
    fn apply_boxed<'a>(
        &'a self,
        charges: &'a mut [Charge<'_>],
        options: CallOptions<'a>,
    ) -> BoxFuture<'a, Result<StoreReply, Unavailable>> {
        Box::pin(self.apply(charges, options))
    }
}
