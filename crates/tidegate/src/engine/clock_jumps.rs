//! Keeping a clock that jumps from starting, lengthening or deleting a ban or a throttle.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tidegate_core::decide::BanTrigger;
use tidegate_core::policy::Policy;
use tidegate_core::records::{Override, Record, Tier};

use super::state::Engine;
use crate::steady_time::{GREATEST_STEP, SetBack};
use crate::store::{Change, SWEEP_TICKS};

/// For so many ticks after the start, which is two minutes, the clock may still be waiting to be set.
const TICKS_TO_TRUST: usize = 480;

/// Does the tidying that a wrong clock would make harmful, while the clock can be trusted.
#[derive(Default)]
pub(crate) struct ClockWatch {
    /// The tick at which it last began to deal with what is dated in the future.
    began: Option<usize>,
    /// The latest set-back at that time.
    set_back: Option<SetBack>,
}

impl ClockWatch {
    /// Frees expired records. Once at the start, and after each set-back, it also moves back the bans
    /// and throttles that began in the future, and drops such counters from memory.
    pub(crate) fn tidy(&mut self, engine: &Arc<Engine>, tick: usize) {
        let store = &engine.store;
        if store.clock.manual_now().is_some() {
            return store.free_expired_records();
        }
        let jumps = store.clock_jumps();
        if jumps.is_ignoring || (tick < TICKS_TO_TRUST && jumps.set_back.is_none()) {
            return;
        }
        store.free_expired_records();
        let is_due = self.began.is_none() || self.set_back != jumps.set_back;
        // During an outage the node may know only its own clock.
        if is_due && store.status().outage.is_none() {
            *self = Self { began: Some(tick), set_back: jumps.set_back };
            move_penalties_back(engine, jumps.set_back.map_or(0, |set_back| set_back.by));
        }
        if self.began.is_some_and(|began| tick < began + SWEEP_TICKS) {
            store.memory.drop_dated_ahead(tick);
        }
    }
}

/// Whether the request behind `trigger` might have fitted, had the clock not been set back. Hits from
/// before that count longer by as much.
pub(super) fn may_result_from_set_back(
    trigger: &BanTrigger<'_>,
    set_back: Option<SetBack>,
) -> bool {
    // A counter that would refuse for longer than this is dated ahead, and is dropped.
    let affected_for = 2 * trigger.rule().limit().period.duration() + Duration::from_secs(60);
    set_back.zip(trigger.wait()).is_some_and(|(set_back, wait)| {
        wait <= set_back.by && set_back.followed.elapsed() < affected_for
    })
}

/// Moves back the bans and throttles that began in the future. The clock has been set back by at least `span`.
fn move_penalties_back(engine: &Arc<Engine>, span: u64) {
    let (policy, now) = (engine.policy.load(), engine.store.now());
    let records = engine.store.replica.copy_of(&[]);
    let moved = records.iter().filter_map(|record| {
        Some(Change::put(moved_back(record, &policy, span, now)?, record.end(), None))
    });
    let changes: Vec<Change> = moved.collect();
    let records = engine.store.records.clone();
    // In memory, the first poll makes the changes, and the state folder sees to the rest.
    let Some(fleet) = &engine.store.fleet else {
        return drop(records.commit(&changes).now_or_never());
    };
    if !changes.is_empty() {
        fleet.runtime().spawn(async move {
            while records.commit(&changes).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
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

    #[tokio::test]
    async fn penalties_from_the_future_are_moved_back_once_the_clock_can_be_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let policy = format!(
            "rule = [{{ name = 'trap', match.path = '/trap', limit = '0/1m', ban = '30m' }},
                     {{ name = 'fast', match.path = '/fast', limit = '0/1m', throttle = {{ rule = 'r', limit = 0, for = '10m' }} }},
                     {{ name = 'r', limit = '9/1h' }}]\nstore.state_dir = '{}'",
            folder.path().display()
        );
        let request = |last, path| Request::new().ip([192, 0, 2, last]).path(path);
        let clock =
            crate::Clock::manual(std::time::SystemTime::now() + Duration::from_hours(40 * 24));
        let ahead = crate::Limiter::builder(crate::parse_policy(&policy).unwrap())
            .clock(clock)
            .open()
            .await
            .unwrap();
        for request in [request(1, "/trap"), request(2, "/fast"), request(3, "/")] {
            drop(ahead.check(&request).await.unwrap());
        }
        ahead.close().await.unwrap();
        drop(ahead);

        let limiter = crate::Limiter::from_toml(&policy).await.unwrap();
        let store = &limiter.engine.store;
        let minutes_left = || {
            let ends = store.replica.copy_of(&[]).into_iter().map(|record| record.end());
            ends.map(|end| (end - store.now()).div_ceil(60_000)).collect::<Vec<_>>()
        };
        let mut watch = ClockWatch::default();
        watch.tidy(&limiter.engine, TICKS_TO_TRUST - 1);
        assert!(
            minutes_left().iter().all(|left| *left > 40 * 24 * 60)
                && store.memory.usage().counters == 1
        );
        (0..SWEEP_TICKS).for_each(|tick| watch.tidy(&limiter.engine, TICKS_TO_TRUST + tick));
        assert_eq!((minutes_left(), store.memory.usage().counters), (vec![30, 10], 0));
    }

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
            .map(|jump| may_result_from_set_back(trigger, jump));
        assert_eq!(verdicts, [false, false, true]);
    }
}
