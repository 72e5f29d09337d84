//! `rule` and `key` in `POST /v1/check`.

use serde_json::{Value, json};

use crate::client::{Answer, post_json};
use crate::gate::Gate;

const POLICY: &str = "rule = [
    { name = 'api', match.path = '/api/**', key = 'attr.user', limit = '5/1h' },
    { name = 'pair', match.path = '/pair', key = ['ip', 'query.user'], limit = '5/1h' },
    { name = 'site', key = 'global', limit = '100/1h' },
    { name = 'login', match.path = '/login', key = 'ip', failure = true, limit = '1/1h', ban = '1h' },
]
[api]
listen = 0
[admin]
listen = 0";

async fn check(gate: &Gate, body: Value) -> Answer {
    post_json(gate.api(), "/v1/check", body).await
}

async fn remaining(gate: &Gate, body: Value) -> Value {
    check(gate, body).await.json()["remaining"].take()
}

#[tokio::test]
async fn the_rule_alone_is_charged_and_the_reply_is_the_usual_one() {
    let gate = Gate::serve(POLICY);
    let first = check(&gate, json!({ "rule": "API", "key": "alice" })).await;
    assert_eq!(
        first.json(),
        json!({ "allowed": true, "reason": "ok", "rule": "api", "limit": 5, "remaining": 4 })
    );
    assert_eq!((first.status, first.number("x-ratelimit-remaining")), (200, 4));
    assert_eq!(remaining(&gate, json!({ "rule": "site" })).await, 99);

    let costing = |cost: u64| json!({ "rule": "api", "key": ["alice"], "cost": cost });
    assert_eq!(remaining(&gate, costing(0)).await, 4);
    assert_eq!(check(&gate, costing(6)).await.json()["reason"], "too_costly");
    assert_eq!(remaining(&gate, costing(4)).await, 0);

    let limited = check(&gate, costing(1)).await;
    assert_eq!((limited.status, &limited.json()["reason"]), (429, &json!("limited")));
    let wait = limited.json()["retry_after_ms"].as_u64().unwrap();
    assert_eq!(wait.div_ceil(1000), limited.number("retry-after"));
    let findings = gate.ask(&["why", limited.json()["reference"].as_str().unwrap()]);
    assert_eq!(findings["keys"][0]["subject"], "attr.user=alice");
}

#[tokio::test]
async fn a_key_shares_its_counter_with_described_requests() {
    let gate = Gate::serve(POLICY);
    for (described, named) in [
        (
            json!({ "path": "/api/a", "attrs": { "user": "é \"x\"" } }),
            json!({ "rule": "api", "key": "é \"x\"" }),
        ),
        (
            json!({ "ip": "203.0.113.7", "path": "/pair?user=alice" }),
            json!({ "rule": "pair", "key": ["203.0.113.7", "Alice"] }),
        ),
    ] {
        assert_eq!(remaining(&gate, described.clone()).await, 4);
        assert_eq!(remaining(&gate, named).await, 3);
        assert_eq!(remaining(&gate, described).await, 2);
    }
}

#[tokio::test]
async fn overrides_and_bans_apply_and_a_ticket_settles() {
    let gate = Gate::serve(POLICY);
    let alice = || check(&gate, json!({ "rule": "api", "key": "alice" }));
    gate.ask(&["limit", "set", "api", "50", "--key", "alice"]);
    assert_eq!(alice().await.json()["limit"], 50);
    gate.ask(&["ban", "add", "attr.user=alice", "--for", "1h"]);
    assert_eq!(alice().await.json()["reason"], "banned");

    let login = || check(&gate, json!({ "rule": "login", "key": "203.0.113.7" }));
    for outcome in ["success", "failure"] {
        let report = json!({ "ticket": login().await.json()["ticket"], "outcome": outcome });
        let settled = post_json(gate.api(), "/v1/report", report).await;
        assert_eq!(settled.json(), json!({ "settled": true }));
    }
    assert_eq!(login().await.json()["reason"], "banned");
    assert_eq!(check(&gate, json!({ "ip": "203.0.113.7" })).await.json()["reason"], "banned");
}

#[tokio::test]
async fn a_wrong_call_is_a_400_that_says_what_is_wrong_and_charges_nothing() {
    let gate = Gate::serve(POLICY);
    let mut calls = vec![
        (json!({ "rule": "apj", "key": "alice" }), "apj"),
        (json!({ "key": "alice" }), "`rule` and `key` go together"),
        (json!({ "rule": "api" }), "attr.user"),
        (json!({ "rule": "api", "key": [] }), "attr.user"),
        (json!({ "rule": "api", "key": ["alice", "bob"] }), "attr.user"),
        (json!({ "rule": "api", "key": "" }), "is empty"),
        (json!({ "rule": "api", "key": 7 }), "a string, or a list of strings"),
        (json!({ "rule": "api", "key": ["alice", null] }), "a string, or a list of strings"),
        (json!({ "rule": 7, "key": "alice" }), "rule: "),
        (json!({ "rule": "api", "key": "alice", "cost": -1 }), "cost: "),
        (json!({ "rule": "pair", "key": "203.0.113.7" }), "query.user"),
        (json!({ "rule": "pair", "key": ["alice", "203.0.113.7"] }), "alice"),
        (json!({ "rule": "login", "key": "203.0.113.0/24" }), "is not an IP address"),
    ];
    for (field, value) in [
        ("ip", json!("203.0.113.7")),
        ("method", json!("GET")),
        ("host", json!("shop.example")),
        ("path", json!("/")),
        ("headers", json!({ "x": "y" })),
        ("attrs", json!({ "plan": "pro" })),
        ("body", json!("")),
    ] {
        calls.push((
            json!({ "rule": "api", "key": "alice", field: value }),
            "only `key` and `cost`",
        ));
    }
    for (call, cause) in calls {
        let answer = check(&gate, call.clone()).await;
        assert_eq!(answer.status, 400, "{call}: {answer:?}");
        assert!(answer.json()["error"].as_str().unwrap().contains(cause), "{call}: {answer:?}");
    }

    let report = json!({ "rule": "login", "key": "203.0.113.7", "outcome": "failure" });
    let answer = post_json(gate.api(), "/v1/report", report).await;
    assert!(answer.status == 400 && answer.text.contains("only to POST /v1/check"), "{answer:?}");

    assert_eq!(remaining(&gate, json!({ "rule": "api", "key": "alice" })).await, 4);
    assert_eq!(remaining(&gate, json!({ "rule": "site" })).await, 99);
}
