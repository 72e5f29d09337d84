//! Tickets that never leave the process.

use super::decision::Decision;
use super::ticket::{Awaited, Reservations, Ticket};
use crate::policy::RuleId;
use crate::policy::failure::Spelling;

/// What a request has reserved, for the code that asked for its decision to settle.
///
/// The store does not know this ticket, which makes it cheaper than a [`Ticket`]. It cannot be
/// copied or written as text, so it is settled once.
#[derive(Debug)]
pub struct LocalTicket(pub(crate) Box<Ticket>);

impl LocalTicket {
    /// The ticket of a `decision` that allows its request, if there is anything to settle.
    #[inline]
    pub fn of(decision: Decision<'_, '_>) -> Option<Self> {
        if !decision.plan.awaits_outcome() || !decision.verdict.is_allowed() {
            return None;
        }
        decision.plan.ticket(decision.reply).map(|ticket| Self(Box::new(ticket)))
    }

    /// Adds the reservations of a `later` ticket for the same request.
    pub fn join(&mut self, later: Self) {
        let Ticket { reservations, receipts } = &mut *self.0;
        let later = *later.0;
        let own = reservations.items.drain(..).zip(receipts.drain(..));
        let mut all: Vec<_> =
            own.chain(later.reservations.items.into_iter().zip(later.receipts)).collect();
        // Settling expects the reservations under one rule side by side.
        all.sort_by_key(|(reservation, _)| reservation.rule);
        (reservations.items, *receipts) = all.into_iter().unzip();
        // The later ticket was planned with all that is known of the request.
        reservations.tries_no_password = later.reservations.tries_no_password;
        reservations.origin = later.reservations.origin;
    }

    /// Takes away the reset or the refund that the request could earn under these `rules`.
    pub fn loosen(&mut self, rules: &[RuleId]) {
        for reservation in &mut self.0.reservations.items {
            if reservation.spelling == Spelling::Strict && rules.contains(&RuleId(reservation.rule))
            {
                reservation.spelling = Spelling::Loose;
            }
        }
    }

    /// Returns a ticket for the slots and one for the rest, which are settled at different times.
    pub fn split_slots(self) -> (Option<Self>, Option<Self>) {
        let Ticket { mut reservations, receipts } = *self.0;
        let (slots, rest): (Vec<_>, Vec<_>) = std::mem::take(&mut reservations.items)
            .into_iter()
            .zip(receipts)
            .partition(|(reservation, _)| reservation.awaited == Awaited::Slot);
        let ticket_for = |part: Vec<_>| {
            let (items, receipts): (Vec<_>, Vec<_>) = part.into_iter().unzip();
            let reservations = Reservations { items, ..reservations.clone() };
            (!receipts.is_empty()).then(|| Self(Box::new(Ticket { reservations, receipts })))
        };
        (ticket_for(slots), ticket_for(rest))
    }
}
