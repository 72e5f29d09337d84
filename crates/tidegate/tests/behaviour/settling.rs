//! Slots, true costs and refunds.

use futures_util::future::join_all;
use http::StatusCode;
use tidegate::{Error, Reason, Report};

use crate::rig::{ALGORITHMS, MINUTE, Store, client, headers, wait};

on_each_store!(
    parallel_requests_get_exactly_the_slots,
    a_lease_frees_a_slot_and_a_late_report_frees_no_other,
    a_held_request_takes_the_next_free_slot,
    the_true_cost_replaces_the_estimate,
    a_bucket_pays_off_a_debt_in_full,
    a_slow_response_is_refunded_to_a_bucket_that_is_in_use,
    a_refund_takes_the_newest_hits,
);

async fn parallel_requests_get_exactly_the_slots(store: &Store) {
    let rig = store.rule("concurrency", "3", "ban = '1h'").await;
    let verdicts = join_all((0..50).map(|_| rig.check(client().cost(100)))).await;
    let tickets: Vec<_> = verdicts.iter().filter_map(|verdict| verdict.ticket()).collect();
    let refused = rig.check(client()).await;
    assert_eq!((tickets.len(), refused.reason(), wait(&refused)), (3, Reason::Limited, 1_000));

    rig.report(tickets[0], Report::Untold).await.unwrap();
    assert_eq!(rig.report(tickets[0], Report::Untold).await, Err(Error::AlreadySettled));
    let mut attempt = rig.limiter.attempt(&client()).await.unwrap();
    assert!(attempt.verdict().is_allowed() && !rig.allows(client()).await);
    attempt.take_slots().unwrap().free().await;
    assert_eq!(rig.passes(3).await, 1);
}

async fn a_lease_frees_a_slot_and_a_late_report_frees_no_other(store: &Store) {
    let rig = store.rule("concurrency", "1", "lease = '10s'").await;
    let lost = rig.ticket(client()).await;
    assert_eq!(wait(&rig.at(9_999).check(client()).await), 1);
    assert!(rig.at(10_000).allows(client()).await);
    rig.report(&lost, Report::Untold).await.unwrap();
    assert!(!rig.allows(client()).await);
}

async fn a_held_request_takes_the_next_free_slot(store: &Store) {
    let rig = store.rule("concurrency", "1", "max_delay = '500ms'").await;
    let first = rig.ticket(client()).await;
    let free_it = async {
        while rig.limiter.health().held == 0 {
            tokio::task::yield_now().await;
        }
        rig.report(&first, Report::Untold).await.unwrap();
        rig.at(10);
    };
    assert!(tokio::join!(rig.allows(client()), free_it).0);
}

async fn the_true_cost_replaces_the_estimate(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store
            .rule(algorithm, "100/1h", "cost = 40\ntrue_cost = 'X-Tokens'\nrefund = true")
            .await;
        let (tokens, none) = (headers(&[("x-tokens", "7")]), headers(&[]));
        for (ending, used) in [
            (Report::Success.costing(10), 10),
            (Report::Response(StatusCode::OK, &tokens).into(), 17),
            (Report::Response(StatusCode::BAD_GATEWAY, &tokens).costing(99), 17),
            (Report::Unanswered.into(), 17),
            (Report::Response(StatusCode::NOT_FOUND, &none).into(), 57),
            (Report::Untold.costing(u64::MAX), 1_000_000_000_000),
        ] {
            rig.report(&rig.ticket(client()).await, ending).await.unwrap();
            assert_eq!(rig.usage().await.0, used, "{algorithm} {ending:?}");
        }
        assert_eq!(rig.reason(client()).await, Reason::Limited);
    }
}

#[tokio::test]
async fn a_length_costs_nothing_when_no_body_is_sent() {
    let rig =
        Store::memory().rule("sliding-window", "1000/1h", "true_cost = 'Content-Length'").await;
    let length = headers(&[("content-length", "600")]);
    for (method, status, used) in [
        ("HEAD", StatusCode::OK, 0),
        ("GET", StatusCode::NOT_MODIFIED, 0),
        ("GET", StatusCode::OK, 600),
    ] {
        assert!(
            rig.attempt(client().method(method), Report::Response(status, &length))
                .await
                .is_allowed()
        );
        assert_eq!(rig.usage().await.0, used);
    }
    let rig = Store::memory().rule("sliding-window", "1000/1h", "refund = true").await;
    assert!(matches!(
        rig.limiter.report_unreserved(&client(), Report::Untold.costing(5)).await,
        Err(Error::NotFound(_))
    ));
}

async fn a_bucket_pays_off_a_debt_in_full(store: &Store) {
    let rig = store.rule("token-bucket", "10/1m", "true_cost = true").await;
    rig.report(&rig.ticket(client()).await, Report::Success.costing(49)).await.unwrap();
    assert_eq!(wait(&rig.check(client()).await), 4 * MINUTE);
    assert!(!rig.at(4 * MINUTE - 1).allows(client()).await);
    assert_eq!(rig.at(4 * MINUTE).passes(5).await, 1);
}

async fn a_slow_response_is_refunded_to_a_bucket_that_is_in_use(store: &Store) {
    let rig = store.rule("token-bucket", "60/1m", "true_cost = true").await;
    assert!(rig.allows(client().cost(40)).await);
    let slow = rig.ticket(client().cost(10)).await;
    rig.at(20_000).report(&slow, Report::Success.costing(2)).await.unwrap();
    assert_eq!(rig.usage().await.0, 40 + 2 - 20);
}

async fn a_refund_takes_the_newest_hits(store: &Store) {
    let rig = store.rule("sliding-log", "10/1m", "").await;
    for second in 0..4 {
        assert!(rig.at(second * 1_000).allows(client().cost(2)).await);
    }
    rig.limiter.refund(&client().cost(5)).await.unwrap();
    assert_eq!([rig.usage().await.0, rig.at(MINUTE).usage().await.0], [3, 1]);
    rig.limiter.refund(&client().cost(5)).await.unwrap();
    assert_eq!(rig.passes(20).await, 10);
}
