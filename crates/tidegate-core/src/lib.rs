//! The logic of Tidegate, with no I/O and no clock. Applications use the `tidegate` crate.
//!
//! A request flows one way. A front end makes a [`Request`]; the [`Policy`] turns it into a
//! [`Plan`], a list of charges; a store applies the list atomically and returns an [`Outcome`];
//! the plan turns that into a [`Verdict`]; the front end renders it.
//!
//! Times are milliseconds since 1970 on the store's clock, and lengths of time are milliseconds.

pub mod algorithm;
mod headers;
mod key;
mod matcher;
mod plan;
pub mod policy;
pub mod request;
pub mod units;
mod verdict;

pub use key::{Key, KeySpec};
pub use plan::{Charge, Outcome, Plan};
pub use policy::{Policy, PolicyError, Rule};
pub use request::{Request, RequestError};
pub use verdict::{Reason, Standing, Verdict};
