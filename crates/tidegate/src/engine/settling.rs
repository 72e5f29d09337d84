//! Settling what a request has reserved, once its outcome is known.

use tidegate_core::charge::{Op, StoreReply};
use tidegate_core::decide::{LocalTicket, Plan, Ticket, Verdict};
use tidegate_core::policy::{Ending, Policy};
use tidegate_core::request::Request;
use tidegate_core::settle;

use super::state::Engine;
use crate::error::Error;

impl Engine {
    /// Settles a `ticket` from any node. Returns the refusal that a failed last chance earns.
    pub(crate) async fn report(
        &self,
        ticket: &Ticket,
        ending: Ending<'_>,
    ) -> Result<Option<Verdict>, Error> {
        let policy = self.policy.load_full();
        let plan = settle::ticket_plan(&policy, ticket, ending);
        let reply = self.store.report(&policy, &plan.charges).await?;
        if !reply.admits(&plan.charges) {
            return Err(Error::AlreadySettled);
        }
        // An earlier report has settled it, and it is too late to replace the site's answer.
        if reply.readings.len() < plan.charges.len() {
            return Ok(None);
        }
        Ok(self.refuse_after_last_chance(&policy, &plan, &reply).await)
    }

    /// Settles a `ticket` of this node's. Returns the refusal that a failed last chance earns.
    pub(crate) async fn settle(&self, ticket: LocalTicket, ending: Ending<'_>) -> Option<Verdict> {
        let policy = self.policy.load_full();
        let plan = settle::local_ticket_plan(&policy, ticket, ending);
        let reply = self.store.settle(&policy, &plan.charges).await?;
        self.refuse_after_last_chance(&policy, &plan, &reply).await
    }

    /// Records the failure or the cost of a `request` for which nothing was reserved.
    pub(crate) async fn report_unreserved(
        &self,
        request: &Request<'_>,
        ending: Ending<'_>,
    ) -> Result<Option<Verdict>, Error> {
        let policy = self.policy.load_full();
        let plan = self.with_request(request, |request, context| {
            settle::unreserved_plan(&policy, request, ending, context)
        })?;
        let mut plan = plan.ok_or_else(|| {
            Error::NotFound("no rule counts this request's failure or true cost".into())
        })?;
        let reply = self.store.apply(&mut plan.charges).await;
        Ok(self.refuse_after_last_chance(&policy, &plan, &reply).await)
    }

    /// Puts `true_cost` in place of what `request` was charged, or with none gives it all back.
    pub(crate) async fn correct(
        &self,
        request: &Request<'_>,
        true_cost: Option<u64>,
    ) -> Result<(), Error> {
        let policy = self.policy.load_full();
        let plan = self.with_request(request, |request, context| {
            settle::correction_plan(&policy, request, true_cost, context)
        })?;
        // A further cost can be taken back if its call fails, so the node can count it during an outage.
        let (mut costs, refunds): (Vec<_>, Vec<_>) =
            plan.charges.into_iter().partition(|charge| charge.op == Op::Force);
        self.store.apply(&mut costs).await;
        self.store.settle(&policy, &refunds).await;
        Ok(())
    }

    /// If the `settlement` has recorded a failed last chance, returns the refusal to answer with.
    async fn refuse_after_last_chance(
        &self,
        policy: &Policy,
        settlement: &Plan<'_>,
        reply: &StoreReply,
    ) -> Option<Verdict> {
        let mut plan = settlement.after_last_chances(reply);
        let reply = self.store.apply(&mut plan.charges).await;
        if reply.admits(&plan.charges) {
            return None;
        }
        let mut refusal = plan.verdict(&reply);
        self.penalize(policy, &plan, &reply, &mut refusal).await;
        self.give_reference(&plan, &reply, &mut refusal);
        Some(refusal)
    }
}
