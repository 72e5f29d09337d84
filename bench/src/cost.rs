//! The program's CPU time for each request, beside that of nginx with `limit_req`.

use tempfile::TempDir;
use tidegate_testkit::{Nginx, Process, Redis};

use crate::hyper_alone;
use crate::measure::{self, OTHER_CORE, SUBJECT_CORE, Sample, Target};
use crate::program::{TRUSTED, gate, gate_with_policy, round};

const NGINX_ZONES: &str =
    "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For; limit_req_status 429;
    limit_req_zone $binary_remote_addr zone=wide:32m rate=100000r/m;
    limit_req_zone $binary_remote_addr zone=narrow:1m rate=1r/m;";
const NGINX_LIMIT: &str = "limit_req zone=wide burst=100000 nodelay;";
/// What Tidegate tells a site, so that both proxies do the same work.
const NGINX_FORWARDING: &str = "proxy_http_version 1.1; proxy_set_header Connection '';
    proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;
    proxy_pass http://site;";
/// By default nginx passes a large response through small buffers and a file, which costs it more.
const NGINX_STREAMING: &str = "proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;";
const ROUNDS: usize = 11;
const COLUMNS: [&str; 3] = ["CPU µs", "p50 µs", "p99 µs"];

pub(crate) fn run() {
    let files = TempDir::new().unwrap();
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let pem = identity.cert.pem() + &identity.signing_key.serialize_pem();
    for (name, bytes) in
        [("64kB", vec![b'x'; 64_000]), ("4MB", vec![b'x'; 4_000_000]), ("tls.pem", pem.into())]
    {
        std::fs::write(files.path().join(name), bytes).unwrap();
    }
    let folder = files.path().display();

    measure::pin_this_thread(OTHER_CORE);
    let redis = Redis::start();
    let site = Nginx::start(
        "sendfile on;",
        &format!("location / {{ return 200 'hello'; }} location ~ B$ {{ root {folder}; }}"),
    );
    measure::pin_this_thread(SUBJECT_CORE);
    let nginx = |listen_options, server: &str| {
        let upstream = format!(
            "server 127.0.0.1:{}; keepalive 256; keepalive_requests 1000000000;",
            site.port
        );
        Nginx::listening(
            listen_options,
            &format!("{NGINX_ZONES} upstream site {{ {upstream} }}"),
            server,
            &[],
        )
    };
    let forwarding = format!("location / {{ {NGINX_LIMIT} {NGINX_FORWARDING} }}");
    let answering = nginx("", &format!("location / {{ {NGINX_LIMIT} empty_gif; }}"));
    let proxying = nginx("", &forwarding);
    let streaming = nginx("", &format!("{NGINX_STREAMING} {forwarding}"));
    let refusing =
        nginx("", &format!("location / {{ limit_req zone=narrow; {NGINX_FORWARDING} }}"));
    let certificate =
        format!("ssl_certificate {folder}/tls.pem; ssl_certificate_key {folder}/tls.pem;");
    let securing = nginx("ssl", &format!("ssl_protocols TLSv1.3; {certificate} {forwarding}"));

    let on_redis = format!("store = {{ url = '{}', prefix = 'bench' }}", redis.url());
    let proxy = format!("[proxy]\nupstream = 'http://127.0.0.1:{}'", site.port);
    let api_on_redis = format!("{on_redis}\n[api]");
    let proxy_on_redis = format!("{on_redis}\n{proxy}");
    let secure_proxy =
        format!("{proxy}\ntls = {{ cert = '{folder}/tls.pem', key = '{folder}/tls.pem' }}");

    measure::heading_with_targets(
        "The program beside nginx with `limit_req`, in requests for a second of CPU time",
        &COLUMNS,
    );
    for (case, tables, mode, nginx, target) in [
        ("proxy, memory", &*proxy, "get", &proxying, Target::Ratio(0.95)),
        ("proxy, Redis", &proxy_on_redis, "get", &proxying, Target::Ratio(0.85)),
        ("`/v1/check`, memory", "[api]", "check", &answering, Target::Ratio(0.95)),
        ("`/v1/check`, Redis", &api_on_redis, "check", &answering, Target::Ratio(0.75)),
        ("forward-auth, memory", "[api]", "auth", &answering, Target::Unset),
        ("forward-auth, Redis", &api_on_redis, "auth", &answering, Target::Ratio(0.75)),
        ("a flood of refused requests", &proxy, "flood", &refusing, Target::Ratio(0.95)),
        ("a browser's headers and cookies", &proxy, "browser", &proxying, Target::Ratio(0.9)),
        ("a POST of 2 kB", &proxy, "post", &proxying, Target::Ratio(0.9)),
        ("answers of 64 kB", &proxy, "64kB", &streaming, Target::Ratio(0.9)),
        ("answers of 4 MB", &proxy, "4MB", &streaming, Target::Ratio(0.9)),
        ("a new connection for each request", &proxy, "close", &proxying, Target::Ratio(0.9)),
        ("TLS", &secure_proxy, "tls", &securing, Target::Ratio(0.9)),
    ] {
        if !is_wanted(case) {
            continue;
        }
        let (gate, port, _folder) = if mode == "flood" {
            gate_with_policy(&format!(
                "{TRUSTED}\nrule = [{{ name = 'r', limit = '1/1m' }}]\n{tables}"
            ))
        } else {
            gate(tables)
        };
        compare_with_nginx(case, target, (&gate, port), mode, nginx);
    }

    measure::heading(
        "hyper alone, sending the gate's headers as constants, beside the same nginx",
        &COLUMNS,
    );
    let site_port = site.port.to_string();
    for (case, work, mode, nginx) in [
        ("hyper alone: proxy", &*site_port, "get", &proxying),
        ("hyper alone: `/v1/check`", "check", "check", &answering),
        ("hyper alone: a flood of refused requests", "flood", "flood", &refusing),
        ("hyper alone: a POST of 2 kB", &site_port, "post", &proxying),
        ("hyper alone: answers of 64 kB", &site_port, "64kB", &streaming),
        ("hyper alone: a new connection for each request", &site_port, "close", &proxying),
    ] {
        if is_wanted(case) {
            let (server, port) = hyper_alone::start(work);
            compare_with_nginx(case, Target::NoColumn, (&server, port), mode, nginx);
        }
    }

    measure::heading_with_targets(
        "The proxy with an access log, beside the same with none",
        &COLUMNS,
    );
    for (case, mode) in
        [("access log, a small request", "get"), ("access log, a browser's request", "browser")]
    {
        if !is_wanted(case) {
            continue;
        }
        let (plain, plain_port, _folder) = gate(&proxy);
        let (logging, port, _folder) = gate(&format!("{proxy}\naccess_log = 'access.jsonl'"));
        let ours = || cpu_round(&logging, port, mode);
        measure::compare_over(ROUNDS, case, Target::Ratio(0.91), ours, || {
            cpu_round(&plain, plain_port, mode)
        });
    }
}

fn compare_with_nginx(
    case: &str,
    target: Target,
    (server, port): (&Process, u16),
    mode: &str,
    nginx: &Nginx,
) {
    let nginx_mode = if matches!(mode, "check" | "auth") { "get" } else { mode };
    let theirs = || cpu_round(&nginx.process, nginx.port, nginx_mode);
    measure::compare_over(ROUNDS, case, target, || cpu_round(server, port, mode), theirs);
}

/// The variable `CASE` picks the rows whose names contain it.
fn is_wanted(case: &str) -> bool {
    case.contains(&std::env::var("CASE").unwrap_or_default())
}

/// With the load on one core, the rate is bounded by the load, so the server's CPU time is compared.
fn cpu_round(server: &Process, port: u16, mode: &str) -> Sample {
    let sample = round(server, port, mode);
    Sample { per_second: 1e6 / sample.details[0], ..sample }
}
