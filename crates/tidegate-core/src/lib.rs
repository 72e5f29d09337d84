//! The logic of Tidegate, with no I/O and no clock. Applications use the `tidegate` crate.
//!
//! A front end makes a [`Request`](request::Request). A [`Plan`](decide::Plan) lists the charges that
//! the [`Policy`](policy::Policy) has for it. A store applies the list atomically and returns a
//! [`StoreReply`](charge::StoreReply), from which the plan works out the [`Verdict`](decide::Verdict).
//!
//! [`config`] reads a policy file, and [`records`] has what changes while the policy runs.
//!
//! Times are milliseconds since 1970 on the store's clock, and lengths of time are milliseconds.

pub mod charge;
pub mod config;
pub mod context;
pub mod counter;
pub mod decide;
mod digest;
pub mod from_text;
pub mod key;
pub mod policy;
pub mod records;
pub mod redact;
pub mod request;
pub mod settle;
mod suggestion;
pub mod time;
pub mod top_k;
pub mod units;
pub mod wording;
