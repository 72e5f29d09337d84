//! From a report to the charges that settle it.

use crate::charge::{Cell, Charge, Op};
use crate::failure::{Judgement, Report};
use crate::moment::Moment;
use crate::plan::{MAX_CHARGES, Plan, hold};
use crate::policy::Policy;
use crate::request::facts::Facts;
use crate::request::{Listing, Request, RequestError};
use crate::ticket::{Claims, Receipt, Ticket};
use crate::units::MAX_COUNT;

impl Policy {
    /// The charges that settle `ticket`. If they do not fit, it was settled already.
    pub fn settlement(&self, ticket: &Ticket, report: Report<'_>) -> Plan<'_> {
        let mut plan = Plan::default();
        // The claim is the same under any rule, and the ticket's own may be gone.
        if let Some(rule) = self.rules.first().filter(|_| !ticket.unheld) {
            let Receipt { at, in_memory, .. } = ticket.receipts[0];
            plan.charges
                .push(Charge { in_memory, ..hold(rule, &ticket.claims, Op::Claim(at), MAX_COUNT) });
        }
        self.settle(ticket.claims.clone(), Some(ticket), report, plan)
    }

    /// The charges that record the outcome of a request for which nothing was reserved; `None` if
    /// no failure rule counts that request.
    pub fn unreserved_settlement(
        &self,
        request: &Request<'_>,
        report: Report<'_>,
        moment: &Moment<'_>,
    ) -> Result<Option<Plan<'_>>, RequestError> {
        let (mut facts, mut asked) = (Facts::new(request, &self.clients), Plan::default());
        moment.live.map_or(Ok(()), |live| live.attrs().attach(&mut facts))?;
        if self.clients.listing(facts.client) == Listing::Neither {
            self.add_charges(&facts, None, moment, &mut asked)?;
        }
        let claims = asked.claims.filter(|claims| !claims.attempts.is_empty());
        Ok(claims.map(|claims| self.settle(*claims, None, report, Plan::default())))
    }

    fn settle<'p>(
        &'p self,
        claims: Claims,
        ticket: Option<&Ticket>,
        report: Report<'_>,
        mut plan: Plan<'p>,
    ) -> Plan<'p> {
        // The cut only stops an invented ticket from making a call too large.
        for (index, attempt) in claims.attempts.iter().enumerate().take(MAX_CHARGES / 2) {
            let Some(rule) = self.rules.iter().find(|rule| rule.id.0 == attempt.rule) else {
                continue;
            };
            let Some(failures) = &rule.failures else { continue };
            let receipt = ticket.map(|ticket| ticket.receipts[index]);
            let (reservation, in_memory) = (
                receipt.filter(|_| attempt.reserved),
                receipt.is_some_and(|receipt| receipt.in_memory),
            );
            let recorded = reservation.filter(|receipt| !receipt.over);
            let take_back = |receipt: Receipt| Op::TakeBack(receipt.at);
            let keeps_times = rule.sentence.is_some();
            let (usage, times) = match failures.judge(report, claims.bare) {
                Judgement::Failure => (
                    Some(if recorded.is_some() { Op::Read } else { Op::Try }),
                    keeps_times.then_some(Op::Try),
                ),
                Judgement::Success if failures.reset_on_success => {
                    (Some(Op::Clear), keeps_times.then_some(Op::Clear))
                }
                Judgement::Success | Judgement::Neither => (recorded.map(take_back), None),
            };
            let pending = reservation
                .map(take_back)
                .or((failures.reserve && usage == Some(Op::Try)).then_some(Op::Read));
            for (cell, op) in
                [(Cell::Usage, usage), (Cell::Pending, pending), (Cell::Failures, times)]
            {
                let cost = if cell == Cell::Failures { 1 } else { attempt.cost.min(MAX_COUNT) };
                plan.charges.extend(op.map(|op| Charge {
                    in_memory,
                    ..rule.charge(cell, attempt.key.clone(), op, cost, attempt.count)
                }));
            }
        }
        plan.claims = Some(Box::new(claims));
        plan
    }
}
