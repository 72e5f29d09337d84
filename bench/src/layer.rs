//! The tower layer in memory, beside `tower_governor`. Each wraps the same axum router.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::routing::get;
use tidegate::Limiter;
use tidegate::tower::TidegateLayer;
use tower::Service;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use crate::floors::with_bare_layer;
use crate::measure::{self, ROUND, ROUNDS, SUBJECT_CORE, Sample, Target};
use crate::memory::at_once;

const PER_MINUTE: u32 = 10_000_000;

pub(crate) fn run() {
    measure::pin_this_thread(SUBJECT_CORE);
    measure::heading_with_targets(
        "The tower layer in memory, beside `tower_governor` with its headers on",
        &[],
    );
    let site = || Router::new().route("/", get(async || "hello"));
    for clients in [1_000, 1_000_000] {
        let ours = || {
            let rule = format!(
                "rule = [{{ name = 'r', algorithm = 'token-bucket', limit = '{PER_MINUTE}/1m' }}]"
            );
            round(
                site().layer(TidegateLayer::new(at_once(Limiter::from_toml(&rule)).unwrap())),
                clients,
            )
        };
        let theirs = || {
            let config = GovernorConfigBuilder::default()
                .per_nanosecond(6_000)
                .burst_size(PER_MINUTE)
                .use_headers()
                .finish();
            round(site().layer(GovernorLayer::new(config.unwrap())), clients)
        };
        measure::compare_over(
            ROUNDS,
            &format!("{clients} clients"),
            Target::Ratio(1.0),
            ours,
            theirs,
        );
        let floor = || round(with_bare_layer(site()), clients);
        measure::compare_over(
            ROUNDS,
            &format!("{clients} clients, a bare layer"),
            Target::Unset,
            floor,
            theirs,
        );
    }
}

fn round(app: Router, clients: u32) -> Sample {
    let mut app = app.with_state(());
    let mut send = |number: u32| {
        let mut request = Request::new(Body::empty());
        let client = Ipv4Addr::from_bits((number % clients).wrapping_mul(2_654_435_761));
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((client, 1))));
        assert!(at_once(app.call(request)).unwrap().status().is_success());
    };
    (0..clients).for_each(&mut send);
    let (started, mut sent) = (Instant::now(), 0);
    while started.elapsed() < ROUND {
        (sent..sent + 1_000).for_each(&mut send);
        sent += 1_000;
    }
    Sample { per_second: f64::from(sent) / started.elapsed().as_secs_f64(), details: Vec::new() }
}
