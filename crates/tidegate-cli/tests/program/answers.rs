//! The commands say what is so, and do no more than they are asked.

use std::fs;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::{connect, get, post_json, send};
use crate::gate::{Gate, folder, run};
use crate::site::Site;

const LISTENERS: &str = "api.listen = 0\nadmin.listen = 0\n";

#[test]
fn replay_replaces_an_earlier_report_and_no_other_file() {
    let log = json!({ "time": 1_894_010_400, "ip": "192.0.2.1" }).to_string();
    let folder = folder(&[
        ("access_log", &log),
        ("access_log-1", &log),
        ("index.html", "<!doctype html>"),
        ("empty", ""),
    ]);
    for name in ["access_log", "index.html", "empty"] {
        let before = fs::read(folder.path().join(name)).unwrap();
        let (code, said) = run(folder.path(), &["replay", "--html", name, "access_log-1"]);
        assert!(code == 1 && said.contains("is not a report"), "{said}");
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), before);
    }
    for _ in 0..2 {
        assert_eq!(run(folder.path(), &["replay", "--html", "report.html", "access_log"]).0, 0);
    }
}

#[test]
fn explain_answers_from_the_file_that_is_named() {
    let gate = Gate::serve(&format!("{LISTENERS}rule = [{{ name = 'live', limit = '9/1h' }}]"));
    let proposed = format!("{LISTENERS}rule = [{{ name = 'proposed', limit = '0/1h' }}]");
    fs::write(gate.folder.path().join("proposed.toml"), proposed).unwrap();

    let (_, said) = gate.operate(&["explain", "--ip", "192.0.2.1", "-c", "proposed.toml"]);
    assert!(
        said.contains("refused by the rule proposed")
            && said.contains("The gate runs another policy"),
        "{said}"
    );
    for named in [&[][..], &["-c", "tidegate.toml"]] {
        assert_eq!(
            gate.ask(&[&["explain", "--ip", "192.0.2.1"], named].concat())["source"],
            "gate"
        );
    }
}

#[tokio::test]
async fn limit_set_names_whom_it_is_for_and_forgive_names_what_it_leaves() {
    let gate = Gate::serve(&format!(
        "{LISTENERS}rule = [{{ name = 'api', key = 'query.user', limit = '9/1mo' }}]"
    ));
    let (_, said) = gate.operate(&["limit", "set", "api", "1", "--key", "query.user=erin"]);
    assert!(said.contains("query.user=erin now gets 1 per month under api"), "{said}");
    let (_, said) = gate.operate(&["limit", "set", "api", "1", "--key", "192.0.2.1"]);
    assert!(said.contains("give the key as ip=192.0.2.1"), "{said}");

    let check =
        async || post_json(gate.api(), "/v1/check", json!({ "path": "/?user=erin" })).await.status;
    assert_eq!([check().await, check().await], [200, 429]);
    let (code, said) = gate.operate(&["forgive", "query.user=erin"]);
    assert!(
        code == 1
            && said.contains("Left the quota under api as it is. To give it back, add --quotas."),
        "{said}"
    );
    assert_eq!(
        (gate.operate(&["forgive", "query.user=erin", "--quotas"]).0, check().await),
        (0, 200)
    );
}

#[tokio::test]
async fn status_says_when_a_trusted_proxy_names_no_address() {
    let gate = Gate::serve(&format!("{LISTENERS}clients.trusted_proxies = '10.0.0.1'"));
    post_json(
        gate.api(),
        "/v1/check",
        json!({ "ip": "10.0.0.1", "headers": { "x-forwarded-for": "unknown" } }),
    )
    .await;
    assert!(gate.operate(&["status"]).1.contains("a trusted proxy gave \"unknown\" as the client"));
}

#[test]
fn check_warns_of_a_deny_list_that_covers_a_trusted_proxy() {
    for (allow, warns) in [("", true), ("allow = '10.1.0.0/16'", false)] {
        let policy = format!("[clients]\ntrusted_proxies = '10.1.0.0/16'\ndeny = '@list'\n{allow}");
        let said =
            run(folder(&[("tidegate.toml", &policy), ("list", "10.0.0.0/8")]).path(), &["check"]).1;
        assert_eq!(said.contains("clients.deny covers 10.1.0.0"), warns, "{said}");
    }
}

#[tokio::test]
async fn a_rule_may_be_named_in_any_language() {
    let site = Site::start().await;
    let rules = "[[rule]]\nname = '登录限制'\nlimit = '1/1h'\n[[rule]]\nname = 'é'\nlimit = '0/1h'\naction = 'flag'";
    let gate =
        Gate::before(site.address, &format!("[admin]\nlisten = 0\n[metrics]\nlisten = 0\n{rules}"));
    let answer = get(gate.proxy(), "/").await;
    assert_eq!(answer.headers["ratelimit"], "\"%E7%99%BB%E5%BD%95%E9%99%90%E5%88%B6\";r=0;t=3600");
    assert_eq!(answer.json()["headers"]["tidegate-flagged"], "%C3%A9");
    assert_eq!(get(gate.proxy(), "/").await.json()["rule"], "登录限制");
    assert_eq!(gate.ask(&["usage", "登录限制", "--key", "127.0.0.1"])["used"], 1);
    assert!(
        get(gate.listener("metrics"), "/metrics")
            .await
            .text
            .contains("{rule=\"登录限制\",outcome=\"refused\"} 1")
    );
}

#[tokio::test]
async fn a_banned_address_is_refused_before_its_body_is_read_and_broken_bodies_are_in_the_metrics()
{
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        "[admin]\nlisten = 0\n[metrics]\nlisten = 0\n[[rule]]\nname = 'r'\nkey = 'json.user'\nlimit = '3/1h'",
    );
    assert_eq!(send(gate.proxy(), "POST /", &[], "{broken").await.status, 400);
    assert!(
        get(gate.listener("metrics"), "/metrics")
            .await
            .text
            .contains("decisions_total{reason=\"malformed\"} 1")
    );

    gate.ask(&["ban", "add", "127.0.0.1"]);
    let mut client = connect(gate.proxy()).await;
    client
        .write_all(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n")
        .await
        .unwrap();
    let mut status_line = [0; 12];
    client.read_exact(&mut status_line).await.unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 403");
}
