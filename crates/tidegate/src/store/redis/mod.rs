//! The Redis store: counters and records that a fleet shares.

mod call;
mod client;
mod cluster;
mod connector;
mod counters;
mod failure;
mod fleet;
mod follower;
mod inbox;
mod key_limits;
mod layout;
mod link;
mod open;
mod receipts;
mod records;
mod router;
mod saved_copy;
mod saving;
mod scripts;
mod sentinel;
mod stream;
mod sweeper;
#[cfg(test)]
mod tests;
mod time;
mod timeout;
mod traffic;

pub(super) use open::{open, validate};
