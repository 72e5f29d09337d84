//! Metrics, logs, and what support is told.

use std::io::Write;
use std::process::{Command, Stdio};

use futures_util::future::join_all;
use serde_json::json;
use tidegate_testkit::{Redis, eventually};

use crate::client::{get, post_json, send};
use crate::front::example;
use crate::gate::{Gate, folder};
use crate::site::Site;

#[tokio::test]
async fn promtool_accepts_the_metrics_and_the_alerts() {
    let redis = Redis::start();
    let policy = format!(
        "api.listen = 0\nmetrics.listen = 0\nadmin = {{ listen = 0, token = 't0' }}
        proxy = {{ listen = 0, upstream = 'http://127.0.0.1:1', tls = {{ cert = 'tls.pem', key = 'tls.pem' }} }}
        rule = [{{ name = 'a b', limit = '2/1h' }}, {{ name = 'trial', limit = '1/1h', shadow = true }}]\n{}",
        redis.store_table("shop")
    );
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let pem = identity.cert.pem() + &identity.signing_key.serialize_pem();
    let gate =
        Gate::start(folder(&[("tidegate.toml", &policy), ("tls.pem", &pem)]), &["serve"], &[]);
    for request in [
        json!({ "ip": "192.0.2.1" }),
        json!({ "ip": "192.0.2.1" }),
        json!({ "ip": "192.0.2.1" }),
        json!({}),
    ] {
        post_json(gate.api(), "/v1/check", request).await;
    }
    std::fs::write(gate.folder.path().join("tidegate.toml"), "broken").unwrap();
    eventually("the reload fails", || gate.log().contains("keeping the last good policy"));

    let text = get(gate.listener("metrics"), "/metrics").await.text;
    for line in [
        "decisions_total{reason=\"ok\"} 3",
        "decisions_total{reason=\"limited\"} 1",
        "rule_decisions_total{rule=\"a b\",outcome=\"refused\"} 1",
        "rule_decisions_total{rule=\"a b\",outcome=\"skipped\"} 1",
        "rule_decisions_total{rule=\"trial\",outcome=\"shadow_refused\"} 1",
        "decision_duration_seconds_count 4",
        "store_calls_total 3",
        "store_outage 0",
        "policy_stale 1",
    ] {
        assert!(text.contains(&format!("\ntidegate_{line}\n")), "{line} in {text}");
    }
    assert!(!text.contains("192.0.2.1"));
    let mut promtool = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("scripts/test installs promtool");
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success());

    let alerts = example("prometheus/alerts.yml");
    assert!(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(&alerts)
            .output()
            .unwrap()
            .status
            .success()
    );
    for name in std::fs::read_to_string(alerts)
        .unwrap()
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("tidegate_"))
    {
        assert!(text.contains(&format!("\n{name}")), "{name}");
    }
    assert_eq!(get(gate.listener("admin"), "/metrics").await.status, 401);
    assert!(
        send(gate.listener("admin"), "GET /metrics", &[("authorization", "Bearer t0")], "")
            .await
            .text
            .contains("tidegate_bans 0")
    );
    assert_eq!(
        [
            get(gate.listener("metrics"), "/readyz").await.status,
            get(gate.listener("metrics"), "/v1/status").await.status
        ],
        [200, 404]
    );
}

#[tokio::test]
async fn the_log_is_json_and_a_flood_of_refusals_is_sampled() {
    let policy =
        "api.listen = 0\nrule = [{ name = 'none', key = 'attr.user', limit = '0/1h', ban = '1h' }]";
    let gate = Gate::start(folder(&[("tidegate.toml", policy)]), &["serve", "--log", "json"], &[]);
    let lines = || {
        gate.log()
            .lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
            .collect::<Vec<_>>()
    };
    let api = lines()
        .iter()
        .find_map(|line| {
            line["message"].as_str()?.strip_prefix("api listening on http://")?.parse().ok()
        })
        .unwrap();
    let began = std::time::Instant::now();
    join_all((0..500).map(|user| {
        post_json(api, "/v1/check", json!({ "attrs": { "user": format!("\u{1b}[2J\n{user}") } }))
    }))
    .await;

    let refusal = lines().into_iter().find(|line| line["message"] == "refused a request").unwrap();
    assert_eq!(
        (&refusal["rule"], refusal["reference"].as_str().unwrap().len()),
        (&json!("none"), 11)
    );
    assert!(
        lines().len() as u64 <= 50 + 3 * began.elapsed().as_secs()
            && !refusal["client"].as_str().unwrap().contains(char::is_control)
    );
}

#[tokio::test]
async fn a_refusal_speaks_the_clients_language_and_its_code_leads_to_forgiveness() {
    let rules = "[admin]\nlisten = 0\n[[rule]]\nname = 'keys'\nkey = 'header.x-api-key'\nlimit = '1/1h'\nrefusal.json = '{\"ref\": \"{{reference}}\"}'";
    let gate = Gate::before(Site::start().await.address, rules);
    let visit = async |gate: &Gate, accept, language| {
        send(
            gate.proxy(),
            "GET /",
            &[("x-api-key", "very-secret-key"), ("accept", accept), ("accept-language", language)],
            "",
        )
        .await
    };
    visit(&gate, "*/*", "en").await;
    let code = visit(&gate, "*/*", "en").await.json()["ref"].as_str().unwrap().to_owned();
    for (language, words) in [
        ("zh-CN,zh;q=0.9,en;q=0.8", "请在 60 分钟后重试"),
        ("fr, en;q=0.9, zh;q=0.5", "try again in 60 minutes"),
    ] {
        let page = visit(&gate, "text/html", language).await;
        assert!(
            page.text.contains(words)
                && page.text.contains(&code)
                && page.headers["tidegate-reference"] == *code,
            "{page:?}"
        );
    }

    // The code and the traffic outlast a restart.
    let gate = gate.restart("INT");
    let (_, said) = gate.operate(&["why", &code]);
    assert!(
        said.contains("This client is blocked")
            && said.contains("BLOCKS: header.x-api-key=…")
            && !said.contains("very-secret"),
        "{said}"
    );
    let token = std::fs::read_to_string(gate.folder.path().join("state/admin-token")).unwrap();
    let traffic = send(
        gate.listener("admin"),
        "GET /v1/traffic?period=24h",
        &[("authorization", &format!("Bearer {}", token.trim()))],
        "",
    )
    .await
    .json();
    assert_eq!(traffic["most_refused"][0]["requests"], 3);
    assert_eq!(gate.operate(&["forgive", &code]).0, 0);
    assert_eq!(visit(&gate, "*/*", "en").await.status, 200);

    gate.ask(&["ban", "add", "127.0.0.0/8"]);
    let (status, said) = gate.operate(&["forgive", "127.0.0.1"]);
    assert!(status == 1 && said.contains("127.0.0.0/8 is banned"), "{said}");
}
