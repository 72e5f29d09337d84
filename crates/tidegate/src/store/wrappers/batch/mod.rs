//! Sending the lists of charges that are waiting as one call, and clearing up after calls that fail.
//!
//! There is no timer: a lone list goes at once, and batches form only while calls are out.

mod backlog;
mod lane;
mod list;
mod store;
mod wrapper;

pub(crate) use list::{BatchItem, BatchReply, BatchedList};
pub(crate) use store::{BatchFailure, BatchStore};
pub(crate) use wrapper::Batch;
