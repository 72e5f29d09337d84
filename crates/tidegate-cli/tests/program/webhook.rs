//! The webhook, from a fleet to a receiver that fails at first.

use std::time::Duration;

use aws_lc_rs::hmac;
use http_body_util::{BodyExt, Empty};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tidegate_testkit::Redis;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::client::get;
use crate::gate::Gate;
use crate::site::Site;

/// Takes one delivery, checks its signature, and answers with `status`.
async fn receive(listener: &TcpListener, status: u16) -> Value {
    let (stream, _) =
        tokio::time::timeout(Duration::from_secs(20), listener.accept()).await.unwrap().unwrap();
    let (sender, mut received) = mpsc::unbounded_channel();
    let service = service_fn(|request: http::Request<hyper::body::Incoming>| async {
        let (head, body) = request.into_parts();
        sender.send((head, body.collect().await.unwrap().to_bytes())).unwrap();
        http::Response::builder().status(status).body(Empty::<bytes::Bytes>::new())
    });
    hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service)
        .await
        .unwrap();

    let (head, body) = received.recv().await.unwrap();
    let (time, signature) = head.headers["tidegate-signature"]
        .to_str()
        .unwrap()
        .strip_prefix("t=")
        .unwrap()
        .split_once(",v1=")
        .unwrap();
    let signed = [time.as_bytes(), b".", &body].concat();
    hmac::verify(
        &hmac::Key::new(hmac::HMAC_SHA256, b"sesame"),
        &signed,
        &hex::decode(signature).unwrap(),
    )
    .unwrap();
    assert_eq!(head.uri, "/hook?team=1");
    serde_json::from_slice(&body).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ban_and_an_unban_are_each_sent_once_signed_and_retried() {
    let (redis, site, receiver) =
        (Redis::start(), Site::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let policy = format!(
        "[admin]\nlisten = 0\n[webhook]\nurl = 'http://{}/hook?team=1'\nsecret = 'sesame'
         [[rule]]\nname = 'trap'\nmatch.path = '/trap'\nlimit = '0/1m'\nban = '1h'\n{}",
        receiver.local_addr().unwrap(),
        redis.store_table("shop")
    );
    let gates = [(); 2].map(|()| Gate::before(site.address, &policy));
    // The receiver answers nothing yet, and no request waits for it.
    let trapped = futures_util::future::join_all(
        gates.iter().cycle().take(40).map(|gate| get(gate.proxy(), "/trap")),
    )
    .await;
    assert!(trapped.iter().all(|answer| answer.json()["reason"] == "banned"));

    let (failed, retried) = (receive(&receiver, 503).await, receive(&receiver, 200).await);
    assert_eq!(failed, retried);
    assert_eq!(
        [&retried["action"], &retried["subject"], &retried["ban"]["rule"]],
        ["ban", "127.0.0.1", "trap"]
    );

    assert_eq!(gates[1].operate(&["ban", "remove", "127.0.0.1"]).0, 0);
    assert_eq!(receive(&receiver, 410).await["action"], "unban");
    tidegate_testkit::eventually("the loss is reported", || {
        gates[1].operate(&["status"]).1.contains("1 webhooks could not")
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_deliveries_are_made_in_order_after_a_crash() {
    let port = tidegate_testkit::free_port();
    let gate = Gate::serve(&format!(
        "[admin]\nlisten = 0\n[webhook]\nurl = 'http://127.0.0.1:{port}/hook?team=1'\nsecret = 'sesame'"
    ));
    for command in ["add", "remove"] {
        assert_eq!(gate.operate(&["ban", command, "192.0.2.1"]).0, 0);
    }
    let mut fleets = std::fs::read_dir(gate.folder.path().join("state/webhooks-1")).unwrap();
    let outbox = fleets.next().unwrap().unwrap().path();
    let waiting = || {
        let files = std::fs::read_dir(outbox.join("0")).unwrap().flatten();
        files.filter(|file| file.metadata().is_ok_and(|file| file.len() > 0)).count()
    };
    tidegate_testkit::eventually("both are saved", || waiting() == 2);
    // Another node has left this one, which is the sample of the format.
    std::fs::create_dir(outbox.join("1")).unwrap();
    let sample = include_str!("../samples/webhooks-1/delivery.json");
    std::fs::write(outbox.join("1/00000000000000000001.json"), sample).unwrap();

    let _gate = gate.restart("KILL");
    let receiver = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    let mut received = Vec::new();
    for _ in 0..3 {
        received.push(receive(&receiver, 200).await);
    }
    // Only the deliveries for one subject keep their order.
    received.sort_by_key(|delivery| delivery["subject"].to_string());
    assert_eq!([&received[0]["action"], &received[1]["action"]], ["ban", "unban"]);
    assert_eq!(received[2], serde_json::from_str::<Value>(sample).unwrap());
    tidegate_testkit::eventually("their files are gone", || waiting() == 0);
}
