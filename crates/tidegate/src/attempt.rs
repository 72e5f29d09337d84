//! Requests that are under way, and the slots that they hold.

use std::fmt;
use std::sync::Arc;

use tidegate_core::decide::{Ticket, Verdict};
use tidegate_core::policy::Report;
use tokio::task::JoinHandle;

use crate::engine::Engine;

/// A decision whose outcome is reported by the code that asked for it, once. It costs the store
/// less than a ticket that can travel. If it is dropped, its slots are freed, and all else that it
/// reserved stays counted.
#[derive(Debug)]
#[must_use]
pub struct Attempt {
    pub(crate) verdict: Verdict,
    pub(crate) slots: Option<Slots>,
    /// It has no hold in the store, so nobody else may get it and settle it again.
    pub(crate) ticket: Option<Box<Ticket>>,
}

/// A request's places under `concurrency` rules. Dropping it frees them.
#[must_use]
pub struct Slots {
    engine: Arc<Engine>,
    ticket: Option<Box<Ticket>>,
}

impl Attempt {
    #[inline]
    pub(crate) fn new(engine: &Arc<Engine>, mut verdict: Verdict) -> Self {
        let slots = verdict
            .take_slots()
            .map(|ticket| Slots { engine: engine.clone(), ticket: Some(Box::new(ticket)) });
        Self { ticket: verdict.take_ticket().map(Box::new), verdict, slots }
    }

    /// The decision.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Whether there is anything to settle.
    pub fn awaits_outcome(&self) -> bool {
        self.ticket.is_some() || self.slots.is_some()
    }

    /// Takes its slots, to hold them past settling: until a response's body has been sent, say.
    pub fn take_slots(&mut self) -> Option<Slots> {
        self.slots.take()
    }

    /// Takes on what a `later` decision on the same request has reserved.
    #[cfg(feature = "tower")]
    pub(crate) fn join(&mut self, later: Self) {
        fn join_tickets(own: &mut Option<Box<Ticket>>, later: Option<Box<Ticket>>) {
            match (own.as_mut(), later) {
                (Some(own), Some(later)) => own.join(*later),
                (None, later) => *own = later,
                (Some(_), None) => {}
            }
        }
        join_tickets(&mut self.ticket, later.ticket);
        match (&mut self.slots, later.slots) {
            (Some(own), Some(mut later)) => join_tickets(&mut own.ticket, later.ticket.take()),
            (own @ None, later) => *own = later,
            (Some(_), None) => {}
        }
    }
}

impl Slots {
    /// Frees them, and returns once the store has.
    pub async fn free(mut self) {
        if let Some(freeing) = self.start_freeing() {
            // It fails only as the runtime stops.
            let _ = freeing.await;
        }
    }

    /// With Redis, a task does it. If that fails, their lease frees them.
    pub(crate) fn start_freeing(&mut self) -> Option<JoinHandle<()>> {
        let (ticket, engine) = (self.ticket.take()?, self.engine.clone());
        let Some(runtime) = self.engine.store.runtime() else {
            engine
                .store
                .memory
                .apply(&engine.policy.load().settlement(&ticket, Report::Untold.into()).charges);
            return None;
        };
        Some(runtime.spawn(async move {
            let policy = engine.policy.load_full();
            let _ = engine
                .store
                .apply(&mut policy.settlement(&ticket, Report::Untold.into()).charges)
                .await;
        }))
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
