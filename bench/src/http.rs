//! The program under `wrk`: beside other proxies, and with many overrides.

use std::net::Ipv4Addr;
use std::time::Instant;

use tidegate_testkit::{Nginx, Redis, eventually, free_port};

use crate::measure::{self, OTHER_CORE, SUBJECT_CORE};
use crate::peers;
use crate::program::{gate, round, tidegate};

pub(crate) fn run() {
    measure::pin_this_thread(OTHER_CORE);
    let (redis, site) = (Redis::start(), Nginx::start("", "return 200 'hello';"));
    let upstream = format!("127.0.0.1:{}", site.port);

    measure::pin_this_thread(SUBJECT_CORE);
    let on_redis = format!("store = {{ url = '{}', prefix = 'bench' }}", redis.url());
    let proxy = format!("[proxy]\nupstream = 'http://{upstream}'");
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
