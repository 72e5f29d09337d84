//! What operators change, and the trail that it leaves.

use std::time::Duration;

use tidegate::{Action, CounterName, Error, Reason, Trail};

use crate::rig::{MINUTE, Store, client, from, wait};

on_each_store!(
    manual_bans_cover_addresses_ranges_and_keys,
    the_longer_of_two_bans_wins,
    lifting_a_ban_clears_the_count_and_the_strikes,
    reset_clears_one_counter,
    a_mistake_is_named_and_changes_nothing,
    lists_are_paged_and_the_trail_is_bounded,
);

const HOUR: Option<Duration> = Some(Duration::from_secs(3600));

async fn manual_bans_cover_addresses_ranges_and_keys(store: &Store) {
    let rig = store.open("").await;
    let subjects = [
        "::ffff:192.0.2.1",
        "198.51.100.77/24",
        "2001:DB8::1",
        "query.user=Alice & Bob",
        "attr.team=red&ip=203.0.113.7",
    ];
    let bans = rig.limiter.operator("ana").because("abuse").ban(&subjects, HOUR).await.unwrap();
    let shown: Vec<&str> = bans.iter().map(|ban| ban.subject.as_str()).collect();
    assert_eq!(
        shown,
        [
            "192.0.2.1",
            "198.51.100.0/24",
            "2001:db8::/64",
            "query.user=alice & bob",
            "attr.team=red&ip=203.0.113.7"
        ]
    );
    assert_eq!((bans[0].by.as_deref(), bans[0].reason.as_deref()), (Some("ana"), Some("abuse")));

    for request in [
        from("::ffff:c000:201"),
        from("198.51.100.3"),
        from("2001:db8::2"),
        client().path("/?user=ALICE+%26+bob"),
        client().attr("team", "red"),
    ] {
        assert_eq!(wait(&rig.check(request).await), 60 * MINUTE);
    }
    for request in
        [from("192.0.2.2"), from("198.51.101.3"), client(), from("203.0.113.8").attr("team", "red")]
    {
        assert!(rig.allows(request).await);
    }
    for subject in shown {
        assert_eq!(rig.limiter.operator("ana").unban(subject).await.unwrap().len(), 1, "{subject}");
    }
    assert!(rig.bans().await.is_empty() && rig.allows(from("198.51.100.3")).await);
}

async fn the_longer_of_two_bans_wins(store: &Store) {
    let rig = store.open("").await;
    let minutes = |minutes: u64| Some(Duration::from_secs(minutes * 60));
    for (subject, length, expected) in [
        ("203.0.113.7", minutes(30), minutes(30)),
        ("203.0.113.7", minutes(5), minutes(30)),
        ("203.0.113.0/24", minutes(10), minutes(30)),
        ("203.0.0.0/16", minutes(40), minutes(40)),
        ("203.0.113.7", None, None),
        ("203.0.113.7", minutes(90), None),
    ] {
        rig.limiter.operator("ana").ban(&[subject], length).await.unwrap();
        assert_eq!(rig.check(client()).await.retry_after(), expected, "{subject} {length:?}");
    }
}

async fn lifting_a_ban_clears_the_count_and_the_strikes(store: &Store) {
    let rig = store.rule("sliding-window", "2/10m", "failure = true\nban = ['30m', '1d']").await;
    for _ in 0..2 {
        rig.fail(2, client()).await;
        assert_eq!(wait(&rig.check(client()).await), 30 * MINUTE);
        assert_eq!(rig.bans().await[0].failures.len(), 2);
        rig.limiter.operator("sam").because("a typo").unban("203.0.113.7:443").await.unwrap();
    }
    let by_operators = rig.limiter.audit(Trail::Operators, None, 10).await.unwrap().items;
    let lifted = &by_operators[0];
    assert_eq!(
        (by_operators.len(), lifted.action, lifted.by.as_deref(), lifted.reason.as_deref()),
        (2, Action::Unban, Some("sam"), Some("a typo"))
    );
    let by_rules = rig.limiter.audit(Trail::Rules, None, 10).await.unwrap().items;
    assert_eq!(
        (by_rules.len(), by_rules[0].action, &by_rules[0].ban),
        (2, Action::Ban, &lifted.ban)
    );
}

async fn reset_clears_one_counter(store: &Store) {
    let rig = store.rule("sliding-log", "1/1h", "key = ['host', 'query.user']").await;
    let request = |path| client().host("a.example").path(path);
    for path in ["/?user=a", "/?user=b", "/"] {
        assert_eq!(
            [rig.reason(request(path)).await, rig.reason(request(path)).await],
            [Reason::Ok, Reason::Limited]
        );
    }
    let named =
        CounterName { rule: "R".into(), key: vec!["A.example:80".into(), " A".into()], ip: None };
    let unnamed = CounterName {
        key: vec!["a.example".into()],
        ip: "203.0.113.7".parse().ok(),
        ..named.clone()
    };
    for counter in [named, unnamed] {
        let usage = rig.limiter.usage(&counter).await.unwrap();
        assert_eq!((usage.used, usage.remaining, usage.reset_after_ms), (1, 0, 60 * MINUTE));
        assert_eq!(rig.limiter.operator("sam").reset(&counter).await.unwrap().remaining, 1);
    }
    assert_eq!(
        [
            rig.allows(request("/?user=a")).await,
            rig.allows(request("/?user=b")).await,
            rig.allows(request("/")).await
        ],
        [true, false, true]
    );
}

async fn a_mistake_is_named_and_changes_nothing(store: &Store) {
    let rig = store.open("rule = [{ name = 'login', limit = '1/1m' }]").await;
    let operator = rig.limiter.operator("ana");
    for (subject, cause) in [
        ("alice", "query.user=alice"),
        ("quer.user=a", "did you mean"),
        ("query.user= ", "is empty"),
        ("10.0.0.0/33", "a range"),
    ] {
        let error = operator.ban(&["192.0.2.1", subject], HOUR).await.unwrap_err();
        assert!(matches!(&error, Error::Invalid(message) if message.contains(cause)), "{error}");
    }
    assert!(operator.because(&"x".repeat(1_001)).ban(&["192.0.2.1"], HOUR).await.is_err());
    let counter = |rule: &str| CounterName { rule: rule.into(), ..CounterName::default() };
    assert!(
        operator
            .reset(&counter("logn"))
            .await
            .unwrap_err()
            .to_string()
            .contains("did you mean `login`?")
    );
    assert!(
        operator.reset(&counter("login")).await.unwrap_err().to_string().contains("the key is ip")
    );
    assert!(
        rig.limiter.bans(Some("x"), 1).await.is_err()
            && rig.limiter.audit(Trail::Rules, Some("x"), 1).await.is_err()
    );
    assert!(
        rig.bans().await.is_empty()
            && rig.limiter.audit(Trail::Operators, None, 1).await.unwrap().items.is_empty()
    );

    operator.ban(&["192.0.2.0/24"], HOUR).await.unwrap();
    let inside = "there is no ban on exactly 192.0.2.1, but there is one on 192.0.2.0/24";
    assert_eq!(operator.unban("192.0.2.1").await, Err(Error::NotFound(inside.into())));
}

async fn lists_are_paged_and_the_trail_is_bounded(store: &Store) {
    let rig = store.open("").await;
    let subjects: Vec<String> = (0..10_500).map(|number| format!("attr.n={number}")).collect();
    rig.limiter.operator("ana").ban(&subjects, HOUR).await.unwrap();

    let (mut banned, mut after) = (Vec::new(), None);
    while after.is_some() || banned.is_empty() {
        let page = rig.limiter.bans(after.as_deref(), 5_000).await.unwrap();
        assert!(page.items.len() <= 1_000);
        banned.extend(page.items.into_iter().map(|ban| ban.subject));
        after = page.next;
    }
    banned.sort_by_key(|subject| subject[7..].parse::<u32>().unwrap());
    assert_eq!(banned, subjects);

    let mut audited = Vec::new();
    while after.is_some() || audited.is_empty() {
        let page = rig.limiter.audit(Trail::Operators, after.as_deref(), 1_000).await.unwrap();
        audited.extend(page.items.into_iter().map(|entry| entry.subject));
        after = page.next;
    }
    audited.reverse();
    assert_eq!(audited, subjects[500..]);
}
