//! Requests that frameworks route to one handler or read as one key, and what may let them off.

use http::{HeaderMap, StatusCode};
use tidegate::{BodyNeed, Reason, Report, Request};

use crate::rig::{Rig, Store, client, from, headers};

on_each_store!(
    a_path_rule_counts_front_controllers_and_formats_but_no_neighbour,
    a_method_rule_counts_each_override,
    a_shadow_with_a_true_cost_leaves_the_callers_cost_to_the_others,
    the_query_and_the_body_are_each_charged,
    a_token_has_one_counter_however_it_is_written,
    a_path_key_has_one_counter_for_all_its_formats,
    a_refund_needs_the_path_as_it_is_written,
    broken_bodies_count_under_the_address_and_show_in_the_totals,
);

/// Whether the rule `r` counts the request.
async fn is_counted(rig: &Rig, request: Request<'_>) -> bool {
    rig.check(request).await.rule().is_some()
}

fn line(line: &str) -> Request<'_> {
    let (method, target) = line.split_once(' ').unwrap();
    client().method(method).path(target)
}

/// Enough other rules that a request's path is looked up in the index.
fn other_rules() -> String {
    (0..9)
        .map(|index| {
            format!(
                "[[rule]]\nname = 'other{index}'\nmatch.path = '/other/{index}'\nlimit = '1/1h'\n"
            )
        })
        .collect()
}

async fn a_path_rule_counts_front_controllers_and_formats_but_no_neighbour(store: &Store) {
    let cases: [(&str, &[&str], &[&str]); 4] = [
        (
            "method = 'POST', path = '/login'",
            &[
                "POST /index.php/login",
                "POST /public/index.php/login",
                "POST /index.phplogin",
                "POST /login.json",
                "POST /login.js",
                "POST /login.a%2Fb",
                "POST /login/%0A",
                "POST //user@host/login",
            ],
            &[
                "POST /login-help",
                "POST /login.json/x",
                "POST /blog/index.php/login",
                "GET /login?_method=POST",
            ],
        ),
        (
            "method = 'GET', path = '/app'",
            &["GET /app.json", "POST /app.js?_method=GET"],
            &["GET /app.js", "HEAD /app.css"],
        ),
        (
            "path = '/wp-login.php'",
            &["POST /wp-login.php/x"],
            &["POST /wp-login", "POST /wp-login.phpx/y"],
        ),
        (
            "method = 'POST', path = '/blog/wp-json/auth/token'",
            &[
                "POST /blog/?rest_route=/auth/token",
                "POST /blog/x?rest.route=%2FAuth/token/",
                "GET /blog/wp-json/auth/token?_method=POST",
            ],
            &["POST /?rest_route=/auth/token", "POST /blog/?rest_route=/posts"],
        ),
    ];
    for (matching, counted, neighbours) in cases {
        for others in [String::new(), other_rules()] {
            let rig = store
                .rule("sliding-window", "99/1h", &format!("match = {{ {matching} }}\n{others}"))
                .await;
            for request in counted.iter().chain(neighbours) {
                assert_eq!(
                    is_counted(&rig, line(request)).await,
                    counted.contains(request),
                    "{request}"
                );
            }
        }
    }
}

async fn a_method_rule_counts_each_override(store: &Store) {
    let rig =
        store.rule("sliding-window", "99/1h", "match = { method = 'DELETE', path = '/x' }").await;
    for name in ["x-http-method-override", "x-http-method", "x_method_override"] {
        assert!(
            is_counted(&rig, line("POST /x").headers(&headers(&[(name, "delete")]))).await,
            "{name}"
        );
    }
    assert!(is_counted(&rig, line("POST /x?_method=DELETE")).await);
    for (body, counts) in [
        ("_method=delete", true),
        (r#"{"_method": "DELETE"}"#, true),
        ("_method=PUT", false),
        ("payment_method=delete", false),
    ] {
        assert_eq!(is_counted(&rig, line("POST /x").body(body.as_bytes())).await, counts, "{body}");
    }
    assert_eq!(rig.limiter.needs_body(&line("POST /x")), BodyNeed::IfTiny);
    assert_eq!(rig.limiter.needs_body(&line("POST /y")), BodyNeed::No);
}

async fn a_shadow_with_a_true_cost_leaves_the_callers_cost_to_the_others(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "1000/1h",
            "[[rule]]\nname = 'trial'\nlimit = '9/1h'\ntrue_cost = true\nshadow = true",
        )
        .await;
    assert_eq!(rig.check(client().cost(500)).await.remaining(), Some(500));
}

async fn the_query_and_the_body_are_each_charged(store: &Store) {
    for key in ["json.phone", "form.phone", "query.phone"] {
        for (target, body) in [
            ("/?phone=a", r#"{"phone": "b"}"#),
            ("/", "phone=a&phone%00x=b"),
            ("/?x=1;phone=a", "phone]=b"),
        ] {
            let rig = store.rule("sliding-window", "1/1h", &format!("key = '{key}'")).await;
            assert!(rig.allows(client().path(target).body(body.as_bytes())).await);
            for (phone, is_fresh) in [("a", false), ("b", false), ("c", true)] {
                let alone = format!("phone={phone}");
                assert_eq!(
                    rig.allows(client().body(alone.as_bytes())).await,
                    is_fresh,
                    "{key} {target} {body} {phone}"
                );
            }
        }
    }
    let rig = store.rule("sliding-window", "9/1h", "match.query.action = 'login'").await;
    assert!(is_counted(&rig, line("POST /ajax").body(b"action=login")).await);
}

async fn a_token_has_one_counter_however_it_is_written(store: &Store) {
    let rig = store.rule("sliding-window", "1/1h", "key = 'bearer'").await;
    assert!(rig.allows(client().headers(&headers(&[("authorization", "Bearer abc")]))).await);
    for value in [
        "Bearer abc,1",
        "Bearer abc;x=1",
        "Token token=\"abc\", a=b",
        "Token abc",
        "Bearer x, Bearer abc",
        "Basic 1Bearer abc",
        "Bearer ;, abc",
    ] {
        assert!(
            !rig.allows(from("192.0.2.1").headers(&headers(&[("authorization", value)]))).await,
            "{value}"
        );
    }
    assert!(!rig.allows(from("192.0.2.1").path("/?access_token=abc")).await);
    let in_form = || from("192.0.2.1").method("POST").body(b"access_token=abc");
    assert!(!rig.allows(in_form()).await);
    assert!(rig.allows(in_form().headers(&headers(&[("authorization", "Bearer own")]))).await);
    assert!(rig.allows(client().headers(&headers(&[("authorization", "Bearer abcd")]))).await);
}

async fn a_path_key_has_one_counter_for_all_its_formats(store: &Store) {
    let rig = store.rule("sliding-window", "1/1h", "key = 'path'").await;
    assert!(rig.allows(line("POST /login")).await && rig.allows(line("GET /login.css")).await);
    for request in ["POST /login.a1", "POST /index.php/login"] {
        assert!(!rig.allows(line(request)).await, "{request}");
    }
}

async fn a_refund_needs_the_path_as_it_is_written(store: &Store) {
    let rig = store.rule("sliding-window", "9/1h", "match.path = '/sms'\nrefund = true").await;
    let error = Report::Response(StatusCode::INTERNAL_SERVER_ERROR, &HeaderMap::new());
    for (request, used) in
        [("POST /sms", 0), ("POST /sms.xml", 1), ("POST /SMS/", 2), ("POST /sms", 2)]
    {
        assert!(rig.attempt(line(request), error).await.is_allowed());
        assert_eq!(rig.usage().await.0, used, "{request}");
    }
}

async fn broken_bodies_count_under_the_address_and_show_in_the_totals(store: &Store) {
    let keeps_traffic = if store.is_memory() { "[store]\nkeep_traffic = true" } else { "" };
    let rig = store
        .rule(
            "sliding-window",
            "3/1h",
            &format!("key = 'json.user'\non_missing = 'skip'\n{keeps_traffic}"),
        )
        .await;
    let mut answers = Vec::new();
    for _ in 0..20 {
        answers.push(
            rig.limiter
                .check(&client().body(b"{broken"))
                .await
                .map(|verdict| verdict.reason())
                .ok(),
        );
    }
    assert_eq!(answers, [vec![None; 3], vec![Some(Reason::Limited); 17]].concat());
    assert!(rig.allows(client().body(br#"{"user": "a"}"#)).await);
    let totals = rig.limiter.totals().unwrap();
    assert_eq!(
        [totals.decisions["malformed"], totals.decisions["limited"], totals.rules["r"][1]],
        [3, 17, 20]
    );
}

#[tokio::test]
async fn an_exception_holds_only_where_the_site_reads_the_request_as_it_is_written() {
    let rig = Rig::open(
        "[[rule]]\nname = 'r'\nlimit = '99/1h'
        except = [{ path = ['/static/**', '**/*.css'] }, { method = 'GET', path = '/feed' }, { query.dryRun = 'yes' }]",
    )
    .await;
    for request in ["GET /static/a.js", "GET /a.css", "GET /feed", "POST /send?dryRun=yes"] {
        assert!(!is_counted(&rig, line(request)).await, "{request}");
    }
    let as_delete = headers(&[("x-http-method-override", "DELETE")]);
    for request in [
        line("POST /login.css"),
        line("GET /wp-login.php/a.css"),
        line("GET /static/a.js?rest_route=/wp/v2/users"),
        line("GET /feed").headers(&as_delete),
        line("POST /static/a.js").body(b"rest_route=/wp/v2/users"),
        line("POST /send?dryRun=YES"),
        line("POST /send?dryrun=yes"),
        line("POST /send?a=1;dryRun=yes"),
        line("POST /send?dryRun=yes").body(b"dryRun=no"),
    ] {
        assert!(is_counted(&rig, request.clone()).await, "{request:?}");
    }
}

#[tokio::test]
async fn a_body_in_an_unusual_encoding_names_any_method_if_a_site_can_decode_it() {
    let rig = Rig::open(
        "rule = [{ name = 'r', limit = '99/1h', match.method = 'DELETE' },
        { name = 'rest', limit = '0/1h', match.path = '/wp-json/users' },
        { name = 'query', limit = '0/1h', match = { path = '/ajax', query.action = 'login' } }]",
    )
    .await;
    for (content_type, encoding, may_name_a_method) in [
        ("application/json", "zstd", false),
        ("", "aws-chunked", false),
        ("application/json", "br", true),
        ("application/json; charset=utf-16", "", true),
    ] {
        let sent = headers(&[("content-type", content_type), ("content-encoding", encoding)]);
        let verdict = rig.check(line("POST /").headers(&sent).body(b"{/* a */}")).await;
        assert!(verdict.is_allowed());
        assert_eq!(verdict.rule().is_some(), may_name_a_method, "{content_type} {encoding}");
        let by_query =
            rig.limiter.check(&line("POST /ajax").headers(&sent).body(b"{/* a */}")).await;
        assert_eq!(by_query.is_err(), may_name_a_method, "{content_type} {encoding}");
    }
}

#[tokio::test]
async fn a_field_that_the_site_may_not_find_is_absent_too() {
    let rig =
        Rig::open("rule = [{ name = 'r', limit = '99/1h', match.query.captcha = false }]").await;
    assert!(!is_counted(&rig, line("POST /?captcha=1")).await);
    for request in ["POST /", "POST /?a=1;captcha=1", "POST /?CAPTCHA=1"] {
        assert!(is_counted(&rig, line(request)).await, "{request}");
    }
}

#[tokio::test]
async fn the_body_of_a_banned_address_is_not_needed() {
    let rig = Rig::open("rule = [{ name = 'r', limit = '9/1h', key = 'json.user' }]").await;
    assert_eq!(rig.limiter.needs_body(&line("POST /")), BodyNeed::Yes);
    rig.limiter.operator("test").ban(&["203.0.113.7"], None).await.unwrap();
    assert_eq!(rig.limiter.needs_body(&line("POST /")), BodyNeed::No);
    assert_eq!(rig.reason(line("POST /").body(b"{broken")).await, Reason::Banned);
}
