//! A policy and its store, and the way of a request through them.

use arc_swap::ArcSwap;
use tidegate_core::{
    Decision, Ending, Moment, Outcome, Plan, Policy, Reason, Request, RequestError, Ticket, Verdict,
};

use crate::Error;
use crate::delay::{Queues, Waiting};
use crate::penalties::BanWaits;
use crate::pulse::Pulse;
use crate::store::Store;
use crate::traffic::{Recorder, Traffic};

pub(crate) struct Engine {
    pub policy: ArcSwap<Policy>,
    pub store: Store,
    pub pulse: Pulse,
    pub ban_waits: BanWaits,
    pub queues: Queues,
    pub traffic: Traffic,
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
        watch: impl FnOnce(Decision<'_, '_>),
    ) -> Result<Verdict, RequestError> {
        self.pulse.count_request();
        let (mut waiting, counting) =
            (Waiting::default(), self.traffic.recorder.as_ref().map(Recorder::watch));
        let finish =
            |policy: &Policy, plan: &Plan<'_>, outcome: &Outcome, verdict: &mut Verdict| {
                if !verdict.is_allowed() && settling != Settling::Replayed {
                    self.give_reference(plan, verdict);
                }
                let decision = Decision { policy, plan, outcome, verdict };
                counting.iter().for_each(|counting| counting.count(decision));
                watch(decision);
            };
        loop {
            let (policy, mut plan) = (self.policy.load(), Plan::default());
            self.at_this_moment(|moment| policy.plan(request, moment, &mut plan))?;
            if let Some(ban) = plan.ban().cloned() {
                let mut verdict = self.refuse_banned(&ban, &mut plan).await;
                finish(&policy, &plan, &Outcome::default(), &mut verdict);
                return Ok(verdict);
            }
            if matches!(settling, Settling::Never | Settling::NeverAndAtOnce) {
                plan.reserve_nothing();
            } else if settling == Settling::ByTicket && plan.awaits_outcome() {
                let mut nonce = [0; 16];
                getrandom::fill(&mut nonce)
                    .expect("the system gave random bytes when the store opened");
                plan.hold(nonce);
            }
            let outcome = match self.store.is_shared() {
                true => self.store.apply_anywhere(&mut plan.charges).await,
                false => self.store.memory.apply(&plan.charges),
            };
            let mut verdict = plan.verdict(&outcome);
            // What is rare is boxed, to keep the usual future small.
            if verdict.reason() == Reason::Limited
                && plan.may_hold()
                && Box::pin(self.hold(&plan, &outcome, &verdict, settling, &mut waiting)).await
            {
                continue;
            }
            if plan.may_punish() && (!verdict.is_allowed() || verdict.flagged().next().is_some()) {
                verdict = Box::pin(self.punish(&policy, &plan, &outcome, verdict)).await;
            }
            finish(&policy, &plan, &outcome, &mut verdict);
            return Ok(verdict);
        }
    }

    pub(crate) async fn report(
        &self,
        ticket: &Ticket,
        ending: Ending<'_>,
    ) -> Result<Option<Verdict>, Error> {
        let policy = self.policy.load();
        let mut plan = policy.settlement(ticket, ending);
        let outcome = self.store.apply(&mut plan.charges).await?;
        self.after_settlement(&policy, &plan, &outcome).await
    }

    /// Returns the refusal that a failed last chance earns.
    pub(crate) async fn after_settlement(
        &self,
        policy: &Policy,
        plan: &Plan<'_>,
        outcome: &Outcome,
    ) -> Result<Option<Verdict>, Error> {
        if !outcome.admits(&plan.charges) {
            return Err(Error::AlreadySettled);
        }
        let mut used_up = plan.after_last_chances(outcome);
        let looked = self.store.apply_anywhere(&mut used_up.charges).await;
        if looked.admits(&used_up.charges) {
            return Ok(None);
        }
        let refusal = used_up.verdict(&looked);
        let mut refusal = self.punish(policy, &used_up, &looked, refusal).await;
        self.give_reference(&used_up, &mut refusal);
        Ok(Some(refusal))
    }

    #[inline]
    fn give_reference(&self, plan: &Plan<'_>, refusal: &mut Verdict) {
        // A request that met no counter has read no clock.
        refusal.set_reference(self.traffic.references.issue(plan, || {
            Some(refusal.time()).filter(|time| *time > 0).unwrap_or_else(|| self.store.now())
        }));
    }

    /// The node's copy of the records is locked meanwhile.
    #[inline]
    pub(crate) fn at_this_moment<T>(&self, work: impl FnOnce(&Moment<'_>) -> T) -> T {
        work(&Moment::new(self.store.replica.if_any().as_deref(), &|| self.store.now()))
    }
}
