//! A site that closes its connection: during an upload, while idle, or in place of an answer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use tidegate_testkit::{Relay, free_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};

use crate::client::{connect, get, over_http2, raw, request, rest, send};
use crate::frameworks::Application;
use crate::gate::Gate;
use crate::raw_site::{OK, raw_site, read_head};
use crate::site::Site;

const GUESSES: &str = "[admin]\nlisten = 0
    [[rule]]\nname = 'login'\nfailure = { status = 401 }\nlimit = '1000/10m'\nban = '1h'";
const UPLOAD_BYTES: usize = 8_000_000;

fn guesses(gate: &Gate) -> u64 {
    gate.ask(&["usage", "login", "--key", "127.0.0.1"])["used"].as_u64().unwrap()
}

/// Sends all of a large upload before it reads, as many clients do, and returns the answer.
async fn upload(to: SocketAddr) -> String {
    let head = format!(
        "POST /upload HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {UPLOAD_BYTES}\r\n\r\n"
    );
    raw(to, &(head + &"x".repeat(UPLOAD_BYTES))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_during_an_upload_reaches_the_client_and_the_rules() {
    for (status, counted) in [(401, 30), (413, 0)] {
        let site = raw_site(move |mut stream| async move {
            read_head(&mut stream).await;
            let answer = format!(
                "HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: 5\r\n\r\nearly"
            );
            stream.write_all(answer.as_bytes()).await.unwrap();
        });
        let gate = Gate::before(site.await, GUESSES);
        for _ in 0..20 {
            let answer = upload(gate.proxy()).await;
            assert!(
                answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.ends_with("early"),
                "{answer}"
            );
        }
        for _ in 0..10 {
            let request = request("POST http://a/", &[], &"x".repeat(UPLOAD_BYTES));
            let answer = over_http2(connect(gate.proxy()).await, request).await;
            assert_eq!((answer.status, answer.text.as_str()), (status, "early"));
        }
        assert_eq!(guesses(&gate), counted);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_gates_own_refusal_reaches_a_client_that_sends_a_large_body_first() {
    let site = Site::start().await;
    for (rule, status) in [("limit = '0/1m'", 429), ("limit = '9/1m'\nkey = 'form.user'", 413)] {
        let gate = Gate::before(site.address, &format!("[[rule]]\nname = 'r'\n{rule}"));
        let answer = upload(gate.proxy()).await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_site_that_accepts_an_upload_early_still_gets_all_of_it() {
    let (lengths, mut received) = mpsc::unbounded_channel();
    let site = raw_site(move |mut stream| {
        let lengths = lengths.clone();
        async move {
            read_head(&mut stream).await;
            stream.write_all(OK).await.unwrap();
            lengths.send(rest(stream.take(UPLOAD_BYTES as u64)).await.len()).unwrap();
        }
    });
    let gate = Gate::before(site.await, "");
    assert!(upload(gate.proxy()).await.starts_with("HTTP/1.1 200"));
    assert_eq!(received.recv().await, Some(UPLOAD_BYTES));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_the_site_has_read_is_not_sent_again_and_stays_counted() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, GUESSES);
    for line in ["GET /drops", "POST /drops"] {
        for is_reused in [false, true] {
            if is_reused {
                assert_eq!(get(gate.proxy(), "/").await.status, 200);
            }
            let before = site.requests();
            assert_eq!(send(gate.proxy(), line, &[], "").await.status, 502);
            assert_eq!(site.requests(), before + 1, "{line}");
        }
    }
    assert_eq!(guesses(&gate), 4);

    let gate = Gate::before(([127, 0, 0, 1], free_port()).into(), GUESSES);
    assert_eq!((get(gate.proxy(), "/").await.status, guesses(&gate)), (502, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reset_with_the_request_unread_is_tried_again_only_for_a_safe_request() {
    let (answered, was_reset) = (Arc::new(AtomicUsize::new(0)), Arc::new(Notify::new()));
    let counter = answered.clone();
    let notice = was_reset.clone();
    // It answers one request on each connection, and closes when the next has arrived.
    let site = raw_site(move |mut stream| {
        let (counter, notice) = (counter.clone(), notice.clone());
        async move {
            read_head(&mut stream).await;
            counter.fetch_add(1, SeqCst);
            stream.write_all(OK).await.unwrap();
            if matches!(stream.peek(&mut [0]).await, Ok(1)) {
                notice.notify_one();
            }
        }
    });
    let gate = Gate::before(site.await, "");
    let mut sent = 0;
    let was_reset =
        async || tokio::time::timeout(Duration::ZERO, was_reset.notified()).await.is_ok();
    while !was_reset().await {
        assert_eq!(get(gate.proxy(), "/").await.status, 200);
        sent += 1;
    }
    assert_eq!(answered.load(SeqCst), sent);

    // A connection that has been idle for too long is not used, so this may take more than one try.
    while send(gate.proxy(), "POST /", &[], "").await.status == 200 {
        sent += 1;
    }
    assert!(was_reset().await && answered.load(SeqCst) == sent);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_site_that_closes_after_each_answer_without_notice_fails_no_get() {
    let site = raw_site(|mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(OK).await.unwrap();
    });
    let gate = Gate::before(site.await, "");
    let client = async || {
        for _ in 0..50 {
            assert_eq!(get(gate.proxy(), "/").await.status, 200);
        }
    };
    join_all((0..8).map(|_| client())).await;
}

/// Each site of the gate has a connection of its own, so that one wait serves many tries.
#[tokio::test(flavor = "multi_thread")]
async fn a_post_at_the_moment_when_gunicorn_closes_an_idle_connection_succeeds() {
    let gunicorn = Application::gunicorn("--threads 4 --keep-alive 2");
    let relay = Relay::delaying(gunicorn.address.port(), Duration::from_millis(20));
    // gunicorn looks for idle connections at least once a second.
    let waits: Vec<u64> = (1_940..3_100).step_by(20).collect();
    let site = |wait| {
        format!(
            "[[proxy.site]]\nhost = '{wait}.test'\nupstream = 'http://127.0.0.1:{}'\n",
            relay.port
        )
    };
    let gate = Gate::serve(&format!(
        "[proxy]\nlisten = 0\n{}",
        waits.iter().map(site).collect::<String>()
    ));

    let post_twice = async |wait: &u64| {
        let host = format!("{wait}.test");
        let post = async || send(gate.proxy(), "POST /x", &[("host", &host)], "a=b").await.status;
        let first = post().await;
        tokio::time::sleep(Duration::from_millis(*wait)).await;
        [first, post().await]
    };
    assert_eq!(join_all(waits.iter().map(post_twice)).await, vec![[200; 2]; waits.len()]);
}
