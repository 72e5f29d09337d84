//! Starting the bans and throttles that rules call for.

use std::sync::Arc;

use tidegate_core::charge::StoreReply;
use tidegate_core::decide::{BanTrigger, Plan, Verdict, banned_verdict};
use tidegate_core::policy::Policy;
use tidegate_core::records::{Ban, Record};

use super::clock_jumps::may_result_from_set_back;
use super::state::Engine;
use crate::entries::{AuditEntry, LimitEntry};
use crate::store::Change;

impl Engine {
    /// Starts the bans and throttles that a refused or flagged request has earned. If a ban is among
    /// them, `verdict` becomes that ban's.
    pub(super) async fn penalize(
        &self,
        policy: &Policy,
        plan: &Plan<'_>,
        reply: &StoreReply,
        verdict: &mut Verdict,
    ) {
        if verdict.is_allowed() && verdict.flagged().next().is_none() {
            return;
        }
        let mut bans = Vec::new();
        for trigger in self.triggers(plan, reply) {
            // The ban is worked out first, since the client's own strike may be the one that gives way.
            let ban = self.earned_ban(&trigger).await;
            self.forget_oldest_strikes(trigger.rule().name()).await;
            self.start_throttle(policy, &trigger).await;
            if let Some(ban) = ban {
                bans.push(self.start_ban(ban).await);
            }
        }
        self.refuse_for_longest(policy, &bans, verdict);
    }

    /// Changes `verdict` as [`penalize`](Self::penalize) would, without starting anything.
    pub(crate) async fn foresee_penalty(
        &self,
        policy: &Policy,
        plan: &Plan<'_>,
        reply: &StoreReply,
        verdict: &mut Verdict,
    ) {
        let mut bans = Vec::new();
        for trigger in self.triggers(plan, reply) {
            bans.extend(self.earned_ban(&trigger).await);
        }
        self.refuse_for_longest(policy, &bans, verdict);
    }

    /// The request's used-up counts, under the rules that may still start bans and throttles.
    fn triggers<'p>(&self, plan: &'p Plan<'_>, reply: &StoreReply) -> Vec<BanTrigger<'p>> {
        let mut triggers = plan.ban_triggers(reply);
        let now = self.store.now();
        triggers.retain(|trigger| {
            !self.store.replica.read().is_full(Some(trigger.rule().name()), now)
                && !may_result_from_set_back(trigger, self.store.clock_jumps().set_back)
        });
        triggers
    }

    /// Makes room for another ban or throttle of `rule`, if it has as many records as it may.
    async fn forget_oldest_strikes(&self, rule: &str) {
        let now = self.store.now();
        let oldest = self.store.replica.read().strikes_to_forget(rule, now);
        for id in oldest {
            self.store.records.commit_penalty(Change::forget_if_ended(id, now)).await;
        }
    }

    fn refuse_for_longest(&self, policy: &Policy, bans: &[Arc<Ban>], verdict: &mut Verdict) {
        if let Some(longest) = bans.iter().max_by_key(|ban| ban.end()) {
            *verdict = banned_verdict(policy, longest, verdict, self.store.now());
        }
    }

    async fn earned_ban(&self, trigger: &BanTrigger<'_>) -> Option<Arc<Ban>> {
        let mut looks = trigger.failure_looks();
        let reply = self.store.apply(&mut looks).await;
        trigger.ban(&looks, &reply, &self.store.replica.read(), self.store.now()).map(Arc::new)
    }

    /// Returns the ban that then stands. Of parallel refusals, here and on other nodes, it is the first one's.
    async fn start_ban(&self, ban: Arc<Ban>) -> Arc<Ban> {
        let entry = AuditEntry::of_ban(&ban, &self.mask());
        self.store
            .records
            .commit_penalty(Change::put(Record::Ban(ban.clone()), ban.started, Some(entry)))
            .await;
        self.store.replica.read().ban(ban.id()).unwrap_or(&ban).clone()
    }

    /// Requests during a throttle do not lengthen it.
    async fn start_throttle(&self, policy: &Policy, trigger: &BanTrigger<'_>) {
        let now = self.store.now();
        let Some(throttle) = trigger.throttle(policy, now) else { return };
        if self.store.replica.read().get(throttle.id()).is_some_and(|earlier| now < earlier.end()) {
            return;
        }
        let entry = AuditEntry::of_throttle(&LimitEntry::new(&throttle, policy, &self.mask()), now);
        self.store
            .records
            .commit_penalty(Change::put(Record::Override(Arc::new(throttle)), now, Some(entry)))
            .await;
    }
}
