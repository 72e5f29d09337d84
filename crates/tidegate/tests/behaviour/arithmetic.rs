//! What each algorithm admits.

use futures_util::future::join_all;
use tidegate::Reason;

use crate::rig::{ALGORITHMS, Store, client, from, wait};

const DAY: u64 = 86_400_000;

on_each_store!(
    a_rested_bucket_holds_its_burst_and_no_more,
    a_limit_of_one_passes_one,
    a_limit_of_zero_refuses_everything,
    sliding_algorithms_have_no_edge,
    a_bucket_stops_counting_a_period_after_its_latest_hit,
    a_fixed_window_opens_at_its_first_hit,
    calendar_windows_follow_the_zone,
    costs_fit_or_use_nothing,
    cost_zero_looks_and_passes,
    odd_rates_do_not_drift,
    extreme_limits_do_not_overflow,
    a_steady_client_under_the_rate_is_never_refused,
    refusals_use_nothing,
    rules_are_charged_all_or_nothing,
    parallel_requests_each_get_their_own_remaining,
    a_clock_that_steps_back_gives_nothing,
    the_tightest_rule_is_named,
);

async fn a_rested_bucket_holds_its_burst_and_no_more(store: &Store) {
    let rig = store.rule("token-bucket", "5/s", "").await;
    assert_eq!(rig.passes(6).await, 5);
    assert_eq!(rig.at(2_000).passes(7).await, 5);
}

async fn a_limit_of_one_passes_one(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "1/1m", "").await;
        assert!(rig.allows(client()).await && !rig.allows(client()).await, "{algorithm}");
        assert!(rig.allows(from("203.0.113.8")).await, "{algorithm}");
    }
}

async fn a_limit_of_zero_refuses_everything(store: &Store) {
    for algorithm in ALGORITHMS {
        let verdict = store.rule(algorithm, "0/1m", "").await.check(client()).await;
        assert_eq!(
            (verdict.reason(), verdict.retry_after()),
            (Reason::TooCostly, None),
            "{algorithm}"
        );
    }
}

async fn sliding_algorithms_have_no_edge(store: &Store) {
    for algorithm in ["sliding-window", "sliding-log"] {
        let rig = store.rule(algorithm, "10/1m", "").await;
        assert_eq!(rig.at(59_000).passes(10).await, 10);
        assert_eq!(wait(&rig.at(61_000).check(client()).await), 58_000);
        assert_eq!(rig.at(118_999).passes(1).await, 0);
        assert_eq!(rig.at(119_000).passes(11).await, 10);
    }
}

async fn a_bucket_stops_counting_a_period_after_its_latest_hit(store: &Store) {
    let rig = store.rule("sliding-window", "6/1m", "buckets = 2").await;
    assert_eq!(
        [rig.passes(2).await, rig.at(20_000).passes(1).await, rig.at(30_000).passes(4).await],
        [2, 1, 3]
    );
    assert_eq!([rig.at(79_999).passes(1).await, rig.at(80_000).passes(4).await], [0, 3]);
}

async fn a_fixed_window_opens_at_its_first_hit(store: &Store) {
    let rig = store.rule("fixed-window", "3/1m", "").await;
    assert_eq!([rig.at(10_000).passes(1).await, rig.at(69_999).passes(3).await], [1, 2]);
    assert_eq!([rig.at(75_000).passes(4).await, rig.at(134_999).passes(1).await], [3, 0]);
}

async fn calendar_windows_follow_the_zone(store: &Store) {
    for (period, ends) in [
        ("day", 16 * 3_600_000),
        ("week", 7 * DAY - 8 * 3_600_000),
        ("month", 25 * DAY - 8 * 3_600_000),
    ] {
        let rule =
            format!("{{ name = 'r', algorithm = 'calendar-window', limit = '2 per {period}' }}");
        let rig = store.open(&format!("timezone = 'Asia/Shanghai'\nrule = [{rule}]")).await;
        assert_eq!(rig.passes(2).await, 2);
        assert_eq!(wait(&rig.check(client()).await), ends, "{period}");
        assert_eq!([rig.at(ends - 1).passes(1).await, rig.at(ends).passes(3).await], [0, 2]);
    }
}

async fn costs_fit_or_use_nothing(store: &Store) {
    use Reason::{Limited, Ok, TooCostly};
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "10/1h", "").await;
        let steps = [
            (11, TooCostly, 10),
            (7, Ok, 3),
            (4, Limited, 3),
            (3, Ok, 0),
            (1, Limited, 0),
            (4, Limited, 0),
            (u64::MAX, TooCostly, 0),
        ];
        for (cost, reason, remaining) in steps {
            let verdict = rig.check(client().cost(cost)).await;
            assert_eq!(
                (verdict.reason(), verdict.remaining()),
                (reason, Some(remaining)),
                "{algorithm} {cost}"
            );
            assert_eq!(verdict.retry_after().is_some(), reason == Limited);
        }
        let rig = store.rule(algorithm, "100000/1h", "cost = 20000").await;
        assert_eq!(rig.passes(6).await, 5, "{algorithm}");
    }
}

async fn cost_zero_looks_and_passes(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "2/1m", "").await;
        assert_eq!(rig.check(client().cost(0)).await.remaining(), Some(2));
        assert_eq!(rig.passes(3).await, 2);
        let look = rig.check(client().cost(0)).await;
        assert_eq!((look.is_allowed(), look.remaining()), (true, Some(0)), "{algorithm}");
    }
}

async fn odd_rates_do_not_drift(store: &Store) {
    let rig = store.rule("token-bucket", "7 per 3s", "").await;
    let mut passed = 0;
    for tick in 0..=1_500 {
        passed += rig.at(tick * 200).passes(1).await;
    }
    assert_eq!(passed, 7 + 700);
}

async fn extreme_limits_do_not_overflow(store: &Store) {
    const TRILLION: u64 = 1_000_000_000_000;
    for algorithm in ["sliding-window", "sliding-log", "fixed-window", "token-bucket"] {
        let rig = store.rule(algorithm, "1/30d", "").await;
        assert_eq!(rig.passes(1).await, 1);
        assert_eq!(wait(&rig.at(1).check(client()).await), 30 * DAY - 1, "{algorithm}");
        assert_eq!(rig.at(30 * DAY).passes(2).await, 1, "{algorithm}");
    }
    for algorithm in ["sliding-window", "fixed-window", "calendar-window", "token-bucket"] {
        let rig = store.rule(algorithm, "1000000000000/month", "").await;
        assert_eq!(rig.check(client().cost(TRILLION - 1)).await.remaining(), Some(1));
        assert_eq!(rig.passes(2).await, 1, "{algorithm}");
    }
    let rig = store.rule("token-bucket", "1000000000000/366d", "").await;
    assert!(rig.allows(client().cost(TRILLION)).await);
    assert_eq!(rig.at(122 * DAY).check(client().cost(0)).await.remaining(), Some(TRILLION / 3));
}

async fn a_steady_client_under_the_rate_is_never_refused(store: &Store) {
    let rig = store.rule("token-bucket", "5 per second", "burst = 3").await;
    for tick in 0..100 {
        assert!(rig.at(tick * 250).allows(client()).await);
    }
    assert_eq!(rig.at(60_000).passes(5).await, 3);
}

async fn refusals_use_nothing(store: &Store) {
    for algorithm in ["sliding-window", "sliding-log", "fixed-window"] {
        let rig = store.rule(algorithm, "2/5s", "").await;
        let mut passed = Vec::new();
        for second in 0..=11 {
            passed.extend(rig.at(second * 1000).allows(client()).await.then_some(second));
        }
        assert_eq!(passed, [0, 1, 5, 6, 10, 11], "{algorithm}");
    }
}

async fn rules_are_charged_all_or_nothing(store: &Store) {
    let user = "{ name = 'user', key = 'attr.user', limit = '2/1m' }";
    let site = "{ name = 'site', key = 'global', limit = '10/1m', algorithm = 'token-bucket' }";
    for rules in [[user, site], [site, user]] {
        let rig = store.open(&format!("rule = [{}]", rules.join(","))).await;
        let parallel = (0..50).map(|_| {
            let rig = rig.clone();
            tokio::spawn(async move { rig.allows(client().attr("user", "alice")).await })
        });
        assert_eq!(
            join_all(parallel)
                .await
                .into_iter()
                .filter(|allowed| *allowed.as_ref().unwrap())
                .count(),
            2
        );
        let look = rig.check(client().attr("user", "bob").cost(0)).await;
        let remaining: Vec<_> = look
            .standings()
            .iter()
            .map(|standing| (standing.rule(), standing.remaining()))
            .collect();
        assert_eq!(remaining, [("user", 2), ("site", 8)]);
    }
}

async fn parallel_requests_each_get_their_own_remaining(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "10/1h", "").await;
        let parallel = (0..200).map(|_| {
            let rig = rig.clone();
            tokio::spawn(async move { rig.check(client()).await })
        });
        let verdicts = join_all(parallel).await.into_iter().map(Result::unwrap);
        let mut remaining: Vec<u64> = verdicts
            .filter(|verdict| verdict.is_allowed())
            .filter_map(|verdict| verdict.remaining())
            .collect();
        remaining.sort_unstable();
        assert_eq!(remaining, (0..10).collect::<Vec<_>>(), "{algorithm}");
    }
}

async fn a_clock_that_steps_back_gives_nothing(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "4/1m", "").await;
        assert_eq!(rig.at(600_000).passes(2).await, 2);
        assert_eq!(rig.at(0).passes(9).await, 2, "{algorithm}");
        let waited = wait(&rig.check(client()).await);
        assert_eq!(
            waited,
            if algorithm == "token-bucket" { 615_000 } else { 660_000 },
            "{algorithm}"
        );
        assert_eq!(
            [
                rig.at(600_000).passes(1).await,
                rig.at(waited - 1).passes(1).await,
                rig.at(waited).passes(1).await
            ],
            [0, 0, 1]
        );
    }
}

async fn the_tightest_rule_is_named(store: &Store) {
    let rig = store
        .open("rule = [{ name = 'second', limit = '2/1s' }, { name = 'hour', limit = '4/1h' }]")
        .await;
    assert_eq!(rig.check(client()).await.rule(), Some("second"));
    assert_eq!(rig.at(1_000).passes(1).await + rig.at(2_000).passes(2).await, 3);
    let refused = rig.check(client()).await;
    assert_eq!(
        (refused.rule(), refused.limit(), wait(&refused)),
        (Some("hour"), Some(4), 3_598_000)
    );
    assert_eq!(refused.standings().len(), 2);
}
