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
mod state_folder;
#[cfg(feature = "redis")]
mod wrappers;

pub(crate) use counters::BoxFuture;
pub(crate) use error::StoreError;
pub(crate) use facade::Store;
pub(crate) use fleet::{Fleet, InboxHandler};
pub(crate) use open::{open_store, validate_store};
pub(crate) use records::{Change, Listener};
