//! What must not be lost, leaked or kept open when something goes wrong.

use std::net::TcpListener;

use serde_json::json;
use tidegate_testkit::eventually;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::client::{connect, get, post_json, send, until};
use crate::gate::{Gate, folder, run};
use crate::site::Site;

#[tokio::test]
async fn a_start_that_fails_keeps_the_saved_counters() {
    let policy = |port: u16| {
        format!("api.listen = {port}\nrule = [{{ name = 'r', key = 'global', limit = '1/1h' }}]")
    };
    let mut gate = Gate::serve(&policy(0));
    assert_eq!(post_json(gate.api(), "/v1/check", "{}").await.status, 200);
    gate.process.signal("INT");
    eventually("the gate ends", || gate.process.exit().is_some());

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    std::fs::write(
        gate.folder.path().join("taken.toml"),
        policy(taken.local_addr().unwrap().port()),
    )
    .unwrap();
    assert!(run(gate.folder.path(), &["serve", "-c", "taken.toml"]).1.contains("cannot listen"));
    let gate = Gate::start(gate.folder, &["serve"], &[]);
    assert_eq!(post_json(gate.api(), "/v1/check", "{}").await.status, 429);
}

#[tokio::test]
async fn no_rule_goes_by_a_header_that_the_site_will_not_get() {
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        "[[rule]]\nname = 'r'\nlimit = '1/1h'\nexcept.header.x-dry-run = true",
    );
    let answer = send(gate.proxy(), "GET /", &[("x-original-url", "/hidden")], "").await;
    assert!(answer.status == 200 && !answer.text.contains("/hidden"));
    for (connection, status) in [("keep-alive", 200), ("x-dry-run", 429)] {
        let headers = [("x-dry-run", "1"), ("connection", connection)];
        assert_eq!(send(gate.proxy(), "GET /", &headers, "").await.status, status);
    }
}

#[tokio::test]
async fn a_websocket_that_the_site_has_closed_frees_its_slot() {
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        "[[rule]]\nname = 'r'\nalgorithm = 'concurrency'\nlimit = 1\nlease = '1h'",
    );
    let mut client = connect(gate.proxy()).await;
    let opening = "GET /socket HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a\r\n\r\n";
    client.write_all(opening.as_bytes()).await.unwrap();
    client.read_u8().await.unwrap();
    // A frame that is not masked makes the site hang up.
    client.write_all(&[0x81, 0]).await.unwrap();
    client.read_to_end(&mut Vec::new()).await.unwrap();
    until("the slot is free", async || get(gate.proxy(), "/").await.status == 200).await;
}

#[tokio::test]
async fn a_long_name_is_not_copied_for_each_value() {
    let gate = Gate::serve("api.listen = 0");
    let answer =
        post_json(gate.api(), "/v1/check", json!({ "attrs": { "\n".repeat(2_000): ["", ""] } }))
            .await;
    assert!(answer.status == 400 && answer.text.contains("longer than 1024"), "{}", answer.text);
}

#[test]
fn odd_log_lines_neither_overflow_the_stack_nor_show_a_secret() {
    let nested = format!("{}1{}", r#"{"stream":1,"log":"#.repeat(100_000), "}".repeat(100_000));
    let log = format!(
        "{nested}\n{}\n{}",
        json!({ "headers": { "x": "hunter2" } }),
        json!({ "time": 1_894_010_400, "ip": "192.0.2.1" })
    );
    let (code, said) = run(folder(&[("a.log", &log)]).path(), &["replay", "a.log"]);
    assert!(code == 0 && said.contains("line 2") && !said.contains("hunter2"), "{said}");
}
