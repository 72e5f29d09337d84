//! The admin listener, and the operator's commands.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tidegate_testkit::free_port;

use crate::client::{get, send};
use crate::gate::{Gate, run};
use crate::logins::LOGIN;
use crate::site::Site;

#[tokio::test]
async fn commands_find_the_gate_and_its_generated_token_from_the_policy_alone() {
    let gate = Gate::serve(&format!("[admin]\nlisten = {}", free_port()));
    let say = |arguments: &[&str]| run(gate.folder.path(), arguments);
    let token = gate.folder.path().join("state/admin-token");
    assert_eq!(token.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!gate.log().contains(std::fs::read_to_string(token).unwrap().trim()));

    assert_eq!(say(&["ban", "list"]), (0, "Nobody is banned.\n".into()));
    let (code, said) =
        say(&["ban", "add", "query.user=a\u{1b}[2Jb", "--for", "30m", "--reason", "one\ntwo"]);
    assert!(
        code == 0
            && said.contains(r"query.user=a\u{1b}[2jb is banned until")
            && said.contains(r"by admin: one\ntwo"),
        "{said}"
    );
    assert!(
        say(&["audit"]).1.contains("admin banned query.user=")
            && say(&["status"]).1.contains("bans: 1")
    );
    assert!(!gate.log().contains('\u{1b}') && !gate.log().contains("\ntwo"));
    let file = gate.folder.path().join("tidegate.toml");
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap() + "\n[[rule]]\nlimt = 3")
        .unwrap();
    tidegate_testkit::eventually("status names the mistake", || {
        say(&["status"]).1.contains("keeping the last good policy")
    });
    for (arguments, cause) in [
        (&["ban", "add", "alice"][..], "a subject is"),
        (&["ban", "add", "192.0.2.1", "--for", "30"], "a number and a unit"),
        (&["ban", "remove", "192.0.2.1"], "no ban on 192.0.2.1"),
        (&["usage", "none"], "there is no rule"),
        (&["status", "--token", "wrong"], "missing or wrong"),
        (&["status", "--admin", "127.0.0.1:1"], "does not seem to be running"),
    ] {
        let (code, said) = say(arguments);
        assert!(code == 1 && said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn each_role_may_do_its_part_and_the_trail_names_the_user() {
    let users = "user = [{ name = 'sam', token = 's', role = 'support' }, { name = 'vic', token = 'v', role = 'viewer' }]";
    let gate = Gate::serve(&format!(
        "rule = [{{ name = 'r', key = 'global', limit = '1/1m' }}]\n[admin]\nlisten = 0\ntoken = 'a'\n{users}"
    ));
    let admin = gate.listener("admin");
    for (line, body, statuses) in [
        ("GET /v1/status", json!({}), [401, 200, 200, 200]),
        ("GET /v1/bans?limit=1", json!({}), [401, 200, 200, 200]),
        ("GET /v1/bans?limt=1", json!({}), [401, 400, 400, 400]),
        ("POST /v1/usage", json!({ "rule": "r" }), [401, 200, 200, 200]),
        ("POST /v1/bans", json!({ "subjects": ["192.0.2.1"] }), [401, 403, 403, 200]),
        ("POST /v1/reset", json!({ "rule": "r" }), [401, 403, 200, 200]),
        (
            "POST /v1/bans/remove",
            json!({ "subject": "192.0.2.1", "reason": "asked" }),
            [401, 403, 200, 404],
        ),
        ("DELETE /v1/bans", json!({}), [401, 405, 405, 405]),
        ("GET /nothing", json!({}), [401, 404, 404, 404]),
    ] {
        for (token, status) in
            ["Bearer x", "Bearer v", "Bearer s", "Bearer a"].into_iter().zip(statuses)
        {
            let headers = [("authorization", token), ("content-type", "application/json")];
            assert_eq!(
                send(admin, line, &headers, &body.to_string()).await.status,
                status,
                "{line} {token}"
            );
        }
    }
    assert_eq!(
        [get(admin, "/v1/status").await.status, get(admin, "/readyz").await.status],
        [401, 200]
    );
    let page = gate.ask(&["audit", "--limit", "1"]);
    assert_eq!(
        [&page["items"][0]["by"], &page["items"][0]["action"], &page["items"][0]["reason"]],
        ["sam", "unban", "asked"]
    );
    assert_eq!(
        gate.ask(&["audit", "--after", page["next"].as_str().unwrap()])["items"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn bans_and_the_trail_survive_a_kill() {
    let gate = Gate::before(Site::start().await.address, LOGIN);
    assert_eq!(gate.operate(&["ban", "add", "192.0.2.0/24", "--reason", "scraping"]).0, 0);
    for status in [401, 401, 401, 401, 401, 429] {
        assert_eq!(get(gate.proxy(), "/login?wrong").await.status, status);
    }
    let gate = gate.restart("KILL");
    assert_eq!(get(gate.proxy(), "/").await.json()["reason"], "banned");
    assert_eq!(gate.ask(&["ban", "list"])["items"].as_array().unwrap().len(), 2);
    assert_eq!(
        [
            &gate.ask(&["audit"])["items"][0]["reason"],
            &gate.ask(&["audit", "--rules"])["items"][0]["rule"]
        ],
        ["scraping", "login"]
    );
}

#[tokio::test]
async fn status_says_what_is_wrong() {
    let gate = Gate::before(
        Site::start().await.address,
        &format!(
            "{LOGIN}[store]\nurl = 'redis://:hunter2@127.0.0.1:{}'\nprefix = 'p'",
            free_port()
        ),
    );
    assert_eq!(
        send(gate.proxy(), "GET /", &[("x-forwarded-for", "1.1.1.1")], "").await.status,
        200
    );
    let (code, said) = gate.operate(&["status"]);
    assert!(
        code == 1
            && said.contains("Connection refused")
            && said.contains("forwarded headers are being ignored"),
        "{said}"
    );
    let (code, refused) = gate.operate(&["ban", "add", "192.0.2.1"]);
    assert!(code == 1 && refused.contains("cannot use redis://"), "{refused}");
    assert!(![said, refused, gate.log()].concat().contains("hunter2"));
}
