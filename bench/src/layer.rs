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
use crate::measure::{self, SHORT_ROUND, SHORT_ROUNDS, SUBJECT_CORE, Sample, Target};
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
        let rule = format!(
            "rule = [{{ name = 'r', algorithm = 'token-bucket', limit = '{PER_MINUTE}/1m' }}]"
        );
        let ours = site().layer(TidegateLayer::new(at_once(Limiter::from_toml(&rule)).unwrap()));
        let config = GovernorConfigBuilder::default()
            .per_nanosecond(6_000)
            .burst_size(PER_MINUTE)
            .use_headers()
            .finish();
        let mut theirs = rounds(site().layer(GovernorLayer::new(config.unwrap())), clients);
        for (case, app, target) in [
            (format!("{clients} clients"), ours, Target::Ratio(1.0)),
            (format!("{clients} clients, a bare layer"), with_bare_layer(site()), Target::Unset),
        ] {
            measure::compare_over(SHORT_ROUNDS, &case, target, rounds(app, clients), &mut theirs);
        }
    }
}

/// Sends `app` a request from each client, and returns a function that measures one round.
fn rounds(app: Router, clients: u32) -> impl FnMut() -> Sample {
    let mut app = app.with_state(());
    let mut send = move |number: u32| {
        let mut request = Request::new(Body::empty());
        let client = Ipv4Addr::from_bits((number % clients).wrapping_mul(2_654_435_761));
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((client, 1))));
        assert!(at_once(app.call(request)).unwrap().status().is_success());
    };
    (0..clients).for_each(&mut send);
    let mut sent = 0;
    move || {
        let (started, before) = (Instant::now(), sent);
        while started.elapsed() < SHORT_ROUND {
            (sent..sent + 1_000).for_each(&mut send);
            sent += 1_000;
        }
        Sample {
            per_second: f64::from(sent - before) / started.elapsed().as_secs_f64(),
            details: Vec::new(),
        }
    }
}
