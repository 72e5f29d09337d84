//! `POST /v1/check`.

use serde_json::json;

use crate::client::{get, post_json, send};
use crate::gate::Gate;

const JSON: (&str, &str) = ("content-type", "Application/JSON; charset=utf-8");

#[tokio::test]
async fn a_reply_has_the_verdict_and_only_the_fields_that_apply() {
    let gate = Gate::serve(
        "[api]\nlisten = 0\n[[rule]]\nname = 'per-user'\nkey = ['query.user', 'header.x-api-key', 'json.n']\nlimit = '3/1m'
         match = { method = 'POST', host = 'example.com', path = '/login', attr = { plan = 'pro' } }",
    );
    let check = async |cost: u64| {
        let described = json!({
            "ip": "203.0.113.7", "method": "POST", "host": "example.com", "path": "/login?user=alice",
            "headers": { "X-Api-Key": ["k1"], "x-none": null }, "attrs": { "plan": "pro" }, "body": "{\"n\":1}", "cost": cost,
        });
        post_json(gate.api(), "/v1/check", described).await
    };
    let costly = check(4).await;
    assert_eq!(
        costly.json(),
        json!({ "allowed": false, "reason": "too_costly", "rule": "per-user", "limit": 3, "remaining": 3, "reference": costly.headers["tidegate-reference"].to_str().unwrap() })
    );
    assert!(costly.status == 429 && !costly.headers.contains_key("retry-after"));
    assert_eq!(
        check(3).await.json(),
        json!({ "allowed": true, "reason": "ok", "rule": "per-user", "limit": 3, "remaining": 0 })
    );

    let limited = check(1).await;
    assert_eq!((limited.status, &limited.json()["reason"]), (429, &json!("limited")));
    assert_eq!(
        limited.json()["retry_after_ms"].as_u64().unwrap().div_ceil(1000),
        limited.number("retry-after")
    );
    assert_eq!(
        post_json(gate.api(), "/v1/check", "{}").await.json(),
        json!({ "allowed": true, "reason": "ok" })
    );
}

#[tokio::test]
async fn a_bad_request_is_named_and_charges_nothing() {
    let gate = Gate::serve(
        "rule = [{ name = 'site', key = 'global', limit = '5/1m' }, { name = 'u', key = 'query.u', limit = '9/1m' }]\n[api]\nlisten = 0",
    );
    let many_headers = json!({ "headers": { "x": vec!["v"; 300] } }).to_string();
    for (body, cause) in [
        (r#"{"adress": "1.1.1.1"}"#, "unknown field `adress`"),
        (r#"{"ip": "1.1.1"}"#, "ip: \"1.1.1\" is not an IP address"),
        (r#"{"ip": "1.1.1.1", "ip": "2.2.2.2"}"#, "duplicate field `ip`"),
        (r#"{"cost": -1}"#, "cost: "),
        (r#"{"cost": 1.5}"#, "cost: "),
        (r#"{"method": "GET /"}"#, "not an HTTP method"),
        (r#"{"attrs": {"plan": 5}}"#, "attrs.plan: "),
        (r#"{"headers": {"x": "a\nb"}}"#, "the value of \"x\""),
        (&many_headers, "more than 256"),
        ("{} {}", "not valid JSON"),
        ("[]", "a JSON object"),
        ("", "a JSON object"),
    ] {
        let answer = post_json(gate.api(), "/v1/check", body).await;
        assert!(
            answer.status == 400 && answer.json()["error"].as_str().unwrap().contains(cause),
            "{answer:?}"
        );
    }
    assert_eq!(
        [get(gate.api(), "/v1/check").await.status, get(gate.api(), "/v2").await.status],
        [405, 404]
    );
    let expected = json!({ "allowed": true, "reason": "ok", "rule": "site", "limit": 5, "remaining": 4, "skipped": ["u"] });
    assert_eq!(post_json(gate.api(), "/v1/check", r#"{"ip": null}"#).await.json(), expected);

    // Here the call is right, and the request that it describes is malformed. That one counts.
    let crowded =
        post_json(gate.api(), "/v1/check", r#"{"path": "/?u=1&u=2&u=3&u=4&u=5&u=6&u=7&u=8&u=9"}"#)
            .await;
    assert!(crowded.status == 400 && crowded.text.contains("more than 8"), "{crowded:?}");
    assert_eq!(post_json(gate.api(), "/v1/check", "{}").await.json()["remaining"], 2);
}

#[tokio::test]
async fn strangers_and_web_pages_cannot_call() {
    let gate = Gate::serve("[api]\nlisten = 0\ntoken = 'sesame'");
    let token = ("authorization", "bearer sesame");
    for (headers, status) in [
        (&[JSON, token][..], 200),
        (&[JSON], 401),
        (&[JSON, ("authorization", "Bearer sesam")], 401),
        (&[("content-type", "text/plain"), token], 415),
        (&[JSON, token, ("host", "rebound.example"), ("origin", "http://rebound.example")], 403),
    ] {
        assert_eq!(
            send(gate.api(), "POST /v1/check", headers, "{}").await.status,
            status,
            "{headers:?}"
        );
    }
    for (range, status) in [("10.0.0.0/8", 403), ("127.0.0.0/8", 200)] {
        let gate = Gate::serve(&format!("[api]\nlisten = 0\nallow_from = '{range}'"));
        assert_eq!(
            [
                post_json(gate.api(), "/v1/check", "{}").await.status,
                get(gate.api(), "/healthz").await.status
            ],
            [status, 200]
        );
    }
}
