//! Password guessing, against real gates.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Redis, eventually, free_port};
use tokio::io::AsyncWriteExt;

use crate::client::{connect, get, post_json, raw, send};
use crate::gate::Gate;
use crate::site::Site;

pub(crate) const LOGIN: &str = "[admin]\nlisten = 0\n[api]\nlisten = 0\n[shutdown]\ndrain = '0s'
    [[rule]]\nname = 'login'\nmatch = { path = ['/login', '/basic'] }\nfailure = { status = 401 }\nlimit = '5/10m'\nban = '30m'\n";

/// Sends them all at once, to a login that answers only when all but five have been refused.
async fn in_parallel(
    attempts: usize,
    password: &'static str,
    gates: &[Gate],
    site: &Site,
) -> Vec<u16> {
    let (before, answered) = (site.requests(), Arc::new(AtomicUsize::new(0)));
    let proxies: Vec<SocketAddr> = gates.iter().map(Gate::proxy).collect();
    let sent = proxies.into_iter().cycle().take(attempts).map(|proxy| {
        let answered = answered.clone();
        tokio::spawn(async move {
            (
                get(proxy, &format!("/login?slow-{password}")).await.status,
                answered.fetch_add(1, SeqCst),
            )
                .0
        })
    });
    let sent: Vec<_> = sent.collect();
    eventually("each is refused or at the site", || {
        answered.load(SeqCst) + site.requests() - before == attempts
    });
    site.release(site.requests() - before);
    join_all(sent).await.into_iter().map(Result::unwrap).filter(|status| *status != 429).collect()
}

async fn statuses<const N: usize>(gate: &Gate, targets: [&str; N]) -> [u16; N] {
    let mut statuses = [0; N];
    for (status, target) in statuses.iter_mut().zip(targets) {
        *status = get(gate.proxy(), target).await.status;
    }
    statuses
}

fn used(gate: &Gate) -> (u64, u64) {
    let usage = gate.ask(&["usage", "login", "--key", "127.0.0.1"]);
    (usage["used"].as_u64().unwrap(), usage["in_flight"].as_u64().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn parallel_guesses_get_five_tries_on_either_store_and_right_ones_ban_nobody() {
    let redis = Redis::start();
    for (store, nodes) in [(String::new(), 1), (redis.store_table("shop"), 2)] {
        let site = Site::start().await;
        let gates: Vec<Gate> =
            (0..nodes).map(|_| Gate::before(site.address, &format!("{LOGIN}{store}"))).collect();
        let (first, last) = (&gates[0], &gates[nodes - 1]);
        assert_eq!(in_parallel(50, "right", &gates, &site).await, [200; 5]);
        assert_eq!((used(last), &last.ask(&["ban", "list"])["items"]), ((0, 0), &json!([])));

        assert_eq!(in_parallel(500, "wrong", &gates, &site).await, [401; 5]);
        let banned = get(first.proxy(), "/login?right").await;
        assert_eq!(
            (&banned.json()["reason"], banned.number("retry-after"), site.requests()),
            (&json!("banned"), 1800, 10)
        );
        assert_eq!(last.ask(&["ban", "list"])["items"][0]["failures"].as_array().unwrap().len(), 5);
        assert_eq!(get(last.proxy(), "/").await.status, 429);

        assert_eq!(last.operate(&["ban", "remove", "127.0.0.1"]).0, 0);
        eventually("the first node has the unban", || first.ask(&["status"])["bans"] == 0);
        assert_eq!(statuses(first, ["/login?typo", "/login?right"]).await, [401, 200]);
        let restarted = gates.into_iter().next().unwrap().restart("TERM");
        assert_eq!(statuses(&restarted, ["/login?typo", "/"]).await, [401, 200]);
        assert_eq!(used(&restarted), (2, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_hangs_up_gets_no_refund_and_is_settled_by_the_sites_answer() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, LOGIN);
    for password in ["wrong", "right", "wrong"] {
        let (mut stream, before) = (connect(gate.proxy()).await, site.requests());
        stream
            .write_all(format!("GET /login?slow-{password} HTTP/1.1\r\nHost: a\r\n\r\n").as_bytes())
            .await
            .unwrap();
        eventually("the site has the guess", || site.requests() > before);
    }
    assert_eq!(used(&gate), (3, 3));
    site.release(3);
    eventually("all are settled", || used(&gate) == (2, 0));
}

#[tokio::test]
async fn the_gates_own_answers_and_a_basic_auth_round_are_no_failures() {
    let redis = Redis::start();
    for store in [String::new(), redis.store_table("shop")] {
        let closed = "[[rule]]\nname = 'closed'\nmatch.query.closed = true\nlimit = '0/1m'
                      [[rule]]\nname = 'keyed'\nmatch.query.keyed = true\nkey = 'bearer'\non_missing = 'deny'\nlimit = '1/1m'\n";
        let policy =
            format!("{LOGIN}{closed}{store}").replace("status = 401", "status = ['4xx', '5xx']");
        let gate = Gate::before(([127, 0, 0, 1], free_port()).into(), &policy);
        assert_eq!(
            statuses(&gate, ["/login?closed=1", "/login?keyed=1", "/login"]).await,
            [429, 403, 502]
        );
        assert_eq!(used(&gate), (0, 0));

        let gate = Gate::before(Site::start().await.address, &policy);
        let with = async |password| {
            send(gate.proxy(), "GET /basic", &[("authorization", password)], "").await.status
        };
        assert_eq!(
            [
                get(gate.proxy(), "/basic").await.status,
                with("Basic right").await,
                with("Basic wrong").await
            ],
            [401, 200, 401]
        );
        assert_eq!(used(&gate), (1, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_websocket_passes_under_a_failure_rule_and_a_failed_last_chance_is_refused() {
    let rule = "[[rule]]\nname = 'r'\nfailure = { header = { tidegate-login = 'wrong' } }\nlimit = '1/10m'\nlast_chance = true\nban = '1h'";
    let site = Site::start().await;
    let gate = Gate::before(site.address, rule);
    let (_socket, response) =
        tokio_tungstenite::connect_async(format!("ws://{}/socket", gate.proxy())).await.unwrap();
    assert_eq!(response.status(), 101);
    assert!(!get(gate.proxy(), "/login?wrong").await.headers.contains_key("tidegate-login"));
    assert_eq!(
        (statuses(&gate, ["/login?right", "/login?wrong", "/"]).await, site.requests()),
        ([200, 429, 429], 4)
    );
}

#[tokio::test]
async fn a_banned_account_is_found_in_a_small_body_on_any_path() {
    let gate = Gate::before(Site::start().await.address, LOGIN);
    assert_eq!(gate.operate(&["ban", "add", "form.email=a@example.org"]).0, 0);
    for (body, status) in [
        (r#"{"email": "A@example.org"}"#, 403),
        (r#"{"email": "b@example.org"}"#, 200),
        ("{not json", 200),
    ] {
        assert_eq!(post_json(gate.proxy(), "/anywhere", body).await.status, status, "{body}");
    }
    let upload = "PUT / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: 2000000\r\n\r\n";
    assert!(
        raw(gate.proxy(), &(upload.to_owned() + &" ".repeat(2_000_000)))
            .await
            .starts_with("HTTP/1.1 200")
    );
}

#[tokio::test]
async fn an_application_reports_outcomes_to_any_node() {
    let redis = Redis::start();
    let gates = [(); 2].map(|()| Gate::serve(&format!("{LOGIN}{}", redis.store_table("shop"))));
    let login = json!({ "ip": "127.0.0.1", "path": "/login" });
    let report =
        async |body: serde_json::Value| post_json(gates[1].api(), "/v1/report", body).await;
    for (field, outcome, expected) in [
        ("outcome", json!("success"), 0),
        ("outcome", json!("failure"), 1),
        ("status", json!(401), 2),
        ("status", json!(200), 2),
    ] {
        let ticket = post_json(gates[0].api(), "/v1/check", &login).await.json()["ticket"].take();
        for bad in [
            json!({ "ticket": ticket }),
            json!({ "ticket": ticket, "outcome": "fail" }),
            json!({ "ticket": ticket, "status": 200, "x": 1 }),
        ] {
            assert_eq!(report(bad).await.status, 400);
        }
        let settle = json!({ "ticket": ticket, field: outcome });
        assert_eq!(
            (report(settle.clone()).await.json(), report(settle).await.status),
            (json!({ "settled": true }), 409)
        );
        assert_eq!(used(&gates[0]), (expected, 0));
    }
    for bad in [
        json!({ "ticket": "forged", "outcome": "success" }),
        json!({ "outcome": "failure" }),
        json!({ "adress": "x", "outcome": "failure" }),
    ] {
        assert_eq!(report(bad).await.status, 400);
    }
    for _ in 0..3 {
        assert_eq!(
            report(json!({ "ip": "127.0.0.1", "path": "/login", "outcome": "failure" }))
                .await
                .status,
            200
        );
    }
    let banned = json!({ "allowed": false, "reason": "banned", "rule": "login", "limit": 5, "remaining": 0, "reference": "DMVQ-KCCV" });
    let mut reply = post_json(gates[0].api(), "/v1/check", &login).await.json();
    assert!(
        reply.as_object_mut().unwrap().remove("retry_after_ms").is_some() && reply == banned,
        "{reply}"
    );
}
