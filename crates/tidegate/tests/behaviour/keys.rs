//! Keys that a client sends: their spellings, their absence, and their abuse.

use tidegate::{Reason, Request, RequestError};

use crate::rig::{Rig, Store, client, from, headers};

on_each_store!(
    a_missing_key_counts_under_the_address,
    a_missing_key_may_be_skipped_or_denied,
    spellings_of_a_header_key_agree,
    spellings_of_a_body_key_agree,
    normalize_overrides_the_usual,
    a_key_given_twice_is_charged_under_each,
    long_values_are_not_cut_and_parts_do_not_run_together,
    an_unreadable_body_is_an_error_and_counts_under_the_address,
);

async fn keyed(store: &Store, key: &str) -> Rig {
    store.rule("sliding-window", "100/1m", &format!("key = {key}")).await
}

/// How much the request's counter holds after it.
async fn used(rig: &Rig, request: Request<'_>) -> u64 {
    100 - rig.check(request).await.remaining().unwrap()
}

async fn a_missing_key_counts_under_the_address(store: &Store) {
    let rig = keyed(store, "'header.x-api-key'").await;
    assert_eq!(used(&rig, client()).await, 1);
    assert_eq!(used(&rig, client().headers(&headers(&[("x-api-key", " ")]))).await, 2);
    assert_eq!(used(&rig, from("203.0.113.8")).await, 1);
    assert_eq!(used(&rig, client().headers(&headers(&[("x-api-key", "203.0.113.7")]))).await, 1);

    let nameless = rig.check(Request::new()).await;
    assert!(nameless.is_allowed());
    assert_eq!(nameless.skipped().collect::<Vec<_>>(), ["r"]);
}

async fn a_missing_key_may_be_skipped_or_denied(store: &Store) {
    assert_eq!(
        keyed(store, "'bearer'\non_missing = 'skip'").await.check(client()).await.rule(),
        None
    );

    let rules = "{ name = 'all', limit = '100/1m' }, { name = 'keyed', key = 'query.k', on_missing = 'deny', limit = '100/1m' }";
    let rig = store.open(&format!("rule = [{rules}]")).await;
    let denied = rig.check(client()).await;
    assert_eq!(
        (denied.reason(), denied.status().as_u16(), denied.rule()),
        (Reason::Denied, 403, Some("keyed"))
    );
    assert_eq!(used(&rig, client().path("/?k=1")).await, 1);
}

async fn spellings_of_a_header_key_agree(store: &Store) {
    let cases = [
        (
            "'bearer'",
            [
                ("authorization", "Bearer k"),
                ("authorization", "bearer  \"k\" x"),
                ("authorization", "Bearer K"),
            ],
        ),
        ("'header.X-Api-Key'", [("x-api-key", "k"), ("X_API_KEY", "k"), ("x-api-key", "K")]),
        (
            "'cookie.sid'",
            [("cookie", "a=1; sid=k"), ("cookie", "SID=\"%6b\""), ("cookie", "sid=K")],
        ),
        ("'host'", [("host", "a.example"), ("host", "A.example.:80"), ("host", "b.example")]),
    ];
    for (key, spellings) in cases {
        let rig = keyed(store, key).await;
        for (header, expected) in spellings.into_iter().zip([1, 2, 1]) {
            assert_eq!(
                used(&rig, client().headers(&headers(&[header]))).await,
                expected,
                "{header:?}"
            );
        }
    }
}

async fn spellings_of_a_body_key_agree(store: &Store) {
    let rig = keyed(store, "'json.user.email'").await;
    let bodies = [
        r#"{"user": {"email": "user@example.org"}}"#,
        r#"{"USER": {"EMAIL": " USER@EXAMPLE.ORG "}, "n": [[1]]}"#,
        "\u{feff}{\"user\": {\"\\u0065mail\": [\"user\\u0040example.org\"]}}",
        "x=1&user[email][]=user%40example.org",
        r#"[{"user": {"email": null}}, {"user": {"email": "user@example.org"}}]"#,
    ];
    for (expected, body) in (1..).zip(bodies) {
        assert_eq!(used(&rig, client().body(body.as_bytes())).await, expected, "{body}");
    }

    let rig = keyed(store, "'form.email'").await;
    assert_eq!(used(&rig, client().body(b"x=1&Email=+User%40example.org")).await, 1);
    let multipart = headers(&[("content-type", "Multipart/Form-Data; boundary=b")]);
    let body = b"--b\r\nContent-Disposition: form-data; name=\"email\"\r\n\r\nuser@example.org\r\n--b--\r\n";
    assert_eq!(used(&rig, client().headers(&multipart).body(body)).await, 2);
    assert_eq!(used(&rig, client().body(br#"{"email": "user@example.org"}"#)).await, 3);
    assert_eq!(used(&rig, client().body(b"email[0]=user@example.org%00")).await, 4);
    assert_eq!(used(&rig, client().headers(&multipart)).await, 1);
}

async fn normalize_overrides_the_usual(store: &Store) {
    let rig = keyed(store, "'query.to'\nnormalize = 'phone'").await;
    for (expected, path) in
        (1..).zip(["/?to=138+0013+8000", "/?to=138-0013-8000", "/?to=%2B86+13800138000"])
    {
        assert_eq!(used(&rig, client().path(path)).await, expected, "{path}");
    }
    let rig = keyed(store, "'query.id'\nnormalize = 'exact'").await;
    assert_eq!(
        [used(&rig, client().path("/?id=a")).await, used(&rig, client().path("/?id=A")).await],
        [1, 1]
    );
    let rig = keyed(store, "'attr.id'\nnormalize = 'fold'").await;
    assert_eq!(
        [used(&rig, client().attr("id", "a")).await, used(&rig, client().attr("id", " A")).await],
        [1, 2]
    );
}

async fn a_key_given_twice_is_charged_under_each(store: &Store) {
    let rig = keyed(store, "'query.u'").await;
    assert_eq!(used(&rig, client().path("/?u=a&u=A&u=")).await, 1);
    let both = rig.check(client().path("/?u=decoy&u=a")).await;
    assert_eq!((both.remaining(), both.standings().len()), (Some(98), 1));
    assert_eq!(used(&rig, client().path("/?u=decoy")).await, 2);

    let values = |count| (0..count).map(|value| format!("&u={value}")).collect::<String>();
    let error = rig.limiter.check(&client().path(&format!("/?{}", values(9)))).await.unwrap_err();
    assert_eq!(error.to_string(), "the key query.u has more than 8 different values");
    assert_eq!(used(&rig, client().path(&format!("/?{}", values(8)))).await, 1);
}

async fn long_values_are_not_cut_and_parts_do_not_run_together(store: &Store) {
    let rig = keyed(store, "['attr.a', 'attr.b']").await;
    let (long_x, long_y) = ("v".repeat(5_000) + "x", "v".repeat(5_000) + "y");
    for (a, b, expected) in
        [("ab", "c", 1), ("a", "bc", 1), (&long_x, "b", 1), (&long_y, "b", 1), (&long_x, "b", 2)]
    {
        assert_eq!(used(&rig, client().attr("a", a).attr("b", b)).await, expected);
    }
}

async fn an_unreadable_body_is_an_error_and_counts_under_the_address(store: &Store) {
    let rules = "{ name = 'all', limit = '100/1m' }, { name = 'account', key = ['json.u', 'form.u'], limit = '100/1m' }";
    let rig = store.open(&format!("rule = [{rules}]")).await;
    let deep = format!("{{\"u\":{}", "[".repeat(100_000));
    let multipart = headers(&[("content-type", "multipart/form-data; boundary=b")]);
    for request in [
        client().body(br#"{"pad": NaN, "u": "victim"}"#),
        client().body(br#"{"u": "victim"} trailing"#),
        client().body(deep.as_bytes()),
        client().headers(&multipart).body(b"--b\r\nContent-Disposition: form-data; name=u\r\nContent-Transfer-Encoding: base64\r\n\r\nYUBi\r\n--b--\r\n"),
        client()
            .headers(&multipart)
            .body(b"--b\nContent-Disposition: form-data; name=u\n\nvictim\n--b--"),
    ] {
        assert!(matches!(
            rig.limiter.check(&request).await,
            Err(RequestError::MalformedBody { .. })
        ));
    }
    for header in
        [("content-encoding", "gzip"), ("content-type", "application/json; charset=\"UTF-16\"")]
    {
        let encoded = headers(&[header]);
        assert_eq!(
            rig.limiter.check(&client().headers(&encoded).body(b"\x1f\x8b")).await,
            Err(RequestError::EncodedBody)
        );
    }
    let standings = rig.check(client()).await;
    let remaining: Vec<u64> = standings.standings().iter().map(|rule| rule.remaining()).collect();
    assert_eq!(remaining, [100 - 8; 2]);
}

#[tokio::test]
async fn many_rules_match_as_each_would_alone() {
    let matches = [
        "path = '/a'",
        "path = '/'",
        "path = '/a/**'",
        "path = '/a/b*'",
        "path = '/a/*/c'",
        "path = '**/c'",
        "path = ['/b', '/a/b']",
        "path = '/*'",
        "path = '/a%2Fb'",
        "host = 'x.test'",
        "host = '*.test'",
        "host = 'x.test', path = '/a'",
        "host = ['x.test', 'y.test'], path = '/**'",
        "method = 'GET'",
    ];
    let rule = |index: usize| {
        format!("[[rule]]\nname = 'r{index}'\nlimit = '999/1h'\nmatch = {{ {} }}\n", matches[index])
    };
    let store = Store::memory();
    let all = store.open(&(0..matches.len()).map(rule).collect::<String>()).await;
    for (index, matching) in matches.iter().enumerate() {
        let (alone, name) = (store.open(&rule(index)).await, format!("r{index}"));
        for path in [
            "/",
            "/a",
            "/A/",
            "/ab",
            "/a/b",
            "/a/bc",
            "/a/x/c",
            "/a%2fb",
            "/b/../a/z",
            "/a/../b",
            "/c",
            "//a;x",
        ] {
            for host in ["X.test:80", "y.test", "z"] {
                let request = || client().method("GET").host(host).path(path).cost(0);
                let is_met = all
                    .check(request())
                    .await
                    .standings()
                    .iter()
                    .any(|standing| standing.rule() == name);
                assert_eq!(
                    is_met,
                    alone.check(request()).await.rule().is_some(),
                    "{matching} on {host}{path}"
                );
            }
        }
    }
}
