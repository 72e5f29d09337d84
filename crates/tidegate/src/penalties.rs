//! Starting the bans and throttles that rules call for, and answering those who are banned.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashMap};
use parking_lot::Mutex;
use tidegate_core::charge::StoreReply;
use tidegate_core::decide::{BanTrigger, Plan, Verdict};
use tidegate_core::policy::Policy;
use tidegate_core::records::{Ban, Record};

use crate::LimitEntry;
use crate::engine::Engine;
use crate::ledger::{AuditEntry, Change};

/// How long a banned client's wait under the rules is remembered, in milliseconds.
const WAIT_KEPT: u64 = 750;
/// How many different requests of that client are put to Redis in that time.
const EXACT_ANSWERS: u8 = 4;
const MOST_KEPT: usize = 65_536;

/// When the rules will admit banned clients, so that their floods cost Redis next to nothing.
#[derive(Default)]
pub(crate) struct BanWaits {
    kept: Mutex<HashMap<u64, Wait>>,
    hasher: DefaultHashBuilder,
}

#[derive(Default)]
struct Wait {
    since: u64,
    /// Stands for the counters of the request that was last looked up.
    request: u64,
    fits_at: u64,
    looks: u8,
}

impl Engine {
    /// The wait is the longer of the ban's and the matching rules'.
    pub(crate) async fn refuse_banned(&self, ban: &Ban, plan: &mut Plan<'_>) -> Verdict {
        let now = self.store.now();
        if plan.charges.is_empty() {
            return self.banned(ban, 0, now);
        }
        let BanWaits { kept, hasher } = &self.ban_waits;
        let client = hasher.hash_one(&ban.subject);
        let request = plan
            .charges
            .iter()
            .fold(0, |sum, charge| hasher.hash_one((sum, charge.tag(), &charge.key, charge.cost)));
        if let Some(fits_at) =
            self.store.is_shared().then(|| self.ban_waits.recall(client, request, now)).flatten()
        {
            return self.banned(ban, fits_at, now);
        }
        let reply = self.store.apply_anywhere(&mut plan.charges).await;
        let fits_at = plan.verdict(&reply).fits_at();
        if let Some(wait) = kept.lock().get_mut(&client) {
            (wait.request, wait.fits_at) = (request, fits_at);
        }
        self.banned(ban, fits_at, reply.now)
    }

    /// Starts the bans and throttles that a refused or flagged request has earned, and returns the
    /// verdict that they make of it.
    pub(crate) async fn punish(
        &self,
        policy: &Policy,
        plan: &Plan<'_>,
        reply: &StoreReply,
        verdict: Verdict,
    ) -> Verdict {
        let mut longest: Option<Arc<Ban>> = None;
        for trigger in plan.ban_triggers(reply) {
            if !self.store.replica.read().is_full(Some(trigger.rule().name())) {
                self.throttle(policy, &trigger).await;
                longest =
                    longest.into_iter().chain(self.ban(&trigger).await).max_by_key(|ban| ban.end());
            }
        }
        longest.map(|ban| self.banned(&ban, verdict.fits_at(), self.store.now())).unwrap_or(verdict)
    }

    /// The verdict that [`punish`](Self::punish) would give, without starting anything.
    pub(crate) async fn foresee_punishment(
        &self,
        plan: &Plan<'_>,
        reply: &StoreReply,
        verdict: Verdict,
    ) -> Verdict {
        let mut bans = Vec::new();
        for trigger in plan.ban_triggers(reply) {
            if !self.store.replica.read().is_full(Some(trigger.rule().name())) {
                bans.extend(self.earned_ban(&trigger).await);
            }
        }
        let longest = bans.into_iter().max_by_key(Ban::end);
        longest.map(|ban| self.banned(&ban, verdict.fits_at(), self.store.now())).unwrap_or(verdict)
    }

    async fn earned_ban(&self, trigger: &BanTrigger<'_>) -> Option<Ban> {
        let mut inquiry = trigger.inquiry();
        let failures = self.store.apply_anywhere(&mut inquiry).await;
        trigger.ban(&inquiry, &failures, &self.store.replica.read(), self.store.now())
    }

    /// Of the parallel refusals here and on other nodes, the first one's ban stands.
    async fn ban(&self, trigger: &BanTrigger<'_>) -> Option<Arc<Ban>> {
        let ban = Arc::new(self.earned_ban(trigger).await?);
        let now = ban.started;
        self.store
            .commit_at_once(Change::put(
                Record::Ban(ban.clone()),
                now,
                Some(AuditEntry::of_ban(&ban, &self.store.mask.load())),
            ))
            .await;
        Some(self.store.replica.read().ban(ban.id()).unwrap_or(&ban).clone())
    }

    /// Requests during a throttle do not lengthen it.
    async fn throttle(&self, policy: &Policy, trigger: &BanTrigger<'_>) {
        let now = self.store.now();
        let Some(throttle) = trigger.throttle(policy, now) else { return };
        if self.store.replica.read().get(throttle.id()).is_none_or(|earlier| earlier.end() <= now) {
            let entry = AuditEntry::of_throttle(
                &LimitEntry::new(&throttle, &self.policy.load(), &self.store.mask.load()),
                now,
            );
            self.store
                .commit_at_once(Change::put(Record::Override(Arc::new(throttle)), now, Some(entry)))
                .await;
        }
    }

    pub(crate) fn banned(&self, ban: &Ban, fits_at: u64, now: u64) -> Verdict {
        let policy = self.policy.load();
        Verdict::banned(ban, ban.rule().and_then(|name| policy.rule(name)), fits_at, now)
    }
}

impl BanWaits {
    fn recall(&self, client: u64, request: u64, now: u64) -> Option<u64> {
        let mut kept = self.kept.lock();
        if kept.len() >= MOST_KEPT {
            kept.clear();
        }
        let wait = kept.entry(client).or_default();
        if !(wait.since..wait.since + WAIT_KEPT).contains(&now) {
            *wait = Wait { since: now, request: 0, looks: 0, ..*wait };
        }
        if wait.request == request || wait.looks == EXACT_ANSWERS {
            return Some(wait.fits_at);
        }
        wait.looks += 1;
        None
    }
}
