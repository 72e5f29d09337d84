//! Limits that move, through the commands and on real nodes.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Redis, eventually};

use crate::client::{get, post_json, send};
use crate::gate::{Gate, folder, run};
use crate::site::Site;

const PER_USER: &str =
    "[admin]\nlisten = 0\n[[rule]]\nname = 'per-user'\nkey = 'query.user'\nlimit = '100/1m'\n";

fn limit_of(gate: &Gate, user: &str) -> u64 {
    gate.ask(&["explain", "--path", &format!("/?user={user}")])["verdict"]["limit"]
        .as_u64()
        .unwrap()
}

#[track_caller]
fn succeeds(gate: &Gate, command: &str) -> String {
    let (code, said) = gate.operate(&command.split(' ').collect::<Vec<_>>());
    assert_eq!(code, 0, "{said}");
    said
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_gets_more_when_the_site_is_idle_and_less_when_distrusted_on_every_node() {
    let (redis, site) = (Redis::start(), Site::start().await);
    let policy = format!(
        "{PER_USER}when = {{ signal.load = '< 0.2', limit = 500 }}\n{}",
        redis.store_table("shop")
    );
    let [first, second] = [(); 2].map(|()| Gate::before(site.address, &policy));
    for (command, alice, bob) in [
        ("signal set load 0.5", 100, 100),
        ("signal set load 10% --for 5m", 500, 500),
        ("limit set per-user 10 --key Alice --for 15m --reason risk", 10, 500),
        ("signal unset load", 10, 100),
        ("limit set per-user 50%", 10, 50),
        ("limit unset per-user --key alice", 50, 50),
    ] {
        succeeds(&first, command);
        assert_eq!(
            [limit_of(&second, "alice"), limit_of(&second, "bob")],
            [alice, bob],
            "{command}"
        );
        assert_eq!(get(second.proxy(), "/?user=alice").await.number("x-ratelimit-limit"), alice);
    }
    assert!(succeeds(&second, "limit list").starts_with("per-user: 50% for all keys, by admin"));
    assert!(
        succeeds(&second, "audit").contains("admin set per-user for query.user=alice: 10 until")
    );
    let explained = succeeds(&second, "explain --ip 203.0.113.7 --path /?user=alice");
    assert!(
        explained.contains("query.user=alice has used 6 of 50")
            && explained.contains("100 by the rule's limit, then 50% by an override for the rule"),
        "{explained}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_site_tightens_a_limit_by_itself_and_its_recovery_loosens_it() {
    let redis = Redis::start();
    let fleets = [(String::new(), 1), (redis.store_table("shop"), 2)].map(|(store, nodes)| {
        tokio::spawn(async move {
            let site = Site::start().await;
            let policy = format!(
                "{PER_USER}when = {{ signal.upstream_latency_ms = '> 150', scale = 0.1 }}\n{store}"
            );
            let gates: Vec<Gate> =
                (0..nodes).map(|_| Gate::before(site.address, &policy)).collect();
            let (proxy, slow) = (gates[0].proxy(), Arc::new(AtomicBool::new(true)));
            let is_slow = slow.clone();
            let load = tokio::spawn(async move {
                for user in 0..2_000 {
                    get(
                        proxy,
                        &format!(
                            "{}?user={user}",
                            if is_slow.load(SeqCst) { "/slow" } else { "/" }
                        ),
                    )
                    .await;
                }
            });
            tokio::task::block_in_place(|| {
                eventually("the limit tightens", || {
                    gates.iter().all(|gate| limit_of(gate, "a") == 10)
                });
                assert!(
                    succeeds(&gates[nodes - 1], "status")
                        .contains("signal: upstream_latency_ms is")
                );
                slow.store(false, SeqCst);
                eventually("the limit loosens", || {
                    gates.iter().all(|gate| limit_of(gate, "a") == 100)
                });
            });
            load.abort();
        })
    });
    join_all(fleets).await.into_iter().for_each(Result::unwrap);
}

#[tokio::test(flavor = "multi_thread")]
async fn overrides_and_attrs_load_from_csv_and_survive_a_kill() {
    let rule = "[admin]\nlisten = 0\n[[rule]]\nname = 'api'\nkey = 'attr.customer'\nlimit = '1/1m'\nwhen = { match.attr.plan = 'pro', limit = 3 }";
    let gate = Gate::before(Site::start().await.address, rule);
    let load = |command: &str, text: &str| {
        fs::write(gate.folder.path().join("f.csv"), text).unwrap();
        gate.operate(&[&command.split(' ').collect::<Vec<_>>()[..], &["--from", "f.csv"]].concat())
    };
    for (command, text, cause) in [
        ("limit set api", "big,5\n", "f.csv:1: the first line must name the columns"),
        ("limit set api", "key;count\nbig;5\n", "parted by commas"),
        ("limit set api", "key,count\nbig,5\n\nsmall,1.5\n", "f.csv:4: the count \"1.5\""),
        ("limit set api", "key,count\nbig,1,000\n", "f.csv:2: this line has 3 cells"),
        ("limit set api", "key,count\n,5\n", "the key is empty"),
        ("attr set", "api key,plan\nk1,pro\n", "f.csv:1: the first line must name the columns"),
    ] {
        let (code, said) = load(command, text);
        assert!(code == 1 && said.contains(cause), "{said}");
    }
    assert_eq!(succeeds(&gate, "limit list"), "There are no overrides.\n");
    let (code, said) = load(
        "limit set api",
        "\u{feff}Count, Key ,for,\r\n\r\n\"1,000\",big,,\r\n,,,\r\n5,brief,1h",
    );
    assert!(
        code == 0
            && said.starts_with("Set 2 overrides.\nattr.customer=big now gets 1000 per minute"),
        "{said}"
    );
    assert_eq!(
        load("attr set", "header.x-api-key,customer,plan\nk1,acme,pro\nk2,acme,pro\nk3,big,\n"),
        (0, "Set 5 attrs.\n".into())
    );
    succeeds(&gate, "attr set header.x-api-key=k4 customer=small");

    let gate = gate.restart("KILL");
    for (key, remaining) in [("k1", 2), ("k2", 1), ("k3", 999), ("k4", 0)] {
        assert_eq!(
            send(gate.proxy(), "GET /", &[("x-api-key", key)], "")
                .await
                .number("x-ratelimit-remaining"),
            remaining
        );
    }
    assert!(
        succeeds(&gate, "attr unset header.x-api-key=k2 plan")
            .starts_with("Removed header.x-api-key=…")
    );
    assert_eq!(
        gate.ask(&["attr", "list", "header.x-api-key=k2"])["items"].as_array().unwrap().len(),
        1
    );
}

#[tokio::test]
async fn the_site_and_the_caller_hear_of_flags_the_operator_of_shadows_and_a_spike_is_smoothed() {
    let rules = "[admin]\nlisten = 0\n[api]\nlisten = 0
        [[rule]]\nname = 'captcha'\nlimit = '1/1h'\naction = 'flag'
        [[rule]]\nname = 'trial'\nlimit = '2/1h'\nshadow = true
        [[rule]]\nname = 'smooth'\nalgorithm = 'token-bucket'\nlimit = '20/1s'\nburst = 1\nmax_delay = '20s'";
    let gate = Gate::before(Site::start().await.address, rules);
    let spike = join_all((0..6).map(|_| get(gate.proxy(), "/"))).await;
    assert!(spike.iter().all(|answer| answer.status == 200));
    assert_eq!(
        spike
            .iter()
            .filter(|answer| answer.json()["headers"]["tidegate-flagged"] == "captcha")
            .count(),
        5
    );
    assert!(succeeds(&gate, "status").contains("shadow rule trial: would have refused 4"));

    let reply = post_json(gate.api(), "/v1/check", r#"{"ip": "127.0.0.1"}"#).await;
    assert_eq!(
        [&reply.json()["flagged"], &reply.json()["shadow_refused"]],
        [&json!(["captcha"]), &json!(["trial"])]
    );
    assert_eq!(reply.headers["tidegate-flagged"], "captcha");
}

#[test]
fn explain_works_from_the_file_alone() {
    let folder = folder(&[(
        "tidegate.toml",
        "rule = [{ name = 'a', key = 'header.k', limit = '5/1m' }, { name = 'b', match.path = '/b', limit = '5/1m' }]",
    )]);
    let (code, said) =
        run(folder.path(), &["explain", "--ip", "203.0.113.7", "--header", "K: v", "--cost", "6"]);
    for words in [
        "would be refused by the rule a as too_costly",
        "a matches",
        "b does not apply: the path does not match",
        "from the policy alone",
    ] {
        assert!(code == 0 && said.contains(words), "{said}");
    }
    assert!(!folder.path().join("state").exists());
}
