//! What the code that asks for a decision can do with it.

use tidegate_core::decide::Plan;

/// What the code that asks for a decision can do with it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    /// It may report the outcome to any node, so it gets a ticket that the store knows.
    ReportsByTicket,
    /// It settles the outcome itself.
    Settles,
    /// It will never learn the outcome, so nothing is reserved.
    NeverReports,
    /// It will never learn the outcome, and cannot wait for `max_delay` either.
    NeverReportsOrWaits,
    /// It asks for fields that came late in the body of a request that is already admitted.
    #[cfg(feature = "tower")]
    ChargesLateFields,
    /// It replays a log, so the clock jumps in place of a wait.
    Replays,
    /// It replays a request whose log has it at the end of its delay.
    ReplaysAfterDelay,
}

impl Caller {
    /// Makes `plan` reserve only what this caller can settle.
    #[inline(always)]
    pub(super) fn adapt(self, plan: &mut Plan<'_>) {
        if plan.awaits_outcome() {
            self.adapt_reservations(plan);
        }
    }

    fn adapt_reservations(self, plan: &mut Plan<'_>) {
        match self {
            Self::ReportsByTicket => {
                let mut nonce = [0; 16];
                getrandom::fill(&mut nonce)
                    .expect("the system gave random bytes when the store opened");
                plan.store_ticket(nonce);
            }
            Self::NeverReports | Self::NeverReportsOrWaits => plan.reserve_nothing(),
            _ => {}
        }
    }

    /// Whether `max_delay` may make this caller wait.
    #[inline]
    pub(super) fn can_wait(self) -> bool {
        !matches!(self, Self::NeverReportsOrWaits | Self::ReplaysAfterDelay)
            && self.brings_new_request()
    }

    /// Whether the request has not been counted in the statistics yet.
    #[inline]
    pub(super) fn brings_new_request(self) -> bool {
        match self {
            #[cfg(feature = "tower")]
            Self::ChargesLateFields => false,
            _ => true,
        }
    }
}
