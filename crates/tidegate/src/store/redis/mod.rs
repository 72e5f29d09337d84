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
mod layout;
mod link;
mod open;
mod records;
mod router;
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
