//! Long bodies, long connections, slow clients, and stopping.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use http_body_util::BodyExt;
use tidegate_testkit::eventually;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::client::{connect, get, over_http1, raw, request, rest};
use crate::gate::Gate;
use crate::proxy::TWO_A_MINUTE;
use crate::site::Site;

const IMPATIENT: &str =
    "client_timeout = '500ms'\nidle_timeout = '500ms'\nupstream_timeout = '500ms'\n";

/// Returns once all the gate's timeouts have run out, by letting other clients run into them.
async fn outlast_timeouts(gate: &Gate) {
    for _ in 0..2 {
        assert_eq!(raw(gate.proxy(), "").await, "");
    }
}

#[tokio::test]
async fn a_websocket_costs_one_and_outlives_the_timeouts() {
    let gate = Gate::before(Site::start().await.address, &format!("{IMPATIENT}{TWO_A_MINUTE}"));
    let (mut socket, response) =
        tokio_tungstenite::connect_async(format!("ws://{}/socket", gate.proxy())).await.unwrap();
    assert_eq!(response.status(), 101);
    outlast_timeouts(&gate).await;
    for text in ["one", "two", "three"] {
        socket.send(text.into()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap().to_text().unwrap(), text);
    }
    assert_eq!(
        [get(gate.proxy(), "/").await.status, get(gate.proxy(), "/").await.status],
        [200, 429]
    );
}

#[tokio::test]
async fn events_arrive_as_sent_while_another_stalled_body_is_cut() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, IMPATIENT);
    let open = async |target| {
        over_http1(connect(gate.proxy()).await, request(target, &[], "")).await.into_body()
    };
    assert!(open("GET /trickle").await.collect().await.is_err());

    let mut events = open("GET /events").await;
    for _ in 0..2 {
        outlast_timeouts(&gate).await;
        site.release(1);
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "data: x\n\n");
    }
}

#[tokio::test]
async fn an_upload_reaches_the_site_before_it_ends() {
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        "[[rule]]\nname = 'r'\nmatch = { path = '/login' }\nkey = 'form.u'\nlimit = '1/1m'",
    );
    let mut stream = connect(gate.proxy()).await;
    let head = "PUT /upload HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n";
    stream.write_all(head.as_bytes()).await.unwrap();
    let chunk = format!("100000\r\n{}\r\n", "x".repeat(1 << 20));
    for _ in 0..64 {
        stream.write_all(chunk.as_bytes()).await.unwrap();
    }
    assert_eq!(site.requests(), 1);
    stream.write_all(b"0\r\n\r\n").await.unwrap();
    assert!(rest(stream).await.contains(&format!("\"length\":{}", 64 << 20)));
}

#[tokio::test]
async fn slow_clients_are_let_go() {
    let gate = Gate::before(Site::start().await.address, IMPATIENT);
    let (head, body, idle, preface) = tokio::join!(
        raw(gate.proxy(), "GET / HTTP/1.1\r\nHost: a\r\nX-Slow"),
        raw(gate.proxy(), "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf"),
        raw(gate.proxy(), "GET / HTTP/1.1\r\nHost: a\r\n\r\nGET /second"),
        raw(gate.proxy(), "PRI * HTTP/2.0\r\n"),
    );
    assert!(head.is_empty() && !preface.contains("200"), "{head} {preface}");
    assert!(body.starts_with("HTTP/1.1 408") && idle.starts_with("HTTP/1.1 200"), "{body} {idle}");

    let mut deaf = connect(gate.proxy()).await;
    deaf.write_all(b"GET /endless HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
    outlast_timeouts(&gate).await;
    outlast_timeouts(&gate).await;
    assert!(rest(deaf).await.starts_with("HTTP/1.1 200"));

    let huge =
        raw(gate.proxy(), &format!("GET / HTTP/1.1\r\nHost: a\r\nX: {}", "x".repeat(70_000))).await;
    assert!(huge.starts_with("HTTP/1.1 431"), "{huge}");
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_drains_and_then_lets_requests_finish() {
    let site = Site::start().await;
    let mut gate = Gate::before(site.address, "[api]\nlisten = 0\n[shutdown]\ndrain = '1h'");
    let (proxy, api) = (gate.proxy(), gate.api());
    let held = tokio::spawn(async move { get(proxy, "/held").await });
    let _silent = connect(proxy).await;
    eventually("the site holds the request", || site.requests() == 1);
    assert_eq!(get(api, "/readyz").await.status, 200);

    gate.process.signal("TERM");
    eventually("the gate drains", || gate.log().contains("draining"));
    assert_eq!(
        [
            get(api, "/readyz").await.status,
            get(api, "/healthz").await.status,
            get(proxy, "/").await.status
        ],
        [503, 200, 200]
    );

    gate.process.signal("TERM");
    eventually("the gate stops accepting", || std::net::TcpStream::connect(proxy).is_err());
    site.release(1);
    assert_eq!(timeout(Duration::from_secs(20), held).await.unwrap().unwrap().status, 200);
    eventually("the gate ends", || gate.process.exit().is_some());
    assert!(
        gate.process.exit().unwrap().success() && !gate.log().contains("cutting"),
        "{}",
        gate.log()
    );
}
