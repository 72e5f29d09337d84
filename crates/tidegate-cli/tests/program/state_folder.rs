//! The state folder of a real process: killed, damaged, and on a full disk.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;
use tidegate_testkit::{Process, eventually, free_port};

use crate::client::{get, post_json, until};
use crate::gate::{Gate, folder, run};

const FILE: &str = "state/tidegate.redb";

/// Starts a gate whose files may have so many `bytes`, and waits until it is ready.
fn serve_with_files_of(bytes: &str, folder: &Path) -> Process {
    let mut serve = Command::new("sh");
    let script = format!("trap '' XFSZ; exec prlimit --fsize={bytes}: \"$0\" serve");
    serve.args(["-c", &script, env!("CARGO_BIN_EXE_tidegate")]);
    let gate = Process::spawn(serve.current_dir(folder).stderr(Stdio::null()));
    eventually("the gate is ready", || run(folder, &["ban", "list"]).0 == 0);
    gate
}

fn allow_files_of(bytes: &str, gate: &Process) {
    let limit = Command::new("prlimit")
        .arg(format!("--pid={}", gate.0.id()))
        .arg(format!("--fsize={bytes}:"))
        .status();
    assert!(limit.unwrap().success());
}

#[tokio::test]
async fn a_monthly_quota_survives_kill_9() {
    let policy = "api.listen = 0\nrule = [{ name = 'r', key = 'global', limit = '1000/1mo' }]";
    let remaining = async |gate: &Gate, cost: u64| {
        post_json(gate.api(), "/v1/check", json!({ "cost": cost })).await.json()["remaining"]
            .clone()
    };
    let gate = Gate::serve(policy);
    assert_eq!(remaining(&gate, 500).await, 500);
    until("the usage is on disk", async || {
        let copy = folder(&[("tidegate.toml", policy)]);
        fs::create_dir(copy.path().join("state")).unwrap();
        fs::copy(gate.folder.path().join(FILE), copy.path().join(FILE)).unwrap();
        remaining(&Gate::start(copy, &["serve"], &[]), 0).await == 500
    })
    .await;
    assert_eq!(remaining(&gate.restart("KILL").restart("KILL"), 0).await, 500);
}

#[tokio::test]
async fn a_damaged_file_shows_in_the_log_the_status_and_the_metrics() {
    let mut gate = Gate::serve("admin.listen = 0\nmetrics.listen = 0");
    assert_eq!(gate.operate(&["ban", "add", "192.0.2.1"]).0, 0);
    gate.process.signal("INT");
    eventually("the gate ends", || gate.process.exit().is_some());
    fs::File::options()
        .write(true)
        .open(gate.folder.path().join(FILE))
        .unwrap()
        .set_len(5_000)
        .unwrap();

    let gate = Gate::start(gate.folder, &["serve"], &[]);
    for said in [gate.log(), gate.operate(&["status"]).1] {
        assert!(said.contains("tidegate.redb.damaged-") && !said.contains("panic"), "{said}");
    }
    assert!(
        get(gate.listener("metrics"), "/metrics").await.text.contains("state_file_damaged 1\n")
    );
}

#[tokio::test]
async fn a_full_disk_shows_and_what_it_did_not_take_is_written_once_there_is_room() {
    let metrics = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let policy = format!("admin.listen = {}\nmetrics.listen = {}", free_port(), metrics.port());
    let folder = folder(&[("tidegate.toml", &policy)]);
    let operate = |arguments: &[&str]| run(folder.path(), arguments);
    let is_failing =
        async || get(metrics, "/metrics").await.text.contains("state_folder_failing 1\n");
    let gate = serve_with_files_of("unlimited", folder.path());
    allow_files_of("0", &gate);
    let (code, said) = operate(&["ban", "add", "192.0.2.1"]);
    assert!(code == 1 && said.contains("is in force, but is not on disk yet"), "{said}");
    assert!(is_failing().await && operate(&["status"]).1.contains("cannot use the state folder"));
    allow_files_of("unlimited", &gate);
    until("the disk has taken it", async || !is_failing().await).await;
    drop(gate);

    // A gate also starts on a full disk, with all that it had.
    let gate = serve_with_files_of("0", folder.path());
    assert!(is_failing().await && operate(&["ban", "list"]).1.contains("192.0.2.1"));
    assert_eq!(operate(&["ban", "add", "192.0.2.2"]).0, 1);
    allow_files_of("unlimited", &gate);
    assert_eq!(operate(&["ban", "add", "192.0.2.3"]).0, 0);
    drop(gate);

    let gate = Gate::start(folder, &["serve"], &[]);
    for list in [&["ban", "list"][..], &["audit"]] {
        assert_eq!(gate.ask(list)["items"].as_array().unwrap().len(), 3, "{list:?}");
    }
}
