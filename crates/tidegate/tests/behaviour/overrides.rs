//! Limits that change: overrides, attrs and reloads.

use std::time::Duration;

use tidegate::{Action, KeyLimit, Reason, Report, SubjectAttrs, Trail};

use crate::rig::{ALGORITHMS, MINUTE, Rig, Store, client, from, headers, wait};

on_each_store!(
    usage_is_kept_when_a_limit_is_lowered_and_raised,
    a_shorter_period_applies_at_once_and_a_longer_one_revives_nothing,
    an_unchanged_policy_grants_nothing_and_a_new_identity_starts_afresh,
    overrides_rank_as_documented,
    a_timed_override_sits_above_a_lasting_one,
    a_buckets_rate_and_burst_scale_together,
    a_reservation_is_given_back_whatever_the_count_has_become,
    overrides_load_in_bulk_or_not_at_all,
    attrs_give_plans_and_customers_to_keys,
    explain_gives_each_rule_its_reason_and_charges_nothing,
);

const CLIENT: Option<&str> = Some("203.0.113.7");

fn rule(algorithm: &str, limit: &str) -> String {
    format!("rule = [{{ name = 'r', algorithm = '{algorithm}', limit = '{limit}' }}]")
}

async fn attach(rig: &Rig, subject: &str, attrs: &[(&str, &str)]) {
    let attrs = attrs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
    rig.limiter
        .operator("test")
        .set_attrs(&[SubjectAttrs { subject: subject.into(), attrs }])
        .await
        .unwrap();
}

async fn usage_is_kept_when_a_limit_is_lowered_and_raised(store: &Store) {
    for (algorithm, way) in ALGORITHMS
        .into_iter()
        .flat_map(|algorithm| ["key", "rule", "reload"].map(|way| (algorithm, way)))
    {
        let rig = store.rule(algorithm, "100/1h", "").await;
        let change = async |count: &str| match way {
            "reload" => drop(rig.reload(&rule(algorithm, &format!("{count}/1h")))),
            _ => rig.set(CLIENT.filter(|_| way == "key"), count, None).await,
        };
        assert_eq!(rig.passes(80).await, 80);
        change("50").await;
        let refused = rig.check(client()).await;
        assert_eq!(
            (refused.reason(), refused.limit(), refused.remaining()),
            (Reason::Limited, Some(50), Some(0)),
            "{algorithm} {way}"
        );
        assert!(wait(&refused) <= 60 * MINUTE);
        change("120").await;
        assert_eq!(rig.passes(50).await, 40, "{algorithm} {way}");
    }
}

async fn a_shorter_period_applies_at_once_and_a_longer_one_revives_nothing(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "3/1h", "").await;
        assert_eq!(rig.passes(4).await, 3);
        assert!(
            wait(&rig.reload(&rule(algorithm, "3/1m")).check(client()).await) <= MINUTE,
            "{algorithm}"
        );
        assert_eq!(rig.at(MINUTE).passes(4).await, 3, "{algorithm}");
        assert_eq!(
            rig.at(2 * MINUTE).reload(&rule(algorithm, "3/1h")).passes(4).await,
            3,
            "{algorithm}"
        );
    }
}

async fn an_unchanged_policy_grants_nothing_and_a_new_identity_starts_afresh(store: &Store) {
    for algorithm in ALGORITHMS {
        let (rig, mut passed) = (store.rule(algorithm, "3/1h", "").await, 0);
        for tick in 0..100 {
            passed += rig.at(tick * 300).reload(&rule(algorithm, "3/1h")).passes(1).await;
        }
        assert_eq!(passed, 3, "{algorithm}");
        assert_eq!(
            rig.reload(&rule(algorithm, "3/1h").replace("'r'", "'renamed'")).passes(4).await,
            3
        );
    }
}

async fn overrides_rank_as_documented(store: &Store) {
    let whens = "when = [{ match.path = '/pro/**', limit = 1000 }, { match.path = '/pro/x', limit = 7 }, { match.method = 'PUT', scale = 0.5 }]";
    let rig = store.rule("sliding-window", "100/1m", whens).await;
    let limits = async || {
        [
            rig.limit(client()).await,
            rig.limit(client().path("/pro/x")).await,
            rig.limit(client().method("PUT")).await,
            rig.limit(from("192.0.2.1")).await,
        ]
    };
    assert_eq!(limits().await, [100, 1000, 50, 100]);
    for (key, count, expected) in [
        (None, "200%", [200, 2000, 100, 200]),
        (None, "40", [40, 40, 20, 40]),
        (CLIENT, "0.1%", [1, 1, 1, 40]),
        (CLIENT, "50%", [20, 20, 10, 40]),
        (CLIENT, "300", [300, 300, 300, 40]),
        (None, "0", [300, 300, 300, 0]),
    ] {
        rig.set(key, count, None).await;
        assert_eq!(limits().await, expected, "{key:?} {count}");
    }
}

async fn a_timed_override_sits_above_a_lasting_one(store: &Store) {
    let rig = store.rule("sliding-window", "100/1m", "").await;
    let unset = async |only_timed| {
        rig.limiter
            .operator("test")
            .unset_limit("r", &["::ffff:203.0.113.7"], only_timed)
            .await
            .map(|gone| gone.len())
    };
    rig.set(CLIENT, "10", Some(15)).await;
    rig.set(CLIENT, "500", None).await;
    assert_eq!(
        [rig.at(15 * MINUTE - 1).limit(client()).await, rig.at(15 * MINUTE).limit(client()).await],
        [10, 500]
    );
    rig.set(CLIENT, "10%", Some(15)).await;
    assert_eq!(
        (
            rig.limit(client()).await,
            rig.limiter.limits(Some("R"), None, 9).await.unwrap().items.len()
        ),
        (50, 2)
    );

    assert_eq!((unset(true).await, rig.limit(client()).await), (Ok(1), 500));
    assert_eq!(rig.reload(&rule("token-bucket", "9/1m")).limit(client()).await, 500);
    assert_eq!((unset(false).await, rig.limit(client()).await), (Ok(1), 9));
    assert!(unset(false).await.is_err());
    let trail = rig.limiter.audit(Trail::Operators, None, 9).await.unwrap().items;
    assert_eq!(
        (trail.len(), trail[0].action, trail[0].detail.as_deref()),
        (5, Action::LimitUnset, Some("500"))
    );
}

async fn a_buckets_rate_and_burst_scale_together(store: &Store) {
    let rig = store.rule("token-bucket", "60/1m", "burst = 10").await;
    rig.set(None, "50%", None).await;
    assert_eq!((rig.passes(10).await, wait(&rig.check(client()).await)), (5, 2_000));
}

async fn a_reservation_is_given_back_whatever_the_count_has_become(store: &Store) {
    let rig = store.rule("sliding-window", "100/10m", "failure = true").await;
    let ticket = rig.ticket(client()).await;
    rig.at(500).fail(1, client()).await;
    rig.set(None, "5", None).await;
    assert_eq!((rig.report(&ticket, Report::Success).await, rig.usage().await), (Ok(None), (1, 0)));
}

async fn overrides_load_in_bulk_or_not_at_all(store: &Store) {
    let rig = store.rule("sliding-log", "100/1m", "key = 'attr.customer'").await;
    let operator = rig.limiter.operator("billing");
    let mut limits: Vec<KeyLimit> =
        (0..3_000).map(|number| KeyLimit::new([format!("c{number}")], number, None)).collect();
    for (wrong, cause) in [
        (KeyLimit::new(["c"], "5/1m", None), "only the count"),
        (KeyLimit::new(["c"], "10000001", None), "at most 10000000"),
        (KeyLimit::new([""], "5", None), "is empty"),
        (KeyLimit::new(["c"], "5", Some(Duration::ZERO)), "from 1 ms"),
    ] {
        limits.push(wrong);
        let error = operator.set_limits("r", &limits).await.unwrap_err().to_string();
        assert!(error.starts_with("item 3001: ") && error.contains(cause), "{error}");
        limits.pop();
    }
    let twice = [KeyLimit::new(["c"], 5, None), KeyLimit::new(["c"], 500, None)];
    assert!(
        operator
            .set_limits("r", &twice)
            .await
            .unwrap_err()
            .to_string()
            .contains("attr.customer=c is given twice")
    );
    assert!(rig.limiter.limits(None, None, 1).await.unwrap().items.is_empty());

    operator.set_limits("r", &limits).await.unwrap();
    assert_eq!(
        [
            rig.limit(client().attr("customer", "c2999")).await,
            rig.limit(client().attr("customer", "c3000")).await
        ],
        [2_999, 100]
    );
    let trail = rig.limiter.audit(Trail::Operators, None, 9).await.unwrap().items;
    assert_eq!((trail.len(), trail[0].detail.as_deref()), (1, Some("3000 at once")));
}

async fn attrs_give_plans_and_customers_to_keys(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "2/1m",
            "key = 'attr.customer'\nwhen = [{ match.attr.plan = 'pro', limit = 4 }]",
        )
        .await;
    attach(&rig, "header.X-Api-Key=k1", &[("customer", "acme")]).await;
    attach(&rig, "header.x-api-key=k2", &[("Attr.Customer", "acme")]).await;
    attach(&rig, "header.x-api-key=k3", &[("customer", "tiny"), ("plan", "free")]).await;
    attach(&rig, "attr.customer=acme", &[("plan", "pro")]).await;
    attach(&rig, "192.0.0.0/8", &[("plan", "free")]).await;
    attach(&rig, "192.0.2.0/24", &[("plan", "pro")]).await;
    let [k1, k2, k3] = ["k1", "k2", "k3"].map(|key| headers(&[("x-api-key", key)]));
    for (key, remaining) in [(&k1, 3), (&k2, 2), (&k3, 1), (&k1, 1)] {
        assert_eq!(rig.check(client().headers(key)).await.remaining(), Some(remaining));
    }
    let limits = [
        from("192.0.2.1"),
        from("192.0.3.1"),
        from("192.0.2.1").headers(&k3),
        client().headers(&k1).attr("plan", "free"),
    ];
    for (request, limit) in limits.into_iter().zip([4, 2, 2, 2]) {
        assert_eq!(rig.limit(request).await, limit);
    }

    rig.limiter.operator("test").ban(&["attr.customer=acme"], None).await.unwrap();
    assert_eq!(rig.reason(client().headers(&k2)).await, Reason::Banned);
    assert_eq!(
        rig.limiter
            .operator("test")
            .unset_attrs("header.x-api-key=k2", &["customer"])
            .await
            .unwrap()
            .len(),
        1
    );
    assert!(rig.allows(client().headers(&k2)).await);
    assert_eq!(
        (
            rig.limiter.attrs(None, 99).await.unwrap().items.len(),
            rig.limiter.attrs_of("header.x-api-key=k3").await.unwrap().len()
        ),
        (6, 2)
    );
}

async fn explain_gives_each_rule_its_reason_and_charges_nothing(store: &Store) {
    let others = "[[rule]]\nname = 'posts'\nmatch.method = 'POST'\nlimit = '1/1m'
                  [[rule]]\nname = 'public'\nexcept.path = '/x'\nlimit = '1/1m'
                  [[rule]]\nname = 'keyed'\nkey = 'bearer'\non_missing = 'skip'\nlimit = '1/1m'";
    let rig = store
        .rule(
            "fixed-window",
            "100/1m",
            &format!("when = [{{ between = '00:00-06:00', limit = 500 }}]\n{others}"),
        )
        .await;
    rig.set(CLIENT, "1%", Some(15)).await;
    let request = || client().method("GET").path("/x");
    for used in 0..=5 {
        let explained = rig.limiter.explain(&request()).await.unwrap();
        let checked = rig.check(request()).await;
        let said = |verdict: &tidegate::Verdict| (verdict.reason(), verdict.standings().to_vec());
        assert_eq!(said(&explained.verdict), said(&checked));
        let key = &explained.analysis.rules[0].keys[0];
        assert_eq!((key.subject.as_str(), key.limit, key.used), ("203.0.113.7", 5, used));
        assert_eq!(
            key.sources,
            [
                "500 by the `when` that holds from 00:00 to 06:00 (UTC)",
                "1% by an override for the key until 2030-01-07T00:15:00Z"
            ]
        );
        let reasons: Vec<&str> =
            explained.analysis.rules.iter().filter_map(|rule| rule.why_not.as_deref()).collect();
        let expected = [
            "the method does not match: it is for POST requests",
            "it makes an exception of requests to /x",
            "the request has no bearer, so the rule is skipped",
        ];
        assert_eq!(reasons, expected);
    }
}
