//! Which counter a given key names.

use tidegate::{Error, Reason, Request};

use super::{ADDRESS, check_key, handle, per_user, reason};
use crate::rig::{Store, client, from, headers};

on_each_store!(
    every_kind_of_key_shares_its_counter_with_check,
    different_keys_have_different_counters,
    every_form_of_a_key_names_the_same_counter,
    a_key_that_no_request_could_have_is_invalid_but_still_limited,
    varying_a_malformed_key_earns_no_fresh_allowance,
    on_missing_decides_about_an_empty_value,
    on_missing_decides_about_a_malformed_key,
    no_spelling_of_a_key_escapes_a_when,
    the_lack_of_an_attr_that_cannot_be_given_exempts_nobody,
    a_secret_key_is_never_shown,
);

async fn every_kind_of_key_shares_its_counter_with_check(store: &Store) {
    let sent = headers(&[
        ("authorization", "Bearer t1"),
        ("x-api-key", "K1"),
        ("cookie", "other=1; session=\"a%20b\""),
    ]);
    let with_headers = || client().headers(&sent);
    let post = |body: &'static str| client().method("POST").body(body.as_bytes());
    let long = "x".repeat(5_000);
    let cases: [(&str, Request<'_>, &[&str]); _] = [
        ("'attr.user'", client().attr("user", "Alice"), &["Alice"]),
        ("'attr.user'", client().attr("user", " a "), &[" a "]),
        ("'attr.user'", client().attr("user", "attr.user=a&ip=b"), &["attr.user=a&ip=b"]),
        ("'attr.user'", client().attr("user", &long), &[&long]),
        ("'ip'", client(), &[ADDRESS]),
        ("'ip'", client(), &["::ffff:203.0.113.7"]),
        ("'ip'", client(), &["64:ff9b::203.0.113.7"]),
        ("'ip'", from("2001:db8::1"), &["2001:DB8::2"]),
        ("'subnet'", client(), &["203.0.113.200"]),
        ("'subnet'", from("2001:db8:0:1::1"), &["2001:db8:0:2::1"]),
        ("'header.x-api-key'", with_headers(), &[" K1 "]),
        ("'bearer'", with_headers(), &["t1"]),
        ("'bearer'", with_headers(), &["Bearer t1"]),
        ("'bearer'", client().path("/?access_token=t1"), &["t1"]),
        ("'cookie.session'", with_headers(), &["a b"]),
        ("'cookie.session'", with_headers(), &["\"a%20b\""]),
        ("'query.user'", client().path("/?user=Al%20ice"), &[" AL ICE"]),
        ("'form.user'", post("user=Alice"), &["ＡＬＩＣＥ"]),
        ("'json.user.id'", post(r#"{"user": {"id": 42}}"#), &["42"]),
        ("'host'", client().host("shop.example"), &["Shop.Example.:8080"]),
        ("'path'", client().path("/a/b?x=1"), &["//A/c/../b"]),
        ("'global'", client(), &[]),
        ("'global'", client(), &["anything"]),
        ("['ip', 'attr.user']", client().attr("user", "a"), &[ADDRESS, "a"]),
        ("['attr.user', 'ip']", client(), &["", ADDRESS]),
        (
            "['subnet', 'host', 'bearer', 'header.x-api-key', 'query.user']",
            with_headers().host("a.test").path("/?user=a"),
            &[ADDRESS, "a.test", "t1", "K1", "A"],
        ),
        ("'attr.user'\nnormalize = 'fold'", client().attr("user", "alice"), &[" ALICE"]),
        ("'query.user'\nnormalize = 'exact'", client().path("/?user=Alice"), &["Alice"]),
        ("'form.phone'\nnormalize = 'phone'", post("phone=138-0013-8000"), &["+86 138 0013 8000"]),
        ("'form.pin'\nsecret = true", post("pin=1234"), &["1234"]),
        ("'attr.token'\nsecret = true", client().attr("token", &long), &[&long]),
    ];
    for (key, request, values) in cases {
        let rig = store.rule("sliding-window", "3/1h", &format!("key = {key}")).await;
        let case = format!("{key} {values:.40?}");
        assert_eq!(handle(&rig).validate_key(values).is_ok(), !values.contains(&""), "{case}");
        assert_eq!(check_key(&rig, values).await.remaining(), Some(2), "{case}");
        assert_eq!(rig.check(request.clone()).await.remaining(), Some(1), "{case}");
        assert_eq!(check_key(&rig, values).await.remaining(), Some(0), "{case}");
        assert_eq!(reason(&rig, values).await, Reason::Limited, "{case}");
        assert_eq!(rig.reason(request).await, Reason::Limited, "{case}");
    }
}

async fn different_keys_have_different_counters(store: &Store) {
    let cases: [(&str, &[&str], &[&str]); _] = [
        ("'attr.user'", &["alice"], &["Alice"]),
        ("'ip'", &[ADDRESS], &["203.0.113.8"]),
        ("'ip'", &["2001:db8:0:1::1"], &["2001:db8:0:2::1"]),
        ("'subnet'", &[ADDRESS], &["203.0.114.7"]),
        ("'bearer'", &["t1"], &["T1"]),
        ("'query.user'\nnormalize = 'exact'", &["alice"], &["Alice"]),
        ("['attr.a', 'attr.b']", &["ab", "c"], &["a", "bc"]),
        ("['attr.a', 'attr.b']", &["a", "b"], &["b", "a"]),
    ];
    for (key, one, other) in cases {
        let rig = store.rule("sliding-window", "1/1h", &format!("key = {key}")).await;
        let reasons = [reason(&rig, one).await, reason(&rig, other).await, reason(&rig, one).await];
        assert_eq!(reasons, [Reason::Ok, Reason::Ok, Reason::Limited], "{key} {one:?}");
    }

    let rig = per_user(store, "1/1h", "").await;
    assert!(rig.allows(client()).await);
    assert_eq!(reason(&rig, ADDRESS).await, Reason::Ok, "a user is not the address that it spells");
}

async fn every_form_of_a_key_names_the_same_counter(store: &Store) {
    let rig = per_user(store, "6/1h", "").await;
    let owned = String::from("alice");
    let verdicts = [
        check_key(&rig, "alice").await,
        check_key(&rig, &owned).await,
        check_key(&rig, ["alice"]).await,
        check_key(&rig, &["alice"][..]).await,
        check_key(&rig, vec![owned.clone()]).await,
        check_key(&rig, owned).await,
    ];
    assert_eq!(verdicts.map(|verdict| verdict.remaining().unwrap()), [5, 4, 3, 2, 1, 0]);
}

async fn a_key_that_no_request_could_have_is_invalid_but_still_limited(store: &Store) {
    let cases: [(&str, &[&str], &[&str]); _] = [
        ("'attr.user'", &[""], &["alice"]),
        ("'attr.user'", &[], &["alice"]),
        ("'attr.user'", &["alice", "more"], &["bob"]),
        ("'subnet'", &["203.0.113.0/24"], &[ADDRESS]),
        ("'query.user'", &[" \u{200b}"], &["alice"]),
        ("'ip'", &["nonsense"], &[ADDRESS]),
        ("'ip'", &[""], &[ADDRESS]),
        ("'ip'", &["203.0.113.0/24"], &["203.0.113.0"]),
        ("['ip', 'attr.user']", &[ADDRESS], &["203.0.113.8", "alice"]),
        ("['ip', 'attr.user']", &["alice", ADDRESS], &[ADDRESS, "alice"]),
    ];
    for (key, odd, usual) in cases {
        for (options, refusal) in [("", Reason::Limited), ("ban = '1h'", Reason::Banned)] {
            let rig =
                store.rule("sliding-window", "1/1h", &format!("key = {key}\n{options}")).await;
            let case = format!("{key} {options} {odd:?}");
            assert!(matches!(handle(&rig).validate_key(odd), Err(Error::Invalid(_))), "{case}");
            assert_eq!(reason(&rig, odd).await, Reason::Ok, "{case}");
            assert_eq!(reason(&rig, odd).await, refusal, "{case}");
            assert_eq!(reason(&rig, odd).await, refusal, "{case}");
            assert_eq!(reason(&rig, usual).await, Reason::Ok, "{case}");
            assert_eq!(rig.bans().await.len(), usize::from(refusal == Reason::Banned), "{case}");
        }
    }
}

async fn varying_a_malformed_key_earns_no_fresh_allowance(store: &Store) {
    let cases: [(&str, &[&str], &[&str]); _] = [
        ("'ip'", &["x1"], &["198.51.100.1, 10.0.0.1"]),
        ("['attr.user', 'subnet']", &["alice", "x1"], &["alice", "x2"]),
        ("'attr.user'", &["alice"], &["alice", "more"]),
    ];
    for (key, first, second) in cases {
        let rig = store.rule("sliding-window", "1/1h", &format!("key = {key}")).await;
        let reasons = [reason(&rig, first).await, reason(&rig, second).await];
        assert_eq!(reasons, [Reason::Ok, Reason::Limited], "{second:?}");
    }
}

async fn on_missing_decides_about_a_malformed_key(store: &Store) {
    let keys: [&[&str]; _] = [&["alice"], &["alice", "x1"]];
    for (on_missing, expected) in [("skip", Reason::Ok), ("deny", Reason::Denied)] {
        let settings = format!("key = ['attr.user', 'ip']\non_missing = '{on_missing}'");
        let rig = store.rule("sliding-window", "1/1h", &settings).await;
        for key in keys {
            assert_eq!(
                [reason(&rig, key).await, reason(&rig, key).await],
                [expected; 2],
                "{key:?}"
            );
        }
        let surplus = ["alice", ADDRESS, "more"];
        let reasons = [reason(&rig, surplus).await, reason(&rig, surplus).await];
        assert_eq!(reasons, [Reason::Ok, Reason::Limited], "no part is missing");
    }
}

async fn on_missing_decides_about_an_empty_value(store: &Store) {
    for (on_missing, reasons) in [
        ("ip", [Reason::Ok, Reason::Limited]),
        ("skip", [Reason::Ok, Reason::Ok]),
        ("deny", [Reason::Denied, Reason::Denied]),
    ] {
        let rig = per_user(store, "1/1h", &format!("on_missing = '{on_missing}'")).await;
        assert_eq!([reason(&rig, "").await, reason(&rig, "").await], reasons, "{on_missing}");
        assert_eq!(reason(&rig, "alice").await, Reason::Ok, "{on_missing}");
    }

    let rig = per_user(store, "1/1h", "on_missing = 'deny'\nshadow = true").await;
    let verdict = check_key(&rig, "").await;
    assert_eq!((verdict.reason(), verdict.shadow_refused().next()), (Reason::Ok, Some("r")));
}

async fn no_spelling_of_a_key_escapes_a_when(store: &Store) {
    let cases: [(&str, &str, &[&str]); _] = [
        ("'header.x-api-key'", "header.x-api-key = 'k1'", &["k1\n"]),
        ("'header.x-api-key'", "header.x-api-key = true", &["k\u{1}1"]),
        ("['attr.plan', 'header.x-user']", "attr.plan = 'free'", &["free", "u\u{1}"]),
        ("'header.x-user'", "header.x-user = 'zoë'", &["zoë"]),
        ("['path', 'query.user']", "query.user = 'bob'", &["/a#", "bob"]),
        ("['path', 'host']", "host = 'a.test'", &["http://b.test/a", "a.test"]),
    ];
    for (key, condition, values) in cases {
        let settings = format!("key = {key}\nwhen = [{{ match.{condition}, limit = 2 }}]");
        let rig = store.rule("sliding-window", "1000/1h", &settings).await;
        assert_eq!(check_key(&rig, values).await.limit(), Some(2), "{values:?}");
    }
}

async fn the_lack_of_an_attr_that_cannot_be_given_exempts_nobody(store: &Store) {
    let rig = store.rule("sliding-window", "1/1h", "key = 'ip'\nexcept.attr.user = false").await;
    let reasons = [reason(&rig, ADDRESS).await, reason(&rig, ADDRESS).await];
    assert_eq!(reasons, [Reason::Ok, Reason::Limited]);
}

async fn a_secret_key_is_never_shown(store: &Store) {
    for key in ["'bearer'", "'attr.token'\nsecret = true"] {
        let rig = store.rule("sliding-window", "0/1h", &format!("key = {key}\nban = '1h'")).await;
        let code = check_key(&rig, "sesame").await.reference().unwrap().to_string();
        let findings = rig.limiter.why(&code).await.unwrap();
        assert_eq!(findings.bans.len(), 1, "{key}");
        assert!(!format!("{findings:?}").contains("sesame"), "{findings:?}");
    }
}
