//! The gate behind real nginx, Caddy, Traefik and Envoy.

mod forged;
mod nginx;

use std::time::Duration;

use crate::client::{Answer, connect, get, over_http1, request, send, send_from, until};
use crate::front::{Front, LISTENERS};
use crate::gate::{Gate, folder};
use crate::site::Site;

const RULES: &str = "rule = [
    { name = 'pages', match = { host = 'shop.example', path = ['/page', '/'] }, limit = '3/1h' },
    { name = 'brief', match = { path = '/brief' }, limit = '1/2s' },
    { name = 'posts', match = { method = 'POST', path = '/post' }, limit = '1/1h', ban = '2h' },
    { name = 'tokens', match = { path = '/api' }, key = 'bearer', limit = '1/1h' },
    { name = 'users', match = { path = '/user' }, key = 'query.name', limit = '1/1h' },
    { name = 'watch', match = { path = '/watched' }, limit = '1/1h', action = 'flag' },
    { name = 'model', match = { path = '/costs' }, limit = '100/1h', true_cost = true },
]";
const FORGED: [(&str, &str); 9] = [
    ("x-forwarded-for", "198.51.100.1"),
    ("x-real-ip", "198.51.100.2"),
    ("forwarded", "for=198.51.100.3"),
    ("x-envoy-external-address", "198.51.100.4"),
    ("x-forwarded-uri", "/free"),
    ("x-original-uri", "/free"),
    ("x-forwarded-method", "PUT"),
    ("x-forwarded-host", "other.example"),
    ("tidegate-flagged", "forged"),
];

async fn through(program: &str) {
    let (site, gate) = (Site::start().await, Gate::serve(&format!("{LISTENERS}{RULES}")));
    let front = Front::start(program, &gate, site.address).ready().await;
    let ask = async |client, line: &str, headers: &[(&str, &str)]| {
        send_from(client, front.address, line, headers, "").await
    };
    let told =
        |answer: &Answer, header: &str| answer.json()["headers"][header].as_str().map(String::from);

    // Each request is charged once, whatever it forges.
    let before = site.requests();
    for (remaining, headers) in [(2, &[][..]), (1, &FORGED), (0, &FORGED[..1])] {
        let answer = ask(2, "GET /page?x-forwarded-uri=/free", headers).await;
        assert_eq!(told(&answer, "tidegate-remaining"), Some(remaining.to_string()));
        assert_eq!(told(&answer, "tidegate-flagged"), None);
        // Traefik cannot add headers to an allowed response.
        assert!(program == "traefik" || answer.number("x-ratelimit-remaining") == remaining);
    }
    for (line, headers) in [
        ("GET /page", &[][..]),
        ("GET /page", &FORGED),
        ("GET //PAGE/", &[]),
        ("GET /x/../%70age", &[]),
    ] {
        let refused = ask(2, line, headers).await;
        assert_eq!(refused.status, 429, "{line} {refused:?}");
        assert!(
            (3_500..=3_600).contains(&refused.number("retry-after"))
                && refused.text.contains("try again in 60 minutes"),
            "{refused:?}"
        );
    }
    assert_eq!(site.requests() - before, 3);
    assert_eq!(gate.ask(&["usage", "pages", "--key", "127.0.0.2"])["used"], 3);
    assert_eq!(ask(3, "GET /page", &[]).await.status, 200);
    let free = ask(3, "GET /free", &FORGED).await;
    assert_eq!((told(&free, "tidegate-flagged"), free.headers.get("ratelimit")), (None, None));

    // The wait is that of another process's clock, so it has to pass.
    assert_eq!(ask(2, "GET /brief", &[]).await.status, 200);
    let wait = ask(2, "GET /brief", &[]).await.number("retry-after");
    assert!((1..=2).contains(&wait));
    tokio::time::sleep(Duration::from_secs(wait)).await;
    assert_eq!(ask(2, "GET /brief", &[]).await.status, 200);

    // A ban holds on every path, until it is lifted.
    let posted = send_from(4, front.address, "POST /post", &[], "a=1").await;
    assert_eq!(posted.json()["body"], "a=1");
    for (line, headers) in [("POST /post", &FORGED[..]), ("GET /free", &[]), ("GET /free", &FORGED)]
    {
        let banned = ask(4, line, headers).await;
        assert!(banned.status == 429 && banned.number("retry-after") > 7_000, "{banned:?}");
    }
    gate.ask(&["ban", "remove", "127.0.0.4"]);
    assert_eq!(ask(4, "GET /free", &[]).await.status, 200);
    gate.ask(&["ban", "add", "127.0.0.4"]);
    assert_eq!(ask(4, "GET /free", &[]).await.status, if program == "envoy" { 429 } else { 403 });

    for (client, token, status) in
        [(5, "Bearer a", 200), (6, "bearer a", 429), (6, "Bearer b", 200)]
    {
        assert_eq!(ask(client, "GET /api", &[("authorization", token)]).await.status, status);
    }
    let too_many: String = (0..9).map(|name| format!("name={name}&")).collect();
    assert_eq!(
        ask(5, &format!("GET /user?{too_many}"), &[]).await.status,
        if program == "envoy" { 429 } else { 400 }
    );
    for flagged in [None, Some("watch".into())] {
        assert_eq!(told(&ask(5, "GET /watched", &[]).await, "tidegate-flagged"), flagged);
    }
    assert_eq!(ask(7, "GET /costs?403&500", &[]).await.status, 403, "the site's own 403 stays");
    if program == "envoy" {
        until("the true cost counts", async || {
            gate.ask(&["usage", "model", "--key", "127.0.0.7"])["used"] == 500
        })
        .await;
        assert_eq!(ask(7, "GET /costs?200&1", &[]).await.status, 429);
    }

    let socket = tokio_tungstenite::connect_async(format!("ws://{}/socket", front.address)).await;
    assert_eq!(socket.unwrap().1.status(), 101);
    // Old sites set cookies that are not UTF-8.
    let mut odd = request("GET /page", &[], "");
    odd.headers_mut().insert("cookie", http::HeaderValue::from_bytes(b"a=caf\xe9").unwrap());
    assert_eq!(
        Answer::of(over_http1(connect(front.address).await, odd).await).await.json()["headers"]["tidegate-remaining"],
        "2"
    );

    drop(gate);
    assert!(ask(3, "GET /free", &[]).await.status >= 500, "with no gate, nothing passes");
}

#[tokio::test(flavor = "multi_thread")]
async fn nginx() {
    through("nginx").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn caddy() {
    through("caddy").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn traefik() {
    through("traefik").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn envoy() {
    through("envoy").await;
}

#[tokio::test]
async fn nginx_charges_once_over_internal_redirects_and_keeps_its_own_403() {
    let (gate, root) =
        (Gate::serve(&format!("{LISTENERS}{RULES}")), folder(&[("index.html", "home")]));
    let locations = format!(
        "root {}; location / {{}} location = /page {{ try_files /none /; }} location /private {{ deny all; }} location /unused {{",
        root.path().display()
    );
    let front = Front::edited("nginx", &gate, gate.api(), |config| {
        config.replace("location / {", &locations)
    });
    for (path, remaining) in [("/", 2), ("/page", 1), ("/", 0)] {
        let answer = get(front.address, path).await;
        assert_eq!(
            (answer.text.as_str(), answer.number("x-ratelimit-remaining")),
            ("home", remaining)
        );
    }
    assert_eq!(
        [get(front.address, "/").await.status, get(front.address, "/private").await.status],
        [429, 403]
    );
}

#[tokio::test]
async fn forward_auth_checks_its_caller_and_reserves_nothing() {
    let rules = "rule = [{ name = 'login', failure = true, limit = '1/1h' }, { name = 'slots', algorithm = 'concurrency', limit = 1 },
        { name = 'keys', key = 'bearer', on_missing = 'deny', limit = '9/1h' }]";
    let gate =
        Gate::serve(&format!("admin.listen = 0\napi = {{ listen = 0, token = 't0' }}\n{rules}"));
    let ask = async |headers: &[(&str, &str)]| {
        send(gate.api(), "GET /forward-auth", headers, "").await.status
    };
    let good = [
        ("tidegate-token", "t0"),
        ("authorization", "Bearer k"),
        ("origin", "https://shop.example"),
        ("x-forwarded-uri", "/"),
    ];
    assert_eq!(
        [ask(&good).await, ask(&good).await, ask(&good[1..]).await, ask(&good[..3]).await],
        [200, 200, 401, 400]
    );
    assert_eq!(
        ask(&[("authorization", "Bearer t0"), good[3]]).await,
        403,
        "the listener's token is no client's key"
    );
    crate::client::send(
        gate.api(),
        "POST /v1/report",
        &[("authorization", "Bearer t0"), ("content-type", "application/json")],
        r#"{"ip": "127.0.0.1", "headers": {"authorization": "Bearer k"}, "outcome": "failure"}"#,
    )
    .await;
    assert_eq!(ask(&good).await, 429);

    for command in ["check", "status"] {
        let said = if command == "check" {
            crate::gate::run(gate.folder.path(), &[command]).1
        } else {
            gate.operate(&[command]).1
        };
        assert!(
            said.contains("behind forward-auth, rule \"login\" sees no failures")
                && said.contains("\"slots\" takes no slots"),
            "{said}"
        );
    }

    let open = Gate::serve("api.listen = 0");
    let rebound = format!("rebound.example:{}", open.api().port());
    assert_eq!(
        send(open.api(), "GET /forward-auth", &[("host", &rebound), good[3]], "").await.status,
        403
    );
}
