//! The limiter, as programs use it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tidegate_core::config::PolicyDraft;
use tidegate_core::decide::{BodyNeed, Ticket, Verdict};
use tidegate_core::policy::{Ending, Policy};
use tidegate_core::request::{ParsedBody, Request, RequestError};

use crate::engine::{Engine, Settling};
use crate::heartbeat::{Node, UpstreamCall};
use crate::upkeep::Background;
use crate::{Attempt, Builder, Error, OpenError, load_policy, parse_policy};

/// Decides requests by a policy. Clones share their counts, so make one and hand it round.
#[derive(Clone)]
pub struct Limiter {
    pub(crate) engine: Arc<Engine>,
    pub(crate) _upkeep: Arc<Background>,
}

/// How the store is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Why Redis is not being used, if it should be. `on_outage` then decides.
    pub outage: Option<String>,
    /// How many nodes the fleet was last known to have.
    pub fleet_size: u64,
    /// How many calls have carried decisions to Redis.
    pub store_calls: u64,
    /// How many of them failed.
    pub store_errors: u64,
    /// The bytes that the memory store holds.
    pub memory_bytes: usize,
    /// The counters that it holds.
    pub memory_keys: usize,
    /// How many counters it has dropped early to stay under its cap.
    pub evicted: u64,
    /// How many charges have gone to shared counters because none could be dropped.
    pub overflowed: u64,
    /// How many requests `max_delay` is holding.
    pub held: usize,
    /// Whether a rule has started as many bans as it may.
    pub too_many_bans: bool,
    /// What a trusted proxy has written in place of a client's address, under the policy in force.
    /// Such clients count as that proxy.
    pub unreadable_address: Option<String>,
    /// How often each background task in this process has panicked and been started again.
    pub task_restarts: BTreeMap<&'static str, u64>,
}

impl Limiter {
    /// Opens a limiter with the policy in `text`.
    pub async fn from_toml(text: &str) -> Result<Self, OpenError> {
        Self::builder(parse_policy(text)?).open().await
    }

    /// Opens a limiter with the policy in `file`.
    pub async fn from_file(file: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::builder(load_policy(file)?).open().await
    }

    /// Opens a limiter with a policy that is written in code.
    ///
    /// ```
    /// # use tidegate::{Limiter, PolicyDraft, Request, RuleDraft};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let policy = PolicyDraft::new()
    ///     .rule(RuleDraft::new("api", "100/1m").key("attr.user").path("/api/**"))
    ///     .rule(RuleDraft::new("login", "5/10m").path("/login").set("failure.status", [401, 403]));
    /// let limiter = Limiter::from_draft(&policy).await?;
    ///
    /// let verdict = limiter.check(&Request::new().path("/api/items").attr("user", "alice")).await?;
    /// assert_eq!(verdict.remaining(), Some(99));
    /// # Ok(()) }
    /// ```
    pub async fn from_draft(draft: &PolicyDraft) -> Result<Self, OpenError> {
        Self::from_toml(&draft.to_string()).await
    }

    /// Prepares a limiter with `policy`.
    pub fn builder(policy: Policy) -> Builder {
        Builder::new(policy)
    }

    /// Decides `request`. If it passes it is charged to every rule that it matches; if it is
    /// refused, to none. If a rule awaits the outcome, the verdict has a ticket to
    /// [`report`](Self::report).
    #[inline]
    pub fn check(
        &self,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Verdict, RequestError>> + Send {
        self.engine.decide(request, Settling::ByTicket, |_| {})
    }

    /// Like [`check`](Self::check), for code that will never learn the outcome. There is no ticket:
    /// failure and `concurrency` rules refuse but count nothing, and estimates stand.
    pub async fn check_unreserved(&self, request: &Request<'_>) -> Result<Verdict, RequestError> {
        self.engine.decide(request, Settling::Never, |_| {}).await
    }

    /// The same, but `max_delay` holds nothing.
    #[doc(hidden)]
    pub async fn check_unreserved_at_once(
        &self,
        request: &Request<'_>,
    ) -> Result<Verdict, RequestError> {
        self.engine.decide(request, Settling::NeverAndAtOnce, |_| {}).await
    }

    /// Gives back what `request` costs, from the newest hits of the rules that it matches.
    pub async fn refund(&self, request: &Request<'_>) -> Result<(), Error> {
        self.correct(request, None).await
    }

    /// The same or, with a `true_cost`, puts that in place of the estimates that were charged.
    #[doc(hidden)]
    pub async fn correct(
        &self,
        request: &Request<'_>,
        true_cost: Option<u64>,
    ) -> Result<(), Error> {
        let policy = self.engine.policy.load();
        let parsed = self.engine.parse_body(request);
        let mut plan = self.engine.with_body(request, parsed.as_deref(), |request, context| {
            policy.correction(request, true_cost, context)
        })?;
        self.engine.store.apply_anywhere(&mut plan.charges).await;
        Ok(())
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
        let Self { engine, .. } = self;
        let policy = engine.policy.load();
        let parsed = engine.parse_body(request);
        let plan = engine.with_body(request, parsed.as_deref(), |request, context| {
            policy.unreserved_settlement(request, report.into(), context)
        })?;
        let mut plan = plan.ok_or_else(|| {
            Error::NotFound("no rule counts this request's failure or true cost".into())
        })?;
        let reply = engine.store.apply_anywhere(&mut plan.charges).await;
        engine.after_settlement(&policy, &plan, &reply).await
    }

    /// Like [`check`](Self::check), for code that will [`settle`](Self::settle) the outcome itself.
    pub async fn attempt(&self, request: &Request<'_>) -> Result<Attempt, RequestError> {
        let verdict = self.engine.decide(request, Settling::ByCaller, |_| {}).await?;
        Ok(Attempt::new(&self.engine, verdict))
    }

    /// Settles an attempt, and returns the verdict to answer with: the attempt's own, or a refusal
    /// if it was a `last_chance` that failed.
    pub async fn settle<'r>(&self, attempt: Attempt, report: impl Into<Ending<'r>>) -> Verdict {
        let Attempt { verdict, slots, ticket } = attempt;
        if let Some(slots) = slots {
            slots.free().await;
        }
        let Some(ticket) = &ticket else { return verdict };
        // Sent again, a give-back might count twice; lost, it errs on the strict side.
        self.report(ticket, report).await.ok().flatten().unwrap_or(verdict)
    }

    /// Whether the body of `request` must be read and passed with it.
    pub fn needs_body(&self, request: &Request<'_>) -> BodyNeed {
        self.engine.body_query(request).need
    }

    /// Counts a request whose body had to be read and was too large, slow or broken. Returns the
    /// refusal to answer with, if its client is over a limit.
    #[doc(hidden)]
    pub async fn count_unread(&self, request: &Request<'_>) -> Option<Verdict> {
        self.check_unreserved_at_once(&request.with_parsed_body(&ParsedBody::unread()))
            .await
            .ok()
            .filter(|verdict| !verdict.is_allowed())
    }

    /// Reports what a proxy in front wrote in place of a client's address.
    #[doc(hidden)]
    pub fn note_unreadable_address(&self, entry: &str) {
        self.engine.note_unreadable_address(entry);
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.engine.policy.load_full()
    }

    /// Puts another policy in force. Usage is kept, and so is the store, whatever its `[store]`.
    pub fn set_policy(&self, mut policy: Policy) {
        policy.store = self.policy().store.clone();
        self.engine.heartbeat.follow(&policy);
        self.engine.policy.store(Arc::new(policy));
        *self.engine.unreadable_address.lock() = None;
    }

    /// Tells the fleet what is wrong with this node, or that nothing is.
    #[doc(hidden)]
    pub fn set_trouble(&self, trouble: Option<String>) {
        self.engine.heartbeat.set_trouble(trouble);
    }

    /// Starts to time a request to the site, if the policy tests a measured signal.
    pub fn upstream_call(&self) -> Option<UpstreamCall<'_>> {
        self.engine.heartbeat.upstream_call()
    }

    /// How the store is doing.
    pub fn health(&self) -> Health {
        Health {
            held: self.engine.queues.held(),
            unreadable_address: self.engine.unreadable_address.lock().clone(),
            task_restarts: crate::supervise::restarts(),
            ..self.engine.store.health()
        }
    }

    /// Settings of Redis that put limits or latency at risk.
    pub async fn store_warnings(&self) -> Vec<String> {
        self.engine.store.warnings().await
    }

    /// The nodes of the fleet, this one first; only this one if Redis cannot be reached.
    pub async fn nodes(&self) -> Vec<Node> {
        let own = self.engine.heartbeat.node();
        let mut others = self.engine.store.other_nodes(&own).await;
        others.sort_by(|a, b| a.name.cmp(&b.name));
        [vec![own], others].concat()
    }

    /// Call it last before the program ends. It leaves the fleet or, for the memory store, writes
    /// the counters to the state folder for the next start, which blocks.
    pub async fn close(&self) -> Result<(), Error> {
        self.engine.close_slice();
        if let Some(saving) = self.engine.save_traffic() {
            saving.await;
        }
        self.engine
            .store
            .close(&self.engine.heartbeat.node(), &self.engine.traffic)
            .await
            .map_err(Error::Store)
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("store", &self.policy().store.url).finish_non_exhaustive()
    }
}
