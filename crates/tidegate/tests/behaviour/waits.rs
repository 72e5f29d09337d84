//! Honest waits, and the headers that carry them.

use http::HeaderMap;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::rig::{ALGORITHMS, START, Store, client, headers, wait};

on_each_store!(
    advertised_waits_are_exact,
    no_span_of_one_period_holds_more_than_the_count,
    retry_after_rounds_up,
    a_remembered_refusal_does_not_hide_a_longer_wait,
    headers_say_the_limit_and_keep_the_upstreams,
);

/// The same values in every run.
fn seeded<S: Strategy>(cases: usize, strategy: S) -> Vec<S::Value> {
    let mut runner = TestRunner::deterministic();
    (0..cases).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

async fn advertised_waits_are_exact(store: &Store) {
    let rule = (prop::sample::select(&ALGORITHMS[..]), 4..60u64, 1_000..90_000u64);
    let requests = prop::collection::vec((0..700u64, 1..=4u64), 60);
    let mut checked = 0;
    for (rules, requests) in seeded(60, (prop::collection::vec(rule, 1..=3), requests)) {
        let rules = rules.iter().enumerate().map(|(index, (algorithm, count, period))| {
            let period = if *algorithm == "calendar-window" { 60_000 } else { *period };
            format!("[[rule]]\nname = 'r{index}'\nalgorithm = '{algorithm}'\nlimit = '{count}/{period}ms'\n")
        });
        let policy: String = rules.collect();
        let (rig, mut now) = (store.open(&policy).await, 0);
        for (elapsed, cost) in requests {
            now += elapsed;
            let verdict = rig.at(now).check(client().cost(cost)).await;
            if !verdict.is_allowed() {
                now += wait(&verdict);
                assert_eq!(wait(&rig.at(now - 1).check(client().cost(cost)).await), 1, "{policy}");
                assert!(rig.at(now).allows(client().cost(cost)).await, "{policy}");
                checked += 1;
            }
        }
    }
    assert!(checked > 500, "{checked}");
}

async fn no_span_of_one_period_holds_more_than_the_count(store: &Store) {
    for (count, gaps) in seeded(20, (1..50usize, prop::collection::vec(0..60u64, 200))) {
        for algorithm in ["sliding-window", "sliding-log"] {
            let rig = store.rule(algorithm, &format!("{count}/1s"), "").await;
            let (mut now, mut admitted) = (0, Vec::new());
            for gap in &gaps {
                now += gap;
                let has_room = admitted.iter().filter(|hit| *hit + 1000 > now).count() < count;
                let allowed = rig.at(now).allows(client()).await;
                let is_exact = algorithm == "sliding-log" || count <= 20;
                assert!(
                    if is_exact { allowed == has_room } else { has_room || !allowed },
                    "{algorithm} {count}"
                );
                admitted.extend(allowed.then_some(now));
            }
        }
    }
}

async fn retry_after_rounds_up(store: &Store) {
    let rig = store.rule("sliding-window", "1/10s", "").await;
    assert_eq!(rig.passes(1).await, 1);
    for (left, seconds) in [(2_400, "3"), (2_000, "2"), (200, "1")] {
        let mut answer = HeaderMap::new();
        rig.at(10_000 - left).check(client()).await.write_headers(&mut answer);
        assert_eq!(answer["retry-after"], seconds);
    }
}

async fn a_remembered_refusal_does_not_hide_a_longer_wait(store: &Store) {
    let rules = "{ name = 'all', limit = '1/1s' }, { name = 'export', match = { path = '/export' }, limit = '1/1h' }";
    let rig = store.open(&format!("rule = [{rules}]")).await;
    assert!(rig.allows(client().path("/export")).await);
    assert_eq!(wait(&rig.check(client().path("/")).await), 1_000);
    assert_eq!(wait(&rig.at(100).check(client().path("/")).await), 900);
    assert_eq!(wait(&rig.check(client().path("/export")).await), 3_599_900);
}

async fn headers_say_the_limit_and_keep_the_upstreams(store: &Store) {
    let rules = "{ name = 'hour', limit = '100/1h' }, { name = 'burst', limit = '4/2s', algorithm = 'token-bucket' }";
    let rig = store.open(&format!("rule = [{rules}]")).await;
    assert_eq!(rig.passes(1).await, 1);
    let mut answer = headers(&[("ratelimit", "\"site\";r=9"), ("x-ratelimit-remaining", "9")]);
    rig.at(10_000).check(client()).await.write_headers(&mut answer);

    let lists: Vec<_> = answer.get_all("ratelimit").iter().collect();
    assert_eq!(lists, ["\"site\";r=9", "\"burst\";r=3;t=1, \"hour\";r=98;t=3590"]);
    assert_eq!(answer["ratelimit-policy"], "\"burst\";q=4;w=2, \"hour\";q=100;w=3600");
    for list in [lists[1], &answer["ratelimit-policy"]] {
        assert_eq!(sfv::Parser::new(list).parse::<sfv::List>().unwrap().len(), 2);
    }
    assert_eq!([&answer["x-ratelimit-limit"], &answer["x-ratelimit-remaining"]], ["4", "3"]);
    assert_eq!(answer["x-ratelimit-reset"], (START / 1000 + 11).to_string());
    assert!(!answer.contains_key("retry-after"));
}
