//! A seeded simulation of a fleet of real engines, on virtual time, through faults of their store.
//!
//! `SIMULATION_SEEDS=0..10000 cargo test --lib simulation` runs other seeds. A failure names its seed,
//! and that seed alone repeats it.

mod checks;
mod clients;
mod fleet;
mod scenario;

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use clients::Visit;
use fleet::Fleet;
use scenario::{LENGTH, Scenario};

const USUAL_SEEDS: Range<u64> = 0..200;

/// Runs the scenario of `seed`, checks it, and returns what its clients saw.
fn simulate(seed: u64) -> Vec<Visit> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        let fleet = Fleet::start(Scenario::new(seed));
        let arrivals = fleet.scenario.arrivals.iter().cloned();
        let visits = arrivals.map(|arrival| tokio::spawn(clients::visit(fleet.clone(), arrival)));
        let visits: Vec<_> = visits.collect();
        fleet.restart_and_reload().await;
        let visits: Vec<Visit> = join_all(visits).await.into_iter().map(Result::unwrap).collect();
        // All is to be in order a second after the last fault.
        sleep((LENGTH + Duration::from_secs(1)).saturating_sub(fleet.elapsed())).await;
        sleep(Duration::from_millis(20)).await;
        checks::check_all(&fleet, &visits).await;
        visits
    })
}

#[test]
fn faults_leak_nothing_ban_nobody_early_and_keep_to_the_bound() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(USUAL_SEEDS, |seeds| {
        let (first, end) = seeds.split_once("..").expect("seeds such as 0..10000");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut local_decisions = 0;
    for seed in seeds {
        let Ok(visits) = catch_unwind(|| simulate(seed)) else {
            panic!("repeat with SIMULATION_SEEDS={seed}..{}\n{}", seed + 1, Scenario::new(seed));
        };
        local_decisions += visits.iter().filter(|visit| visit.was_decided_locally).count();
    }
    assert!(local_decisions > 0, "no fault has met a request");
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..5 {
        assert_eq!(simulate(seed), simulate(seed), "seed {seed}");
    }
}
