//! From a report to the charges that settle it.

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};

use crate::charge::{Charge, CounterKind, Op};
use crate::context::DecisionContext;
use crate::decide::plan::hold;
use crate::decide::ticket::{Awaited, Receipt, Reservation, Reservations};
use crate::decide::{Plan, Ticket};
use crate::policy::failure::{AttemptOutcome, FailurePolicy, Spelling};
use crate::policy::{Ending, Policy, Report, Rule};
use crate::request::facts::Facts;
use crate::request::{Listing, Request, RequestError};
use crate::units::MAX_COUNT;

/// An operation on one of an attempt's counters, and its cost.
type Step = (CounterKind, Op, u64);

impl Policy {
    /// The charges that settle `ticket`. If they do not fit, it was settled already.
    pub fn settlement(&self, ticket: &Ticket, ending: Ending<'_>) -> Plan<'_> {
        let mut plan = Plan::default();
        // The claim is the same under any rule, and the ticket's own may be gone.
        if let Some(rule) = self.rules.first().filter(|_| !ticket.unheld) {
            let Receipt { at, in_memory, .. } = ticket.receipts[0];
            plan.charges.push(Charge {
                in_memory,
                ..hold(rule, &ticket.reservations, Op::Claim(at), MAX_COUNT)
            });
        }
        self.settle(ticket.reservations.clone(), Some(ticket), ending, plan)
    }

    /// Whether a report on `ticket` must say how the request ended. A shadow rule does not insist on that.
    pub fn needs_outcome(&self, ticket: &Ticket) -> bool {
        ticket.failure_rules().any(|id| self.rule_by_id(id).is_some_and(|rule| !rule.is_shadow()))
    }

    /// The charges that record the failure or the cost of a request for which nothing was
    /// reserved; `None` if no rule awaits either of that request.
    pub fn unreserved_settlement(
        &self,
        request: &Request<'_>,
        ending: Ending<'_>,
        context: &DecisionContext<'_>,
    ) -> Result<Option<Plan<'_>>, RequestError> {
        let reservations =
            self.regardless_of_bans(request, context)?.reservations.map(|mut reservations| {
                let takes_cost =
                    |id| self.rule_by_id(id).is_some_and(|rule| rule.true_cost.is_some());
                reservations.attempts.retain(|attempt| {
                    matches!(attempt.awaited, Awaited::Failure { .. }) || takes_cost(attempt.rule)
                });
                reservations
            });
        let reservations = reservations.filter(|reservations| !reservations.attempts.is_empty());
        Ok(reservations
            .map(|reservations| self.settle(*reservations, None, ending, Plan::default())))
    }

    /// The charges that mend what `request` was charged a moment ago, with no ticket to say when.
    /// With a `true_cost`, the rules that take one get that; with none, all rules give it all back.
    pub fn correction(
        &self,
        request: &Request<'_>,
        true_cost: Option<u64>,
        context: &DecisionContext<'_>,
    ) -> Result<Plan<'_>, RequestError> {
        let mut charges = self.regardless_of_bans(request, context)?.charges;
        charges.retain(|Charge { rule, op, .. }| {
            let is_concerned = if true_cost.is_some() {
                rule.true_cost.is_some()
            } else {
                rule.failures.is_none() && !rule.counts_slots()
            };
            is_concerned && matches!(op, Op::Charge | Op::Try)
        });
        let cost = true_cost.unwrap_or(0).min(MAX_COUNT);
        for charge in &mut charges {
            charge.op = if cost > charge.cost { Op::Force } else { Op::TAKE_BACK_NEWEST };
            charge.cost = cost.abs_diff(charge.cost);
        }
        Ok(Plan { charges, ..Plan::default() })
    }

    fn regardless_of_bans(
        &self,
        request: &Request<'_>,
        context: &DecisionContext<'_>,
    ) -> Result<Plan<'_>, RequestError> {
        let (mut facts, mut plan) = (Facts::new(request, &self.clients), Plan::default());
        context.records.map_or(Ok(()), |records| records.attrs().attach(&mut facts))?;
        if self.clients.listing(facts.client) == Listing::Neither {
            self.add_charges(&facts, request, context, &mut plan);
        }
        plan.error().cloned().map_or(Ok(plan), Err)
    }

    fn settle<'p>(
        &'p self,
        reservations: Reservations,
        ticket: Option<&Ticket>,
        ending: Ending<'_>,
        mut plan: Plan<'p>,
    ) -> Plan<'p> {
        for (index, attempt) in reservations.attempts.iter().enumerate() {
            let Some(rule) = self.rule_by_id(attempt.rule) else {
                continue;
            };
            let receipt = ticket.map(|ticket| ticket.receipts[index]);
            let steps = match (attempt.awaited, &rule.failures) {
                (Awaited::Failure { reserved }, Some(failures)) => {
                    // Of a key that was given twice, the site may have accepted either value.
                    let is_one_of_several =
                        [index.wrapping_sub(1), index + 1].iter().any(|other| {
                            reservations
                                .attempts
                                .get(*other)
                                .is_some_and(|other| other.rule == attempt.rule)
                        });
                    let attempt_outcome = match failures.judge(
                        ending.report,
                        rule.matcher.as_ref(),
                        attempt.spelling,
                        reservations.bare && rule.counts_challenges() && !attempt.sends_a_form,
                    ) {
                        AttemptOutcome::Success if is_one_of_several => AttemptOutcome::Neither,
                        attempt_outcome => attempt_outcome,
                    };
                    failure_steps(
                        rule,
                        failures,
                        attempt,
                        receipt.filter(|_| reserved),
                        attempt_outcome,
                    )
                }
                (Awaited::Slot, _) => [cost_step(rule, attempt, receipt, 0), None, None],
                (Awaited::Cost, None) => [
                    rule.true_cost(ending, attempt.spelling, reservations.is_head)
                        .and_then(|cost| cost_step(rule, attempt, receipt, cost)),
                    None,
                    None,
                ],
                // The rule has changed its kind since.
                _ => continue,
            };
            plan.charges.extend(steps.into_iter().flatten().map(|(kind, op, cost)| Charge {
                in_memory: receipt.is_some_and(|receipt| receipt.in_memory),
                ..rule.charge(kind, attempt.key.clone(), op, cost.min(MAX_COUNT), attempt.count)
            }));
        }
        plan.reservations = Some(Box::new(reservations));
        plan
    }
}

impl Rule {
    /// What the request cost in the end, unless the estimate stands.
    fn true_cost(
        &self,
        Ending { report, cost }: Ending<'_>,
        spelling: Spelling,
        is_head: bool,
    ) -> Option<u64> {
        // Another spelling can make a site do its work and then answer with an error.
        let refunds = |status, headers| {
            spelling == Spelling::Strict
                && self.refunds.iter().any(|sign| sign.matches(status, headers))
        };
        let in_header = match report {
            Report::Response(status, headers) if refunds(status, headers) => return Some(0),
            // The gate answers for a site that does not.
            Report::Unanswered
                if [StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT].into_iter().any(
                    |status| {
                        self.refunds.iter().any(|sign| sign.matches(status, &HeaderMap::new()))
                    },
                ) =>
            {
                return Some(0);
            }
            // It has the length of a body that is not sent.
            Report::Response(status, _)
                if self.true_cost == Some(CONTENT_LENGTH)
                    && (is_head || status == StatusCode::NOT_MODIFIED) =>
            {
                return cost.or(Some(0));
            }
            Report::Response(_, headers) => headers.get(self.true_cost.as_ref()?),
            _ => None,
        };
        self.true_cost.as_ref()?;
        cost.or_else(|| in_header?.to_str().ok()?.trim().parse().ok())
    }
}

/// Brings what was recorded for an attempt to `cost`.
fn cost_step(
    rule: &Rule,
    attempt: &Reservation,
    receipt: Option<Receipt>,
    cost: u64,
) -> Option<Step> {
    match receipt.filter(|receipt| !receipt.over) {
        Some(Receipt { at, used, .. }) if cost < attempt.cost => {
            // A bucket's refill goes first to the usage that stays.
            let at = at.saturating_add(
                rule.terms_for(attempt.count).refill_time(used.saturating_add(cost)),
            );
            Some((CounterKind::Usage, Op::TakeBack(at), attempt.cost - cost))
        }
        recorded => {
            let more = cost - recorded.map_or(0, |_| attempt.cost);
            (more > 0).then_some((CounterKind::Usage, Op::Force, more))
        }
    }
}

fn failure_steps(
    rule: &Rule,
    failures: &FailurePolicy,
    attempt: &Reservation,
    reservation: Option<Receipt>,
    attempt_outcome: AttemptOutcome,
) -> [Option<Step>; 3] {
    let recorded = reservation.filter(|receipt| !receipt.over);
    let take_back = |receipt: Receipt| Op::TakeBack(receipt.at);
    let keeps_times = rule.ban_policy.is_some();
    let (usage, times) = match attempt_outcome {
        AttemptOutcome::Failure => (
            Some(if recorded.is_some() { Op::Read } else { Op::Try }),
            keeps_times.then_some(Op::Try),
        ),
        AttemptOutcome::Success if failures.reset_on_success => {
            (Some(Op::Clear), keeps_times.then_some(Op::Clear))
        }
        AttemptOutcome::Success | AttemptOutcome::Neither => (recorded.map(take_back), None),
    };
    let pending = reservation
        .map(take_back)
        .or((failures.reserve && usage == Some(Op::Try)).then_some(Op::Read));
    [
        (CounterKind::Usage, usage, attempt.cost),
        (CounterKind::Pending, pending, attempt.cost),
        (CounterKind::Failures, times, 1),
    ]
    .map(|(kind, op, cost)| op.map(|op| (kind, op, cost)))
}
