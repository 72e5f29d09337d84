//! A node of the last release and one of this build on one Redis, as during a rolling upgrade.
//!
//! `scripts/test-upgrade` builds the release and runs these tests.

use std::path::PathBuf;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate_testkit::Redis;

use crate::client::{Answer, post_json, until};
use crate::fleet::{self, ALGORITHMS};
use crate::gate::Gate;

/// Starts a released node and a new one, in that order.
fn released_and_new(policy: &str) -> [Gate; 2] {
    let program = std::env::var_os("TIDEGATE_RELEASED_PROGRAM").map(PathBuf::from).expect(
        "TIDEGATE_RELEASED_PROGRAM must name the released program: run scripts/test-upgrade",
    );
    assert!(program.is_file(), "TIDEGATE_RELEASED_PROGRAM names no file: {}", program.display());
    [Gate::serve_with(program, policy), Gate::serve(policy)]
}

fn policy(redis: &Redis, rule: &str) -> String {
    let store = redis.store_table("shop");
    format!("[api]\nlisten = 0\n[admin]\nlisten = 0\n{store}[[rule]]\nname = 'r'\n{rule}")
}

async fn check(gate: &Gate, request: &Value) -> Value {
    post_json(gate.api(), "/v1/check", request).await.json()
}

async fn report(gate: &Gate, ticket: &Value, outcome: &str) -> Answer {
    post_json(gate.api(), "/v1/report", json!({ "ticket": ticket, "outcome": outcome })).await
}

/// What remained after each of the `replies` that allowed a request, the least first.
fn remaining_after_allowed(replies: &[Value]) -> Vec<u64> {
    let allowed = replies.iter().filter(|reply| reply["allowed"] == true);
    let mut remaining: Vec<u64> =
        allowed.map(|reply| reply["remaining"].as_u64().unwrap()).collect();
    remaining.sort_unstable();
    remaining
}

#[tokio::test]
#[ignore = "needs the released program: run scripts/test-upgrade"]
async fn in_parallel_both_admit_exactly_the_limit_of_each_algorithm() {
    let redis = Redis::start();
    let gates = released_and_new(&fleet::policy(&redis, 100));
    for algorithm in ALGORITHMS {
        // Each node has a part in the count, however the race ends.
        for (gate, remaining) in gates.iter().zip([99, 98]) {
            assert_eq!(fleet::check(gate, algorithm).await["remaining"], remaining, "{algorithm}");
        }
        let checks = gates.iter().cycle().take(240).map(|gate| fleet::check(gate, algorithm));
        let replies = join_all(checks).await;
        assert_eq!(remaining_after_allowed(&replies), Vec::from_iter(0..98), "{algorithm}");
    }
}

#[tokio::test]
#[ignore = "needs the released program: run scripts/test-upgrade"]
async fn in_parallel_both_give_out_exactly_the_slots_and_free_each_others() {
    let redis = Redis::start();
    let gates =
        released_and_new(&policy(&redis, "algorithm = 'concurrency'\nlimit = '10'\nlease = '1h'"));
    let request = json!({ "ip": "203.0.113.7" });
    for gate in &gates {
        let checks = gates.iter().cycle().take(100).map(|gate| check(gate, &request));
        let replies = join_all(checks).await;
        assert_eq!(remaining_after_allowed(&replies), Vec::from_iter(0..10));
        for ticket in replies.iter().filter_map(|reply| reply.get("ticket")) {
            assert_eq!(report(gate, ticket, "success").await.status, 200);
        }
    }
}

#[tokio::test]
#[ignore = "needs the released program: run scripts/test-upgrade"]
async fn a_key_of_several_parts_has_one_counter_however_the_new_node_is_asked() {
    let redis = Redis::start();
    let rule = "key = ['ip', 'query.user', 'header.x-api-key']\nlimit = '9/1h'";
    let [released, new] = released_and_new(&policy(&redis, rule));
    let request =
        json!({ "ip": "2001:db8::1", "path": "/?user=Alice", "headers": { "x-api-key": "k1" } });
    let by_name = json!({ "rule": "r", "key": ["2001:db8::2", "alice", "k1"] });

    assert_eq!(check(&released, &request).await["remaining"], 8);
    assert_eq!(check(&new, &request).await["remaining"], 7);
    assert_eq!(check(&new, &by_name).await["remaining"], 6);
    assert_eq!(check(&released, &request).await["remaining"], 5);
}

#[tokio::test]
#[ignore = "needs the released program: run scripts/test-upgrade"]
async fn a_ticket_from_either_settles_once_on_the_other() {
    let redis = Redis::start();
    let [released, new] =
        released_and_new(&policy(&redis, "failure = true\nlimit = '2/1h'\nban = '1h'"));
    for (giver, settler, address) in
        [(&released, &new, "192.0.2.1"), (&new, &released, "192.0.2.2")]
    {
        let request = json!({ "ip": address });
        for outcome in ["success", "failure", "success", "success", "failure"] {
            let reply = check(giver, &request).await;
            assert_eq!(reply["allowed"], true, "{address}: {reply}");
            let settled = report(settler, &reply["ticket"], outcome).await;
            assert_eq!(settled.json(), json!({ "settled": true }), "{address}");
            for gate in [settler, giver] {
                assert_eq!(report(gate, &reply["ticket"], "success").await.status, 409);
            }
        }
        assert_eq!(check(giver, &request).await["reason"], "banned", "{address}");
        until("the rule's ban applies on the other node", async || {
            check(settler, &json!({ "ip": address, "cost": 0 })).await["reason"] == "banned"
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs the released program: run scripts/test-upgrade"]
async fn a_ban_or_override_made_on_either_applies_on_the_other_which_can_remove_it() {
    let redis = Redis::start();
    let [released, new] = released_and_new(&policy(&redis, "key = 'bearer'\nlimit = '100/1h'"));
    let look = json!({ "ip": "192.0.2.1", "headers": { "authorization": "Bearer k1" }, "cost": 0 });
    let until_reply_has = async |gate: &Gate, field: &str, value: Value| {
        let what = format!("{field} is {value}");
        until(&what, async || check(gate, &look).await[field] == value).await;
    };
    for (maker, other) in [(&released, &new), (&new, &released)] {
        for subject in ["192.0.2.0/24", "bearer=k1"] {
            maker.ask(&["ban", "add", subject, "--for", "1h"]);
            until_reply_has(other, "reason", json!("banned")).await;
            other.ask(&["ban", "remove", subject]);
            until_reply_has(maker, "reason", json!("ok")).await;
        }

        maker.ask(&["limit", "set", "r", "7", "--key", "k1"]);
        until_reply_has(other, "limit", json!(7)).await;
        other.ask(&["limit", "unset", "r", "--key", "k1"]);
        until_reply_has(maker, "limit", json!(100)).await;
    }
}
