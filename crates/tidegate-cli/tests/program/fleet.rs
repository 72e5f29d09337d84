//! Several processes on one Redis.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Nginx, Redis};

use crate::client::{get, post_json};
use crate::clocks::faketime_library;
use crate::gate::{Gate, folder};

pub(crate) const ALGORITHMS: [&str; 5] =
    ["sliding-window", "sliding-log", "fixed-window", "calendar-window", "token-bucket"];

/// A rule for each algorithm, on a path of its name.
pub(crate) fn policy(redis: &Redis, count: u64) -> String {
    // A zone in which it is about noon, so that no test meets the end of a day.
    let hour = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() / 3600 % 24;
    let rules = ALGORITHMS.map(|name| format!("[[rule]]\nname = '{name}'\nmatch.path = '/{name}'\nalgorithm = '{name}'\nlimit = '{count}/1d'\n"));
    format!(
        "timezone = 'Etc/GMT{:+}'\n[api]\nlisten = 0\n{}{}",
        hour as i64 - 12,
        redis.store_table("shop"),
        rules.concat()
    )
}

pub(crate) async fn check(gate: &Gate, algorithm: &str) -> serde_json::Value {
    post_json(
        gate.api(),
        "/v1/check",
        json!({ "ip": "203.0.113.7", "path": format!("/{algorithm}") }),
    )
    .await
    .json()
}

#[tokio::test]
async fn four_processes_hit_in_parallel_admit_exactly_the_limit() {
    let redis = Redis::start();
    let gates = [(); 4].map(|()| Gate::serve(&policy(&redis, 10)));
    for algorithm in ALGORITHMS {
        let replies =
            join_all(gates.iter().cycle().take(200).map(|gate| check(gate, algorithm))).await;
        let allowed = replies.iter().filter(|reply| reply["allowed"] == true);
        let mut remaining: Vec<u64> =
            allowed.map(|reply| reply["remaining"].as_u64().unwrap()).collect();
        remaining.sort_unstable();
        assert_eq!(remaining, (0..10).collect::<Vec<_>>(), "{algorithm}");
    }
}

/// Starts a gate whose clock is off by `skew`, such as `+10m`.
fn with_skewed_clock(policy: &str, skew: &str) -> Gate {
    let library = faketime_library();
    let environment =
        [("LD_PRELOAD", &*library), ("FAKETIME", skew), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")];
    Gate::start(folder(&[("tidegate.toml", policy)]), &["serve"], &environment)
}

#[tokio::test]
async fn during_an_outage_a_wrong_clock_does_not_lengthen_a_delay() {
    let mut redis = Redis::start();
    let rule = "rule = [{ name = 'r', limit = '1/1s', max_delay = '2s' }]";
    let gate = with_skewed_clock(
        &format!("{rule}\n[api]\nlisten = 0\n{}", redis.store_table("shop")),
        "+1h",
    );
    redis.kill();
    for _ in 0..2 {
        // By the node's own clock, the second would be held for an hour.
        let reply = tokio::time::timeout(Duration::from_secs(60), check(&gate, "")).await;
        assert_eq!(reply.unwrap()["allowed"], true);
    }
}

#[tokio::test]
async fn nodes_whose_clocks_disagree_give_the_same_wait() {
    let redis = Redis::start();
    let gates = ["+0", "+10m", "-2d"].map(|skew| with_skewed_clock(&policy(&redis, 3), skew));
    assert_ne!(gates[0].log()[..10], gates[2].log()[..10], "the dates in the logs differ");
    for algorithm in ALGORITHMS {
        for (gate, remaining) in gates.iter().zip([2, 1, 0]) {
            assert_eq!(check(gate, algorithm).await["remaining"], remaining, "{algorithm}");
        }
        let replies = join_all(gates.iter().map(|gate| check(gate, algorithm))).await;
        let waits = replies.iter().map(|reply| reply["retry_after_ms"].as_u64().unwrap());
        assert!(waits.clone().max().unwrap() - waits.min().unwrap() < 10_000, "{replies:?}");
    }
}

#[tokio::test]
async fn flags_alone_put_two_gates_with_one_count_in_front_of_nginx() {
    let (redis, nginx) = (Redis::start(), Nginx::start("", "return 200 'from nginx';"));
    let (upstream, store) = (format!("http://127.0.0.1:{}", nginx.port), redis.url());
    let flags = [
        "serve",
        "--upstream",
        &upstream,
        "--limit",
        "3/1m",
        "--store",
        &store,
        "--prefix",
        "shop",
        "--listen",
        "0",
    ];
    let gates = [(); 2].map(|()| Gate::with_flags(&flags));
    for gate in gates.iter().cycle().take(3) {
        assert_eq!(get(gate.proxy(), "/").await.text, "from nginx");
    }
    assert_eq!(get(gates[1].proxy(), "/").await.status, 429);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_is_killed_in_mid_traffic_leaves_nothing_that_does_not_expire() {
    let redis = Redis::start();
    let gate = Gate::serve(&policy(&redis, 10));
    let api = gate.api();
    let traffic = (0..500u32).map(|client| {
        let request = json!({ "ip": std::net::Ipv4Addr::from(client), "path": format!("/{}", ALGORITHMS[client as usize % 5]) }).to_string();
        let head = format!("POST /v1/check HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n", request.len());
        head + &request
    });
    let mut stream = std::net::TcpStream::connect(api).unwrap();
    std::io::Write::write_all(&mut stream, traffic.collect::<String>().as_bytes()).unwrap();
    tidegate_testkit::eventually("some are counted", || redis.counter_fields() > 20);
    drop(gate);
    let keys: Vec<String> = redis.query(&["KEYS", "*"]);
    assert!(
        keys.len() > 5 && keys.iter().all(|key| redis.query::<i64>(&["PTTL", key]) != -1),
        "{keys:?}"
    );
}
