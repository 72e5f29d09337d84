//! `on_outage`: deciding what the shared store does not, and telling it afterwards.

mod last_seen;
mod local;
mod sending;
mod unsent;
mod wrapper;

pub(crate) use local::LocalCounting;
pub(crate) use wrapper::Fallback;
