//! The one path from a request to its verdict: plan, apply, wait, penalize, count.

use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use arc_swap::Guard;
use tidegate_core::charge::StoreReply;
use tidegate_core::context::DecisionContext;
use tidegate_core::decide::{
    Decision, Plan, Reason, Verdict, admitted_verdict, banned_verdict, lone_charge,
};
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::request::{Request, RequestError};

use super::caller::Caller;
use super::state::Engine;
use crate::stats::Recorder;

impl Engine {
    /// Decides `request` under `policy`, which is the one in force. `watch` sees the decision.
    #[inline]
    pub(crate) fn decide(
        &self,
        policy: Guard<Arc<Policy>>,
        request: &Request<'_>,
        caller: Caller,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> impl Future<Output = Result<Verdict, RequestError>> {
        let parsed = self.parse_body(request);
        self.decide_planned_by(
            move |plan, policy, context| match &parsed {
                Some(parsed) => plan.fill(policy, &request.with_parsed_body(parsed), context),
                None => plan.fill(policy, request, context),
            },
            policy,
            caller,
            watch,
        )
    }

    /// Decides the request that `fill` plans. It plans once, and again only after a delay.
    ///
    /// What few requests wait for is boxed, so that the future of the others is small.
    #[inline]
    pub(crate) async fn decide_planned_by(
        &self,
        mut fill: impl for<'p> FnMut(&mut Plan<'p>, &'p Policy, &DecisionContext<'_>),
        mut policy: Guard<Arc<Policy>>,
        caller: Caller,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        if caller.brings_new_request() {
            self.heartbeat.count_request();
        }
        let measurement = self.traffic.recorder.as_ref().map(Recorder::start);
        let mut waiting = None;
        loop {
            {
                let mut plan = Plan::default();
                self.with_context(|context| fill(&mut plan, &policy, context));
                caller.adapt(&mut plan);

                let banned_client = plan.ban().map(|ban| self.hasher.hash_one(&ban.subject));
                let reply = self.store.apply(&mut plan.charges, banned_client).await;
                let mut verdict = plan.verdict(&reply);

                let mut asks_again = false;
                if let Some(ban) = plan.ban() {
                    verdict = banned_verdict(&policy, ban, &verdict, self.time_of(&reply));
                } else if !verdict.is_allowed() || verdict.flagged().next().is_some() {
                    asks_again = verdict.reason() == Reason::Limited
                        && plan.may_delay()
                        && caller.can_wait()
                        && Box::pin(self.delay(
                            &plan,
                            &reply,
                            &verdict,
                            caller,
                            waiting.get_or_insert_default(),
                        ))
                        .await;
                    if !asks_again && plan.may_penalize() {
                        Box::pin(self.penalize(&policy, &plan, &reply, &mut verdict)).await;
                    }
                }

                if !asks_again {
                    if let Some(entry) = plan.unreadable_address() {
                        self.note_unreadable_address(entry);
                    }
                    if !verdict.is_allowed() && caller != Caller::Replays {
                        self.give_reference(&plan, &reply, &mut verdict);
                    }
                    let decision =
                        Decision { policy: &policy, plan: &plan, reply: &reply, verdict: &verdict };
                    if let Some(measurement) = &measurement
                        && (caller.brings_new_request()
                            || !verdict.is_allowed()
                            || decision.is_malformed())
                    {
                        measurement.count(decision, &self.store.mask);
                    }
                    watch(decision);
                    return unless_malformed(&plan, verdict);
                }
            }
            policy = self.policy.load();
        }
    }

    /// Admits a key under `rule` without a plan, if that takes nothing but one charge in memory.
    /// Otherwise it changes nothing, and the key needs a full decision.
    #[inline]
    pub(crate) fn admit_if_fits(
        &self,
        policy: &Policy,
        rule: &Rule,
        values: &[&str],
        cost: Option<u64>,
    ) -> Option<Verdict> {
        if self.store.is_shared()
            || !self.store.replica.is_empty()
            || self.traffic.recorder.is_some()
        {
            return None;
        }
        let charge = lone_charge(policy, rule, values, cost)?;
        let (reading, now) = self.store.memory.apply_one(&charge);
        if !charge.fits(&reading) {
            return None;
        }
        self.heartbeat.count_request();
        Some(admitted_verdict(&charge, &reading, now))
    }

    /// Whether every decision under `policy` is ready without waiting: for a shared store, for
    /// `max_delay`, or for a ban to reach the disk.
    #[inline]
    pub(crate) fn never_waits(&self, policy: &Policy) -> bool {
        !self.store.is_shared()
            && !policy.can_delay()
            && !(policy.can_penalize() && self.store.folder.is_some())
    }

    /// Gives a `refusal` the code by which support can look it up.
    pub(super) fn give_reference(
        &self,
        plan: &Plan<'_>,
        reply: &StoreReply,
        refusal: &mut Verdict,
    ) {
        refusal.set_reference(self.traffic.references.issue(plan, || self.time_of(reply)));
    }

    /// The time of `reply`. One that has no readings has no time either, so the clock is read.
    #[inline]
    fn time_of(&self, reply: &StoreReply) -> u64 {
        if reply.now > 0 { reply.now } else { self.store.now() }
    }
}

/// A malformed request gets its error, unless it is refused.
#[inline]
pub(crate) fn unless_malformed(plan: &Plan<'_>, verdict: Verdict) -> Result<Verdict, RequestError> {
    match plan.error() {
        Some(error) if verdict.is_allowed() => Err(error.clone()),
        _ => Ok(verdict),
    }
}

/// Runs `work` that is known never to wait.
#[inline]
pub(crate) fn poll_once<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("this engine has nothing to wait for"),
    }
}
