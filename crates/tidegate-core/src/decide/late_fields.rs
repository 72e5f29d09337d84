//! What a streamed request owes for fields that arrive in its body after it has been admitted.

use super::plan::Plan;
use crate::context::DecisionContext;
use crate::policy::failure::Spelling;
use crate::policy::{Mode, Policy, RuleId};
use crate::request::{Request, RequestError};

impl Policy {
    /// `charged` is the request as it has been charged so far, and `request` has the new fields.
    /// Returns the further charges, and the rules under which it can now earn no reset or refund.
    pub fn plan_late_fields(
        &self,
        charged: &Request<'_>,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
    ) -> (Plan<'_>, Vec<RuleId>) {
        let (mut earlier, mut plan) = (Plan::default(), Plan::default());
        self.plan(charged, context, &mut earlier);
        self.plan(request, context, &mut plan);
        let is_paid = |rule, key: &_| {
            earlier.charges.iter().any(|paid| paid.rule.id == rule && paid.key == *key)
        };
        plan.charges.retain(|charge| !is_paid(charge.rule.id, &charge.key));

        let mut loosened = Vec::new();
        if let Some(reservations) = &mut plan.reservations {
            let loose =
                reservations.attempts.iter().filter(|attempt| attempt.spelling != Spelling::Strict);
            loosened.extend(loose.map(|attempt| RuleId(attempt.rule)));
            reservations.attempts.retain(|attempt| !is_paid(RuleId(attempt.rule), &attempt.key));
        }
        // The start of the body, where such a key may have been, has gone to the site.
        let mut rules = plan.charges.iter().map(|charge| charge.rule);
        if let Some(rule) = rules.find(|rule| rule.mode == Mode::Refuse && rule.key.reads_body()) {
            plan.note_error(RequestError::LateField, Some(rule));
            plan.charge_as_turned_away();
        }
        (plan, loosened)
    }
}
