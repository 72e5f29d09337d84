//! Requests that are under way, and the slots that they occupy.

use std::fmt;
use std::sync::Arc;

use tidegate_core::decide::{LocalTicket, Verdict};
#[cfg(feature = "tower")]
use tidegate_core::policy::RuleId;
use tidegate_core::policy::{Ending, Report};
use tidegate_core::request::{Request, RequestError};
use tidegate_core::settle;

use super::caller::Caller;
use super::state::Engine;
use crate::store::Settlement;

/// A decision whose outcome is reported by the code that asked for it, once. It costs the store
/// less than a ticket that can travel. If it is dropped, its slots are freed, and all else that it
/// reserved stays counted.
#[derive(Debug)]
#[must_use]
pub struct Attempt {
    pub(crate) verdict: Verdict,
    slots: Option<Slots>,
    /// All that is reserved apart from the slots.
    ticket: Option<LocalTicket>,
}

/// A request's places under `concurrency` rules. Dropping it frees them.
#[must_use]
pub struct Slots {
    engine: Arc<Engine>,
    ticket: Option<LocalTicket>,
}

impl Attempt {
    /// The attempt of a request that got `verdict`, and has reserved what `ticket` says.
    #[inline]
    pub(crate) fn new(engine: &Arc<Engine>, verdict: Verdict, ticket: Option<LocalTicket>) -> Self {
        let (slots, ticket) = ticket.map_or((None, None), LocalTicket::split_slots);
        let slots = slots.map(|ticket| Slots { engine: engine.clone(), ticket: Some(ticket) });
        Self { verdict, slots, ticket }
    }

    /// Decides `request` for code that will settle its outcome.
    pub(crate) async fn start(
        engine: &Arc<Engine>,
        request: &Request<'_>,
    ) -> Result<Self, RequestError> {
        let mut ticket = None;
        let verdict = engine
            .decide(request, Caller::Settles, |decision| ticket = LocalTicket::of(decision))
            .await?;
        Ok(Self::new(engine, verdict, ticket))
    }

    /// Charges an admitted `request` for the fields that have arrived in its body since it was `charged`.
    /// Also returns the rules under which it can no longer earn a reset or a refund.
    #[cfg(feature = "tower")]
    pub(crate) async fn for_late_fields(
        engine: &Arc<Engine>,
        charged: &Request<'_>,
        request: &Request<'_>,
    ) -> Result<(Self, Vec<RuleId>), RequestError> {
        let mut loosened = Vec::new();
        let mut ticket = None;
        let verdict = engine
            .decide_planned_by(
                |plan, policy, context| {
                    loosened = plan.fill_for_late_fields(policy, charged, request, context)
                },
                engine.policy.load(),
                Caller::ChargesLateFields,
                |decision| ticket = LocalTicket::of(decision),
            )
            .await?;
        Ok((Self::new(engine, verdict, ticket), loosened))
    }

    /// The decision.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Whether there is anything to settle.
    #[inline]
    pub fn awaits_outcome(&self) -> bool {
        self.ticket.is_some() || self.slots.is_some()
    }

    /// Takes the attempt's slots, to keep them past settling: until a response's body has been sent, say.
    pub fn take_slots(&mut self) -> Option<Slots> {
        self.slots.take()
    }

    /// Settles the attempt. Returns its own verdict, or a refusal if it was a last chance that failed.
    pub(crate) async fn settle(self, engine: &Engine, ending: Ending<'_>) -> Verdict {
        if let Some(slots) = self.slots {
            slots.free().await;
        }
        let Some(ticket) = self.ticket else { return self.verdict };
        engine.settle(ticket, ending).await.unwrap_or(self.verdict)
    }

    /// Takes on what a `later` decision on the same request has reserved. Under the `loosened`
    /// rules, the request can then earn no reset or refund.
    #[cfg(feature = "tower")]
    pub(crate) fn join(&mut self, later: Self, loosened: &[RuleId]) {
        fn join_tickets(own: &mut Option<LocalTicket>, later: Option<LocalTicket>) {
            match (own.as_mut(), later) {
                (Some(own), Some(later)) => own.join(later),
                (None, later) => *own = later,
                (Some(_), None) => {}
            }
        }
        join_tickets(&mut self.ticket, later.ticket);
        if let Some(ticket) = &mut self.ticket {
            ticket.loosen(loosened);
        }
        match (&mut self.slots, later.slots) {
            (Some(own), Some(mut later)) => join_tickets(&mut own.ticket, later.ticket.take()),
            (own @ None, later) => *own = later,
            (Some(_), None) => {}
        }
    }
}

impl Slots {
    /// Frees the slots, and returns once the store has. If Redis does not answer, they are freed when it does.
    pub async fn free(mut self) {
        if let Some(freeing) = self.start_freeing() {
            freeing.await;
        }
    }

    /// Frees the slots in memory at once. For a shared store it returns the settlement that does so.
    pub(crate) fn start_freeing(&mut self) -> Option<Settlement> {
        let ticket = self.ticket.take()?;
        let policy = self.engine.policy.load();
        let plan = settle::local_ticket_plan(&policy, ticket, Report::Untold.into());
        self.engine.store.start_settling(&policy, &plan.charges)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.start_freeing();
    }
}

impl fmt::Debug for Slots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slots").finish_non_exhaustive()
    }
}
