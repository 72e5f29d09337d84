//! Gentler than a refusal or a ban: throttles, flags, shadows and delays.

use tidegate::{Action, Reason, Report, Trail, Verdict};
use tidegate_testkit::eventually;
use tokio::task::JoinHandle;

use crate::rig::{ALGORITHMS, MINUTE, Rig, Store, client, from, wait};

on_each_store!(
    a_throttle_lowers_another_rule_for_a_while_and_never_raises_it,
    a_flagged_request_passes,
    a_flagging_failure_rule_gives_back_only_what_it_reserved,
    a_shadow_counts_as_the_rule_would_and_does_nothing,
    held_requests_pass_in_order_as_they_fit,
    the_queue_is_bounded_and_a_client_that_leaves_frees_its_place,
);

/// Sends a request, and waits until it is held.
fn hold(rig: &Rig, address: &'static str) -> JoinHandle<Verdict> {
    let (held, node) = (rig.limiter.health().held, rig.clone());
    let request = tokio::spawn(async move { node.check(from(address)).await });
    eventually("the request is held", || rig.limiter.health().held > held);
    request
}

async fn a_throttle_lowers_another_rule_for_a_while_and_never_raises_it(store: &Store) {
    let search = "[[rule]]\nname = 'search'\nmatch.path = '/search'\nlimit = '1/1m'\nthrottle = { rule = 'r', limit = 10, for = '15m' }";
    let rig = store.rule("sliding-window", "100/1m", search).await;
    let search = async || rig.reason(client().path("/search")).await;
    assert_eq!((search().await, rig.limit(client()).await), (Reason::Ok, 100));
    assert_eq!(
        (search().await, rig.limit(client()).await, rig.limit(from("192.0.2.1")).await),
        (Reason::Limited, 10, 100)
    );
    for (count, expected) in [("500", 10), ("3", 3), ("100", 10)] {
        rig.set(Some("203.0.113.7"), count, None).await;
        assert_eq!(rig.limit(client()).await, expected);
    }
    rig.at(14 * MINUTE);
    assert_eq!([search().await, search().await], [Reason::Ok, Reason::Limited]);
    assert_eq!(rig.at(15 * MINUTE).limit(client()).await, 100);
    let trail = rig.limiter.audit(Trail::Rules, None, 9).await.unwrap().items;
    assert_eq!((trail.len(), trail[0].action), (1, Action::Throttle));

    assert_eq!([search().await, search().await], [Reason::Ok, Reason::Limited]);
    assert_eq!(
        rig.limiter.operator("test").unset_limit("r", &["203.0.113.7"], true).await.unwrap().len(),
        1
    );
    assert_eq!(rig.limit(client()).await, 100);
}

async fn a_flagged_request_passes(store: &Store) {
    let captcha = "[[rule]]\nname = 'captcha'\nlimit = '2/1m'\naction = 'flag'\nthrottle = { rule = 'r', limit = 4, for = '1h' }";
    let rig = store.rule("sliding-window", "100/1m", captcha).await;
    for (flagged, limit) in [(None, 100), (None, 100), (Some("captcha"), 100), (Some("captcha"), 4)]
    {
        let verdict = rig.check(client()).await;
        assert_eq!(
            (
                verdict.is_allowed(),
                verdict.flagged().next(),
                verdict.limit(),
                verdict.standings().len()
            ),
            (true, flagged, Some(limit), 1)
        );
    }
    assert_eq!(rig.reason(client()).await, Reason::Limited);
}

async fn a_flagging_failure_rule_gives_back_only_what_it_reserved(store: &Store) {
    let rig = store.rule("fixed-window", "2/10m", "failure = true\naction = 'flag'").await;
    rig.fail(2, client()).await;
    for _ in 0..3 {
        assert_eq!(rig.attempt(client(), Report::Success).await.flagged().next(), Some("r"));
    }
    assert_eq!(rig.usage().await, (2, 0));
}

async fn a_shadow_counts_as_the_rule_would_and_does_nothing(store: &Store) {
    for algorithm in ALGORITHMS {
        let harsh = "shadow = true\nban = '1h'\nmax_delay = '5m'\nthrottle = { rule = 'r', limit = 0, for = '1h' }";
        let (shadow, real) =
            (store.rule(algorithm, "3/1m", harsh).await, store.rule(algorithm, "3/1m", "").await);
        for tick in 0..30 {
            let verdict = shadow.at(tick * 7_000).check(client()).await;
            assert!(verdict.is_allowed() && verdict.rule().is_none());
            assert_eq!(
                verdict.shadow_refused().next().is_none(),
                real.at(tick * 7_000).allows(client()).await,
                "{algorithm}"
            );
        }
        assert!(shadow.limiter.audit(Trail::Rules, None, 1).await.unwrap().items.is_empty());
    }
    let rig = store
        .rule("sliding-window", "3/1m", "shadow = true\nkey = 'json.user'\non_missing = 'deny'")
        .await;
    for request in [client(), client().body(b"{broken")] {
        let verdict = rig.check(request).await;
        assert_eq!((verdict.is_allowed(), verdict.shadow_refused().next()), (true, Some("r")));
    }
}

async fn held_requests_pass_in_order_as_they_fit(store: &Store) {
    let rig = store.rule("token-bucket", "1/1s", "max_delay = '3s'").await;
    assert!(rig.allows(client()).await);
    let held = [(); 3].map(|()| hold(&rig, "203.0.113.7"));
    assert_eq!(wait(&rig.check(client()).await), 1_000, "a fourth could not pass in time");
    for (second, request) in (1..).zip(held) {
        assert!(!request.is_finished());
        rig.at(second * 1_000);
        assert!(request.await.unwrap().is_allowed());
    }
    assert_eq!(rig.limiter.health().held, 0);

    let strict = store
        .rule("token-bucket", "1/1s", "max_delay = '3s'\n[[rule]]\nname = 'now'\nlimit = '1/2s'")
        .await;
    assert_eq!(strict.passes(2).await, 1, "a rule with no max_delay refuses at once");
    let slow = store.rule("sliding-window", "1/4s", "max_delay = '3s'").await;
    assert_eq!(slow.passes(2).await, 1, "so does a wait that is too long");
}

async fn the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(store: &Store) {
    let rig = store.rule("sliding-window", "1/1s", "max_delay = '1s'\nmax_queue = 2").await;
    for address in ["192.0.2.1", "192.0.2.2", "192.0.2.3"] {
        assert!(rig.allows(from(address)).await);
    }
    let (leaves, outrun) = (hold(&rig, "192.0.2.1"), hold(&rig, "192.0.2.2"));
    assert_eq!(rig.reason(from("192.0.2.3")).await, Reason::Limited);
    leaves.abort();
    assert!(leaves.await.is_err());
    let third = hold(&rig, "192.0.2.3");

    rig.set(Some("192.0.2.2"), "0", None).await;
    rig.at(1_000);
    assert_eq!(
        [third.await.unwrap().is_allowed(), outrun.await.unwrap().is_allowed()],
        [true, false]
    );
}
