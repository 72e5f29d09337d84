//! Where counters and records are kept: the traits, the two stores behind them, and their wrappers.

mod counters;
mod error;
mod facade;
mod fleet;
mod local_records;
mod memory;
mod open;
mod records;
#[cfg(feature = "redis")]
mod redis;
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only Redis is shared"))]
mod shared;
#[cfg(test)]
pub(crate) mod simulated;
mod state_folder;
#[cfg_attr(
    not(feature = "redis"),
    expect(dead_code, unused_imports, reason = "only Redis has wrappers")
)]
mod wrappers;

pub(crate) use counters::BoxFuture;
pub(crate) use error::StoreError;
pub(crate) use facade::Store;
pub(crate) use fleet::{Fleet, InboxHandler};
pub(crate) use memory::{Extent, SWEEP_TICKS};
pub(crate) use open::{open_store, validate_store};
pub(crate) use records::{Change, Listener};
pub(crate) use shared::Settlement;
