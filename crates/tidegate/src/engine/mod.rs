//! The way of a request from its plan to its settlement. Every front end goes through it.

mod attempt;
mod caller;
mod clock_jumps;
mod delay;
mod delay_queues;
mod penalty;
mod pipeline;
mod settling;
mod state;

pub use attempt::{Attempt, Slots};
pub(crate) use caller::Caller;
pub(crate) use clock_jumps::ClockWatch;
pub(crate) use pipeline::{poll_once, unless_malformed};
pub(crate) use state::Engine;
