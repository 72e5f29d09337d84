//! nginx as people set it up: the snippet in a server of their own, and the gate in a chain.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::tungstenite::Message;

use super::forged::{FORGERY, FORWARDING, RESERVED, aliases, forgeries_in};
use crate::client::{Answer, connect, get, send, send_from};
use crate::front::{Front, LISTENERS, shipped};
use crate::gate::Gate;
use crate::site::Site;

const HSTS: &str = "add_header Strict-Transport-Security max-age=600 always;";
const RULES: &str = "rule = [{ name = 'pages', match = { path = '/page' }, limit = '1/1h' }]";

/// Someone's own server, with the marked part of the shipped file pasted into it.
struct Pasted {
    front: Front,
    site: Arc<Site>,
    _gate: Gate,
}

impl Pasted {
    /// `http` and `server` are their own directives, in which `SITE` stands for the site's address.
    async fn start(http: &str, server: &str) -> Self {
        let (site, gate) = (Site::start().await, Gate::serve(&format!("{LISTENERS}{RULES}")));
        let server = server.replace("SITE", &site.address.to_string());
        let front = Front::edited("nginx", &gate, site.address, |config| {
            let (above, rest) = config.rsplit_once("\nserver {\n").unwrap();
            let listen = rest.lines().next().unwrap();
            let marked = &rest[rest.find("# Paste from here").unwrap()..rest.rfind('}').unwrap()];
            format!("{http}\n{above}\nserver {{\n{listen}\n{marked}\n{server}\n}}")
        });
        Self { front, site, _gate: gate }
    }

    /// Returns an allowed answer, and the refusal that follows it.
    async fn allowed_and_refused(&self) -> [Answer; 2] {
        let allowed = get(self.front.address, "/page").await;
        let refused = get(self.front.address, "/page").await;
        assert_eq!([allowed.status, refused.status], [200, 429]);
        assert!(refused.number("retry-after") > 3_500, "{refused:?}");
        assert!(refused.headers.contains_key("tidegate-reference"), "{refused:?}");
        assert!(refused.text.contains("try again in 60 minutes"), "{refused:?}");
        assert_eq!(refused.headers["content-type"], "text/plain; charset=utf-8");
        [allowed, refused]
    }
}

fn count(answer: &Answer, header: &str) -> usize {
    answer.headers.get_all(header).iter().count()
}

#[tokio::test]
async fn the_snippet_keeps_what_a_server_inherits() {
    let http = format!("{HSTS} proxy_set_header X-Own yes; proxy_hide_header Set-Cookie;");
    let pasted = Pasted::start(&http, "location / { proxy_pass http://SITE; }").await;
    let answers = pasted.allowed_and_refused().await;
    for answer in &answers {
        let counts = ["strict-transport-security", "ratelimit", "set-cookie"];
        assert_eq!(counts.map(|header| count(answer, header)), [1, 1, 0], "{answer:?}");
    }
    assert_eq!(answers[0].json()["headers"]["x-own"], "yes");
    assert_eq!(count(&get(pasted.front.address, "/costs?200&5").await, "tidegate-cost"), 0);
}

#[tokio::test]
async fn the_snippet_keeps_a_servers_own_headers() {
    // The shipped lines are not inherited here, so a server that wants one repeats it.
    let server = format!(
        "{HSTS} add_header RateLimit $tidegate_ratelimit always; location / {{ proxy_pass http://SITE; }}"
    );
    for answer in Pasted::start("", &server).await.allowed_and_refused().await {
        let counts = ["strict-transport-security", "ratelimit"];
        assert_eq!(counts.map(|header| count(&answer, header)), [1, 1], "{answer:?}");
    }
}

#[tokio::test]
async fn the_snippet_is_neither_cached_nor_intercepted() {
    let server = "proxy_cache pages; proxy_cache_valid any 1h; proxy_intercept_errors on;
        error_page 429 /oops; location / { proxy_pass http://SITE; }";
    let pasted = Pasted::start("proxy_cache_path cache keys_zone=pages:1m;", server).await;
    pasted.allowed_and_refused().await;
}

#[tokio::test]
async fn the_snippet_refuses_in_an_open_location_of_a_closed_server() {
    let server = "deny all; auth_basic staff; auth_basic_user_file /dev/null;
        location / { allow all; auth_basic off; proxy_pass http://SITE; }";
    Pasted::start("", server).await.allowed_and_refused().await;
}

#[tokio::test]
async fn the_snippet_refuses_reserved_headers_in_every_location() {
    let server = "location / { proxy_pass http://SITE; proxy_set_header Host $host; }
        location /php { fastcgi_pass SITE; fastcgi_param SCRIPT_NAME $uri; }
        location /members { auth_request /session; proxy_pass http://SITE; }
        location = /session { return 204; }";
    let pasted = Pasted::start(&format!("{HSTS} underscores_in_headers on;"), server).await;
    for line in ["GET /free", "GET /php", "GET /members"] {
        for name in RESERVED.into_iter().chain(["tidegate_remaining"]) {
            let answer = send(pasted.front.address, line, &[(name, "0")], "").await;
            assert_eq!(answer.status, 400, "{line} {name}");
            assert_eq!(count(&answer, "strict-transport-security"), 1);
        }
    }
    assert_eq!(pasted.site.connections(), 0);
    assert_eq!(get(pasted.front.address, "/members").await.status, 200);
}

#[tokio::test]
async fn the_params_remove_forged_headers_beside_a_locations_own() {
    let server = "location / { proxy_pass http://SITE; proxy_set_header X-Real-IP $remote_addr; include tidegate_params; }";
    let pasted = Pasted::start("", server).await;
    let forged = FORWARDING.map(|name| (name, FORGERY));
    let answer = send_from(2, pasted.front.address, "GET /free", &forged, "").await;
    assert_eq!(forgeries_in(&answer), [""; 0]);
    assert_eq!(answer.json()["headers"]["x-real-ip"], "127.0.0.2");

    // Before 1.23, nginx tests only the first of two headers with one name.
    let twice = [("tidegate-remaining", ""), ("tidegate-remaining", FORGERY)];
    let answer = send(pasted.front.address, "GET /free", &twice, "").await;
    assert!(answer.status == 400 || forgeries_in(&answer).is_empty(), "{answer:?}");
}

#[tokio::test]
async fn a_location_may_set_x_original_uri_itself() {
    let server = "location / { proxy_pass http://SITE; include tidegate_params; proxy_set_header X-Original-URI $request_uri; }";
    let [allowed, _] = Pasted::start("", server).await.allowed_and_refused().await;
    assert_eq!(allowed.json()["headers"]["x-original-uri"], "/page");
}

#[tokio::test]
async fn the_snippet_refuses_an_upload_without_waiting_for_it() {
    let pasted = Pasted::start("", "location / { proxy_pass http://SITE; }").await;
    pasted.allowed_and_refused().await;
    let mut stream = connect(pasted.front.address).await;
    let head = "POST /page HTTP/1.1\r\nHost: shop.example\r\nContent-Length: 500000\r\n\r\nstart";
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 429");
    // What was left of that body is not taken for the start of the next refusal.
    for line in ["POST /page", "HEAD /page", "GET /page"] {
        let body = if line.starts_with("POST") { "a=1" } else { "" };
        assert_eq!(send(pasted.front.address, line, &[], body).await.status, 429, "{line}");
    }
}

async fn chain() -> (Front, Gate) {
    let site = Site::start().await;
    let ports = [(3000, site.address.port()), (8000, 0), (8082, 0)];
    let gate = Gate::serve(&shipped("nginx/chain.toml", &ports));
    (Front::chained(&gate), gate)
}

#[tokio::test]
async fn the_chain_bans_the_client_that_fails() {
    let (front, _gate) = chain().await;
    for attempt in 0..6 {
        let claimed = format!("198.51.100.{attempt}");
        let headers = [("x-forwarded-for", claimed.as_str())];
        let answer = send_from(2, front.address, "POST /login?wrong", &headers, "").await;
        assert_eq!(answer.status, if attempt < 5 { 401 } else { 429 });
        assert_eq!(count(&answer, "tidegate-login"), 0);
    }
    let banned = send_from(2, front.address, "GET /", &[], "").await;
    assert!(banned.status == 429 && banned.number("retry-after") > 1_700, "{banned:?}");
    assert_eq!(send_from(3, front.address, "POST /login?right", &[], "").await.status, 200);
}

#[tokio::test]
async fn the_chain_removes_forged_headers() {
    let (front, _gate) = chain().await;
    let aliases = aliases();
    let names = RESERVED.into_iter().chain(FORWARDING).chain(["tidegate-anything"]);
    let names = names.chain(aliases.iter().map(String::as_str));
    let forged: Vec<_> = names.map(|name| (name, FORGERY)).collect();
    let answer = send_from(2, front.address, "GET /", &forged, "").await;
    assert_eq!(forgeries_in(&answer), [""; 0]);
    let seen = &answer.json()["headers"];
    assert_eq!(seen["x-real-ip"], "127.0.0.2");
    assert_eq!(seen["x-forwarded-host"], "shop.example");
    assert_eq!(seen["tidegate-remaining"], "99");
}

#[tokio::test]
async fn the_chain_passes_websockets() {
    let (front, _gate) = chain().await;
    let url = format!("ws://{}/socket", front.address);
    let (mut socket, _) = tokio_tungstenite::connect_async(url).await.unwrap();
    socket.send(Message::text("hello")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("hello"));
}
