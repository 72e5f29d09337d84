//! Many slow clients at once.

use std::net::SocketAddr;
use std::process::{Command, Stdio};

use futures_util::future::join_all;
use tidegate_testkit::{Process, eventually, free_port};
use tokio::io::AsyncWriteExt;

use crate::client::{connect, get, send, until};
use crate::gate::{Gate, folder};
use crate::site::Site;

#[tokio::test(flavor = "multi_thread")]
async fn unfinished_bodies_share_a_cap_that_small_ones_never_meet() {
    let site = Site::start().await;
    let rule = "[[rule]]\nname = 'r'\nkey = 'form.user'\nlimit = '1000000/1m'";
    let gate = Gate::before(site.address, rule);
    let post = async |length: usize| {
        let headers = [("content-type", "application/x-www-form-urlencoded")];
        send(gate.proxy(), "POST /", &headers, &format!("user=a&b={}", "c".repeat(length)))
            .await
            .status
    };
    let unfinished = format!(
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1040000\r\n\r\n{}",
        "c".repeat(1_039_999)
    );
    let mut slow = Vec::new();
    while post(1_040_000).await != 503 {
        assert!(slow.len() < 200, "64 MiB is room for about 65");
        let mut stream = connect(gate.proxy()).await;
        // The gate may have turned it away already.
        let _ = stream.write_all(unfinished.as_bytes()).await;
        slow.push(stream);
    }

    assert_eq!(join_all((0..20).map(|_| post(10_000))).await, [200; 20]);

    drop(slow);
    until("there is room again", async || post(1_040_000).await == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_listener_that_is_full_leaves_descriptors_for_the_others() {
    let (api, admin) = (free_port(), free_port());
    let folder =
        folder(&[("tidegate.toml", &format!("api.listen = {api}\nadmin.listen = {admin}"))]);
    let mut serve = Command::new("prlimit");
    serve.args(["--nofile=200", env!("CARGO_BIN_EXE_tidegate"), "serve"]);
    let mut gate = Process::spawn(serve.current_dir(&folder).stderr(Stdio::null()));
    assert!(gate.wait_for_port(admin));
    let [api, admin] = [api, admin].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));

    let idle = join_all((0..300).map(|_| connect(api))).await;
    let open = || std::fs::read_dir(format!("/proc/{}/fd", gate.0.id())).unwrap().count();
    eventually("the listener is full", || open() > 150);
    assert_eq!(get(admin, "/healthz").await.status, 200);
    assert!(open() < 200);
    drop(idle);
    assert_eq!(get(api, "/healthz").await.status, 200);
}
