//! Keeping a clock that has been set back from starting or lengthening a ban or a throttle.

use std::sync::Arc;
use std::time::Duration;

use tidegate_core::decide::BanTrigger;
use tidegate_core::policy::Policy;
use tidegate_core::records::{Override, Record, Tier};

use super::state::Engine;
use crate::steady_time::{GREATEST_STEP, SetBack};
use crate::store::Change;

/// Whether the request behind `trigger` might have fitted, had the clock not been set back. Hits from
/// before that count longer by as much.
pub(super) fn may_be_the_clocks_doing(trigger: &BanTrigger<'_>, set_back: Option<SetBack>) -> bool {
    // A counter that would refuse for longer than this is dated ahead, and is dropped.
    let affected_for = 2 * trigger.rule().limit().period.duration() + Duration::from_secs(60);
    set_back.zip(trigger.wait()).is_some_and(|(set_back, wait)| {
        wait <= set_back.by && set_back.followed.elapsed() < affected_for
    })
}

impl Engine {
    /// Returns the changes that move back the bans and throttles which began in the future. The clock
    /// has been set back by at least `span`.
    pub(crate) fn penalties_moved_back(&self, span: u64) -> Vec<Change> {
        let (policy, now) = (self.policy.load(), self.store.now());
        let records = self.store.replica.copy_of(&[]);
        let moved = records.iter().filter_map(|record| {
            Some(Change::put(moved_back(record, &policy, span, now)?, record.end(), None))
        });
        moved.collect()
    }
}

fn moved_back(record: &Record, policy: &Policy, span: u64, now: u64) -> Option<Record> {
    let span_for = |started: u64| (started > now + GREATEST_STEP).then(|| span.max(started - now));
    match record {
        Record::Ban(ban) => Some(Record::Ban(Arc::new(ban.moved_back(span_for(ban.started)?)))),
        Record::Override(throttle) if throttle.tier == Tier::Throttle => {
            let (ends, length) = (throttle.ends?, policy.rule(&throttle.by)?.throttle_length()?);
            let ends = ends.checked_sub(span_for(ends.checked_sub(length)?)?);
            Some(Record::Override(Arc::new(Override { ends, ..Override::clone(throttle) })))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use tidegate_core::charge::StoreReply;
    use tidegate_core::context::DecisionContext;
    use tidegate_core::counter::Reading;
    use tidegate_core::decide::Plan;
    use tidegate_core::request::Request;

    use super::*;

    #[test]
    fn after_a_set_back_only_a_longer_wait_earns_a_ban() {
        let policy =
            crate::parse_policy("rule = [{ name = 'r', limit = '1/1h', ban = '1h' }]").unwrap();
        let mut plan = Plan::default();
        plan.fill(&policy, &Request::new().ip([192, 0, 2, 1]), &DecisionContext::new(None, &|| 0));
        let triggers = |stamp| {
            let reading = Reading { used: 1, stamp, ends: 61_000, ..Reading::default() };
            plan.ban_triggers(&StoreReply { now: 1_000, readings: [reading].into() })
        };
        assert!(triggers(1_001).is_empty(), "the newest hit is dated after now");

        let [trigger] = &triggers(1_000)[..] else { panic!("the count is used up") };
        let set_back = |by| Some(SetBack { followed: Instant::now(), by });
        let verdicts = [None, set_back(59_999), set_back(60_000)]
            .map(|jump| may_be_the_clocks_doing(trigger, jump));
        assert_eq!(verdicts, [false, false, true]);
    }
}
