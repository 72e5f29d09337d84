//! What a streamed request is charged for fields that arrive in its body after it has been admitted.

use super::plan::Plan;
use crate::context::DecisionContext;
use crate::policy::failure::Spelling;
use crate::policy::{Mode, Policy, RuleId};
use crate::request::{Request, RequestError};

impl<'p> Plan<'p> {
    /// Fills an empty plan with the charges that `request` has and `charged` had not. `charged` is
    /// the same request, without the fields that have just arrived.
    ///
    /// Returns the rules under which the request can now earn no reset or refund.
    pub fn fill_for_late_fields(
        &mut self,
        policy: &'p Policy,
        charged: &Request<'_>,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
    ) -> Vec<RuleId> {
        let mut earlier = Self::default();
        earlier.fill(policy, charged, context);
        self.fill(policy, request, context);

        let is_paid = |rule, key: &_| {
            earlier.charges.iter().any(|paid| paid.rule.id == rule && paid.key == *key)
        };
        self.charges.retain(|charge| !is_paid(charge.rule.id, &charge.key));
        let mut loosened = Vec::new();
        if let Some(reservations) = &mut self.reservations {
            let loose = reservations.items.iter().filter(|item| item.spelling != Spelling::Strict);
            loosened.extend(loose.map(|item| RuleId(item.rule)));
            reservations.items.retain(|item| !is_paid(RuleId(item.rule), &item.key));
        }

        // The start of the body, where such a key may have been, has gone to the site.
        let mut rules = self.charges.iter().map(|charge| charge.rule);
        if let Some(rule) = rules.find(|rule| rule.mode == Mode::Refuse && rule.key.reads_body()) {
            self.note_error(RequestError::LateField, Some(rule));
            self.charge_as_rejected();
        }
        loosened
    }
}
