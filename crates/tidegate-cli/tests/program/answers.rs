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
        ("just_rotated_log", ""),
    ]);
    for name in ["access_log", "just_rotated_log", "index.html"] {
        let before = fs::read(folder.path().join(name)).unwrap();
        let (code, said) = run(folder.path(), &["replay", "--html", name, "access_log-1"]);
        assert!(code == 1 && said.contains("is not a report"), "{said}");
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), before);
    }
    for name in ["report.html", "report.html"] {
        assert_eq!(run(folder.path(), &["replay", "--html", name, "access_log"]).0, 0);
        assert!(fs::read_to_string(folder.path().join(name)).unwrap().contains("Tidegate replay"));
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

/// Runs a command whose words hold no space, and returns what it said.
fn succeeds(gate: &Gate, command: &str) -> String {
    let (code, said) = gate.operate(&command.split(' ').collect::<Vec<_>>());
    assert_eq!(code, 0, "{command}: {said}");
    said
}

fn fails(gate: &Gate, command: &str) -> String {
    let (code, said) = gate.operate(&command.split(' ').collect::<Vec<_>>());
    assert_eq!(code, 1, "{command}: {said}");
    said
}

#[tokio::test]
async fn the_id_or_handle_of_a_listed_entry_stands_for_its_subject() {
    for (settings, subject) in [
        ("key = 'header.x-api-key'", "header.x-api-key=k1"),
        ("key = 'header.x-api-key', normalize = 'fold'", "header.x-api-key=k1"),
        ("key = 'query.user'", "query.user=k1"),
        ("key = 'query.user', secret = true", "query.user=k1"),
    ] {
        let gate = Gate::serve(&format!(
            "{LISTENERS}rule = [{{ name = 'r', {settings}, limit = '999/1h' }}]"
        ));
        let request = json!({ "path": "/?user=k1", "headers": { "x-api-key": "k1" } });
        let check = async || post_json(gate.api(), "/v1/check", request.clone()).await;
        succeeds(&gate, &format!("limit set r 5 --key {subject}"));
        succeeds(&gate, &format!("attr set {subject} plan=pro"));
        let listed = |list, field: &str| {
            gate.ask(&[list, "list"])["items"][0][field].as_str().unwrap().to_owned()
        };

        let mut count = 50;
        for list in ["limit", "attr"] {
            for name in [listed(list, "id"), listed(list, "handle")] {
                count += 1;
                succeeds(&gate, &format!("limit set r {count} --key {name}"));
                assert_eq!(gate.ask(&["usage", "r", "--key", "k1"])["limit"], count, "{settings}");
                assert_eq!(gate.ask(&["why", &name])["usage"][0]["limit"], count, "{settings}");
                succeeds(&gate, &format!("attr set {name} plan=p{count}"));
                assert_eq!(
                    gate.ask(&["attr", "list", subject])["items"][0]["value"],
                    format!("p{count}")
                );
                succeeds(&gate, &format!("ban add {name}"));
                assert_ne!(check().await.status, 200, "{settings}");
                assert_eq!(gate.ask(&["why", &listed("ban", "id")])["blocked"], true);
                succeeds(&gate, &format!("forgive {name}"));
                assert_eq!(check().await.status, 200, "{settings}");
            }
        }
    }
}

#[test]
fn an_id_that_names_no_key_of_the_rule_is_an_error() {
    let gate = Gate::serve(&format!(
        "{LISTENERS}rule = [{{ name = 'r', key = 'header.x-api-key', limit = '9/1h' }},
            {{ name = 'pair', key = ['ip', 'query.user'], limit = '9/1h' }}]"
    ));
    let id_under =
        |rule| gate.ask(&["limit", "list", rule])["items"][0]["id"].as_str().unwrap().to_owned();
    succeeds(&gate, "limit set r 5 --key k1");
    succeeds(&gate, "limit set pair 5");
    let (of_key, of_rule) = (id_under("r"), id_under("pair"));

    assert!(fails(&gate, &format!("limit set r 1 --key {of_rule}")).contains("for a whole rule"));
    assert!(fails(&gate, &format!("limit set pair 1 --key {of_key}")).contains("does not have"));
    let mixed = format!("limit set pair 1 --key 192.0.2.1 --key {of_key}");
    assert!(fails(&gate, &mixed).contains("stands for a whole key"));
    succeeds(&gate, &format!("limit unset {of_key}"));
    for command in ["limit set r 1 --key", "why", "ban add"] {
        assert!(fails(&gate, &format!("{command} {of_key}")).contains("has this id"));
    }
    // An API key may have the form of an id.
    succeeds(&gate, "limit set r 1 --key 0123456789abcdef0123456789abcdef");
}

#[test]
fn a_key_may_be_given_under_the_bare_name_of_its_part() {
    let gate = Gate::serve(&format!(
        "{LISTENERS}rule = [{{ name = 'header', key = 'header.x-api-key', limit = '9/1h' }},
            {{ name = 'token', key = 'bearer', limit = '9/1h' }},
            {{ name = 'user', key = 'attr.user', limit = '9/1h' }}]"
    ));
    for (rule, written, meant) in [
        ("header", "x-api-key=k1", "header.x-api-key=k1"),
        ("header", "X-Api-Key: k2", "header.x-api-key=k2"),
        ("header", "header.x-api-key:k3", "header.x-api-key=k3"),
        ("token", "Authorization: Bearer abc", "bearer=abc"),
        ("user", "user=erin", "attr.user=erin"),
        ("user", "user:42", "attr.user=user:42"),
        ("user", "other=1", "attr.user=other=1"),
    ] {
        gate.ask(&["limit", "set", rule, "30", "--key", written]);
        assert_eq!(gate.ask(&["usage", rule, "--key", meant])["limit"], 30, "{written}");
    }
}

#[test]
fn attr_set_names_whom_it_is_for_and_notes_what_looks_misspelt() {
    let gate = Gate::serve(&format!(
        "{LISTENERS}rule = [{{ name = 'r', key = 'query.user', limit = '9/1h', when = {{ match.attr.plan = 'pro', limit = 99 }} }}]"
    ));
    let set = |arguments: &str| succeeds(&gate, &format!("attr set {arguments}"));
    assert_eq!(set("query.user=Erin Plan=pro"), "Set 1 attr.\nquery.user=erin now has plan=pro.\n");
    assert!(
        set("query.user=erin paln=pro")
            .contains("no rule reads the attr paln; did you mean `plan`?")
    );
    assert!(set("query.usre=erin plan=pro").contains("query.usre is spelt nearly like query.user"));

    // No rule reads this header or `customer`, but other attrs make both count.
    for arguments in ["attr.customer=acme plan=pro", "header.x-api-key=k1 customer=acme"] {
        assert!(!set(arguments).contains("note:"), "{arguments}");
    }
    assert!(set("header.x-apikey=k9 plan=pro").contains("nearly like header.x-api-key"));
    assert!(!set("header.x-api-key=k2 plan=pro").contains("note:"));
}

#[tokio::test]
async fn forgive_says_when_the_quota_that_it_leaves_will_ban_again() {
    let gate =
        Gate::serve(&format!("{LISTENERS}rule = [{{ name = 'sms', limit = '1/1d', ban = '1h' }}]"));
    let check =
        async || post_json(gate.api(), "/v1/check", json!({ "ip": "192.0.2.1" })).await.status;
    assert_eq!([check().await, check().await], [200, 429]);
    let said = fails(&gate, "forgive 192.0.2.1");
    assert!(said.contains("BANNED AGAIN") && said.contains("add --quotas"), "{said}");
    assert_eq!(check().await, 429);
    assert!(succeeds(&gate, "ban list").contains("192.0.2.1 is banned"));

    assert!(!succeeds(&gate, "forgive 192.0.2.1 --quotas").contains("BANNED AGAIN"));
    assert_eq!(check().await, 200);
}

#[tokio::test]
async fn why_puts_what_blocks_first_and_does_not_call_an_open_limit_used_up() {
    let gate = Gate::serve(&format!(
        "{LISTENERS}rule = [{{ name = 'idle', match.path = '/other', limit = '9/1h' }},
            {{ name = 'api', limit = '1/1h', when = {{ match.attr.plan = 'pro', limit = 50 }} }},
            {{ name = 'tight', limit = '2/1h' }}]"
    ));
    for _ in 0..2 {
        let request = json!({ "ip": "192.0.2.1", "attrs": { "plan": "pro" } });
        assert_eq!(post_json(gate.api(), "/v1/check", request).await.status, 200);
    }
    let said = succeeds(&gate, "why 192.0.2.1");
    let counts: Vec<&str> = said.lines().filter(|line| line.contains("has used")).collect();
    assert!(counts[0].starts_with("BLOCKS: 192.0.2.1 has used 2 of 2 under tight"), "{said}");
    assert_eq!(
        counts[1],
        "192.0.2.1 has used 2 of up to 50 under api; its limit depends on attr.plan, \
         and requests with a high enough limit still pass."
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
