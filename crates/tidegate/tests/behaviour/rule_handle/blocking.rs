//! The blocking forms, in a program that has no async runtime.

use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use tempfile::TempDir;
use tidegate::{Clock, Error, Limiter, Reason, Report, parse_policy};
use tidegate_testkit::eventually;

use crate::rig::{START, Store};

on_each_store!(
    threads_with_no_runtime_admit_exactly_the_limit,
    tickets_are_settled_and_bans_start_with_no_runtime,
    max_delay_blocks_the_thread_until_the_key_fits,
);

fn open(policy: &str) -> (Limiter, Clock) {
    let clock = Clock::manual(UNIX_EPOCH + Duration::from_millis(START));
    let builder = Limiter::builder(parse_policy(policy).unwrap()).clock(clock.clone());
    (builder.open_blocking().unwrap(), clock)
}

/// Runs `test` on a thread that has no runtime, with a limiter whose rule `r` has these `options`.
fn with_no_runtime(store: &Store, options: &str, test: impl FnOnce(&Limiter, &Clock) + Send) {
    let policy =
        store.with_store_table(&format!("rule = [{{ name = 'r', key = 'attr.user', {options} }}]"));
    thread::scope(|scope| {
        scope.spawn(|| {
            assert!(tokio::runtime::Handle::try_current().is_err());
            let (limiter, clock) = open(&policy);
            test(&limiter, &clock);
            let health = limiter.health();
            assert_eq!((health.outage, health.store_calls == 0), (None, store.is_memory()));
            limiter.close_blocking().unwrap();
        });
    });
}

async fn threads_with_no_runtime_admit_exactly_the_limit(store: &Store) {
    with_no_runtime(store, "limit = '100/1h'", |limiter, _| {
        let rule = limiter.rule("r").unwrap();
        assert_eq!(rule.check_key_with_cost_blocking("alice", 10).remaining(), Some(90));
        assert_eq!(rule.check_key_with_cost_blocking("alice", 0).remaining(), Some(90));
        assert_eq!(rule.check_key_with_cost_blocking("alice", 101).reason(), Reason::TooCostly);

        let send_many =
            || (0..50).filter(|_| rule.check_key_blocking("alice").is_allowed()).count();
        let admitted: usize = thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(send_many));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!(admitted, 90);
    });
}

async fn tickets_are_settled_and_bans_start_with_no_runtime(store: &Store) {
    with_no_runtime(store, "failure = true, limit = '1/1h', ban = '1h'", |limiter, _| {
        let rule = limiter.rule("r").unwrap();
        for report in [Report::Success, Report::Failure] {
            let verdict = rule.check_key_blocking("alice");
            let ticket = verdict.ticket().expect("a ticket");
            assert_eq!(limiter.report_blocking(ticket, report), Ok(None));
            assert_eq!(limiter.report_blocking(ticket, report), Err(Error::AlreadySettled));
        }
        assert_eq!(rule.check_key_blocking("alice").reason(), Reason::Banned);
        assert_eq!(limiter.ban_count(), 1);
    });
}

async fn max_delay_blocks_the_thread_until_the_key_fits(store: &Store) {
    with_no_runtime(store, "limit = '1/1s', max_delay = '1s'", |limiter, clock| {
        let rule = limiter.rule("r").unwrap();
        assert!(rule.check_key_blocking("alice").is_allowed());
        let clone = rule.clone();
        let delayed = thread::spawn(move || clone.check_key_blocking("alice"));
        eventually("the check is delayed", || limiter.health().held == 1);
        assert_eq!(rule.check_key_blocking("alice").reason(), Reason::Limited, "it would be late");
        assert!(!delayed.is_finished());

        clock.advance(Duration::from_secs(1));
        assert!(delayed.join().unwrap().is_allowed());
    });
}

#[test]
fn bans_and_counters_reach_the_state_folder_with_no_runtime() {
    let folder = TempDir::new().unwrap();
    let policy = format!(
        "rule = [{{ name = 'r', key = 'attr.user', limit = '2/1m', ban = '1h' }}]\nstore.state_dir = '{}'",
        folder.path().display()
    );
    {
        let (limiter, _) = open(&policy);
        let rule = limiter.rule("r").unwrap();
        let reasons =
            ["alice", "alice", "alice", "bob"].map(|key| rule.check_key_blocking(key).reason());
        assert_eq!(reasons, [Reason::Ok, Reason::Ok, Reason::Banned, Reason::Ok]);
        limiter.close_blocking().unwrap();
    }
    let (limiter, clock) = open(&policy);
    let rule = limiter.rule("r").unwrap();
    assert_eq!(rule.check_key_blocking("bob").remaining(), Some(0));
    clock.advance(Duration::from_secs(300));
    assert_eq!(rule.check_key_blocking("alice").reason(), Reason::Banned);
}

#[tokio::test]
async fn a_limiter_that_never_waits_may_block_in_an_async_task() {
    let (limiter, _) =
        open("rule = [{ name = 'r', key = 'attr.user', limit = '1/1m', ban = '1h' }]");
    let rule = limiter.rule("r").unwrap();
    let reasons = [(); 2].map(|()| rule.check_key_blocking("alice").reason());
    assert_eq!(reasons, [Reason::Ok, Reason::Banned]);
}
