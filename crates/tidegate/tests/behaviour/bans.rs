//! The bans that rules start, and the allow and deny lists.

use tidegate::{Reason, Report, Request};

use crate::rig::{MINUTE, Rig, START, Store, client, from, headers, wait};

on_each_store!(
    the_attempt_after_the_failures_bans_from_the_whole_site,
    the_wait_is_the_longer_of_the_bans_and_the_rules,
    bans_lengthen_and_are_forgotten_after_a_quiet_spell,
    a_ban_with_no_end_never_gains_one,
    a_scope_narrows_a_ban,
    invented_hosts_end_in_one_ban_from_all,
    slow_successes_are_no_ground_for_a_ban,
    a_ban_on_a_key_covers_every_spelling_from_every_address,
    a_secret_is_banned_by_its_digest,
    one_oversized_request_bans_nobody,
    no_rule_bans_a_trusted_proxy,
    the_lists_come_before_rules_and_bans,
);

const LOGIN: &str = "match = { path = '/login' }\nfailure = true\n";

fn login<'a>() -> Request<'a> {
    client().path("/login")
}

async fn the_attempt_after_the_failures_bans_from_the_whole_site(store: &Store) {
    let rig = store
        .rule(
            "fixed-window",
            "5/10m",
            &format!("{LOGIN}ban = '30m'\n[[rule]]\nname = 'all'\nlimit = '100/1h'"),
        )
        .await;
    for second in 1..=5 {
        rig.at(second * 1000).fail(1, login()).await;
    }
    assert!(rig.allows(client().path("/")).await);

    let banned = rig.at(6_000).check(login()).await;
    assert_eq!(
        (banned.reason(), banned.status().as_u16(), banned.rule(), wait(&banned)),
        (Reason::Banned, 429, Some("r"), 30 * MINUTE)
    );
    let [ban] = &rig.bans().await[..] else { panic!("one ban") };
    let since_start = |time: jiff::Timestamp| time.as_millisecond() as u64 - START;
    assert_eq!(
        (ban.subject.as_str(), ban.rule.as_deref(), ban.ends.map(since_start)),
        ("203.0.113.7", Some("r"), Some(6_000 + 30 * MINUTE))
    );
    assert_eq!(
        ban.failures.iter().copied().map(since_start).collect::<Vec<_>>(),
        [1_000, 2_000, 3_000, 4_000, 5_000]
    );

    let nearly_over =
        rig.at(5_600 + 30 * MINUTE).check(from("::ffff:203.0.113.7").path("/other")).await;
    assert_eq!(
        (nearly_over.reason(), wait(&nearly_over), nearly_over.retry_after_secs()),
        (Reason::Banned, 400, Some(1))
    );
    assert!(rig.allows(from("203.0.113.8")).await);
    assert_eq!(
        rig.at(6_000 + 30 * MINUTE).check(login()).await.remaining(),
        Some(93),
        "the ban charged nothing"
    );
}

async fn the_wait_is_the_longer_of_the_bans_and_the_rules(store: &Store) {
    let rig = store.rule("sliding-window", "1/1h", &format!("{LOGIN}ban = '10m'")).await;
    rig.fail(1, login()).await;
    for (minutes, request, expected) in
        [(0, login(), 60), (0, client(), 10), (5, login(), 55), (5, login(), 55), (5, client(), 5)]
    {
        assert_eq!(wait(&rig.at(minutes * MINUTE).check(request).await), expected * MINUTE);
    }
    assert!(rig.at(10 * MINUTE).allows(client()).await);
    assert_eq!([rig.reason(login()).await, rig.reason(client()).await], [Reason::Banned; 2]);
}

async fn bans_lengthen_and_are_forgotten_after_a_quiet_spell(store: &Store) {
    let rig =
        store.rule("sliding-window", "1/1m", "ban = ['30m', '2h', '3h']\nban_forget = '10h'").await;
    let mut now = 0;
    for (quiet, length) in [(0, 30), (0, 120), (599, 180), (0, 180), (600, 30)] {
        now += quiet * MINUTE;
        assert_eq!(rig.at(now).passes(5).await, 1);
        assert_eq!(wait(&rig.check(client()).await), length * MINUTE);
        now += length * MINUTE;
        assert!(rig.at(now).bans().await.is_empty());
    }
}

async fn a_ban_with_no_end_never_gains_one(store: &Store) {
    let rig =
        store.rule("sliding-window", "0/1m", "match = { path = '/trap' }\nban = 'forever'").await;
    for (years, path) in [(0, "/trap"), (0, "/"), (1, "/trap"), (50, "/")] {
        let banned = rig.at(years * 525_600 * MINUTE).check(client().path(path)).await;
        assert_eq!(
            (banned.reason(), banned.status().as_u16(), banned.retry_after()),
            (Reason::Banned, 403, None)
        );
    }
    assert_eq!(rig.bans().await[0].ends, None);
}

async fn a_scope_narrows_a_ban(store: &Store) {
    for (scope, allowed) in
        [("all", [false; 3]), ("host", [false, false, true]), ("rule", [false, true, false])]
    {
        let rig = store
            .rule("sliding-window", "1/1m", &format!("{LOGIN}ban = '1h'\nban_scope = '{scope}'"))
            .await;
        rig.fail(1, login().host("a.example")).await;
        assert_eq!(rig.reason(login().host("a.example")).await, Reason::Banned);
        for (request, allowed) in
            [login().host("a.example"), client().host("A.example:80"), login().host("b.example")]
                .into_iter()
                .zip(allowed)
        {
            assert_eq!(rig.at(5 * MINUTE).allows(request).await, allowed, "{scope}");
        }
    }
}

async fn a_ban_on_a_key_covers_every_spelling_from_every_address(store: &Store) {
    let rig = store
        .rule("sliding-window", "1/10m", &format!("{LOGIN}key = 'query.user'\nban = '1h'"))
        .await;
    rig.fail(1, client().path("/login?user=user@example.org")).await;
    assert_eq!(rig.reason(client().path("/login?user=USER@example.org")).await, Reason::Banned);
    let padded = format!(
        "/other?{}USER=+User%40Example.org",
        (0..20).map(|decoy| format!("user={decoy}&")).collect::<String>()
    );
    assert_eq!(rig.reason(from("198.51.100.1").path(&padded)).await, Reason::Banned);
    assert!(rig.allows(client().path("/login?user=other")).await);

    assert_eq!(
        rig.limiter.operator("test").unban("Query.User= USER@EXAMPLE.ORG ").await.unwrap().len(),
        1
    );
    rig.fail(1, client().path("/login?user=user@example.org")).await;

    rig.fail(1, login()).await;
    assert_eq!(
        (rig.reason(login()).await, rig.bans().await[0].subject.as_str()),
        (Reason::Banned, "203.0.113.7")
    );
}

async fn a_secret_is_banned_by_its_digest(store: &Store) {
    let other_rule = "[[rule]]\nname = 'other'\nmatch.path = '/x'\nkey = 'query.pin'\nsecret = true\nlimit = '9/1m'";
    let rig = store
        .rule(
            "sliding-window",
            "0/1m",
            &format!("key = ['bearer', 'query.pin']\nban = '1h'\n{other_rule}"),
        )
        .await;
    let token = headers(&[("authorization", "Bearer sk_live_0123456789abcdef")]);
    assert_eq!(rig.reason(client().path("/?pin=zzzz").headers(&token)).await, Reason::Banned);

    let ban = rig.bans().await.remove(0);
    assert!(ban.subject.starts_with("bearer=…cdef#") && !ban.subject.contains("zzzz"), "{ban:?}");
    if let Some(redis) = &store.redis {
        let stored = redis.query::<Vec<String>>(&["HVALS", "fleet0:{live}:records"]).concat();
        assert!(
            stored.contains("bearer")
                && !["sk_live", "736b5f6c", "zzzz", "7a7a7a7a"]
                    .iter()
                    .any(|part| stored.contains(part)),
            "{stored}"
        );
    }
    for spelling in [ban.id.as_str(), "query.pin=ZZZZ&bearer=sk_live_0123456789abcdef"] {
        assert_eq!(rig.limiter.operator("test").unban(spelling).await.unwrap()[0].id, ban.id);
        assert_eq!(rig.reason(client().path("/?pin=zzzz").headers(&token)).await, Reason::Banned);
    }
}

async fn one_oversized_request_bans_nobody(store: &Store) {
    let rig = store.rule("token-bucket", "10/1h", "ban = '1h'").await;
    for (cost, reason) in [
        (11, Reason::TooCostly),
        (7, Reason::Ok),
        (4, Reason::Limited),
        (3, Reason::Ok),
        (0, Reason::Ok),
        (4, Reason::Banned),
    ] {
        assert_eq!(rig.reason(client().cost(cost)).await, reason, "{cost}");
    }
}

async fn no_rule_bans_a_trusted_proxy(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "1/1m",
            "key = 'subnet'\nban = '1h'\n[clients]\ntrusted_proxies = '10.0.0.1'",
        )
        .await;
    for (address, reason) in
        [("10.0.0.1", Reason::Ok), ("10.0.0.1", Reason::Limited), ("10.0.0.2", Reason::Banned)]
    {
        assert_eq!(rig.reason(from(address)).await, reason);
    }
    assert_eq!(
        [rig.at(MINUTE).reason(from("10.0.0.1")).await, rig.reason(from("10.0.0.3")).await],
        [Reason::Ok, Reason::Banned]
    );
}

async fn the_lists_come_before_rules_and_bans(store: &Store) {
    let lists = "[clients]\nallow = ['192.0.2.0/24', '198.51.100.9']\ndeny = ['198.51.100.0/24', '192.0.2.66']";
    let rig =
        store.rule("sliding-window", "0/1m", &format!("failure = true\nban = '1h'\n{lists}")).await;
    rig.limiter.operator("test").ban(&["192.0.2.1"], None).await.unwrap();
    for address in ["192.0.2.1", "::ffff:c000:201", "198.51.100.9"] {
        assert!(rig.attempt(from(address), Report::Failure).await.is_allowed(), "{address}");
    }
    for address in ["198.51.100.1", "::ffff:198.51.100.1", "192.0.2.66"] {
        let denied = rig.check(from(address)).await;
        assert_eq!((denied.reason(), denied.status().as_u16()), (Reason::Denied, 403), "{address}");
    }
    assert_eq!(rig.bans().await.len(), 1);
}

async fn invented_hosts_end_in_one_ban_from_all(store: &Store) {
    let rig = store.rule("sliding-window", "0/1m", "ban = '1h'\nban_scope = 'host'").await;
    for host in 0..50 {
        assert_eq!(
            rig.reason(client().host(&format!("{host}.{}", "x".repeat(9_000)))).await,
            Reason::Banned
        );
    }
    let bans = rig.bans().await;
    assert!(bans.len() == 9 && bans.iter().all(|ban| ban.scope.len() < 300), "{}", bans.len());
}

async fn slow_successes_are_no_ground_for_a_ban(store: &Store) {
    let rig = store.rule("token-bucket", "5/10s", "failure = true\nban = '1h'").await;
    for ticket in futures_util::future::join_all((0..5).map(|_| rig.ticket(client()))).await {
        assert_eq!(rig.at(2_100).report(&ticket, Report::Success).await, Ok(None));
    }
    rig.fail(1, client()).await;
    assert_ne!(rig.reason(client()).await, Reason::Banned);
}

#[tokio::test]
async fn the_oldest_strikes_give_way_to_a_new_ban() {
    let rule = "rule = [{ name = 'r', limit = '0/1m', ban = ['10m', '1h'] }]";
    let rig = Rig::open(rule).await;
    let check = async |address: u32| {
        rig.limiter.check(&Request::new().ip(address.to_be_bytes())).await.unwrap()
    };
    for address in 0..100_000 {
        rig.at(address.into());
        assert_eq!(check(address).await.reason(), Reason::Banned);
    }
    assert_eq!(check(100_000).await.reason(), Reason::TooCostly, "every ban is still in force");
    assert!(rig.limiter.health().too_many_bans);

    rig.at(20 * MINUTE);
    assert!(!rig.limiter.health().too_many_bans);
    assert_eq!(wait(&check(100_000).await), 10 * MINUTE);
    assert_eq!(wait(&check(50_000).await), 60 * MINUTE, "a newer strike is remembered");
    assert_eq!(wait(&check(0).await), 10 * MINUTE, "the oldest is forgotten");
}
