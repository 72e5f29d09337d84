//! Headers that a client forges reach neither the site nor the gate, and the site's stay private.

use std::net::SocketAddr;

use crate::client::{Answer, send_from};
use crate::front::{Front, LISTENERS, shipped};
use crate::gate::Gate;
use crate::site::Site;

/// The value of every forged header. It is an address, so that no proxy drops it as malformed.
pub(super) const FORGERY: &str = "198.51.100.7";
/// Headers that nginx refuses where it cannot remove them.
pub(super) const RESERVED: [&str; 14] = [
    "path-info",
    "script-name",
    "tidegate-cost",
    "tidegate-flagged",
    "tidegate-login",
    "tidegate-message",
    "tidegate-reference",
    "tidegate-remaining",
    "tidegate-signature",
    "tidegate-status",
    "tidegate-token",
    "x-original-uri",
    "x-original-url",
    "x-rewrite-url",
];
pub(super) const FORWARDING: [&str; 25] = [
    "cf-connecting-ip",
    "client-ip",
    "cloudfront-viewer-address",
    "fastly-client-ip",
    "forwarded",
    "forwarded-for",
    "true-client-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "x-envoy-external-address",
    "x-forwarded",
    "x-original-forwarded-for",
    "x-real-ip",
    "front-end-https",
    "x-original-host",
    "x-url-scheme",
    "x-forwarded-host",
    "x-forwarded-method",
    "x-forwarded-port",
    "x-forwarded-prefix",
    "x-forwarded-proto",
    "x-forwarded-scheme",
    "x-forwarded-server",
    "x-forwarded-ssl",
    "x-forwarded-uri",
];
const RULES: &str = "
    { name = 'pages', match = { host = 'shop.example', method = 'GET', path = '/page' }, limit = '1/1h' },
    { name = 'watch', match = { path = '/watched' }, limit = '0/1h', action = 'flag' },";

/// Returns the other spellings that CGI, PHP and WSGI sites read as one of the forged headers.
pub(super) fn aliases() -> Vec<String> {
    let names = RESERVED.iter().chain(&FORWARDING).chain(&["x-forwarded-for"]);
    let with_dash = names.filter(|name| name.contains('-'));
    with_dash.flat_map(|name| [name.replace('-', "_"), name.replacen('-', ".", 1)]).collect()
}

/// Returns the names of the headers that the site got with the forged value.
pub(super) fn forgeries_in(answer: &Answer) -> Vec<String> {
    let seen = answer.json();
    let headers = seen["headers"].as_object().unwrap().iter();
    let forged = headers.filter(|(_, value)| value.as_str().unwrap().contains(FORGERY));
    forged.map(|(name, _)| name.clone()).collect()
}

/// Starts a gate with `RULES`, which refuses `/probe` if it sees any of these headers forged.
fn gate_watching(names: &[&str], settings: &str) -> Gate {
    let probes = names.iter().enumerate().map(|(index, name)| {
        format!(
            "{{ name = 'probe-{index}', match = {{ path = '/probe', header = {{ '{name}' = '{FORGERY}' }} }}, limit = '0/1h' }},"
        )
    });
    Gate::serve(&format!("{LISTENERS}{settings}\nrule = [{RULES}{}]", probes.collect::<String>()))
}

async fn forge(front: SocketAddr, line: &str, name: &str) -> Answer {
    send_from(2, front, line, &[(name, FORGERY)], "").await
}

async fn removes_forged_headers(program: &str) {
    let aliases = aliases();
    let listed = [&RESERVED[..], &FORWARDING].concat();
    let mut names = listed.clone();
    names.extend(aliases.iter().map(String::as_str));
    // nginx has no wildcard.
    if program != "nginx" {
        names.push("tidegate-anything");
    }
    let (site, gate) = (Site::start().await, gate_watching(&names, ""));
    let front = Front::start(program, &gate, site.address).ready().await;

    for name in names {
        // Traefik can remove by a pattern only after it has asked the gate.
        let reaches_gate = program == "traefik" && !listed.contains(&name);
        let line = if reaches_gate { "GET /free" } else { "GET /probe" };
        let answer = forge(front.address, line, name).await;
        assert_eq!(answer.status, 200, "{name} reached the gate");
        assert_eq!(forgeries_in(&answer), [""; 0], "{name} reached the site");
    }
    let seen = forge(front.address, "GET /free", "x-forwarded-for").await.json();
    let list = seen["headers"]["x-forwarded-for"].as_str().unwrap();
    assert_eq!(list.rsplit(',').next().unwrap().trim(), "127.0.0.2");
    assert_eq!(seen["headers"]["x-forwarded-proto"], "http");
    assert!(seen["headers"]["tidegate-status"].is_null());

    let hiding = [("connection", "TIDEGATE-Flagged")];
    let seen = send_from(2, front.address, "GET /watched", &hiding, "").await.json();
    assert_eq!(seen["headers"]["tidegate-flagged"], "watch");
}

async fn hides_the_sites_headers(program: &str) {
    let (site, gate) = (Site::start().await, gate_watching(&[], ""));
    let front = Front::start(program, &gate, site.address).ready().await;
    let ask = async |line| send_from(2, front.address, line, &[], "").await;

    for (line, status) in [("GET /costs?200&5", 200), ("GET /login?wrong", 401)] {
        let answer = ask(line).await;
        let leaks = answer.headers.keys().any(|name| name.as_str().starts_with("tidegate-"));
        assert!(answer.status == status && !leaks, "{answer:?}");
    }
    ask("GET /page").await;
    let refused = ask("GET /page").await;
    assert!(refused.headers.contains_key("tidegate-reference"), "{refused:?}");
}

/// Deletes the line that the comment for CDNs speaks of, and lets the proxy believe its peer.
async fn takes_a_cdns_header(program: &str) {
    let clients = "clients = { trusted_proxies = ['127.0.0.2'], header = 'CF-Connecting-IP' }";
    let (site, gate) = (Site::start().await, gate_watching(&[], clients));
    let front = Front::edited(program, &gate, site.address, |config| {
        let params = shipped("nginx/tidegate_params", &[]);
        let config = config.replace("include tidegate_params;", &params);
        let kept = config.lines().filter(|line| !line.to_lowercase().contains("cf-connecting-ip"));
        // Envoy sends only the headers that it is told to.
        let config = kept.collect::<Vec<_>>().join("\n");
        config.replace("x-api-key", "cf-connecting-ip")
    });
    let front = front.ready().await;

    assert_eq!(forge(front.address, "GET /page", "cf-connecting-ip").await.status, 200);
    assert_eq!(gate.ask(&["usage", "pages", "--key", FORGERY])["used"], 1);

    // The CDN passes on its client's other spelling of that header.
    let both = [("cf_connecting_ip", "203.0.113.1"), ("cf-connecting-ip", FORGERY)];
    assert_eq!(send_from(2, front.address, "GET /page", &both, "").await.status, 429);
}

macro_rules! for_each_proxy {
    ($($program:ident),*) => {$(
        mod $program {
            #[tokio::test]
            async fn removes_forged_headers() {
                super::removes_forged_headers(stringify!($program)).await;
            }

            #[tokio::test]
            async fn hides_the_sites_headers() {
                super::hides_the_sites_headers(stringify!($program)).await;
            }

            #[tokio::test]
            async fn takes_a_cdns_header() {
                super::takes_a_cdns_header(stringify!($program)).await;
            }
        }
    )*};
}
for_each_proxy!(nginx, caddy, traefik, envoy);

/// Checks that a request from 127.0.0.2 cannot describe itself as another.
async fn cannot_skip_a_rule(front: SocketAddr) {
    assert_eq!(send_from(2, front, "GET /page", &[], "").await.status, 200);
    for header in [
        ("x-forwarded-uri", "/"),
        ("x-forwarded-method", "PUT"),
        ("x-forwarded-host", "other.example"),
        ("x_forwarded_uri", "/"),
        ("x_forwarded_method", "PUT"),
        ("x_forwarded_host", "other.example"),
        ("x_forwarded_for", FORGERY),
    ] {
        let answer = send_from(2, front, "GET /page", &[header], "").await;
        assert_eq!(answer.status, 429, "{header:?}");
    }
    // A load balancer sets X-Forwarded-Proto itself, and the site needs it.
    for name in FORWARDING.into_iter().filter(|name| *name != "x-forwarded-proto") {
        assert_eq!(forgeries_in(&forge(front, "GET /free", name).await), [""; 0]);
    }
}

/// Checks that the gate and the site hear what a load balancer at 127.0.0.2 says of its client.
async fn believes_the_load_balancer(front: SocketAddr, gate: &Gate) {
    let headers = [("x-forwarded-for", "203.0.113.5"), ("x-forwarded-proto", "https")];
    let seen = send_from(2, front, "GET /page", &headers, "").await.json();
    assert_eq!(seen["headers"]["x-forwarded-proto"], "https");
    assert_eq!(gate.ask(&["usage", "pages", "--key", "203.0.113.5"])["used"], 1);
}

const BALANCER: &str = "clients.trusted_proxies = ['127.0.0.2']";

fn trust_forward_header(config: String) -> String {
    assert!(config.contains("trustForwardHeader: false"));
    config.replace("trustForwardHeader: false", "trustForwardHeader: true")
}

#[tokio::test]
async fn traefik_with_trust_forward_header() {
    let (site, gate) = (Site::start().await, gate_watching(&[], ""));
    let front = Front::edited("traefik", &gate, site.address, trust_forward_header).ready().await;
    cannot_skip_a_rule(front.address).await;
}

#[tokio::test]
async fn traefik_behind_a_load_balancer() {
    let (site, gate) = (Site::start().await, gate_watching(&[], BALANCER));
    let flags = ["--entrypoints.web.forwardedheaders.trustedips=127.0.0.2"];
    let front = Front::with_flags("traefik", &gate, site.address, &flags, trust_forward_header);
    let front = front.ready().await;
    cannot_skip_a_rule(front.address).await;
    believes_the_load_balancer(front.address, &gate).await;
}

#[tokio::test]
async fn caddy_behind_a_load_balancer() {
    let (site, gate) = (Site::start().await, gate_watching(&[], BALANCER));
    let to_site = format!("reverse_proxy {}", site.address);
    let front = Front::edited("caddy", &gate, site.address, |config| {
        config
            .replace("method GET", "method GET\ntrusted_proxies 127.0.0.2")
            .replace(&to_site, &format!("{to_site} {{\ntrusted_proxies 127.0.0.2\n}}"))
    });
    cannot_skip_a_rule(front.address).await;
    believes_the_load_balancer(front.address, &gate).await;
}

#[tokio::test]
async fn envoy_sends_the_method_overrides() {
    let names = ["x-http-method", "x-http-method-override", "x-method-override"];
    let (site, gate) = (Site::start().await, gate_watching(&names, ""));
    let front = Front::start("envoy", &gate, site.address).ready().await;
    let config = shipped("envoy/envoy.yaml", &[]);
    for name in names {
        assert_eq!(forge(front.address, "GET /probe", name).await.status, 429, "{name}");
        assert_eq!(config.matches(&format!("header.{name},")).count(), 2, "in both descriptors");
    }
}
