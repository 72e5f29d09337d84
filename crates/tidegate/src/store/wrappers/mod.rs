//! What a store across a network needs, as wrappers that each do one thing.
//!
//! A call passes them in this order: [`RefusalCache`], [`Partition`], [`Fallback`], [`Batch`].

mod batch;
mod fallback;
mod partition;
mod refusal_cache;
mod refusals;
#[cfg(test)]
mod tests;

pub(crate) use batch::{Batch, BatchFailure, BatchItem, BatchReply, BatchStore, BatchedList};
pub(super) use fallback::{Fallback, LocalCounting};
pub(super) use partition::Partition;
pub(super) use refusal_cache::RefusalCache;
pub(super) use refusals::Refusals;
