//! The engine: a policy and its store.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tidegate_core::{
    BodyNeed, Outcome, Plan, Policy, Report, Request, RequestError, Ticket, Verdict,
};

use crate::bans::BanWaits;
use crate::ledger::{AuditEntry, Listener};
use crate::store::Store;
use crate::{Clock, Error, OpenError, load_policy, parse_policy};

/// Decides requests by a policy. Clones share their counts, so make one and hand it round.
#[derive(Clone)]
pub struct Limiter(pub(crate) Arc<Engine>);

pub(crate) struct Engine {
    pub policy: Arc<Policy>,
    pub store: Store,
    pub ban_waits: BanWaits,
}

/// A limiter that is not yet open.
#[must_use]
pub struct Builder {
    policy: Policy,
    clock: Clock,
    listener: Listener,
}

/// A decision whose outcome is reported by the code that asked for it, once. It costs the store
/// less than a ticket that can travel. If it is dropped, what it reserved stays counted.
#[derive(Debug)]
#[must_use]
pub struct Attempt(Verdict);

/// How the store is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// Why Redis is not being used, if it should be. The node then counts in its own memory.
    pub outage: Option<String>,
    /// The bytes that the memory store holds.
    pub memory_bytes: usize,
    /// The counters that it holds.
    pub memory_keys: usize,
    /// How many counters it has dropped early to stay under its cap.
    pub evicted: u64,
    /// How many charges have gone to shared counters because none could be dropped.
    pub overflowed: u64,
    /// Whether rules have started as many bans as they may.
    pub too_many_bans: bool,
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

    /// Prepares a limiter with `policy`.
    pub fn builder(policy: Policy) -> Builder {
        Builder { policy, clock: Clock::default(), listener: Arc::new(|_| {}) }
    }

    /// Decides `request`. If it passes it is charged to every rule that it matches; if not, or
    /// on an error, to none. Under a failure rule, the verdict has a ticket to
    /// [`report`](Self::report).
    #[inline]
    pub fn check(
        &self,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Verdict, RequestError>> + Send {
        self.0.decide(request, true)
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
    pub async fn report(
        &self,
        ticket: &Ticket,
        report: Report<'_>,
    ) -> Result<Option<Verdict>, Error> {
        let Engine { policy, store, .. } = &*self.0;
        let plan = policy.settlement(ticket, report);
        let outcome = match ticket.is_in_memory() {
            true => store.memory.apply(&plan.charges),
            false => store.apply(&plan.charges).await?,
        };
        self.0.after_settlement(&plan, &outcome).await
    }

    /// Records the outcome of a request that was never checked, so that nothing was reserved.
    pub async fn report_unreserved(
        &self,
        request: &Request<'_>,
        report: Report<'_>,
    ) -> Result<Option<Verdict>, Error> {
        let plan = self.0.policy.unreserved_settlement(request, report)?;
        self.0.after_settlement(&plan, &self.0.store.apply_anywhere(&plan.charges).await).await
    }

    /// Like [`check`](Self::check), for code that will [`settle`](Self::settle) the outcome itself.
    pub async fn attempt(&self, request: &Request<'_>) -> Result<Attempt, RequestError> {
        self.0.decide(request, false).await.map(Attempt)
    }

    /// Settles an attempt, and returns the verdict to answer with: the attempt's own, or a refusal
    /// if it was a `last_chance` that failed.
    pub async fn settle(&self, Attempt(verdict): Attempt, report: Report<'_>) -> Verdict {
        let Some(ticket) = verdict.ticket() else { return verdict };
        // Sent again, a give-back might count twice; lost, it errs on the strict side.
        self.report(ticket, report).await.ok().flatten().unwrap_or(verdict)
    }

    /// Whether the body of `request` must be read and passed with it.
    pub fn needs_body(&self, request: &Request<'_>) -> BodyNeed {
        self.0.policy.needs_body(request, self.0.store.replica.if_any().as_deref())
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy.clone()
    }

    /// How the store is doing.
    pub fn health(&self) -> Health {
        self.0.store.health()
    }

    /// Writes the memory store's counters to its state folder, if it has one, for the next start.
    /// Call it last before the program ends. It blocks.
    pub fn save(&self) -> Result<(), Error> {
        self.0.store.save().map_err(Error::Store)
    }
}

impl Engine {
    #[inline]
    async fn decide(&self, request: &Request<'_>, travels: bool) -> Result<Verdict, RequestError> {
        let Self { policy, store, .. } = self;
        let mut plan = Plan::default();
        policy.plan(request, store.replica.if_any().as_deref(), || store.now(), &mut plan)?;
        if let Some(ban) = plan.ban().cloned() {
            return Ok(self.refuse_banned(&ban, &mut plan).await);
        }
        if travels && plan.awaits_outcome() {
            let mut nonce = [0; 16];
            getrandom::fill(&mut nonce)
                .expect("the system gave random bytes when the store opened");
            plan.hold(nonce);
        }
        let shared = if store.is_shared() { store.apply(&plan.charges).await.ok() } else { None };
        let in_memory = shared.is_none();
        let outcome = shared.unwrap_or_else(|| store.memory.apply(&plan.charges));
        let verdict = plan.verdict(&outcome, in_memory);
        match verdict.is_allowed() {
            true => Ok(verdict),
            false => Ok(self.punish(plan.offences(&outcome), verdict).await),
        }
    }

    async fn after_settlement(
        &self,
        plan: &Plan<'_>,
        outcome: &Outcome,
    ) -> Result<Option<Verdict>, Error> {
        if !outcome.admits(&plan.charges) {
            return Err(Error::AlreadySettled);
        }
        let mut used_up = plan.after_last_chances(outcome);
        if used_up.charges.is_empty() {
            return Ok(None);
        }
        let looked = self.store.apply_anywhere(&used_up.charges).await;
        let verdict =
            self.punish(plan.failed_last_chances(outcome), used_up.verdict(&looked, false)).await;
        Ok(Some(verdict).filter(|verdict| !verdict.is_allowed()))
    }
}

impl Attempt {
    /// The decision.
    pub fn verdict(&self) -> &Verdict {
        &self.0
    }

    /// Whether there is anything to settle.
    pub fn awaits_outcome(&self) -> bool {
        self.0.ticket().is_some()
    }
}

impl Builder {
    /// Goes by `clock` instead of the store's own.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Calls `listener` for each change that this node makes, so once in the fleet. It must not
    /// block.
    pub fn on_change(self, listener: impl Fn(&AuditEntry) + Send + Sync + 'static) -> Self {
        Self { listener: Arc::new(listener), ..self }
    }

    /// Finds what would keep the store from opening, without touching it.
    pub fn validate(&self) -> Result<(), OpenError> {
        Store::validate(&self.policy.store.url).map_err(|cause| self.failed(cause))
    }

    /// Opens the store, and reads its bans. Redis needs a Tokio runtime, and is given two seconds
    /// to answer.
    pub async fn open(self) -> Result<Limiter, OpenError> {
        let store = Store::open(&self.policy, self.clock.clone(), self.listener.clone()).await;
        let store = store.map_err(|cause| self.failed(cause))?;
        Ok(Limiter(Arc::new(Engine {
            policy: Arc::new(self.policy),
            store,
            ban_waits: BanWaits::default(),
        })))
    }

    fn failed(&self, cause: String) -> OpenError {
        OpenError::Store { store: self.policy.store.url.to_string(), cause }
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("store", &self.0.policy.store.url).finish_non_exhaustive()
    }
}
