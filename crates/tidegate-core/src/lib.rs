//! The logic of Tidegate, with no I/O and no clock. Applications use the `tidegate` crate.
//!
//! A request flows one way. A front end makes a [`Request`]; the [`Policy`] turns it into a
//! [`Plan`], a list of charges; a store applies the list atomically and returns an [`Outcome`];
//! the plan turns that into a [`Verdict`]; the front end renders it.
//!
//! Times are milliseconds since 1970 on the store's clock, and lengths of time are milliseconds.

pub mod algorithm;
pub mod answer;
pub mod ban;
mod body_need;
mod charge;
mod count;
mod decision;
pub mod explain;
mod failure;
pub mod forecast;
mod headers;
mod key;
mod late_fields;
mod leaders;
pub mod live;
mod matcher;
mod moment;
mod offence;
mod particulars;
mod plan;
pub mod policy;
mod reference;
pub mod request;
mod settle;
mod ticket;
pub mod units;
mod verdict;
mod when;

pub use body_need::{BodyNeed, BodyQuery};
pub use charge::{Cell, Charge, Op, Outcome};
pub use decision::{Decision, Fate};
pub use failure::{Ending, Report};
pub use key::{Key, KeySpec, Mask, Subject};
pub use leaders::Leaders;
pub use moment::{Moment, timestamp};
pub use offence::Offence;
pub use particulars::Particulars;
pub use plan::Plan;
pub use policy::{Policy, PolicyError, Rule};
pub use reference::Reference;
pub use request::{Request, RequestError};
pub use ticket::{InvalidTicket, Ticket};
pub use verdict::{Reason, Standing, Verdict};
