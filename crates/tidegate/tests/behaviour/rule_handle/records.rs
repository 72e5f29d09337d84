//! Overrides, throttles, attrs, bans and address lists, as they apply to a given key.

use std::time::Duration;

use tidegate::{Reason, Request, SubjectAttrs};

use super::{ADDRESS, check_key, per_user, reason};
use crate::rig::{MINUTE, Rig, Store, client, wait};

on_each_store!(
    overrides_apply_until_they_end,
    a_throttle_that_one_handle_earns_lowers_another,
    attrs_and_signals_choose_the_when,
    conditions_see_each_part_of_the_key,
    a_condition_on_what_the_key_lacks_is_not_met,
    a_key_that_no_request_could_have_stays_banned,
    a_ban_on_the_key_on_one_part_or_on_a_range_applies,
    a_ban_on_a_field_applies_under_query_form_and_json_alike,
    a_ban_on_something_else_does_not_apply,
    a_ban_that_a_key_earns_escalates,
    ban_scope_says_which_handles_and_requests_a_ban_covers,
    a_ban_from_one_host_covers_a_key_only_with_that_host,
    the_allow_and_deny_lists_apply_to_an_address_in_the_key,
);

async fn limit(rig: &Rig, key: &str) -> u64 {
    check_key(rig, key).await.limit().expect("a limit")
}

async fn reason_under(rig: &Rig, rule: &str, key: &[&str]) -> Reason {
    rig.limiter.rule(rule).unwrap().check_key(key).await.reason()
}

async fn overrides_apply_until_they_end(store: &Store) {
    let rig = per_user(store, "100/1h", "").await;
    assert_eq!(limit(&rig, "alice").await, 100);
    rig.set(None, "50", None).await;
    rig.set(Some("alice"), "2", Some(10)).await;
    assert_eq!([limit(&rig, "alice").await, limit(&rig, "bob").await], [2, 50]);
    assert_eq!(reason(&rig, "alice").await, Reason::Limited, "the usage from before counts");
    assert_eq!(check_key(rig.at(10 * MINUTE), "alice").await.remaining(), Some(47));
}

async fn a_throttle_that_one_handle_earns_lowers_another(store: &Store) {
    let search =
        "[[rule]]\nname = 'search'\nmatch.path = '/search'\nkey = 'attr.user'\nlimit = '1/1m'
        throttle = { rule = 'r', limit = 10, for = '15m' }";
    let rig = per_user(store, "100/1m", search).await;
    for expected in [Reason::Ok, Reason::Limited] {
        assert_eq!(limit(&rig, "alice").await, 100);
        assert_eq!(reason_under(&rig, "search", &["alice"]).await, expected);
    }
    assert_eq!([limit(&rig, "alice").await, limit(&rig, "bob").await], [10, 100]);
    assert_eq!(rig.limit(Request::new().attr("user", "alice")).await, 10);
    assert_eq!(limit(rig.at(15 * MINUTE), "alice").await, 100);
}

async fn attrs_and_signals_choose_the_when(store: &Store) {
    let whens = "when = [
        { match.attr.plan = 'pro', limit = 50 },
        { match.attr.user = 'root', limit = 90 },
        { signal.load = '> 0.9', scale = 0.5 },
    ]";
    for source in
        ["attr.user", "header.x-api-key", "bearer", "cookie.id", "query.user", "json.user"]
    {
        let rig =
            store.rule("sliding-window", "10/1h", &format!("key = '{source}'\n{whens}")).await;
        let operator = rig.limiter.operator("test");
        let plan = SubjectAttrs {
            subject: format!("{source}=alice"),
            attrs: [("plan".into(), "pro".into())].into(),
        };
        operator.set_attrs(&[plan]).await.unwrap();
        assert_eq!([limit(&rig, "alice").await, limit(&rig, "bob").await], [50, 10], "{source}");
        assert_eq!(limit(&rig, "root").await, if source == "attr.user" { 90 } else { 10 });
        operator.set_signal("load", 0.95, None).await.unwrap();
        assert_eq!([limit(&rig, "alice").await, limit(&rig, "bob").await], [25, 5], "{source}");
    }
}

async fn conditions_see_each_part_of_the_key(store: &Store) {
    for (source, condition, values) in [
        ("attr.user", "attr.user", ["a", "b", "c"]),
        ("header.x-api-key", "header.x-api-key", ["a", "b", "c"]),
        ("query.user", "query.user", ["a&b", "b c", "c"]),
        ("json.user", "query.user", ["a", "b", "c"]),
        ("host", "host", ["a.test", "b.test", "c.test"]),
        ("path", "path", ["/a", "/b", "/c"]),
        ("ip", "ip", ["192.0.2.1", "192.0.2.2", "192.0.2.3"]),
    ] {
        let [raised, exempt, _] = values;
        let settings = format!(
            "key = '{source}'\nexcept.{condition} = '{exempt}'
            when = [{{ match.{condition} = '{raised}', limit = 50 }}]"
        );
        let rig = store.rule("sliding-window", "10/1h", &settings).await;
        for (value, limit) in values.into_iter().zip([Some(50), None, Some(10)]) {
            assert_eq!(check_key(&rig, value).await.limit(), limit, "{source}={value}");
        }
    }
}

async fn a_condition_on_what_the_key_lacks_is_not_met(store: &Store) {
    let conditions = "except.header.cookie = false
        when = [{ match.query.page = false, limit = 50 }, { match.path = '/**', limit = 70 }]";
    let rig = per_user(store, "10/1h", conditions).await;
    assert_eq!(limit(&rig, "alice").await, 10);
}

async fn a_key_that_no_request_could_have_stays_banned(store: &Store) {
    let cases: [(&str, &[&str]); _] =
        [("attr.user", &[""]), ("ip", &["unknown"]), ("attr.user", &["alice", "extra"])];
    for (source, values) in cases {
        let settings = format!("key = '{source}'\nban = '1h'");
        let rig = store.rule("sliding-window", "1/1m", &settings).await;
        for expected in [Reason::Ok, Reason::Banned] {
            assert_eq!(reason(&rig, values).await, expected, "{values:?}");
        }
        assert_eq!(reason(rig.at(10 * MINUTE), values).await, Reason::Banned, "{values:?}");
    }
}

async fn a_ban_on_the_key_on_one_part_or_on_a_range_applies(store: &Store) {
    let pair = "['ip', 'attr.user']";
    let cases: [(&str, &str, &[&str]); _] = [
        ("'attr.user'", "attr.user=alice", &["alice"]),
        ("'bearer'", "bearer=t1", &["Bearer t1"]),
        ("'header.x-api-key'", "header.x-api-key=k1", &["k1"]),
        ("'cookie.id'", "cookie.id=c1", &["c1"]),
        ("'query.user'", "query.user=alice", &["ALICE"]),
        ("'form.user'", "json.user=alice", &["alice"]),
        ("'json.user'", "json.user=alice", &["alice"]),
        ("'host'", "host=a.test", &["A.test:80"]),
        ("'path'", "path=/a", &["//a"]),
        ("'attr.user'", "global", &["alice"]),
        ("'ip'", ADDRESS, &[ADDRESS]),
        ("'ip'", "203.0.0.0/16", &[ADDRESS]),
        ("'ip'", "2001:db8::/32", &["2001:db8::1"]),
        ("'subnet'", "203.0.113.0/24", &[ADDRESS]),
        (pair, "ip=203.0.113.7&attr.user=alice", &[ADDRESS, "alice"]),
        (pair, "attr.user=alice", &[ADDRESS, "alice"]),
        (pair, "203.0.113.0/24", &[ADDRESS, "alice"]),
        ("['attr.team', 'bearer']", "bearer=t1", &["red", "t1"]),
    ];
    for (key, subject, values) in cases {
        let rig = store.rule("sliding-window", "5/1h", &format!("key = {key}")).await;
        assert_eq!(reason(&rig, values).await, Reason::Ok);
        rig.limiter.operator("test").ban(&[subject], Some(Duration::from_secs(60))).await.unwrap();
        let verdict = check_key(&rig, values).await;
        assert_eq!(verdict.reason(), Reason::Banned, "{key} {subject}");
        assert_eq!(wait(&verdict), MINUTE, "{key} {subject}");
        let afterwards = check_key(rig.at(MINUTE), values).await;
        assert_eq!(afterwards.remaining(), Some(3), "{key} {subject}: the refusal was not charged");
    }
}

/// Each of these sources reads both the query and the body, so a request that has one has all three.
async fn a_ban_on_a_field_applies_under_query_form_and_json_alike(store: &Store) {
    let sources = ["query.user", "form.user", "json.user"];
    for key in sources {
        for banned in sources {
            let rig = store.rule("sliding-window", "5/1h", &format!("key = '{key}'")).await;
            rig.limiter.operator("test").ban(&[format!("{banned}=alice")], None).await.unwrap();
            let case = format!("a key on {key}, and a ban on {banned}");
            for request in
                [client().path("/?user=alice"), client().method("POST").body(b"user=alice")]
            {
                assert_eq!(rig.reason(request).await, Reason::Banned, "{case}");
            }
            assert_eq!(reason(&rig, "alice").await, Reason::Banned, "check_key with {case}");
        }
    }
}

async fn a_ban_on_something_else_does_not_apply(store: &Store) {
    let rig = per_user(store, "5/1h", "").await;
    let others = ["attr.user=bob", "attr.team=alice", "ip=203.0.113.7&attr.user=alice", ADDRESS];
    rig.limiter.operator("test").ban(&others, None).await.unwrap();
    assert_eq!(
        [reason(&rig, "alice").await, reason(&rig, ADDRESS).await, reason(&rig, "bob").await],
        [Reason::Ok, Reason::Ok, Reason::Banned]
    );
}

async fn a_ban_that_a_key_earns_escalates(store: &Store) {
    let rig = per_user(store, "1/1m", "ban = ['10m', '1h']").await;
    for (start, length) in [(0, 10 * MINUTE), (10 * MINUTE, 60 * MINUTE)] {
        assert_eq!(reason(rig.at(start), "alice").await, Reason::Ok);
        let verdict = check_key(&rig, "alice").await;
        assert_eq!((verdict.reason(), wait(&verdict)), (Reason::Banned, length));
        assert_eq!(rig.bans().await[0].subject, "attr.user=alice");
    }
    rig.limiter.operator("test").unban("attr.user=alice").await.unwrap();
    assert_eq!(reason(&rig, "alice").await, Reason::Ok);
}

async fn ban_scope_says_which_handles_and_requests_a_ban_covers(store: &Store) {
    let other = "[[rule]]\nname = 'other'\nmatch.path = '/a'\nkey = 'attr.user'\nlimit = '9/1m'";
    let alice = |path| client().attr("user", "alice").path(path);
    for (scope, elsewhere) in [("all", Reason::Banned), ("rule", Reason::Ok)] {
        for is_earned_by_key in [true, false] {
            let options = format!("match.path = '/a'\nban = '1h'\nban_scope = '{scope}'\n{other}");
            let rig = per_user(store, "1/1m", &options).await;
            assert_eq!(reason(&rig, "alice").await, Reason::Ok);
            let earning = if is_earned_by_key {
                reason(&rig, "alice").await
            } else {
                rig.reason(alice("/a")).await
            };
            assert_eq!(earning, Reason::Banned);

            // The count has come back, so only the ban refuses.
            rig.at(5 * MINUTE);
            assert_eq!(reason(&rig, "alice").await, Reason::Banned, "{scope}");
            assert_eq!(rig.reason(alice("/a")).await, Reason::Banned, "{scope}");
            assert_eq!(reason_under(&rig, "other", &["alice"]).await, elsewhere, "{scope}");
            assert_eq!(rig.reason(alice("/b")).await, elsewhere, "{scope}");
        }
    }
}

async fn a_ban_from_one_host_covers_a_key_only_with_that_host(store: &Store) {
    let options = "ban = '1h'\nban_scope = 'host'
        [[rule]]\nname = 'hosted'\nkey = ['host', 'attr.user']\nlimit = '9/1m'";
    let rig = per_user(store, "1/1m", options).await;
    for expected in [Reason::Ok, Reason::Banned] {
        assert_eq!(rig.reason(client().host("a.test").attr("user", "alice")).await, expected);
        assert_eq!(reason(&rig, "bob").await, expected);
    }

    rig.at(5 * MINUTE);
    assert_eq!(reason_under(&rig, "hosted", &["A.test", "alice"]).await, Reason::Banned);
    assert_eq!(reason_under(&rig, "hosted", &["b.test", "alice"]).await, Reason::Ok);
    assert_eq!(reason(&rig, "alice").await, Reason::Ok);
    assert_eq!(reason(&rig, "bob").await, Reason::Banned, "a ban that was earned with no host");
}

async fn the_allow_and_deny_lists_apply_to_an_address_in_the_key(store: &Store) {
    let rig = store
        .open(
            "rule = [
                { name = 'r', limit = '1/1h' },
                { name = 'pair', key = ['attr.user', 'ip'], limit = '1/1h' },
                { name = 'user', key = 'attr.user', limit = '1/1h' },
            ]
            clients = { allow = '192.0.2.0/24', deny = '198.51.100.0/24', trusted_proxies = '10.0.0.0/8' }",
        )
        .await;
    for (address, reasons) in [
        ("192.0.2.1", [Reason::Ok, Reason::Ok]),
        ("198.51.100.1", [Reason::Denied, Reason::Denied]),
        ("::ffff:198.51.100.2", [Reason::Denied, Reason::Denied]),
        ("10.0.0.1", [Reason::Ok, Reason::Limited]),
        (ADDRESS, [Reason::Ok, Reason::Limited]),
    ] {
        for expected in reasons {
            assert_eq!(reason(&rig, address).await, expected, "{address}");
            assert_eq!(
                reason_under(&rig, "pair", &["alice", address]).await,
                expected,
                "{address}"
            );
        }
        for expected in [Reason::Ok, Reason::Limited] {
            assert_eq!(reason_under(&rig, "user", &[address]).await, expected, "it is only a name");
        }
    }
    rig.limiter.operator("test").ban(&["192.0.2.1"], None).await.unwrap();
    assert_eq!(reason(&rig, "192.0.2.1").await, Reason::Ok, "the allow list is never banned");
}
