//! The part of a plan that awaits the request's outcome: its reservations, and their ticket.

use super::plan::Plan;
use super::ticket::{Awaited, Receipt, Reservation, Reservations, Ticket};
use crate::charge::{Charge, CounterKind, Op, StoreReply};
use crate::policy::Rule;
use crate::policy::failure::Spelling;
use crate::request::facts::Facts;
use crate::units::MINUTE;

/// How long a ticket can be settled, beyond the time for which its reservations count.
const TICKET_GRACE: u64 = 10 * MINUTE;
/// How long a request may take and still have its cost settled, under a rule with a longer period.
const LONGEST_REQUEST: u64 = 60 * MINUTE;

impl<'p> Plan<'p> {
    /// Whether the request, if it is allowed, has anything to settle.
    #[inline]
    pub fn awaits_outcome(&self) -> bool {
        self.reservations.as_ref().is_some_and(|reservations| !reservations.items.is_empty())
    }

    /// Adds a charge that makes the store remember the ticket, so that any node can settle it
    /// once. The verdict then has the ticket. `nonce` must be random.
    pub fn store_ticket(&mut self, nonce: [u8; 16]) {
        let reserved = self
            .charges
            .iter()
            .filter(|charge| charge.kind == CounterKind::Pending || charge.rule.is_provisional());
        // Callers often report only the costs that were wrong, and the other tickets stay until they expire.
        let life_of = |charge: &Charge<'_>| match awaited_by(charge.rule) {
            Some(Awaited::Cost) => charge.terms.life().min(LONGEST_REQUEST),
            _ => charge.terms.period,
        };
        let life = reserved.map(life_of).max().unwrap_or(0) + TICKET_GRACE;
        let first = self.charges.iter().find(|charge| awaited_by(charge.rule).is_some());
        if let Some((reservations, first)) = self.reservations.as_mut().zip(first) {
            reservations.nonce = nonce;
            reservations.origin = self.origin.clone().unwrap_or_default();
            self.charges.push(reservations.ticket_charge(first.rule, Op::Try, life));
        }
    }

    /// Makes it a plan that gives the same verdict, but changes nothing.
    pub fn only_look(&mut self) {
        for charge in &mut self.charges {
            charge.op = charge.op.unrecorded();
        }
        self.reservations = None;
    }

    /// Makes it a plan for a front end that will never learn the outcome. What would have to be
    /// given back is only looked at, and there is no ticket.
    pub fn reserve_nothing(&mut self) {
        if self.reservations.take().is_none() {
            return;
        }
        for charge in &mut self.charges {
            if charge.rule.failures.is_some() || charge.rule.counts_slots() {
                charge.op = charge.op.unrecorded();
            }
        }
    }

    /// Makes it a plan for a request that will not reach the site. That counts as a request, but
    /// not as a failure, a slot, or a cost that the site's response would have settled.
    pub(super) fn charge_as_rejected(&mut self) {
        self.reserve_nothing();
        for charge in self.charges.iter_mut().filter(|charge| charge.rule.true_cost.is_some()) {
            charge.op = charge.op.unrecorded();
        }
    }

    /// Adds a reservation for the last charge, which is the usage under a rule that awaits the outcome.
    pub(super) fn reserve_last(&mut self, awaited: Awaited, facts: &Facts<'_>) {
        let Some(usage) = self.charges.last_mut() else { return };
        let rule = usage.rule;
        let reservations = self.reservations.get_or_insert_default();
        reservations.is_head = facts.is_method("HEAD");
        reservations.tries_no_password |=
            rule.counts_challenges() && facts.has_no_credentials() && !facts.may_send_a_password();
        reservations.items.push(Reservation {
            rule: rule.id.0,
            key: usage.key.clone(),
            cost: usage.cost,
            count: usage.terms.count,
            awaited,
            spelling: spelling(rule, facts),
            sends_a_form: reservations.tries_no_password
                && rule.counts_challenges()
                && rule.is_for_a_form()
                && facts.may_send_a_login_form()
                && facts.has_body(),
        });

        let pending = (awaited == Awaited::Failure { reserved: true })
            .then(|| usage.sibling(CounterKind::Pending, Op::Try, usage.cost));
        if awaited == (Awaited::Failure { reserved: false }) {
            usage.op = usage.op.unrecorded();
        }

        self.charges.extend(pending);
    }

    /// The ticket of an allowed request whose charges got `reply`, if it has anything to settle.
    pub(super) fn ticket(&self, reply: &StoreReply) -> Option<Ticket> {
        let reservations = self.reservations.as_deref().filter(|_| self.awaits_outcome())?;
        let reserved = self.charges.iter().zip(&reply.readings).filter(|(charge, _)| {
            charge.kind == CounterKind::Usage && awaited_by(charge.rule).is_some()
        });
        let receipts = reserved.map(|(charge, reading)| Receipt {
            at: reply.now.saturating_add_signed(reading.skew),
            used: reading.used,
            in_memory: reading.in_memory,
            over: charge.is_over(reading),
        });
        let origin = self.origin.clone().unwrap_or_default();
        Some(Ticket {
            reservations: Reservations { origin, ..reservations.clone() },
            receipts: receipts.collect(),
        })
    }

    /// Whether [`store_ticket`](Self::store_ticket) has added its charge.
    #[inline]
    pub(super) fn stores_ticket(&self) -> bool {
        self.charges.last().is_some_and(|charge| matches!(charge.kind, CounterKind::Ticket(_)))
    }
}

/// What `rule` waits to learn of a request that it has admitted, if anything.
#[inline]
pub(super) fn awaited_by(rule: &Rule) -> Option<Awaited> {
    rule.awaits_outcome().then(|| match &rule.failures {
        Some(failures) => Awaited::Failure { reserved: failures.reserve },
        None if rule.counts_slots() => Awaited::Slot,
        None => Awaited::Cost,
    })
}

/// How closely a request that `rule` matches is spelt as the rule is written.
fn spelling(rule: &Rule, facts: &Facts<'_>) -> Spelling {
    // A caller that names the rule has spelt no route.
    let matcher = rule.matcher.as_ref().filter(|_| facts.named.is_none());
    if rule.failures.is_some()
        && matcher.is_some_and(|matcher| matcher.is_met_in_another_format(facts))
    {
        return Spelling::OtherFormat;
    }
    let is_loose = (rule.can_reset_or_refund()
        && matcher.is_some_and(|matcher| !matcher.is_met_strictly(facts)))
        || (rule.resets_on_success() && !rule.key.is_sent_in_normal_form(facts));
    if is_loose { Spelling::Loose } else { Spelling::Strict }
}
