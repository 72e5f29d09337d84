//! From a report of how a request ended to the charges that settle it.

mod steps;

use crate::charge::{Charge, Op};
use crate::context::DecisionContext;
use crate::decide::ticket::{Awaited, Receipt, Reservations};
use crate::decide::{LocalTicket, Plan, Ticket};
use crate::policy::failure::{AttemptOutcome, FailurePolicy};
use crate::policy::{Ending, Policy, Rule};
use crate::request::{Request, RequestError};
use crate::units::MAX_COUNT;
use steps::{cost_step, failure_steps, true_cost};

/// The plan that settles `ticket`. If its charges do not fit, the ticket was settled already.
pub fn ticket_plan<'p>(policy: &'p Policy, ticket: &Ticket, ending: Ending<'_>) -> Plan<'p> {
    let mut plan = reservations_plan(policy, &ticket.reservations, Some(&ticket.receipts), ending);
    // The marker is the same under any rule, and the ticket's own rule may be gone.
    if let Some(rule) = policy.rules.first() {
        let Receipt { at, in_memory, .. } = ticket.receipts[0];
        let claim = ticket.reservations.ticket_charge(rule, Op::Claim(at), MAX_COUNT);
        plan.charges.insert(0, Charge { in_memory, ..claim });
    }
    plan
}

/// The plan that settles a `ticket` that has not left the process.
pub fn local_ticket_plan<'p>(
    policy: &'p Policy,
    ticket: LocalTicket,
    ending: Ending<'_>,
) -> Plan<'p> {
    reservations_plan(policy, &ticket.0.reservations, Some(&ticket.0.receipts), ending)
}

/// Whether a report on `ticket` must say how the request ended. A shadow rule does not insist on that.
pub fn needs_outcome(policy: &Policy, ticket: &Ticket) -> bool {
    ticket.reservations.items.iter().any(|reservation| {
        matches!(reservation.awaited, Awaited::Failure { .. })
            && policy.rule_by_id(reservation.rule).is_some_and(|rule| !rule.is_shadow())
    })
}

/// The plan that records the failure or the cost of a request for which nothing was reserved.
/// It is `None` if no rule counts either for that request.
pub fn unreserved_plan<'p>(
    policy: &'p Policy,
    request: &Request<'_>,
    ending: Ending<'_>,
    context: &DecisionContext<'_>,
) -> Result<Option<Plan<'p>>, RequestError> {
    let plan = Plan::regardless_of_bans(policy, request, context)?;
    let Some(mut reservations) = plan.reservations else { return Ok(None) };
    reservations.origin = plan.origin.unwrap_or_default();
    let takes_cost = |id| policy.rule_by_id(id).is_some_and(|rule| rule.true_cost.is_some());
    reservations
        .items
        .retain(|item| matches!(item.awaited, Awaited::Failure { .. }) || takes_cost(item.rule));
    Ok((!reservations.items.is_empty())
        .then(|| reservations_plan(policy, &reservations, None, ending)))
}

/// The plan that corrects what `request` was charged a moment ago, with no ticket to say when.
/// With a `true_cost`, the rules that take one get that. With none, all rules give the cost back.
pub fn correction_plan<'p>(
    policy: &'p Policy,
    request: &Request<'_>,
    true_cost: Option<u64>,
    context: &DecisionContext<'_>,
) -> Result<Plan<'p>, RequestError> {
    let mut charges = Plan::regardless_of_bans(policy, request, context)?.charges;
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
    Ok(Plan::of(charges))
}

/// `receipts` is `None` if the reservations were never made.
fn reservations_plan<'p>(
    policy: &'p Policy,
    reservations: &Reservations,
    receipts: Option<&[Receipt]>,
    ending: Ending<'_>,
) -> Plan<'p> {
    let mut plan = Plan::default();
    plan.origin = Some(reservations.origin.clone());
    for (index, reservation) in reservations.items.iter().enumerate() {
        let Some(rule) = policy.rule_by_id(reservation.rule) else { continue };
        let receipt = receipts.map(|receipts| receipts[index]);
        let steps = match (reservation.awaited, &rule.failures) {
            (Awaited::Failure { .. }, _) if ending.may_have_been_read => continue,
            (Awaited::Failure { reserved }, Some(failures)) => {
                let outcome = attempt_outcome(rule, failures, reservations, index, ending);
                failure_steps(rule, failures, reservation, receipt.filter(|_| reserved), outcome)
            }
            (Awaited::Slot, _) => [cost_step(rule, reservation, receipt, 0), None, None],
            (Awaited::Cost, None) => {
                let cost = true_cost(rule, ending, reservation.spelling, reservations.is_head);
                [cost.and_then(|cost| cost_step(rule, reservation, receipt, cost)), None, None]
            }
            // The rule has changed its kind since.
            _ => continue,
        };
        for (kind, op, cost) in steps.into_iter().flatten() {
            let key = reservation.key.clone();
            let charge = Charge::new(rule, kind, key, op, cost.min(MAX_COUNT), reservation.count);
            let in_memory = receipt.is_some_and(|receipt| receipt.in_memory);
            plan.charges.push(Charge { in_memory, ..charge });
        }
    }
    plan
}

/// How the attempt ended for the reservation at `index`, which is under a failure rule.
fn attempt_outcome(
    rule: &Rule,
    failures: &FailurePolicy,
    reservations: &Reservations,
    index: usize,
    ending: Ending<'_>,
) -> AttemptOutcome {
    let reservation = &reservations.items[index];
    let tries_no_password =
        reservations.tries_no_password && rule.counts_challenges() && !reservation.sends_a_form;
    let outcome = failures.judge(
        ending.report,
        rule.matcher.as_ref(),
        reservation.spelling,
        tries_no_password,
    );
    // Of a key that was given twice, the site may have accepted either value.
    let is_one_of_several = [index.wrapping_sub(1), index + 1].into_iter().any(|other| {
        reservations.items.get(other).is_some_and(|other| other.rule == reservation.rule)
    });
    if outcome == AttemptOutcome::Success && is_one_of_several {
        AttemptOutcome::Neither
    } else {
        outcome
    }
}
