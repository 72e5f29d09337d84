//! The settings of a policy file that its rules depend on.

use jiff::tz::TimeZone;

use super::document::Document;
use crate::policy::OnOutage;

/// What a `[[rule]]` table needs from the rest of its file in order to become a rule.
pub(super) struct Context<'a> {
    pub document: &'a Document<'a>,
    /// The policy's `timezone`.
    pub zone: TimeZone,
    /// The store's `on_outage`, which is the default for rules.
    pub on_outage: OnOutage,
}
