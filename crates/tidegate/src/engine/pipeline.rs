//! The one path from a request to its verdict: plan, apply, wait, penalize, conclude.

use std::hash::BuildHasher;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use arc_swap::Guard;
use tidegate_core::charge::StoreReply;
use tidegate_core::context::DecisionContext;
use tidegate_core::decide::{
    Decision, Plan, Reason, Verdict, admit_with_one_charge, banned_verdict,
};
use tidegate_core::policy::{Policy, Rule};
use tidegate_core::request::{Request, RequestError};

use super::caller::Caller;
use super::delay::Waiting;
use super::state::Engine;
use crate::stats::{Measurement, Recorder};

/// A plan that the store has applied.
struct Applied<'a, 'p> {
    policy: &'a Policy,
    plan: &'a Plan<'p>,
    reply: &'a StoreReply,
}

impl Engine {
    /// Decides `request` under the policy in force. `watch` sees the decision.
    #[inline(always)]
    pub(crate) async fn decide(
        &self,
        request: &Request<'_>,
        caller: Caller,
        mut watch: impl FnMut(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        if !self.store.is_shared()
            && let Some(decided) = self.decide_unless_waiting(request, caller, &mut watch)
        {
            return decided;
        }
        let parsed = self.parse_body(request);
        // Boxed, so that a decision in memory does not carry the room for one that waits.
        Box::pin(self.decide_planned_by(
            move |plan, policy, context| match &parsed {
                Some(parsed) => plan.fill(policy, &request.with_parsed_body(parsed), context),
                None => plan.fill(policy, request, context),
            },
            self.policy.load(),
            caller,
            watch,
        ))
        .await
    }

    /// Decides `request` if the engine [never waits](Self::never_waits), and otherwise does nothing.
    /// It takes the steps of [`decide_planned_by`](Self::decide_planned_by) without a future, whose
    /// state would cost a quarter of the time.
    #[inline(never)]
    pub(crate) fn decide_unless_waiting(
        &self,
        request: &Request<'_>,
        caller: Caller,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Option<Result<Verdict, RequestError>> {
        self.with_policy(
            #[inline(always)]
            |policy| {
                if !self.never_waits(policy) {
                    return None;
                }
                let measurement = self.begin(caller);
                let mut plan = Plan::default();
                self.with_request(
                    request,
                    #[inline(always)]
                    |request, context| plan.fill(policy, request, context),
                );
                caller.adapt(&mut plan);

                let mut reply = StoreReply::default();
                self.store.memory.apply_into(&plan.charges, &mut reply);
                // This verdict needs no further step. Returning it here saves copying it through them.
                if measurement.is_none()
                    && let Some(verdict) = plan.verdict_of_one_charge(&reply)
                {
                    watch(Decision { policy, plan: &plan, reply: &reply, verdict: &verdict });
                    return Some(Ok(verdict));
                }
                let mut verdict = plan.verdict(&reply);
                if plan.may_have_consequences(&reply) {
                    poll_once(self.penalize(policy, &plan, &reply, &mut verdict));
                }
                let applied = Applied { policy, plan: &plan, reply: &reply };
                Some(self.conclude(applied, verdict, caller, measurement.as_ref(), watch))
            },
        )
    }

    /// Decides the request that `fill` plans. It plans once, and again only after a delay.
    pub(crate) async fn decide_planned_by(
        &self,
        mut fill: impl for<'p> FnMut(&mut Plan<'p>, &'p Policy, &DecisionContext<'_>),
        mut policy: Guard<Arc<Policy>>,
        caller: Caller,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        let measurement = self.begin(caller);
        let mut waiting = None;
        loop {
            {
                let mut plan = Plan::default();
                self.with_context(|context| fill(&mut plan, &policy, context));
                caller.adapt(&mut plan);

                let banned_client = plan.ban().map(|ban| self.hasher.hash_one(&ban.subject));
                let reply = self.store.apply_for(banned_client, &mut plan.charges).await;
                let verdict = if plan.may_have_consequences(&reply) {
                    Box::pin(self.delay_or_penalize(&policy, &plan, &reply, caller, &mut waiting))
                        .await
                } else {
                    Some(plan.verdict(&reply))
                };
                if let Some(verdict) = verdict {
                    if reply.readings.iter().any(|reading| reading.in_memory) {
                        self.local_decisions.fetch_add(1, Relaxed);
                    }
                    let applied = Applied { policy: &policy, plan: &plan, reply: &reply };
                    return self.conclude(applied, verdict, caller, measurement.as_ref(), watch);
                }
            }
            policy = self.policy.load();
        }
    }

    /// Counts a request for the measured signals, and starts to measure its decision.
    #[inline(always)]
    fn begin(&self, caller: Caller) -> Option<Measurement<'_>> {
        if caller.brings_new_request() {
            self.heartbeat.count_request();
        }
        self.traffic.recorder.as_ref().map(Recorder::start)
    }

    /// Gives a request that is over a limit what its rules call for. Returns its verdict, or `None`
    /// once it has been delayed and is to be decided again.
    async fn delay_or_penalize<'e>(
        &'e self,
        policy: &Policy,
        plan: &Plan<'_>,
        reply: &StoreReply,
        caller: Caller,
        waiting: &mut Option<Box<Waiting<'e>>>,
    ) -> Option<Verdict> {
        let mut verdict = plan.verdict(reply);
        if verdict.reason() == Reason::Limited
            && plan.may_delay()
            && caller.can_wait()
            && self.delay(plan, reply, &verdict, caller, waiting.get_or_insert_default()).await
        {
            return None;
        }
        self.penalize(policy, plan, reply, &mut verdict).await;
        Some(verdict)
    }

    /// Completes the `verdict` of a refused request, counts the decision, and shows it to `watch`.
    /// Returns what the caller gets.
    #[inline(always)]
    fn conclude(
        &self,
        Applied { policy, plan, reply }: Applied<'_, '_>,
        mut verdict: Verdict,
        caller: Caller,
        measurement: Option<&Measurement<'_>>,
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        if let Some(entry) = plan.unreadable_address() {
            self.note_unreadable_address(entry);
        }
        if !verdict.is_allowed() {
            if let Some(ban) = plan.ban() {
                verdict = banned_verdict(policy, ban, &verdict, self.time_of(reply));
            }
            if !matches!(caller, Caller::Replays | Caller::ReplaysAfterDelay) {
                self.give_reference(plan, reply, &mut verdict);
            }
        }
        let decision = Decision { policy, plan, reply, verdict: &verdict };
        if let Some(measurement) = measurement
            && (caller.brings_new_request() || !verdict.is_allowed() || decision.is_malformed())
        {
            measurement.count(decision, &self.store.mask);
        }
        watch(decision);
        unless_malformed(plan, verdict)
    }

    /// Admits a key under `rule` without a plan, if that takes nothing but one charge in memory.
    /// Otherwise it changes nothing, and the key needs a full decision.
    #[inline(always)]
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
        let verdict = admit_with_one_charge(
            policy,
            rule,
            values,
            cost,
            #[inline(always)]
            |key| self.store.memory.digest(key),
            #[inline(always)]
            |digest, charge| self.store.memory.apply_one(digest, charge),
        );
        if verdict.is_some() {
            self.heartbeat.count_request();
        }
        verdict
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
#[inline(always)]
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
