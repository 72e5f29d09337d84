//! Clients that hold many connections or much memory, beside an ordinary visitor.

use std::net::Ipv4Addr;
use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use tidegate_testkit::{Attack, Siege, connect_from, eventually, http2};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::client::{connect, get, rest, send, send_from, until};
use crate::gate::Gate;
use crate::site::Site;

const VISITOR: u8 = 2;
const ATTACKER: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
const OPERATOR: &str = "[admin]\nlisten = 0\n[metrics]\nlisten = 0\n";
const LOGIN: &str =
    "[[rule]]\nname = 'login'\nmatch.path = '/login'\nkey = 'form.user'\nlimit = '1000000/1m'\n";
const FORM: [(&str, &str); 1] = [("content-type", "application/x-www-form-urlencoded")];

async fn of_proxy(gate: &Gate, metric: &str) -> usize {
    gate.metric(&format!("{metric}{{listener=\"proxy\"}}")).await
}

async fn until_short_of_room(gate: &Gate) {
    let has_been_short = async || {
        of_proxy(gate, "closed_for_room_total").await + of_proxy(gate, "turned_away_total").await
            > 0
    };
    until("the gate is short of room", has_been_short).await;
}

async fn assert_that_all_is_served(gate: &Gate, case: &str) {
    for _ in 0..5 {
        assert_eq!(send_from(VISITOR, gate.proxy(), "GET /", &[], "").await.status, 200, "{case}");
        let login = send_from(VISITOR, gate.proxy(), "POST /login", &FORM, "user=a").await;
        assert_eq!(login.status, 200, "{case}");
        assert_eq!(get(gate.listener("admin"), "/readyz").await.status, 200, "{case}");
    }
}

async fn until_all_is_given_back(gate: &Gate) {
    for metric in ["connections", "upstream_sockets", "listener_memory_bytes"] {
        until(&format!("{metric} is 0"), async || of_proxy(gate, metric).await == 0).await;
    }
}

async fn open_websocket(gate: &Gate, from: Ipv4Addr) -> Option<WebSocketStream<TcpStream>> {
    let socket = connect_from(from, gate.proxy()).await.ok()?;
    Some(client_async("ws://a/socket", socket).await.ok()?.0)
}

async fn echoes(socket: &mut WebSocketStream<TcpStream>) -> bool {
    socket.send("echo".into()).await.is_ok() && socket.next().await.is_some_and(|echo| echo.is_ok())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_visitor_is_served_under_each_attack_and_all_is_given_back_afterwards() {
    let site = Site::start().await;
    for attack in Attack::ALL {
        let gate = Gate::with_open_files(
            256,
            site.address,
            &format!("max_memory = '16MiB'\n{OPERATOR}{LOGIN}"),
        );
        let mut siege = Siege::default();
        siege.add(attack, if attack.has_many_streams() { 4 } else { 200 }, ATTACKER, gate.proxy());
        until_short_of_room(&gate).await;
        assert_that_all_is_served(&gate, &format!("{attack:?}")).await;
        assert!(gate.warnings().contains("the proxy listener has reached its limit"));
        drop(siege);
        until_all_is_given_back(&gate).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn silent_connections_from_a_banned_address_or_from_many_keep_nobody_out() {
    let site = Site::start().await;
    for addresses in [1, 200] {
        let gate = Gate::with_open_files(1_024, site.address, &format!("{OPERATOR}{LOGIN}"));
        gate.ask(&["ban", "add", &ATTACKER.to_string(), "--for", "1h"]);
        let mut siege = Siege::default();
        for last in 1..=addresses {
            siege.add(
                Attack::Silent,
                1_000 / usize::from(addresses),
                Ipv4Addr::new(127, 0, 1, last),
                gate.proxy(),
            );
        }
        until_short_of_room(&gate).await;
        assert_that_all_is_served(&gate, &format!("{addresses} addresses")).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn large_http2_heads_stay_within_the_default_budget() {
    let gate = Gate::before(Site::start().await.address, &format!("{OPERATOR}{LOGIN}"));
    let mut siege = Siege::default();
    siege.add(Attack::LargeHttp2Heads, 36, ATTACKER, gate.proxy());
    until_short_of_room(&gate).await;
    assert_that_all_is_served(&gate, "large heads").await;
    assert!(of_proxy(&gate, "listener_memory_bytes").await <= 256 << 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_http2_stream_times_out_while_another_goes_on() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, &format!("client_timeout = '300ms'\n{LOGIN}"));
    let mut socket = connect(gate.proxy()).await;
    let lines = ["GET /endless", "POST /login", "GET /held"];
    let requests = (0..).zip(lines).flat_map(|(nth, line)| http2::request(nth, line, &[]));
    socket.write_all(&[http2::preface(1_000), requests.collect()].concat()).await.unwrap();

    let mut awaited =
        vec![(http2::RST_STREAM, http2::stream_id(0)), (http2::DATA, http2::stream_id(1))];
    while !awaited.is_empty() {
        let frame = http2::read_frame(&mut socket).await.unwrap();
        if (frame.kind, frame.stream) == (http2::DATA, http2::stream_id(1)) {
            assert!(String::from_utf8_lossy(&frame.payload).contains("408"));
        }
        awaited.retain(|event| *event != (frame.kind, frame.stream));
    }
    site.release(1);
    while http2::read_frame(&mut socket).await.unwrap().stream != http2::stream_id(2) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn websockets_leave_room_for_visitors_and_operators() {
    let site = Site::start().await;
    let gate = Gate::with_open_files(256, site.address, &format!("{OPERATOR}{LOGIN}"));
    let mut visitors = open_websocket(&gate, Ipv4Addr::new(127, 0, 0, VISITOR)).await.unwrap();
    let mut sockets = Vec::new();
    while of_proxy(&gate, "closed_for_room_total").await
        + of_proxy(&gate, "turned_away_total").await
        == 0
    {
        sockets.extend(open_websocket(&gate, ATTACKER).await);
        assert!(sockets.len() < 128, "each takes two files");
    }
    assert_that_all_is_served(&gate, "WebSockets").await;
    assert!(echoes(&mut visitors).await);
    drop((sockets, visitors));
    until_all_is_given_back(&gate).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ban_closes_the_clients_websockets_and_no_others() {
    let gate = Gate::before(Site::start().await.address, OPERATOR);
    let mut banned = open_websocket(&gate, ATTACKER).await.unwrap();
    let mut other = open_websocket(&gate, Ipv4Addr::LOCALHOST).await.unwrap();
    assert!(echoes(&mut banned).await);
    gate.ask(&["ban", "add", &ATTACKER.to_string(), "--for", "1h"]);
    assert_eq!(rest(banned.into_inner()).await, "");
    assert!(echoes(&mut other).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_office_with_716_busy_connections_at_1024_files_gets_no_error() {
    let site = Site::start().await;
    let gate = Gate::with_open_files(1_024, site.address, OPERATOR);
    let proxy = gate.proxy();
    let requests: Vec<_> =
        (0..716).map(|_| tokio::spawn(async move { get(proxy, "/held").await.status })).collect();
    until("all are connected", async || of_proxy(&gate, "connections").await == 716).await;
    site.release(716);
    let statuses = join_all(requests).await.into_iter().map(Result::unwrap);
    assert_eq!(statuses.filter(|status| *status == 200).count(), 716);
}

/// Starts so many requests that wait at the site, each with this `X-Forwarded-For`.
fn hold(
    gate: &Gate,
    clients: impl Iterator<Item = String>,
) -> Vec<tokio::task::JoinHandle<String>> {
    let proxy = gate.proxy();
    let start = |client| {
        let head = format!(
            "GET /held HTTP/1.1\r\nHost: a\r\nConnection: close\r\nX-Forwarded-For: {client}\r\n\r\n"
        );
        tokio::spawn(async move {
            let mut socket = connect(proxy).await;
            // The gate may have turned it away already.
            let _ = socket.write_all(head.as_bytes()).await;
            rest(socket).await
        })
    };
    clients.map(start).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trusted_balancer_past_the_cap_waits_and_loses_nothing() {
    let site = Site::start().await;
    let gate = Gate::with_open_files(
        256,
        site.address,
        &format!("{OPERATOR}[clients]\ntrusted_proxies = '127.0.0.1'"),
    );
    let requests = hold(&gate, (0..250).map(|number| format!("192.0.2.{number}")));
    let limit = of_proxy(&gate, "connections_limit").await;
    until("the gate is full", async || of_proxy(&gate, "connections").await == limit).await;
    site.release(250);
    for answer in join_all(requests).await {
        assert!(answer.unwrap().starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_a_balancer_one_client_cannot_take_all_the_sockets_to_the_site() {
    let site = Site::start().await;
    let gate = Gate::with_open_files(
        256,
        site.address,
        &format!("{OPERATOR}[clients]\ntrusted_proxies = '127.0.0.1'"),
    );
    let _requests = hold(&gate, std::iter::repeat_n("192.0.2.1".into(), 100));
    until("they are all there", async || of_proxy(&gate, "connections").await == 100).await;
    eventually("they wait at the site", || site.requests() > 30);
    until("the rest wait", async || of_proxy(&gate, "waiting_for_socket").await > 30).await;
    eventually("the operator is told", || gate.warnings().contains("sockets to the site"));
    let answer = send(gate.proxy(), "GET /", &[("x-forwarded-for", "192.0.2.2")], "").await;
    assert_eq!(answer.status, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_that_outlive_their_connections_give_up_their_sockets_too() {
    let site = Site::start().await;
    let rule = "[[rule]]\nname = 'r'\nmatch.path = '/held'\nfailure = true\nlimit = '1000/1h'";
    let gate = Gate::with_open_files(256, site.address, &format!("{OPERATOR}{LOGIN}{rule}"));
    // With these, too few connections are free for the visitor to use one as its socket.
    let _requests = hold(&gate, std::iter::repeat_n(String::new(), 145));
    until("they are all there", async || of_proxy(&gate, "connections").await == 145).await;
    assert_that_all_is_served(&gate, "failure rule").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_long_polls_of_many_visitors_keep_no_other_from_the_site() {
    let site = Site::start().await;
    let gate = Gate::with_open_files(
        256,
        site.address,
        &format!("{OPERATOR}[clients]\ntrusted_proxies = '127.0.0.1'"),
    );
    let polls = hold(&gate, (0..60).map(|number| format!("192.0.2.{number}")));
    eventually("all are at the site", || site.requests() == 60);
    assert_eq!(send_from(VISITOR, gate.proxy(), "GET /", &[], "").await.status, 200);
    site.release(60);
    for answer in join_all(polls).await {
        assert!(answer.unwrap().starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn websockets_that_all_open_at_once_do_not_wait_for_each_other() {
    let gate =
        Gate::with_open_files(256, Site::start().await.address, &format!("{OPERATOR}{LOGIN}"));
    let limit = of_proxy(&gate, "connections_limit").await as u8;
    let connect =
        async |last| connect_from(Ipv4Addr::new(127, 0, 1, last), gate.proxy()).await.unwrap();
    let sockets = join_all((1..=limit).map(connect)).await;
    let opened =
        join_all(sockets.into_iter().map(|socket| client_async("ws://a/socket", socket))).await;
    assert!(opened.iter().any(Result::is_err));
    assert_that_all_is_served(&gate, "a storm of WebSockets").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http2_client_that_stops_reading_loses_its_connection() {
    let gate =
        Gate::before(Site::start().await.address, &format!("client_timeout = '300ms'\n{OPERATOR}"));
    let mut socket = connect(gate.proxy()).await;
    let requests = (0..20).flat_map(|nth| http2::request(nth, "GET /endless", &[]));
    let start = [http2::preface(1 << 30), http2::widen_connection(1 << 30), requests.collect()];
    socket.write_all(&start.concat()).await.unwrap();
    while http2::read_frame(&mut socket).await.unwrap().kind != http2::DATA {}
    until_all_is_given_back(&gate).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_has_all_the_connections_is_told_so() {
    let site = Site::start().await;
    let gate = Gate::with_open_files(256, site.address, OPERATOR);
    let limit = of_proxy(&gate, "connections_limit").await;
    let _requests = hold(&gate, std::iter::repeat_n(String::new(), limit));
    until("the gate is full", async || of_proxy(&gate, "connections").await == limit).await;
    until("they have all sent their heads", async || {
        of_proxy(&gate, "listener_memory_bytes").await > limit * (56 << 10)
    })
    .await;
    let answer = rest(connect(gate.proxy()).await).await;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(
        head.starts_with("HTTP/1.1 503")
            && head.ends_with(&format!("content-length: {}", body.len())),
        "{answer}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn delayed_requests_keep_their_bodies_within_the_budget() {
    let rule = "[[rule]]\nname = 'r'\nmatch.path = '/login'\nkey = ['ip', 'form.user']\nlimit = '1/1s'\nmax_delay = '5m'";
    let gate = Arc::new(Gate::before(
        Site::start().await.address,
        &format!("max_memory = '16MiB'\n{OPERATOR}{rule}"),
    ));
    let form = format!("user=a&padding={}", "x".repeat(1_000_000));
    let mut requests = tokio::task::JoinSet::new();
    for _ in 0..40 {
        let (proxy, form) = (gate.proxy(), form.clone());
        requests.spawn(async move { send(proxy, "POST /login", &FORM, &form).await });
    }
    let refusal = loop {
        // One that the gate has closed for room has no answer.
        if let Ok(answer) = requests.join_next().await.unwrap()
            && answer.status != 200
        {
            break answer;
        }
    };
    assert_eq!((refusal.status, refusal.number("retry-after")), (503, 1));
    assert!(gate.metric("held_requests").await < 16);
    assert_eq!(send_from(VISITOR, gate.proxy(), "POST /login", &FORM, "user=a").await.status, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn silent_connections_to_the_other_listeners_keep_no_probe_out() {
    let gate = Gate::with_open_files(
        256,
        Site::start().await.address,
        &format!("{OPERATOR}[api]\nlisten = 0"),
    );
    let mut siege = Siege::default();
    for listener in ["api", "admin"] {
        siege.add(Attack::Silent, 150, ATTACKER, gate.listener(listener));
    }
    until("the gate closes some", async || siege.closed_connections() > 300).await;
    for listener in ["api", "admin", "proxy"] {
        assert_eq!(get(gate.listener(listener), "/healthz").await.status, 200);
    }
}
