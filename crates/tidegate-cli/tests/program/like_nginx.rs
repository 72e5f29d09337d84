//! Odd but legal requests and answers, through the gate and through real nginx.

use std::net::SocketAddr;

use http_body_util::BodyExt;
use tidegate_testkit::Nginx;
use tokio::io::AsyncWriteExt;

use crate::client::{connect, over_http1, raw, request};
use crate::gate::Gate;
use crate::raw_site::{raw_site, read_head};
use crate::site::Site;

fn nginx_before(site: SocketAddr) -> (Nginx, SocketAddr) {
    let options = "proxy_http_version 1.1; proxy_set_header Host $http_host; proxy_buffer_size 64k; proxy_buffers 4 64k;";
    let nginx = Nginx::start("", &format!("{options} location / {{ proxy_pass http://{site}; }}"));
    let address = ([127, 0, 0, 1], nginx.port).into();
    (nginx, address)
}

/// Returns the status of the answer to `request`, and what the site saw of its target, its body and
/// its header `X-Odd`.
async fn seen_by_site(proxy: SocketAddr, request: &str) -> (String, Option<serde_json::Value>) {
    let request = request.replacen("\r\n", "\r\nConnection: close\r\n", 1);
    let answer = raw(proxy, &request).await.replace("HTTP/1.1 100 Continue\r\n\r\n", "");
    let body =
        answer.split_once("\r\n\r\n").unwrap_or_else(|| panic!("{answer:?} to {request:?}")).1;
    let seen = serde_json::from_str(body)
        .ok()
        .filter(|seen: &serde_json::Value| seen["target"].is_string());
    let seen = seen
        .map(|seen| serde_json::json!([seen["target"], seen["body"], seen["headers"]["x-odd"]]));
    (answer[9..12].into(), seen)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_site_gets_odd_requests_as_it_does_through_nginx() {
    let site = Site::start().await;
    let (gate, (_nginx, nginx)) = (Gate::before(site.address, ""), nginx_before(site.address));
    let get = |target: &str| format!("GET {target} HTTP/1.1\r\nHost: a\r\n\r\n");
    let with = |headers: &str| format!("GET / HTTP/1.1\r\nHost: a\r\n{headers}\r\n");
    let post = |headers: &str, body: &str| {
        format!("POST / HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n{body}")
    };
    for (request, status) in [
        (get("//a/./b/../c%2Fd;e=f?g=%zz&&h"), "200"),
        (get("/?"), "200"),
        (get("/{a}|^[b]?c={d}|^`[e]\\"), "200"),
        (get("/登录?名=值"), "200"),
        (get("http://b/absolute?a=b"), "200"),
        (get("http://b"), "200"),
        (get(&format!("/{}", "x".repeat(8_000))), "200"),
        ("PROPFIND /dav HTTP/1.1\r\nHost: a\r\n\r\n".into(), "200"),
        ("GET /old HTTP/1.0\r\n\r\n".into(), "200"),
        ("GET /bare HTTP/1.1\r\nHost: a\n\n".into(), "200"),
        (with("X-Odd:\r\n"), "200"),
        (with("x-ODD:\t a\tb \r\nX-Odd: é, \"c\"\r\n").replace(":\t ", ": "), "200"),
        (with(&"X-Odd: a\r\n".repeat(90)), "200"),
        (with("Upgrade: h2c\r\nTE: trailers\r\n"), "200"),
        (with("Content-Length: 4\r\n") + "body", "200"),
        (post("Content-Length: 0", ""), "200"),
        (post("Content-Length: 004", "body"), "200"),
        (post("Expect: 100-continue\r\nContent-Length: 4", "body"), "200"),
        (
            post("Transfer-Encoding: Chunked", "2;a=b\r\nbo\r\n02\r\ndy\r\n0\r\nX-End: 1\r\n\r\n"),
            "200",
        ),
        (post("Transfer-Encoding: chunked", "0\r\n\r\n"), "200"),
        (post("Content-Length: 4\r\nContent-Length: 5", "body"), "400"),
        (with("Host: b\r\n"), "400"),
        (with("X-Odd : a\r\n"), "400"),
    ] {
        let ours = seen_by_site(gate.proxy(), &request).await;
        assert_eq!(ours.0, status, "{request}");
        assert_eq!(ours, seen_by_site(nginx, &request).await, "{request}");
    }
}

/// Returns the status of the answer to `line`, its `X-Odd` headers, and its body unless that breaks off.
async fn seen_by_client(proxy: SocketAddr, line: &str) -> (u16, Vec<Vec<u8>>, Option<Vec<u8>>) {
    let (head, body) = over_http1(connect(proxy).await, request(line, &[], "")).await.into_parts();
    let odd = head.headers.get_all("x-odd").iter().map(|value| value.as_bytes().to_vec()).collect();
    let body = body.collect().await.ok().map(|body| body.to_bytes().to_vec());
    (head.status.as_u16(), odd, body.filter(|_| head.status != 502))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_client_gets_odd_answers_as_it_does_through_nginx() {
    let with = |headers: &str| format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: 2\r\n\r\nok");
    let cases = [
        ("GET", "HTTP/1.0 200 OK\r\n\r\nuntil the end".into(), 200),
        ("GET", "HTTP/1.1 200\r\nContent-Length: 2\r\n\r\nok".into(), 200),
        ("GET", "HTTP/1.1 299 Très bien\nContent-Length: 2\n\nok".into(), 299),
        ("GET", "HTTP/1.1 999 Request denied\r\nContent-Length: 0\r\n\r\n".into(), 999),
        ("GET", "HTTP/1.1 204 No Content\r\nX-Odd: a\r\n\r\n".into(), 204),
        ("GET", "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n".into(), 304),
        ("HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into(), 200),
        ("HEAD", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n".into(), 200),
        ("GET", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;a\r\no\r\n1\r\nk\r\n0\r\nX-End: 1\r\n\r\n".into(), 200),
        ("GET", with("X-Odd:\r\nX-Odd: é \r\nx-odd: a,b\r\n"), 200),
        ("GET", with(&format!("X-Odd: {}\r\n", "x".repeat(50_000))), 200),
        ("GET", with("") + "and more", 200),
        ("GET", "HTTP/1.1 200 OK\r\nContent-Le".into(), 502),
    ];
    let answers: Vec<String> = cases.iter().map(|(_, answer, _)| answer.clone()).collect();
    let site = answering_site(answers).await;
    let (gate, (_nginx, nginx)) = (Gate::before(site, ""), nginx_before(site));
    for (index, (method, answer, status)) in cases.iter().enumerate() {
        let line = format!("{method} /{index}");
        let ours = seen_by_client(gate.proxy(), &line).await;
        assert_eq!(ours.0, *status, "{answer}");
        assert_eq!(ours, seen_by_client(nginx, &line).await, "{answer}");
    }
}

/// Starts a site that gives the answer at the index that a request has as its path, and closes.
async fn answering_site(answers: Vec<String>) -> SocketAddr {
    raw_site(move |mut stream| {
        let answers = answers.clone();
        async move {
            let head = read_head(&mut stream).await.unwrap();
            let index: usize = head.split(['/', ' ']).nth(2).unwrap().parse().unwrap();
            stream.write_all(answers[index].as_bytes()).await.unwrap();
        }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_answer_may_have_many_headers_follow_early_hints_or_break_off() {
    let site = answering_site(vec![
        format!("HTTP/1.1 200 OK\r\n{}Content-Length: 0\r\n\r\n", "Set-Cookie: a=b\r\n".repeat(900)),
        "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok".into(),
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n".into(),
    ])
    .await;
    let (gate, (_nginx, nginx)) = (Gate::before(site, ""), nginx_before(site));
    let get = async |proxy, index: usize| {
        raw(proxy, &format!("GET /{index} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")).await
    };
    for proxy in [gate.proxy(), nginx] {
        assert_eq!(get(proxy, 0).await.matches(": a=b\r\n").count(), 900);
        let hinted = get(proxy, 1).await;
        assert!(hinted.contains("HTTP/1.1 200 OK") && hinted.contains("ok"), "{hinted}");
        assert!(
            !get(proxy, 2).await.ends_with("0\r\n\r\n"),
            "a body that broke off must not look whole"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_head_may_have_64_kib_and_no_more() {
    let gate = Gate::before(Site::start().await.address, "");
    let start = "GET /costs?200&1 HTTP/1.1\r\nHost: a\r\nConnection: close\r\nX: ";
    for (length, status) in [(65_536, "200"), (65_537, "431"), (100_000, "431"), (1_000_000, "431")]
    {
        let head = format!("{start}{}\r\n\r\n", "x".repeat(length - start.len() - 4));
        assert_eq!(raw(gate.proxy(), &head).await.get(9..12), Some(status), "{length}");
    }
}

/// The `http` crate has no way to hold such a target, which browsers never send.
#[tokio::test]
async fn a_raw_quote_in_a_query_is_a_400_and_an_encoded_one_passes() {
    let gate = Gate::before(Site::start().await.address, "");
    for (query, status) in [("\"a\"", "400"), ("%22a%22", "200")] {
        let request = format!("GET /?q={query} HTTP/1.1\r\nHost: a\r\n\r\n");
        assert_eq!(seen_by_site(gate.proxy(), &request).await.0, status);
    }
}
