//! Counters: the algorithms, the atomic step, and the waits that follow from it.
//!
//! The Redis store has the step of [`Counter`] in Lua. All else here serves both stores.

mod algorithm;
mod calendar;
mod state;
mod terms;

pub use algorithm::Algorithm;
pub use calendar::{Calendar, Window};
pub use state::Counter;
pub(crate) use terms::{DEFAULT_BUCKETS, MAX_FILL, NEWEST};
pub use terms::{Reading, Shape, Terms};
