//! From a request to the charges that a store applies, and from the store's reply to a verdict.

mod ban_trigger;
mod body_plan;
mod decision;
mod explain;
mod forecast;
mod headers;
mod late_fields;
pub(crate) mod plan;
mod reference;
mod refusal_record;
pub(crate) mod ticket;
mod verdict;
mod verdict_json;

pub use ban_trigger::BanTrigger;
pub use body_plan::{BodyNeed, BodyPlan};
pub use decision::{Decision, RuleVerdict};
pub use explain::{Analysis, KeyAnalysis, RuleAnalysis};
pub use forecast::{ExpectedVerdict, Forecast, known_attrs};
pub use plan::Plan;
pub use reference::Reference;
pub use refusal_record::RefusalRecord;
pub use ticket::{InvalidTicket, Ticket};
pub use verdict::{Reason, Standing, Verdict};
