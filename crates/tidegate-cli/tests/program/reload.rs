//! The policy file, replaced under a running gate.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tidegate_testkit::{Redis, eventually};

use crate::client::{get, post_json, send};
use crate::gate::{Gate, folder};
use crate::site::Site;

fn policy(count: u64, more: &str) -> String {
    format!(
        "[admin]\nlisten = 0\ntoken = 't'\n[api]\nlisten = 0\n[[rule]]\nname = 'r'\nkey = 'global'\nlimit = '{count}/1h'\n{more}"
    )
}

fn write(gate: &Gate, name: &str, text: &str) {
    fs::write(gate.folder.path().join(name), text).unwrap();
}

fn limit_and_use(gate: &Gate) -> [u64; 2] {
    let usage = gate.ask(&["usage", "r", "--token", "t"]);
    ["limit", "used"].map(|field| usage[field].as_u64().unwrap())
}

fn warnings(gate: &Gate) -> String {
    gate.ask(&["status", "--token", "t"])["warnings"].to_string()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_complete_version_applies_a_bad_one_does_not_and_no_request_is_dropped() {
    let site = Site::start().await;
    let proxy = format!("[proxy]\nlisten = 0\nupstream = 'http://{}'", site.address);
    let version = |number: u64| policy(1_000_000 + number, &proxy);
    let gate = Gate::serve(&version(0));
    let (path, address, over) =
        (|name| gate.folder.path().join(name), gate.proxy(), Arc::new(AtomicBool::new(false)));
    let stop = over.clone();
    let load = tokio::spawn(async move {
        for _ in (0..20_000).take_while(|_| !stop.load(SeqCst)) {
            assert_eq!(get(address, "/").await.status, 200);
        }
    });
    let applies = |number: u64| {
        eventually("the version applies", || limit_and_use(&gate)[0] == 1_000_000 + number)
    };

    write(&gate, "tidegate.toml", &version(1));
    applies(1);
    write(&gate, "new", &version(2));
    fs::rename(path("new"), path("tidegate.toml")).unwrap();
    applies(2);
    for (bad, cause) in [
        (None, "cannot read"),
        (Some(""), "names no listener"),
        (Some(&version(3)[..75]), "tidegate.toml:"),
    ] {
        bad.map_or_else(
            || fs::remove_file(path("tidegate.toml")).unwrap(),
            |text| write(&gate, "tidegate.toml", text),
        );
        eventually("the fault is reported", || warnings(&gate).contains(cause));
        assert!(
            gate.log().contains("keeping the last good policy")
                && limit_and_use(&gate)[0] == 1_000_002
        );
    }
    // As Kubernetes does: the file is a link through a link to a folder, and that link is swapped.
    for number in [4, 5] {
        let data = format!("data-{number}");
        fs::create_dir(gate.folder.path().join(&data)).unwrap();
        write(&gate, &format!("{data}/tidegate.toml"), &version(number));
        symlink(&data, path("swap"))
            .and_then(|()| fs::rename(path("swap"), path("..data")))
            .unwrap();
        if number == 4 {
            symlink("..data/tidegate.toml", path("swap"))
                .and_then(|()| fs::rename(path("swap"), path("tidegate.toml")))
                .unwrap();
        }
        applies(number);
    }
    over.store(true, SeqCst);
    load.await.unwrap();
    assert_eq!((limit_and_use(&gate)[1], warnings(&gate).as_str()), (site.requests() as u64, "[]"));
}

#[tokio::test(flavor = "multi_thread")]
async fn sighup_reloads_and_a_named_file_is_watched_too() {
    let files = folder(&[
        ("tidegate.toml", &policy(5, "[clients]\ndeny = '@deny.txt'")),
        ("deny.txt", "192.0.2.1"),
    ]);
    let gate = Gate::start(files, &["serve"], &[]);
    assert_eq!(post_json(gate.api(), "/v1/check", r#"{"ip": "192.0.2.2"}"#).await.status, 200);
    gate.process.signal("HUP");
    eventually("the gate reloads", || gate.log().contains("reloaded"));
    assert_eq!(limit_and_use(&gate), [5, 1]);

    write(&gate, "deny.txt", "192.0.2.2");
    eventually("the gate reloads again", || gate.log().matches("reloaded").count() == 2);
    assert_eq!(post_json(gate.api(), "/v1/check", r#"{"ip": "192.0.2.2"}"#).await.status, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn tokens_change_at_once_but_a_listener_that_moves_keeps_its_table() {
    let gate = Gate::serve(&policy(5, "").replace("[api]", "[api]\ntoken = 'a'"));
    write(
        &gate,
        "tidegate.toml",
        &policy(6, "").replace("'t'", "'new'").replace("[api]\nlisten = 0", "[api]\nlisten = 1"),
    );
    eventually("the old token is refused", || gate.operate(&["status", "--token", "t"]).0 == 1);
    assert!(gate.operate(&["status"]).1.contains("the changes to [api] need a restart"));
    assert_eq!(post_json(gate.api(), "/v1/check", "{}").await.status, 401);
    let headers = [("authorization", "Bearer a"), ("content-type", "application/json")];
    assert_eq!(send(gate.api(), "POST /v1/check", &headers, "{}").await.json()["limit"], 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn status_lists_the_nodes_and_shows_whose_policy_differs() {
    let redis = Redis::start();
    let [first, second] = [(); 2].map(|()| Gate::serve(&policy(5, &redis.store_table("shop"))));
    let status = || first.operate(&["status"]).1;
    eventually("both are listed", || status().matches("node: ").count() == 2);
    assert!(!status().contains("DIFFERS"));

    write(&second, "tidegate.toml", &policy(6, &redis.store_table("shop")));
    eventually("the difference shows", || status().contains("DIFFERS"));
    assert!(
        warnings(&first)
            .contains(&format!("(process {}) has another policy", second.process.0.id()))
    );
    second.process.signal("INT");
    eventually("the node has left", || status().matches("node: ").count() == 1);
}
