//! What operators look at and change.

pub(crate) mod attrs;
mod bans;
mod changes;
pub(crate) mod counters;
mod explain;
pub(crate) mod identify;
pub(crate) mod inbox;
pub(crate) mod limits;
pub(crate) mod listing;
pub(crate) mod naming;
mod signals;
pub(crate) mod support;

pub use attrs::{AttrEffect, AttrEntry, SubjectAttrs};
pub use changes::Operator;
pub use counters::{CounterName, Usage};
pub use explain::Explanation;
pub(crate) use explain::explain;
pub use limits::{KeyLimit, OverrideEffect};
pub use signals::SignalEntry;
pub use support::{ClientKey, Findings, Forgiveness};
