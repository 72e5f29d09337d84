//! The same requests through every interface.

use std::net::SocketAddr;

use axum::Router;
use http::HeaderMap;
use serde_json::json;
use tidegate::Limiter;
use tidegate::tower::TidegateLayer;

use crate::client::{send, send_from};
use crate::envoy::{call, descriptor};
use crate::gate::Gate;
use crate::site::Site;

const POLICY: &str = "
clients = { trusted_proxies = '127.0.0.9', allow = '127.0.0.7', deny = '127.0.0.8' }
rule = [
    { name = 'all', except.path = '/health', limit = '6/1h' },
    { name = 'login', match = { method = 'POST', path = '/login' }, limit = '2/1h', ban = '2h' },
    { name = 'keys', match.path = '/api/**', key = 'header.x-api-key', algorithm = 'token-bucket', limit = '2/1h' },
    { name = 'users', match = { host = 'shop.example', path = '/user' }, key = 'query.name', limit = '1/1h' },
    { name = 'heavy', match.path = '/export', cost = 9, limit = '5/1h' },
]";

/// The peer, the request's line, a header, and the decision.
const REQUESTS: [(u8, &str, (&str, &str), &str); 19] = [
    (2, "GET /", NONE, "ok all 5"),
    (2, "POST /login", NONE, "ok login 1"),
    (2, "POST //LOGIN/", ("x-forwarded-for", "192.0.2.1"), "ok login 0"),
    (2, "POST /x/../login", NONE, "banned login 0 120m"),
    (2, "GET /health", NONE, "banned login 0 120m"),
    (9, "GET /", ("x-forwarded-for", "127.0.0.2"), "banned login 0 120m"),
    (9, "GET /", ("x-forwarded-for", "127.0.0.2, 192.0.2.1"), "ok all 5"),
    (3, "GET /api/a", ("x-api-key", "k"), "ok keys 1"),
    (4, "GET /api/b", ("x-api-key", "k"), "ok keys 0"),
    (3, "GET /api", ("x-api-key", "k"), "limited keys 0 30m"),
    (3, "GET /api", NONE, "ok keys 1"),
    (3, "GET /user?name=Alice", NONE, "ok users 0"),
    (4, "GET /user?NAME=%20alice", NONE, "limited users 0 60m"),
    (4, "GET /export", NONE, "too_costly heavy 5"),
    (4, "GET /health", NONE, "ok"),
    (4, "GET /health/../", NONE, "ok all 4"),
    (7, "GET /export", NONE, "ok"),
    (8, "GET /health", NONE, "denied"),
    (3, "GET /", NONE, "ok all 2"),
];
const NONE: (&str, &str) = ("x-other", "1");

/// The reason, and the rule, what remains and the wait in minutes as far as there are any.
fn decision(headers: &HeaderMap, body: &str) -> String {
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap().to_owned());
    let body: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
    let parts = [
        Some(body["reason"].as_str().unwrap_or("ok").into()),
        header("ratelimit").map(|list| list.split('"').nth(1).unwrap().into()),
        header("x-ratelimit-remaining"),
        header("retry-after").map(|wait| format!("{}m", wait.parse::<u64>().unwrap().div_ceil(60))),
    ];
    parts.into_iter().flatten().collect::<Vec<String>>().join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn proxy_api_forward_auth_grpc_and_tower_decide_alike() {
    let site = Site::start().await;
    let listeners = format!(
        "proxy = {{ listen = 0, upstream = 'http://{}' }}\napi.listen = 0\nenvoy.listen = 0",
        site.address
    );
    let [proxy, api, auth, grpc] = [(); 4].map(|()| Gate::serve(&format!("{listeners}{POLICY}")));
    let app = Router::new()
        .fallback(async || "")
        .layer(TidegateLayer::new(Limiter::from_toml(POLICY).await.unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tower = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );

    for (client, line, header, expected) in REQUESTS {
        let ((method, path), peer) = (line.split_once(' ').unwrap(), format!("127.0.0.{client}"));
        let described = json!({ "ip": peer, "method": method, "host": "shop.example", "path": path, "headers": { header.0: header.1 } });
        let forwarded = [
            header,
            ("x-forwarded-for", &peer),
            ("x-forwarded-method", method),
            ("x-forwarded-host", "shop.example"),
            ("x-forwarded-uri", path),
        ];
        let answers = [
            send_from(client, proxy.proxy(), line, &[header], "").await,
            crate::client::post_json(api.api(), "/v1/check", described).await,
            send(auth.api(), "GET /forward-auth", &forwarded, "").await,
            send_from(client, tower, line, &[header], "").await,
        ];
        for (index, answer) in answers.iter().enumerate() {
            assert_eq!(
                (decision(&answer.headers, &answer.text).as_str(), answer.status),
                (expected, answers[0].status),
                "{line} by interface {index}"
            );
        }

        let entry = format!("header.{}", header.0);
        let entries = [
            ("remote_address", &*peer),
            ("method", method),
            ("host", "shop.example"),
            ("path", path),
            (&entry, header.1),
        ];
        let response = call(&grpc, vec![descriptor(&entries, None)]).await;
        let headers = response
            .response_headers_to_add
            .iter()
            .map(|header| (header.key.parse().unwrap(), header.value.parse().unwrap()))
            .collect();
        assert_eq!(
            decision(&headers, str::from_utf8(&response.raw_body).unwrap()),
            expected,
            "{line} by gRPC"
        );
        assert_eq!(response.overall_code == 1, answers[0].status == 200);
    }
}
