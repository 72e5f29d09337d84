//! The program under `wrk`, beside nginx with `limit_req`.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;
use tidegate_testkit::{Nginx, Process, Redis, eventually, free_port};

use crate::measure::{self, OTHER_CORE, ROUND, SUBJECT_CORE, Sample};
use crate::peers;

const CONNECTIONS: &str = "64";
const NGINX_ZONE: &str = "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
                          limit_req_zone $binary_remote_addr zone=z:32m rate=100000r/m;";
const NGINX_LIMIT: &str = "limit_req zone=z burst=100000 nodelay;";
/// What Tidegate tells a site, so that both proxies do the same work.
const NGINX_FORWARDING: &str = "proxy_http_version 1.1; proxy_set_header Connection '';
    proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_set_header X-Forwarded-Proto $scheme; proxy_set_header X-Forwarded-Host $http_host;";

pub(crate) fn run() {
    measure::pin_this_thread(OTHER_CORE);
    let (redis, site) = (Redis::start(), Nginx::start("", "return 200 'hello';"));
    let upstream = format!("127.0.0.1:{}", site.port);

    measure::pin_this_thread(SUBJECT_CORE);
    let answering = Nginx::start(NGINX_ZONE, &format!("location / {{ {NGINX_LIMIT} empty_gif; }}"));
    let proxying = Nginx::start(
        &format!(
            "{NGINX_ZONE} upstream site {{ server {upstream}; keepalive 256; keepalive_requests 1000000000; }}"
        ),
        &format!("location / {{ {NGINX_LIMIT} {NGINX_FORWARDING} proxy_pass http://site; }}"),
    );
    measure::heading("The program, beside nginx with `limit_req`", &["CPU µs", "p50 µs", "p99 µs"]);
    let on_redis = format!("store = {{ url = '{}', prefix = 'bench' }}", redis.url());
    let proxy = format!("[proxy]\nupstream = 'http://{upstream}'");
    for (case, listener, store, mode, nginx) in [
        ("`/v1/check`, memory", "[api]", "", "check", &answering),
        ("`/v1/check`, Redis", "[api]", &on_redis, "check", &answering),
        ("forward-auth, memory", "[api]", "", "auth", &answering),
        ("forward-auth, Redis", "[api]", &on_redis, "auth", &answering),
        ("proxy, memory", &proxy, "", "get", &proxying),
        ("proxy, Redis", &proxy, &on_redis, "get", &proxying),
    ] {
        let (gate, port, _folder) = gate(&format!("{store}\n{listener}"));
        measure::compare(
            case,
            || round(&gate, port, mode),
            || round(&nginx.process, nginx.port, "get"),
        );
    }
    measure::heading("The proxy, beside HAProxy and Traefik", &["CPU µs", "p50 µs", "p99 µs"]);
    for (case, store, (peer, peer_port, _peer_folder)) in [
        ("memory, beside HAProxy's stick table", "", peers::haproxy(&upstream)),
        ("Redis, beside Traefik's Redis limit", &on_redis, peers::traefik(&upstream, redis.port)),
    ] {
        let (gate, port, _folder) = gate(&format!("{store}\n{proxy}"));
        measure::compare(case, || round(&gate, port, "get"), || round(&peer, peer_port, "get"));
    }
    measure::heading(
        "`/v1/check` with a million overrides, beside the same with none",
        &["CPU µs", "p50 µs", "p99 µs"],
    );
    with_overrides("");
    with_overrides(&on_redis);
}

/// `tables` ends in the listener's.
pub(crate) fn gate(tables: &str) -> (Process, u16, TempDir) {
    let folder = TempDir::new().unwrap();
    let (process, port) = Process::serve(|port| {
        let rules =
            "clients.trusted_proxies = '127.0.0.1'\nrule = [{ name = 'r', limit = '100000/1m' }]";
        std::fs::write(
            folder.path().join("tidegate.toml"),
            format!("{rules}\n{tables}\nlisten = {port}"),
        )
        .unwrap();
        let mut command = tidegate(&folder);
        command.arg("serve").stderr(Stdio::null());
        command
    });
    (process, port, folder)
}

pub(crate) fn tidegate(folder: &TempDir) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap().with_file_name("tidegate"));
    command.current_dir(folder);
    command
}

/// Every client of the load has one of the overrides.
fn with_overrides(store: &str) {
    let admin = format!("admin.listen = {}", free_port());
    let [(plain, plain_port, _folder), (loaded, port, folder)] = ["", &admin].map(|admin| {
        gate(&format!(
            "{admin}\n{}\n[api]",
            store.replace("'bench'", &format!("'bench{}'", admin.len()))
        ))
    });
    let addresses = (0..1_000_000)
        .map(|index| Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + index));
    let rows: String = addresses.map(|address| format!("{address},200000\n")).collect();
    std::fs::write(folder.path().join("all.csv"), format!("key,count\n{rows}")).unwrap();
    eventually("the gate is ready", || {
        tidegate(&folder).arg("status").output().unwrap().status.success()
    });
    let started = Instant::now();
    assert!(
        tidegate(&folder)
            .args(["limit", "set", "r", "--from", "all.csv"])
            .output()
            .unwrap()
            .status
            .success()
    );
    let case = format!(
        "{}; loaded in {:.0} s",
        if store.is_empty() { "memory" } else { "Redis" },
        started.elapsed().as_secs_f64()
    );
    measure::compare(
        &case,
        || round(&loaded, port, "check"),
        || round(&plain, plain_port, "check"),
    );
}

pub(crate) fn round(server: &Process, port: u16, mode: &str) -> Sample {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/lua/wrk.lua");
    let mut wrk = Command::new("taskset");
    wrk.args(["-c", &OTHER_CORE.to_string(), "wrk", "-t", "1", "-c", CONNECTIONS, "-s", script]);
    wrk.args(["-d", &ROUND.as_secs().to_string(), &format!("http://127.0.0.1:{port}"), "--", mode]);
    let before = measure::cpu_micros(server.0.id());
    let report = String::from_utf8(wrk.output().unwrap().stdout).unwrap();
    let cpu = measure::cpu_micros(server.0.id()) - before;

    let numbers = measure::numbers(report.split_once("result").expect("wrk reports").1);
    let [requests, micros, errors, p50, p99] = numbers[..] else { panic!("{report}") };
    assert_eq!(errors, 0.0, "{report}");
    Sample { per_second: requests / micros * 1e6, details: vec![cpu / requests, p50, p99] }
}
