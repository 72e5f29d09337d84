//! A policy and its store, and the way of a request through them.

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tidegate_core::charge::StoreReply;
use tidegate_core::context::DecisionContext;
use tidegate_core::decide::{BodyPlan, Decision, Plan, Reason, Ticket, Verdict};
use tidegate_core::policy::{Ending, Policy};
use tidegate_core::request::{ParsedBody, Request, RequestError, printable};

use crate::Error;
use crate::delay::{Queues, Waiting};
use crate::heartbeat::Heartbeat;
use crate::penalties::BanWaits;
use crate::store::Store;
use crate::traffic::{Recorder, Traffic};

pub(crate) struct Engine {
    pub policy: ArcSwap<Policy>,
    pub store: Store,
    pub heartbeat: Heartbeat,
    pub ban_waits: BanWaits,
    pub queues: Queues,
    pub traffic: Traffic,
    /// The first thing, under this policy, that a trusted proxy wrote in place of a client's address.
    pub unreadable_address: Mutex<Option<String>>,
}

/// A malformed request gets its error, unless it is refused.
#[inline]
pub(crate) fn unless_malformed(plan: &Plan<'_>, verdict: Verdict) -> Result<Verdict, RequestError> {
    match plan.error() {
        Some(error) if verdict.is_allowed() => Err(error.clone()),
        _ => Ok(verdict),
    }
}

/// How the outcome of a request will come back.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Settling {
    /// With a ticket that can leave the process.
    ByTicket,
    /// From the code that asked.
    ByCaller,
    Never,
    /// Nor can the caller wait for `max_delay`.
    NeverAndAtOnce,
    /// From a log, whose clock jumps instead of waiting.
    Replayed,
}

impl Engine {
    #[inline]
    pub(crate) async fn decide(
        &self,
        request: &Request<'_>,
        settling: Settling,
        mut watch: impl FnMut(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        match self.decide_at_once(request, settling, &mut watch) {
            Some(verdict) => Ok(verdict),
            // Boxed, so that a decision in memory does not carry the room for one that waits.
            None => Box::pin(self.decide_in_time(request, settling, watch)).await,
        }
    }

    /// `None`, with nothing done, if the request has a body to parse, is malformed, or may have to
    /// wait: for Redis, a delay, or the writing of a ban.
    #[inline]
    pub(crate) fn decide_at_once(
        &self,
        request: &Request<'_>,
        settling: Settling,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Option<Verdict> {
        if self.store.is_shared() || request.has_unparsed_body() {
            return None;
        }
        let counting = self.traffic.recorder.as_ref().map(Recorder::watch);
        let (policy, mut plan) = (self.policy.load(), Plan::default());
        self.at_this_moment(|context| policy.plan(request, context, &mut plan));
        if plan.ban().is_some() || plan.may_punish() || plan.may_hold() || plan.error().is_some() {
            return None;
        }
        self.heartbeat.count_request();
        let reply = self.store.memory.apply(&plan.charges);
        let mut verdict = plan.verdict(&reply);
        self.conclude(&plan, &mut verdict, settling);
        let decision = Decision { policy: &policy, plan: &plan, reply: &reply, verdict: &verdict };
        if let Some(counting) = &counting {
            counting.count(decision, &self.store.mask);
        }
        watch(decision);
        Some(verdict)
    }

    async fn decide_in_time(
        &self,
        request: &Request<'_>,
        settling: Settling,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        self.heartbeat.count_request();
        let (mut waiting, counting) =
            (Waiting::default(), self.traffic.recorder.as_ref().map(Recorder::watch));
        let parsed = self.parse_body(request);
        loop {
            let (policy, mut plan) = (self.policy.load(), Plan::default());
            self.with_body(request, parsed.as_deref(), |request, context| {
                policy.plan(request, context, &mut plan)
            });
            let (reply, mut verdict);
            if let Some(ban) = plan.ban().cloned() {
                (reply, verdict) =
                    (StoreReply::default(), Box::pin(self.refuse_banned(&ban, &mut plan)).await);
            } else {
                if matches!(settling, Settling::Never | Settling::NeverAndAtOnce) {
                    plan.reserve_nothing();
                } else if settling == Settling::ByTicket && plan.awaits_outcome() {
                    let mut nonce = [0; 16];
                    getrandom::fill(&mut nonce)
                        .expect("the system gave random bytes when the store opened");
                    plan.hold(nonce);
                }
                reply = self.store.apply_anywhere(&mut plan.charges).await;
                verdict = plan.verdict(&reply);
                if verdict.reason() == Reason::Limited
                    && plan.may_hold()
                    && Box::pin(self.hold(&plan, &reply, &verdict, settling, &mut waiting)).await
                {
                    continue;
                }
                if plan.may_punish()
                    && (!verdict.is_allowed() || verdict.flagged().next().is_some())
                {
                    verdict = Box::pin(self.punish(&policy, &plan, &reply, verdict)).await;
                }
            }
            self.conclude(&plan, &mut verdict, settling);
            let decision =
                Decision { policy: &policy, plan: &plan, reply: &reply, verdict: &verdict };
            if let Some(counting) = &counting {
                counting.count(decision, &self.store.mask);
            }
            watch(decision);
            return unless_malformed(&plan, verdict);
        }
    }

    /// Charges an admitted request for the fields that have arrived in its body since it was `charged`.
    /// Also returns the rules under which it can no longer earn a reset or a refund.
    #[cfg(feature = "tower")]
    pub(crate) async fn charge_late_fields(
        &self,
        charged: &Request<'_>,
        request: &Request<'_>,
    ) -> Result<(Verdict, Vec<tidegate_core::policy::RuleId>), RequestError> {
        let policy = self.policy.load_full();
        let (mut plan, loosened) =
            self.at_this_moment(|context| policy.plan_late_fields(charged, request, context));
        let (reply, mut verdict);
        if let Some(ban) = plan.ban().cloned() {
            (reply, verdict) = (StoreReply::default(), self.refuse_banned(&ban, &mut plan).await);
        } else {
            reply = self.store.apply_anywhere(&mut plan.charges).await;
            verdict = plan.verdict(&reply);
            verdict = self.punish(&policy, &plan, &reply, verdict).await;
        }
        self.conclude(&plan, &mut verdict, Settling::ByCaller);
        let decision = Decision { policy: &policy, plan: &plan, reply: &reply, verdict: &verdict };
        // The request has been counted as admitted already.
        if let Some(recorder) = self
            .traffic
            .recorder
            .as_ref()
            .filter(|_| !verdict.is_allowed() || decision.is_malformed())
        {
            recorder.watch().count(decision, &self.store.mask);
        }
        Ok((unless_malformed(&plan, verdict)?, loosened))
    }

    /// What the rules and records want from the body of `request`.
    #[inline]
    pub(crate) fn body_query(&self, request: &Request<'_>) -> BodyPlan {
        self.at_this_moment(|context| self.policy.load().body_query(request, context))
    }

    /// Parses the body of `request`, if it has one, while the records are not locked.
    #[inline]
    pub(crate) fn parse_body(&self, request: &Request<'_>) -> Option<Box<ParsedBody>> {
        request.has_unparsed_body().then(|| Box::new(self.body_query(request).parse(request)))
    }

    /// Gives `work` the request with its `parsed` body, as [`at_this_moment`](Self::at_this_moment) does.
    #[inline]
    pub(crate) fn with_body<T>(
        &self,
        request: &Request<'_>,
        parsed: Option<&ParsedBody>,
        work: impl FnOnce(&Request<'_>, &DecisionContext<'_>) -> T,
    ) -> T {
        self.at_this_moment(|context| match parsed {
            Some(parsed) => work(&request.with_parsed_body(parsed), context),
            None => work(request, context),
        })
    }

    /// Keeps what a trusted proxy wrote in place of a client's address, for the operator.
    #[cold]
    pub(crate) fn note_unreadable_address(&self, entry: &str) {
        let mut first = self.unreadable_address.lock();
        if first.is_none() {
            *first = Some(printable(entry[..entry.floor_char_boundary(64)].trim()));
        }
    }

    pub(crate) async fn report(
        &self,
        ticket: &Ticket,
        ending: Ending<'_>,
    ) -> Result<Option<Verdict>, Error> {
        let policy = self.policy.load();
        let mut plan = policy.settlement(ticket, ending);
        let reply = self.store.apply(&mut plan.charges).await?;
        self.after_settlement(&policy, &plan, &reply).await
    }

    /// Returns the refusal that a failed last chance earns.
    pub(crate) async fn after_settlement(
        &self,
        policy: &Policy,
        plan: &Plan<'_>,
        reply: &StoreReply,
    ) -> Result<Option<Verdict>, Error> {
        if !reply.admits(&plan.charges) {
            return Err(Error::AlreadySettled);
        }
        let mut used_up = plan.after_last_chances(reply);
        let looked = self.store.apply_anywhere(&mut used_up.charges).await;
        if looked.admits(&used_up.charges) {
            return Ok(None);
        }
        let refusal = used_up.verdict(&looked);
        let mut refusal = self.punish(policy, &used_up, &looked, refusal).await;
        self.conclude(&used_up, &mut refusal, Settling::ByCaller);
        Ok(Some(refusal))
    }

    /// Gives a refusal its code, and notes an address that could not be read.
    #[inline]
    fn conclude(&self, plan: &Plan<'_>, verdict: &mut Verdict, settling: Settling) {
        if let Some(entry) = &plan.unreadable_address {
            self.note_unreadable_address(entry);
        }
        if !verdict.is_allowed() && settling != Settling::Replayed {
            // A request that met no counter has read no clock.
            let now = || {
                Some(verdict.time()).filter(|time| *time > 0).unwrap_or_else(|| self.store.now())
            };
            verdict.set_reference(self.traffic.references.issue(plan, now));
        }
    }

    /// The node's copy of the records is locked meanwhile.
    #[inline]
    pub(crate) fn at_this_moment<T>(&self, work: impl FnOnce(&DecisionContext<'_>) -> T) -> T {
        work(&DecisionContext::new(self.store.replica.if_any().as_deref(), &|| self.store.now()))
    }
}
