//! From a request to the charges that a store applies, and from the store's reply to a verdict.

mod ban_trigger;
mod body_plan;
mod decision;
mod explain;
mod forecast;
mod headers;
mod judging;
mod late_fields;
mod local_ticket;
mod named_rule;
mod plan;
mod planning;
mod reference;
mod refusal_record;
mod reserving;
mod standing;
pub(crate) mod ticket;
mod verdict;
mod verdict_json;

pub use ban_trigger::BanTrigger;
pub use body_plan::{BodyNeed, BodyPlan};
pub use decision::{Decision, RuleVerdict};
pub use explain::{Analysis, KeyAnalysis, RuleAnalysis};
pub use forecast::{ExpectedVerdict, Forecast, known_attrs};
pub use judging::{banned_verdict, fits_at};
pub use local_ticket::LocalTicket;
pub use named_rule::admit_with_one_charge;
pub use plan::Plan;
pub use reference::{InvalidReference, Reference};
pub use refusal_record::RefusalRecord;
pub use standing::{Standing, standing_of};
pub use ticket::{InvalidTicket, Ticket};
pub use verdict::{Reason, Verdict};
