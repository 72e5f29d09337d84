//! What a handle charges, and which rule it follows.

use futures_util::FutureExt;
use tidegate::{CounterName, Error, Period, Reason, Report, Request, RuleHandle};

use super::{check_key, handle, per_user, reason};
use crate::rig::{ALGORITHMS, MINUTE, Store, wait};

on_each_store!(
    match_is_ignored_and_no_other_rule_is_charged,
    a_cost_is_charged_if_it_fits_and_cost_zero_only_looks,
    a_failure_rule_reserves_until_its_ticket_is_settled,
    a_concurrency_rule_takes_a_slot_until_its_ticket_is_settled,
    a_true_cost_replaces_the_estimate,
    flagging_and_shadow_rules_let_the_key_pass,
    a_handle_follows_its_rule_through_set_policy,
    clones_in_parallel_tasks_admit_exactly_the_limit,
    why_usage_and_the_traffic_figures_see_its_decisions,
);

fn alice() -> Request<'static> {
    Request::new().attr("user", "alice")
}

async fn match_is_ignored_and_no_other_rule_is_charged(store: &Store) {
    let rig = store
        .open(
            "rule = [
                { name = 'site', key = 'global', limit = '1/1h' },
                { name = 'r', match = { method = 'POST', path = '/a' }, except.attr.user = 'root', key = 'attr.user', limit = '2/1h' },
                { name = 'twin', key = 'attr.user', limit = '1/1h' },
            ]",
        )
        .await;
    let verdict = check_key(&rig, "alice").await;
    assert_eq!((verdict.rule(), verdict.standings().len()), (Some("r"), 1));
    assert_eq!([rig.allows(alice()).await, rig.allows(alice()).await], [true, false]);
    assert_eq!(reason(&rig, "alice").await, Reason::Ok, "the others are used up, and have no say");
    assert_eq!(reason(&rig, "alice").await, Reason::Limited);

    let excepted = check_key(&rig, "root").await;
    assert_eq!((excepted.reason(), excepted.rule()), (Reason::Ok, None));
}

async fn a_cost_is_charged_if_it_fits_and_cost_zero_only_looks(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "10/1m", "key = 'attr.user'\ncost = 2").await;
        let rule = handle(&rig);
        assert_eq!(rule.check_key("alice").await.remaining(), Some(8), "{algorithm}");
        for (cost, reason, remaining) in [
            (5, Reason::Ok, 3),
            (0, Reason::Ok, 3),
            (4, Reason::Limited, 3),
            (11, Reason::TooCostly, 3),
            (u64::MAX, Reason::TooCostly, 3),
            (3, Reason::Ok, 0),
            (0, Reason::Ok, 0),
        ] {
            let verdict = rule.check_key_with_cost("alice", cost).await;
            assert_eq!(
                (verdict.reason(), verdict.remaining(), verdict.retry_after().is_some()),
                (reason, Some(remaining), reason == Reason::Limited),
                "{algorithm}, cost {cost}"
            );
        }

        let wait = wait(&check_key(&rig, "alice").await);
        assert_eq!(reason(rig.at(wait - 1), "alice").await, Reason::Limited, "{algorithm}");
        assert_eq!(reason(rig.at(wait), "alice").await, Reason::Ok, "{algorithm}");
    }
}

async fn a_failure_rule_reserves_until_its_ticket_is_settled(store: &Store) {
    let rig = per_user(store, "2/10m", "match.path = '/login'\nfailure = true\nban = '1h'").await;
    let ticket = async || check_key(&rig, "alice").await.ticket().expect("a ticket").clone();
    let first = ticket().await;
    let second = ticket().await;
    assert_eq!(reason(&rig, "alice").await, Reason::Limited, "attempts in flight ban nobody");

    assert_eq!(rig.report(&first, Report::Success).await, Ok(None));
    assert_eq!(rig.report(&first, Report::Success).await, Err(Error::AlreadySettled));
    assert_eq!(rig.report(&second, Report::Failure).await, Ok(None));
    assert_eq!(rig.report(&ticket().await, Report::Failure).await, Ok(None));
    assert_eq!(reason(&rig, "alice").await, Reason::Banned);
    assert_eq!(rig.reason(alice()).await, Reason::Banned);

    let rig =
        per_user(store, "2/10m", "match.path = '/login'\nfailure = true\nreset_on_success = true")
            .await;
    for report in [Report::Failure, Report::Success, Report::Failure, Report::Failure] {
        let verdict = check_key(&rig, "alice").await;
        assert_eq!(rig.report(verdict.ticket().expect("a ticket"), report).await, Ok(None));
    }
    assert_eq!(reason(&rig, "alice").await, Reason::Limited);
}

async fn a_concurrency_rule_takes_a_slot_until_its_ticket_is_settled(store: &Store) {
    let rig = store.rule("concurrency", "2", "key = 'attr.user'").await;
    let first = check_key(&rig, "alice").await;
    assert!(rig.allows(alice()).await);
    assert_eq!(reason(&rig, "alice").await, Reason::Limited);

    assert_eq!(rig.report(first.ticket().expect("a ticket"), Report::Untold).await, Ok(None));
    assert_eq!(reason(&rig, "alice").await, Reason::Ok);
    assert_eq!(reason(&rig, "alice").await, Reason::Limited);
    assert_eq!(check_key(rig.at(2 * MINUTE), "alice").await.remaining(), Some(1), "leases end");
}

async fn a_true_cost_replaces_the_estimate(store: &Store) {
    let rig = per_user(store, "100/1h", "true_cost = true").await;
    let verdict = handle(&rig).check_key_with_cost("alice", 40).await;
    assert_eq!(verdict.remaining(), Some(60));
    rig.report(verdict.ticket().expect("a ticket"), Report::Success.costing(10)).await.unwrap();
    assert_eq!(handle(&rig).check_key_with_cost("alice", 0).await.remaining(), Some(90));
}

async fn flagging_and_shadow_rules_let_the_key_pass(store: &Store) {
    for (option, flagged, shadow_refused) in [("action = 'flag'", 1, 0), ("shadow = true", 0, 1)] {
        let rig = per_user(store, "1/1h", option).await;
        for expected in [(0, 0), (flagged, shadow_refused)] {
            let verdict = check_key(&rig, "alice").await;
            assert!(verdict.is_allowed() && verdict.standings().is_empty(), "{verdict:?}");
            assert_eq!((verdict.flagged().count(), verdict.shadow_refused().count()), expected);
        }
    }
}

async fn a_handle_follows_its_rule_through_set_policy(store: &Store) {
    let rig = per_user(store, "5/1h", "").await;
    let rule = rig.limiter.rule("R").unwrap();
    assert_eq!(rule.name(), "r");
    let standing = async || {
        let verdict = rule.check_key("alice").await;
        assert!(verdict.is_allowed());
        verdict.limit().zip(verdict.remaining())
    };
    assert_eq!(standing().await, Some((5, 4)));

    let closed = "{ name = 'closed', key = 'attr.user', limit = '0/1h' }";
    let reload =
        |options: &str| rig.reload(&format!("rule = [{closed}, {{ name = 'r', {options} }}]"));
    reload("key = 'attr.user', limit = '5/1h'");
    assert_eq!(standing().await, Some((5, 3)), "another rule has taken its position");
    reload("key = 'attr.user', limit = '9/1h'");
    assert_eq!(standing().await, Some((9, 6)), "a new count keeps the usage");
    reload("key = 'query.user', limit = '9/1h'");
    assert_eq!(standing().await, Some((9, 8)), "a new key starts afresh");
    assert_eq!(rig.check(Request::new().path("/?user=alice")).await.remaining(), Some(7));

    rig.reload(&format!("rule = [{closed}]"));
    assert_eq!(standing().await, None, "without the rule every key passes");
    assert!(matches!(rule.validate_key("alice"), Err(Error::NotFound(_))));
    assert!(matches!(rig.limiter.rule("r"), Err(Error::NotFound(_))));

    reload("key = 'attr.user', limit = '5/1h'");
    assert_eq!(standing().await, Some((5, 1)), "the rule is back, with its usage");
}

async fn clones_in_parallel_tasks_admit_exactly_the_limit(store: &Store) {
    for algorithm in ALGORITHMS {
        // The limiter is dropped here, and the handle keeps its store open.
        let rule = handle(&store.rule(algorithm, "50/1h", "key = 'attr.user'").await);
        let spawn = |rule: RuleHandle| tokio::spawn(async move { rule.check_key("alice").await });
        let tasks: Vec<_> = (0..200).map(|_| spawn(rule.clone())).collect();
        let mut remaining = Vec::new();
        for task in tasks {
            let verdict = task.await.unwrap();
            if verdict.is_allowed() {
                remaining.push(verdict.remaining().unwrap());
            }
        }
        remaining.sort_unstable();
        assert_eq!(remaining, Vec::from_iter(0..50), "{algorithm}");
    }
}

#[tokio::test]
async fn in_memory_the_future_is_send_and_ready_at_once() {
    fn ready<T>(future: impl Future<Output = T> + Send) -> T {
        future.now_or_never().expect("it is ready at once")
    }
    for (options, refusal) in
        [("", Reason::Limited), ("ban = '1h'", Reason::Banned), ("refund = true", Reason::Limited)]
    {
        let rule = handle(&per_user(&Store::memory(), "2/1h", options).await);
        assert_eq!(ready(rule.check_key("alice")).reason(), Reason::Ok);
        assert_eq!(ready(rule.check_key_with_cost(["alice"], 1)).reason(), Reason::Ok);
        for _ in 0..2 {
            assert!(!ready(rule.check_key(String::from("alice"))).is_allowed(), "{options}");
        }
        assert_eq!(ready(rule.check_key("alice")).reason(), refusal, "{options}");
    }
}

async fn why_usage_and_the_traffic_figures_see_its_decisions(store: &Store) {
    let keep_traffic = if store.is_memory() { "[store]\nkeep_traffic = true" } else { "" };
    for options in ["", keep_traffic] {
        let rig = per_user(store, "3/1h", options).await;
        for _ in 0..3 {
            assert_eq!(reason(&rig, "alice").await, Reason::Ok);
        }
        assert_eq!(reason(&rig, "bob").await, Reason::Ok);
        let code = check_key(&rig, "alice").await.reference().expect("a refusal").to_string();

        let counter = CounterName { rule: "r".into(), key: vec!["alice".into()], ip: None };
        assert_eq!(rig.limiter.usage(&counter).await.unwrap().used, 3);
        for client in [&code, "attr.user=alice"] {
            let findings = rig.limiter.why(client).await.unwrap();
            assert_eq!((findings.blocked, &*findings.usage[0].subject), (true, "attr.user=alice"));
        }

        if options == keep_traffic {
            let traffic = rig.limiter.traffic(Period::Minutes).await;
            for series in [&traffic.all, &traffic.rules["r"]] {
                assert_eq!(
                    (series.admitted.iter().sum(), series.refused.iter().sum()),
                    (4_u64, 1_u64)
                );
            }
            assert_eq!(traffic.most_refused[0].subject, "attr.user=alice");
            assert_eq!(traffic.busiest[0].requests, 4);
        }

        rig.limiter.operator("test").forgive(&code).await.unwrap();
        assert_eq!(check_key(&rig, "alice").await.remaining(), Some(2));
    }
}
