//! Reference codes, `why` and `forgive`, and the figures on the traffic.

use tidegate::{Error, KeyLimit, Period, Reason, Reference, Report, Request, SubjectAttrs};

use crate::rig::{MINUTE, Rig, Store, client, from, headers};

on_each_store!(
    forgiving_leaves_a_quota_unless_it_is_told_otherwise,
    a_trap_blocks_only_those_whom_it_has_banned,
    why_says_when_the_answer_depends_on_the_plan,
    why_follows_a_key_to_its_customer,
    an_override_takes_effect_however_its_key_is_written_or_is_an_error,
    a_code_finds_and_lifts_all_that_blocks_a_client,
    one_key_finds_the_rest_but_forgives_no_stranger,
    traffic_is_exact_and_kept_for_a_day,
    forgiving_goes_by_the_requests_own_count_and_spares_what_all_share
);

const RULES: &str = "rule = [
    { name = 'pages', limit = '100/1h' },
    { name = 'area', match.path = '/area', key = 'subnet', limit = '1/1h', ban = '1h' },
    { name = 'api', key = 'attr.user', on_missing = 'skip', limit = '50/1h' },
    { name = 'bursts', match.path = '/burst', key = 'attr.user', limit = '1/1h', throttle = { rule = 'api', limit = 1, for = '1h' } },
    { name = 'login', match.path = '/login', key = ['ip', 'attr.user'], failure = true, limit = '1/1h', ban = '1h' },
]";

async fn code(rig: &Rig, request: Request<'_>) -> String {
    rig.check(request).await.reference().expect("a refusal").to_string()
}

async fn a_code_finds_and_lifts_all_that_blocks_a_client(store: &Store) {
    let rig = store.open(RULES).await;
    let alice = || client().attr("user", "alice");
    for request in [
        alice().path("/burst"),
        alice().path("/burst"),
        client().path("/area"),
        client().path("/area"),
    ] {
        rig.reason(request).await;
    }
    rig.limiter.operator("test").ban(&["attr.user=alice"], None).await.unwrap();
    assert_eq!(
        rig.check(client()).await.reference(),
        Some(Reference::Address([203, 0, 113, 7].into()))
    );

    let code = code(&rig, alice().path("/burst")).await;
    let found = rig.limiter.why(&code).await.unwrap();
    let blocking: Vec<&str> =
        found.usage.iter().filter(|usage| usage.blocks).map(|usage| usage.rule.as_str()).collect();
    assert_eq!(
        (found.blocked, found.bans.len(), found.overrides.len(), blocking),
        (true, 2, 1, vec!["area", "api", "bursts"])
    );

    assert!(!rig.limiter.operator("sam").forgive(&code).await.unwrap().now.blocked);
    assert!(rig.allows(alice().path("/burst")).await && rig.allows(alice().path("/area")).await);
    assert_eq!(
        rig.limiter.why("203.0.113.7").await.unwrap().usage[0].used,
        4,
        "a count that did not block stays"
    );
    assert!(matches!(rig.limiter.why("ZZZZZ-ZZZZZ").await, Err(Error::NotFound(_))));
    assert!(matches!(rig.limiter.why("alice").await, Err(Error::Invalid(_))));
}

async fn one_key_finds_the_rest_but_forgives_no_stranger(store: &Store) {
    let rig = store.open(RULES).await;
    let login = |address| from(address).path("/login").attr("user", "alice");
    assert!(rig.attempt(login("192.0.2.1"), Report::Failure).await.is_allowed());
    assert_eq!(rig.reason(login("192.0.2.1")).await, Reason::Banned);
    rig.limiter.operator("test").ban(&["2001:db8::1"], None).await.unwrap();
    let strangers = code(&rig, login("2001:db8::2")).await;

    let found = rig.limiter.why("attr.user=alice").await.unwrap();
    let related: Vec<_> =
        found.related.iter().filter(|key| key.blocked).map(|key| key.subject.as_str()).collect();
    assert_eq!(
        (found.bans[0].subject.as_str(), related),
        ("ip=192.0.2.1&attr.user=alice", vec!["2001:db8::/64"])
    );
    rig.limiter.operator("sam").forgive("attr.user=alice").await.unwrap();
    assert!(
        rig.allows(login("192.0.2.1")).await && rig.limiter.why(&strangers).await.unwrap().blocked
    );
}

async fn traffic_is_exact_and_kept_for_a_day(store: &Store) {
    let rules = "rule = [{ name = 'r', limit = '10/1h' }, { name = 'trial', limit = '4/1h', shadow = true }]";
    let rig = store
        .open(&format!(
            "{rules}\n{}",
            if store.is_memory() { "store.keep_traffic = true" } else { "" }
        ))
        .await;
    let sums = async |period| {
        let traffic = rig.limiter.traffic(period).await;
        let sums = [&traffic.all.admitted, &traffic.all.refused, &traffic.all.shadow_refused]
            .map(|counts| counts.iter().sum::<u64>());
        (sums, traffic.most_refused.first().map(|client| client.subject.clone()))
    };
    assert_eq!(rig.passes(2_000).await, 10);
    let expected = ([10, 1_990, 6], Some("203.0.113.7".into()));
    assert_eq!(sums(Period::Minutes).await, expected);
    assert_eq!(rig.limiter.traffic(Period::Hour).await.rules["trial"].admitted.last(), Some(&4));

    rig.at(23 * 60 * MINUTE);
    assert_eq!([sums(Period::Hour).await, sums(Period::Day).await], [([0; 3], None), expected]);
    rig.at(25 * 60 * MINUTE);
    assert_eq!(sums(Period::Day).await, ([0; 3], None));
}

async fn forgiving_goes_by_the_requests_own_count_and_spares_what_all_share(store: &Store) {
    let rig = store.open("rule = [{ name = 'site', match.path = '/site', key = 'host', limit = '1/1h' },
        { name = 'pairs', key = ['ip', 'attr.user'], limit = '100/1h', when = { match.attr.plan = 'free', limit = 1 } }]").await;
    let free = |address| from(address).attr("user", "alice").attr("plan", "free");
    let addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
    for address in addresses {
        assert!(rig.allows(free(address)).await && !rig.allows(free(address)).await);
    }
    assert_eq!(
        rig.limiter.operator("sam").forgive("attr.user=alice").await.unwrap().cleared.len(),
        3
    );
    assert!(rig.allows(free(addresses[0]).host("a.test").path("/site")).await);

    let shared = code(&rig, client().host("a.test").path("/site")).await;
    let forgiven = rig.limiter.operator("sam").forgive(&shared).await.unwrap();
    assert!(forgiven.cleared.is_empty() && forgiven.now.blocked);
    assert!(matches!(rig.limiter.why("bearer=…3456#85ae6beb").await, Err(Error::Invalid(_))));
}

async fn forgiving_leaves_a_quota_unless_it_is_told_otherwise(store: &Store) {
    let rig = store.open("rule = [{ name = 'r', limit = '2/1mo', ban = '1h' }, { name = 'pace', limit = '2/1m' }]").await;
    assert_eq!(rig.passes(3).await, 2);
    let operator = rig.limiter.operator("sam");
    let forgiven = operator.forgive("203.0.113.7").await.unwrap();
    let cleared: Vec<&str> = forgiven.cleared.iter().map(|usage| usage.rule.as_str()).collect();
    assert_eq!((cleared, forgiven.now.blocked, rig.usage().await.0), (vec!["pace"], true, 2));
    assert!(!operator.forgive_with_quotas("203.0.113.7").await.unwrap().now.blocked);
    assert_eq!(rig.passes(3).await, 2);
}

async fn a_trap_blocks_only_those_whom_it_has_banned(store: &Store) {
    let rig = store.rule("sliding-window", "0/1m", "match.path = '/.env'\nban = '1h'").await;
    let found = rig.limiter.why("203.0.113.7").await.unwrap();
    assert!(!found.blocked && found.usage[0].refuses_everyone);
    assert_eq!(rig.reason(client().path("/.env")).await, Reason::Banned);
    assert!(rig.limiter.why("203.0.113.7").await.unwrap().blocked);
    assert!(!rig.limiter.operator("sam").forgive("203.0.113.7").await.unwrap().now.blocked);
}

async fn why_says_when_the_answer_depends_on_the_plan(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "5/1h",
            "key = 'attr.user'\nwhen = { match.attr.plan = 'pro', limit = 50 }",
        )
        .await;
    let alice = || client().attr("user", "alice");
    let why = async |client: &str| {
        rig.limiter.why(client).await.map(|found| (found.blocked, found.depends_on)).unwrap()
    };
    for _ in 0..20 {
        assert!(rig.allows(alice().attr("plan", "pro")).await);
    }
    assert_eq!(why("attr.user=alice").await, (false, Some("attr.plan".into())));
    assert_eq!(why(&code(&rig, alice()).await).await, (true, None));

    let plan = SubjectAttrs {
        subject: "attr.user=alice".into(),
        attrs: [("plan".into(), "pro".into())].into(),
    };
    rig.limiter.operator("test").set_attrs(&[plan]).await.unwrap();
    assert_eq!(why("attr.user=alice").await, (false, None));
}

async fn why_follows_a_key_to_its_customer(store: &Store) {
    let rig = store.rule("sliding-window", "1/1h", "key = 'attr.customer'").await;
    let customer = SubjectAttrs {
        subject: "query.key=k1".into(),
        attrs: [("customer".into(), "acme".into())].into(),
    };
    rig.limiter.operator("test").set_attrs(&[customer]).await.unwrap();
    assert!(rig.allows(client().path("/?key=k1")).await);
    let found = rig.limiter.why("query.key=k1").await.unwrap();
    assert_eq!((found.blocked, found.usage[0].subject.as_str()), (true, "attr.customer=acme"));
}

async fn an_override_takes_effect_however_its_key_is_written_or_is_an_error(store: &Store) {
    let token = headers(&[("authorization", "Bearer k1"), ("x-api-key", "k1")]);
    let request = || client().path("/?user=erin").attr("team", "a").headers(&token);
    for (key, written) in [
        ("'query.user'", &["query.user=erin"][..]),
        ("'header.x-api-key'", &["k1 "]),
        ("'bearer'", &["Bearer k1"]),
        ("['ip', 'query.user']", &["ip=203.0.113.7&query.user=Erin"]),
        ("['attr.team', 'query.user']", &["query.user=erin", "a"]),
        ("'subnet'", &["203.0.113.0/24"]),
        ("'attr.missing'", &["ip=203.0.113.7"]),
    ] {
        let rig = store.rule("sliding-window", "5/1h", &format!("key = {key}")).await;
        rig.limiter
            .operator("test")
            .set_limits("r", &[KeyLimit::new(written.to_vec(), 10, None)])
            .await
            .unwrap();
        assert_eq!(rig.limit(request()).await, 10, "{written:?}");
        assert_eq!(
            rig.limiter.override_effect("r", written).unwrap().limit_in_words,
            "10 per hour"
        );
    }
    for (key, written, cause) in [
        ("'ip'", "203.0.113.0/24", "is a range"),
        ("'query.user'", "form.user=erin", "has no part form.user"),
        ("'query.user'", "query.user= ", "is empty"),
    ] {
        let rig = store.rule("sliding-window", "5/1h", &format!("key = {key}")).await;
        let error = rig
            .limiter
            .operator("test")
            .set_limits("r", &[KeyLimit::new([written], 10, None)])
            .await
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
