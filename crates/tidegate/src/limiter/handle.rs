//! The limiter: deciding requests, and settling their outcomes.

use std::fmt;
use std::sync::Arc;

use tidegate_core::decide::{BodyNeed, Ticket, Verdict};
use tidegate_core::policy::{Ending, Policy};
use tidegate_core::request::{Request, RequestError};

use crate::background::Background;
use crate::engine::{Attempt, Caller, Engine};
use crate::error::Error;

/// Decides requests by a policy. Clones share their counts, so make one and hand it round.
#[derive(Clone)]
pub struct Limiter {
    pub(crate) engine: Arc<Engine>,
    pub(super) _background: Arc<Background>,
}

impl Limiter {
    /// Decides `request`. If it passes it is charged to every rule that it matches; if it is
    /// refused, to none. If a rule awaits the outcome, the verdict has a ticket to
    /// [`report`](Self::report).
    #[inline]
    pub fn check(
        &self,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Verdict, RequestError>> + Send {
        self.engine.decide(request, Caller::ReportsByTicket, |_| {})
    }

    /// Like [`check`](Self::check), for code that will never learn the outcome. There is no ticket:
    /// failure and `concurrency` rules refuse but count nothing, and estimates stand.
    pub async fn check_unreserved(&self, request: &Request<'_>) -> Result<Verdict, RequestError> {
        self.engine.decide(request, Caller::NeverReports, |_| {}).await
    }

    /// Like [`check_unreserved`](Self::check_unreserved), for code that cannot wait: a request that
    /// `max_delay` would delay is refused.
    pub async fn check_unreserved_at_once(
        &self,
        request: &Request<'_>,
    ) -> Result<Verdict, RequestError> {
        self.engine.decide(request, Caller::NeverReportsOrWaits, |_| {}).await
    }

    /// Gives back what `request` costs, from the newest hits of the rules that it matches.
    pub async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.engine.correct(request, None).await
    }

    /// Puts `true_cost` in place of the estimate that `request` was charged a moment ago, under the
    /// rules with `true_cost`. It is for code that has no ticket.
    pub async fn correct_cost(&self, request: &Request<'_>, true_cost: u64) -> Result<(), Error> {
        self.engine.correct(request, Some(true_cost)).await
    }

    /// Settles a ticket, from any node of the fleet. Returns the refusal to answer with in place
    /// of the failure, if that was a `last_chance`.
    ///
    /// ```
    /// # use tidegate::{Limiter, Reason, Report, Request};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let rule = "rule = [{ name = 'login', failure = true, limit = '5/10m', ban = '30m' }]";
    /// let limiter = Limiter::from_toml(rule).await?;
    /// let login = Request::new().ip([203, 0, 113, 7]);
    ///
    /// for _ in 0..5 {
    ///     let verdict = limiter.check(&login).await?;
    ///     // Try the password here.
    ///     if let Some(ticket) = verdict.ticket() {
    ///         limiter.report(ticket, Report::Failure).await?;
    ///     }
    /// }
    /// assert_eq!(limiter.check(&login).await?.reason(), Reason::Banned);
    /// # Ok(()) }
    /// ```
    pub async fn report<'r>(
        &self,
        ticket: &Ticket,
        report: impl Into<Ending<'r>>,
    ) -> Result<Option<Verdict>, Error> {
        self.engine.report(ticket, report.into()).await
    }

    /// Records the failure or the cost of a request for which nothing was reserved. If no rule
    /// awaits either of that request, that is [`Error::NotFound`].
    pub async fn report_unreserved<'r>(
        &self,
        request: &Request<'_>,
        report: impl Into<Ending<'r>>,
    ) -> Result<Option<Verdict>, Error> {
        self.engine.report_unreserved(request, report.into()).await
    }

    /// Like [`check`](Self::check), for code that will [`settle`](Self::settle) the outcome itself.
    pub async fn attempt(&self, request: &Request<'_>) -> Result<Attempt, RequestError> {
        Attempt::start(&self.engine, request).await
    }

    /// Settles an attempt, and returns the verdict to answer with: the attempt's own, or a refusal
    /// if it was a `last_chance` that failed.
    pub async fn settle<'r>(&self, attempt: Attempt, report: impl Into<Ending<'r>>) -> Verdict {
        attempt.settle(&self.engine, report.into()).await
    }

    /// Whether the body of `request` must be read and passed with it.
    pub fn needs_body(&self, request: &Request<'_>) -> BodyNeed {
        self.engine.body_plan(request).need
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.engine.policy.load_full()
    }

    /// Puts another policy in force. Usage is kept, and so is the store, whatever its `[store]`.
    pub fn set_policy(&self, policy: Policy) {
        self.engine.set_policy(policy);
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("store", &self.policy().store.url).finish_non_exhaustive()
    }
}
