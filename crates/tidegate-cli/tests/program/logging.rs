//! A log that cannot be written costs log lines, and nothing else.

use std::fs::File;
use std::net::SocketAddr;
use std::process::Stdio;

use serde_json::json;
use tempfile::TempDir;
use tidegate_testkit::{Process, Redis, eventually, free_port};

use crate::client::{get, post_json, until};
use crate::gate::{folder, run, tidegate};

/// Starts a gate with this log. Returns it with its folder, its API, and its policy without rules.
fn serve(log: Stdio, store: &str) -> (Process, TempDir, SocketAddr, String) {
    let api = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let settings = format!(
        "api.listen = '{api}'\nadmin.listen = {}\nshutdown.drain = '0s'\n{store}",
        free_port()
    );
    let folder =
        folder(&[("tidegate.toml", &format!("{settings}[[rule]]\nname = 'r'\nlimit = '0/1m'"))]);
    let gate = Process::spawn(tidegate(folder.path(), &["serve"]).stderr(log));
    eventually("the gate is ready", || run(folder.path(), &["status"]).0 == 0);
    (gate, folder, api, settings)
}

/// The gate refuses, follows its file, says that it has lost lines, and stops when it is told to.
async fn goes_on_working(mut gate: Process, folder: &TempDir, api: SocketAddr, settings: &str) {
    let check = async || post_json(api, "/v1/check", json!({ "ip": "192.0.2.1" })).await.status;
    for _ in 0..30 {
        assert_eq!(check().await, 429);
    }
    for (count, status) in [(999_999, 200), (0, 429)] {
        let policy = format!("{settings}[[rule]]\nname = 'r'\nlimit = '{count}/1m'");
        std::fs::write(folder.path().join("tidegate.toml"), policy).unwrap();
        until("the policy is reloaded", async || check().await == status).await;
    }
    assert!(get(api, "/readyz").await.text.contains("of the log could not be written"));
    let (code, status) = run(folder.path(), &["status"]);
    assert!(
        code == 0
            && status.contains("of the log could not be written")
            && status.contains("its pipe is closed")
            && !status.contains("panicked"),
        "{status}"
    );
    gate.signal("TERM");
    eventually("the gate ends", || gate.exit().is_some());
    assert!(gate.exit().unwrap().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_full_disk() {
    let redis = Redis::start();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let (gate, folder, api, settings) = serve(full.into(), &redis.store_table("shop"));
    goes_on_working(gate, &folder, api, &settings).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_closed_pipe() {
    let (mut gate, folder, api, settings) = serve(Stdio::piped(), "");
    drop(gate.0.stderr.take());
    goes_on_working(gate, &folder, api, &settings).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_pipe_that_nobody_reads() {
    let (gate, folder, api, settings) = serve(Stdio::piped(), "");
    // Each ban is a line, and these are more than the pipe and the queue hold.
    let addresses: Vec<String> =
        (0..4_000).map(|index| format!("198.18.{}.{}", index / 256, index % 256)).collect();
    let arguments: Vec<&str> =
        ["ban", "add"].into_iter().chain(addresses.iter().map(String::as_str)).collect();
    assert_eq!(run(folder.path(), &arguments).0, 0);
    goes_on_working(gate, &folder, api, &settings).await;
}
