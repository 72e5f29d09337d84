//! What settling does to the counters of one reservation.

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, StatusCode};

use crate::charge::{CounterKind, Op};
use crate::decide::ticket::{Receipt, Reservation};
use crate::policy::failure::{AttemptOutcome, FailurePolicy, Spelling};
use crate::policy::{Ending, Report, Rule};

/// An operation on one of a reservation's counters, and its cost.
pub(super) type Step = (CounterKind, Op, u64);

/// What the request cost in the end, unless the estimate stands.
pub(super) fn true_cost(
    rule: &Rule,
    Ending { report, cost, .. }: Ending<'_>,
    spelling: Spelling,
    is_head: bool,
) -> Option<u64> {
    // Another spelling can make a site do its work and then answer with an error.
    let refunds = |status, headers| {
        spelling == Spelling::Strict
            && rule.refunds.iter().any(|matcher| matcher.matches(status, headers))
    };
    let in_header = match report {
        Report::Response(status, headers) if refunds(status, headers) => return Some(0),
        // The gate answers for a site that does not.
        Report::Unanswered
            if [StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT].into_iter().any(
                |status| {
                    rule.refunds.iter().any(|matcher| matcher.matches(status, &HeaderMap::new()))
                },
            ) =>
        {
            return Some(0);
        }
        // It has the length of a body that is not sent.
        Report::Response(status, _)
            if rule.true_cost == Some(CONTENT_LENGTH)
                && (is_head || status == StatusCode::NOT_MODIFIED) =>
        {
            return cost.or(Some(0));
        }
        Report::Response(_, headers) => headers.get(rule.true_cost.as_ref()?),
        _ => None,
    };
    rule.true_cost.as_ref()?;
    cost.or_else(|| in_header?.to_str().ok()?.trim().parse().ok())
}

/// Brings what was recorded for a reservation to `cost`.
pub(super) fn cost_step(
    rule: &Rule,
    reservation: &Reservation,
    receipt: Option<Receipt>,
    cost: u64,
) -> Option<Step> {
    match receipt.filter(|receipt| !receipt.over) {
        Some(Receipt { at, used, .. }) if cost < reservation.cost => {
            // A bucket's refill goes first to the usage that stays.
            let at = at.saturating_add(
                rule.terms_for(reservation.count).refill_time(used.saturating_add(cost)),
            );
            Some((CounterKind::Usage, Op::TakeBack(at), reservation.cost - cost))
        }
        recorded => {
            let more = cost - recorded.map_or(0, |_| reservation.cost);
            (more > 0).then_some((CounterKind::Usage, Op::Force, more))
        }
    }
}

/// The steps that settle a reservation under a failure rule. `receipt` is set if the attempt was counted beforehand.
pub(super) fn failure_steps(
    rule: &Rule,
    failures: &FailurePolicy,
    reservation: &Reservation,
    receipt: Option<Receipt>,
    attempt_outcome: AttemptOutcome,
) -> [Option<Step>; 3] {
    let recorded = receipt.filter(|receipt| !receipt.over);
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
    let pending =
        receipt.map(take_back).or((failures.reserve && usage == Some(Op::Try)).then_some(Op::Read));
    [
        (CounterKind::Usage, usage, reservation.cost),
        (CounterKind::Pending, pending, reservation.cost),
        (CounterKind::Failures, times, 1),
    ]
    .map(|(kind, op, cost)| op.map(|op| (kind, op, cost)))
}
