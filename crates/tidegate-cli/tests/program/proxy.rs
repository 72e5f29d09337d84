//! What the proxy passes on, and what it refuses.

use serde_json::json;
use tidegate_testkit::{eventually, free_port};

use crate::client::{connect, get, over_http2, post_json, raw, request, send};
use crate::gate::{Gate, folder};
use crate::site::Site;

pub(crate) const TWO_A_MINUTE: &str = "[[rule]]\nname = 'r'\nlimit = '2/1m'\n";
const BROWSER: [(&str, &str); 1] = [("accept", "text/html,*/*;q=0.8")];

#[tokio::test]
async fn the_site_gets_the_original_and_nothing_that_a_client_forged() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, TWO_A_MINUTE);
    let forged = [
        "x-forwarded-for",
        "x_forwarded_for",
        "x-forwarded-proto",
        "x-forwarded-port",
        "x-real-ip",
        "forwarded",
        "tidegate-remaining",
        "tidegate_flagged",
    ];
    let mut headers = forged.map(|name| (name, "6.6.6.6")).to_vec();
    headers.extend([
        ("connection", "upgrade, x-hop, host"),
        ("x-hop", "1"),
        ("upgrade", "h2c"),
        ("keep-alive", "1"),
        ("x-kept", "yes"),
    ]);
    let answer = send(gate.proxy(), "POST //A/../%6Cogin;x?b=%20", &headers, "hello").await;

    let expected = json!({
        "host": "shop.example", "x-kept": "yes", "content-length": "5", "tidegate-remaining": "1",
        "x-real-ip": "127.0.0.1", "x-forwarded-for": "127.0.0.1", "x-forwarded-proto": "http", "x-forwarded-host": "shop.example",
    });
    assert_eq!(
        answer.json(),
        json!({ "target": "//A/../%6Cogin;x?b=%20", "headers": expected, "length": 5, "body": "hello" })
    );
    assert!(!answer.headers.contains_key("x-hop") && !answer.headers.contains_key("keep-alive"));
    assert_eq!(answer.headers.get_all("set-cookie").iter().count(), 2);
    assert_eq!(
        (answer.number("x-ratelimit-limit"), answer.number("x-ratelimit-remaining")),
        (2, 1)
    );
}

#[tokio::test]
async fn a_load_balancer_that_is_not_trusted_is_ignored_and_the_operator_is_told_once() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, &format!("[api]\nlisten = 0\n{TWO_A_MINUTE}"));
    for (claimed, status) in [("1.1.1.1", 200), ("2.2.2.2", 200), ("3.3.3.3", 429)] {
        assert_eq!(
            send(gate.proxy(), "GET /", &[("x-forwarded-for", claimed)], "").await.status,
            status
        );
    }
    let advice = "trusted_proxies = [\"127.0.0.1\"]";
    assert_eq!(gate.log().matches(advice).count(), 1, "{}", gate.log());
    assert!(
        get(gate.api(), "/readyz").await.json()["warnings"][0].as_str().unwrap().contains(advice)
    );
}

#[tokio::test]
async fn a_trusted_proxy_names_the_client() {
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        &format!("[clients]\ntrusted_proxies = '127.0.0.1'\n{TWO_A_MINUTE}"),
    );
    for client in ["1.1.1.1", "2.2.2.2", "3.3.3.3"] {
        let headers = [
            ("x-forwarded-for", "6.6.6.6"),
            ("x-forwarded-for", client),
            ("x-forwarded-proto", "https"),
        ];
        let seen = send(gate.proxy(), "GET /", &headers, "").await.json()["headers"].take();
        assert_eq!(seen["x-forwarded-for"], format!("6.6.6.6, {client}, 127.0.0.1"));
        assert_eq!(
            [&seen["x-real-ip"], &seen["x-forwarded-proto"], &seen["tidegate-remaining"]],
            [client, "https", "1"]
        );
    }
    assert_eq!(site.connections(), 1);
}

#[tokio::test]
async fn a_refusal_is_a_page_for_a_browser_and_a_problem_for_a_program() {
    let site = Site::start().await;
    let gate = Gate::before(site.address, TWO_A_MINUTE);
    assert_eq!(
        [get(gate.proxy(), "/").await.status, get(gate.proxy(), "/").await.status],
        [200, 200]
    );

    let page = send(gate.proxy(), "GET /", &BROWSER, "").await;
    assert_eq!(
        (page.status, &page.headers["content-type"]),
        (429, &"text/html; charset=utf-8".parse().unwrap())
    );
    assert!(
        page.text.contains(&format!("try again in {} seconds", page.number("retry-after"))),
        "{page:?}"
    );

    let problem = get(gate.proxy(), "/").await;
    assert_eq!(
        [&problem.headers["content-type"], &problem.headers["cache-control"]],
        ["application/problem+json", "no-store"]
    );
    assert_eq!(
        problem.json()["type"],
        "https://iana.org/assignments/http-problem-types#quota-exceeded"
    );
    assert_eq!(
        (&problem.json()["violated-policies"], &problem.json()["reason"]),
        (&json!(["r"]), &json!("limited"))
    );
    assert_eq!(site.requests(), 2);
}

#[tokio::test]
async fn a_rule_can_replace_both_refusals() {
    let rule = "[[rule]]\nname = 'r'\nlimit = '1/1h'\nrefusal = { html = '@busy.html', json = '{\"wait\": {{retry_after}}}' }";
    let policy =
        format!("[proxy]\nlisten = 0\nupstream = 'http://{}'\n{rule}", Site::start().await.address);
    let gate = Gate::start(
        folder(&[("tidegate.toml", &policy), ("busy.html", "<p>{{retry_after}} s")]),
        &["serve"],
        &[],
    );
    assert_eq!(get(gate.proxy(), "/").await.status, 200);
    let (page, json) =
        (send(gate.proxy(), "GET /", &BROWSER, "").await, get(gate.proxy(), "/").await);
    assert_eq!(page.text, format!("<p>{} s", page.number("retry-after")));
    assert_eq!((json.status, json.json()), (429, json!({ "wait": json.number("retry-after") })));
}

#[tokio::test]
async fn the_rules_and_the_site_see_the_same_host() {
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        &format!("{TWO_A_MINUTE}match = {{ host = 'a.example', path = '/x' }}"),
    );
    let answer = raw(
        gate.proxy(),
        "GET http://A.example/x HTTP/1.1\r\nHost: b.example\r\nConnection: close\r\n\r\n",
    )
    .await;
    assert!(
        answer.contains(r#""host":"A.example""#)
            && answer.contains(r#""target":"/x""#)
            && answer.contains("remaining: 1"),
        "{answer}"
    );
    for hosts in [
        "",
        "Host: b.example\r\nHost: a.example\r\n",
        "Host: b.example,a.example\r\n",
        "Host: b@a.example\r\n",
    ] {
        let answer =
            raw(gate.proxy(), &format!("GET /x HTTP/1.1\r\n{hosts}Connection: close\r\n\r\n"))
                .await;
        assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
    }
    assert!(raw(gate.proxy(), "GET / HTTP/1.0\r\n\r\n").await.starts_with("HTTP/1.0 200"));
    assert!(
        raw(gate.proxy(), "OPTIONS * HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
            .await
            .contains(r#""target":"*""#)
    );
}

#[tokio::test]
async fn http2_is_passed_on_as_http1() {
    let gate = Gate::before(Site::start().await.address, TWO_A_MINUTE);
    let request =
        request("POST http://shop.example/a?b", &[("cookie", "a=1"), ("cookie", "b=2")], "hello");
    let seen = over_http2(connect(gate.proxy()).await, request).await.json();
    assert_eq!(
        [&seen["target"], &seen["body"], &seen["headers"]["host"], &seen["headers"]["cookie"]],
        ["/a?b", "hello", "shop.example", "a=1; b=2"]
    );
}

#[tokio::test]
async fn a_body_that_holds_a_key_is_read_passed_on_and_cannot_hide_it() {
    let site = Site::start().await;
    let rule = "max_key_body = '1KiB'\n[[rule]]\nname = 'r'\nmatch = { path = '/login' }\nkey = 'json.user'\nlimit = '2/1m'";
    let gate = Gate::before(site.address, rule);
    assert_eq!(
        post_json(gate.proxy(), "/login", r#"{"user":"a"}"#).await.json()["body"],
        r#"{"user":"a"}"#
    );

    let padded = json!({ "pad": "x".repeat(2_000), "user": "a" }).to_string();
    let chunked = |body: &str| {
        format!(
            "POST /login HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n",
            body.len()
        )
    };
    assert_eq!(post_json(gate.proxy(), "/login", &padded).await.status, 413);
    assert!(raw(gate.proxy(), &chunked(&padded)).await.starts_with("HTTP/1.1 413"));
    assert_eq!(
        post_json(gate.proxy(), "/login", &padded).await.status,
        429,
        "those two have counted"
    );
    let malformed =
        crate::client::send_from(2, gate.proxy(), "POST /login", &[], r#"{"user":"a",}"#).await;
    assert!(malformed.status == 400 && malformed.text.contains("not valid JSON"), "{malformed:?}");
    assert_eq!(post_json(gate.proxy(), "/other", &padded).await.status, 200);

    assert!(
        raw(gate.proxy(), &chunked(r#"{"USER":"A"}"#)).await.contains(r#""content-length":"12""#)
    );
    assert_eq!(post_json(gate.proxy(), "/login", r#"{"user":"a"}"#).await.status, 429);
    assert_eq!(site.requests(), 3);
}

#[tokio::test]
async fn a_site_that_is_down_is_a_502_and_one_that_is_silent_a_504() {
    let gate = Gate::before(([127, 0, 0, 1], free_port()).into(), "");
    assert_eq!(get(gate.proxy(), "/").await.json()["status"], 502);
    eventually("the cause is logged", || gate.log().contains("Connection refused"));

    let gate = Gate::before(Site::start().await.address, "upstream_timeout = '100ms'");
    assert_eq!(get(gate.proxy(), "/held").await.status, 504);
}

#[tokio::test]
async fn a_refusal_reaches_a_client_that_asks_for_the_head_or_is_still_sending() {
    let gate =
        Gate::before(Site::start().await.address, "[[rule]]\nname = 'closed'\nlimit = '0/1m'");
    let head = over_http2(connect(gate.proxy()).await, request("HEAD http://a/", &[], "")).await;
    assert_eq!((head.status, head.text.as_str()), (429, ""));

    let upload = format!(
        "PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 3000000\r\n\r\n{}",
        "x".repeat(3_000_000)
    );
    let answers = raw(
        gate.proxy(),
        &format!("{upload}GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"),
    )
    .await;
    assert_eq!(answers.matches("HTTP/1.1 429").count(), 2);
}

#[tokio::test]
async fn an_upload_that_names_its_method_at_its_end_is_settled_under_that_methods_rule() {
    let site = Site::start().await;
    let gate = Gate::before(
        site.address,
        "[[rule]]\nname = 'slot'\nmatch.method = 'PUT'\nalgorithm = 'concurrency'\nlimit = 1
        [[rule]]\nname = 'failures'\nmatch.method = 'PUT'\nfailure.status = 401\nlimit = '1/1h'",
    );
    let form = format!("file={}&_method=put", "x".repeat(100_000));
    let form_type = [("content-type", "application/x-www-form-urlencoded")];
    for _ in 0..3 {
        let answer = send(gate.proxy(), "POST /", &form_type, &form).await;
        assert_eq!(answer.status, 200, "{answer:?}");
    }
    assert_eq!(send(gate.proxy(), "PUT /login?wrong", &[], "").await.status, 401);
    assert_eq!(send(gate.proxy(), "POST /", &form_type, &form).await.status, 429);
}
