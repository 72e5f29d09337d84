//! One row of a table on Redis: how the keys are filled, and a round of load.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tidegate_testkit::Redis;
use tokio::task::JoinSet;

use super::decider::{Decider, Rules};
use crate::measure::{self, Keys, ROUND, SHORT_ROUND, SHORT_ROUNDS, Sample, Target};

pub(crate) const COLUMNS: &[&str] = &["Redis µs", "node µs", "p50 µs", "p99 µs"];
/// One decision in so many is timed.
const TIMED: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Choice {
    Even,
    Skewed,
    EverNew,
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Tidegate,
    Script,
}

#[derive(Clone)]
pub(crate) struct Case<'a> {
    pub servers: &'a [Redis],
    /// Tidegate's URL, and the baseline's for each server.
    pub urls: (String, Vec<String>),
    pub rules: Rules,
    pub callers: u64,
    pub keys: Arc<Keys>,
    pub choice: Choice,
    /// How many hits each key has beforehand, and the time between them.
    pub history: (u32, Duration),
}

impl<'a> Case<'a> {
    pub(crate) fn on(servers: &'a [Redis]) -> Self {
        let period = Duration::from_secs(3_600);
        Self {
            servers,
            urls: (servers[0].url(), servers.iter().map(Redis::url).collect()),
            rules: Rules { algorithm: "sliding-window", count: 1_000, period, are_three: false },
            callers: 256,
            keys: Arc::new(Keys::new(100_000)),
            choice: Choice::Even,
            history: (1, Duration::ZERO),
        }
    }

    pub(crate) fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut case = self.clone();
        change(&mut case);
        case
    }

    pub(crate) fn compare(&self, name: &str, target: Target) {
        let sides = [Side::Tidegate, Side::Script];
        self.flush();
        sides.iter().for_each(|side| _ = self.fill(*side));
        // Sweeping needs a long round to reach its pace.
        let (rounds, time) = if self.choice == Choice::EverNew {
            (1, 24 * ROUND)
        } else {
            (SHORT_ROUNDS, SHORT_ROUND)
        };
        let [ours, theirs] = sides.map(|side| move || self.round(side, time));
        measure::compare_over(rounds, name, target, ours, theirs);
    }

    pub(crate) fn flush(&self) {
        self.servers.iter().for_each(|server| server.query(&["FLUSHALL"]));
    }

    /// Gives each key its history, and returns the bytes that one takes.
    pub(crate) fn fill(&self, side: Side) -> f64 {
        let used = || self.servers.iter().map(|server| server.info("used_memory:")).sum::<f64>();
        let ((hits, gap), before) = (self.history, used());
        for age in (0..hits).rev().map(|hit| gap * hit) {
            measure::block_on(async {
                let (decider, mut callers) = (self.open(side, age).await, JoinSet::new());
                for caller in 0..256 {
                    let (mut decider, keys) = (decider.clone(), self.keys.clone());
                    callers.spawn(async move {
                        for key in keys.all().iter().skip(caller).step_by(256) {
                            assert!(decider.allows(key).await);
                        }
                    });
                }
                callers.join_all().await;
            });
        }
        (used() - before) / self.keys.all().len() as f64
    }

    pub(crate) fn round(&self, side: Side, time: Duration) -> Sample {
        measure::block_on(async {
            let decider = self.open(side, Duration::ZERO).await;
            let cpu = || [self.redis_cpu(), measure::cpu_micros(std::process::id())];
            let (before, started) = (cpu(), Instant::now());
            let (decisions, latencies) = self.load(&decider, time).await;
            let (after, elapsed) = (cpu(), started.elapsed());
            if let Decider::Tidegate(limiter, _) = &decider {
                assert_eq!(limiter.health().memory_keys, 0, "Redis made every decision");
            }
            let each = [0, 1].map(|index| (after[index] - before[index]) / decisions as f64);
            Sample {
                per_second: decisions as f64 / elapsed.as_secs_f64(),
                details: [each, measure::percentiles(latencies)].concat(),
            }
        })
    }

    pub(crate) fn redis_cpu(&self) -> f64 {
        self.servers.iter().map(|server| measure::cpu_micros(server.process.0.id())).sum()
    }

    async fn open(&self, side: Side, age: Duration) -> Decider {
        match side {
            Side::Tidegate => Decider::tidegate(&self.urls.0, self.rules, age).await,
            Side::Script => Decider::script(self.servers, &self.urls.1, self.rules, age).await,
        }
    }

    async fn load(&self, decider: &Decider, time: Duration) -> (u64, Vec<Duration>) {
        static NEWCOMERS: AtomicU64 = AtomicU64::new(0);
        let has_room = u64::from(self.history.0) < self.rules.count;
        let (over, mut callers) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        for _ in 0..self.callers {
            let mut state = measure::new_seed();
            let (mut decider, keys, over) = (decider.clone(), self.keys.clone(), over.clone());
            let choice = self.choice;
            callers.spawn(async move {
                let (mut decisions, mut latencies) = (0, Vec::new());
                while !over.load(Relaxed) {
                    let key = match choice {
                        Choice::Even => keys.pick(&mut state),
                        Choice::Skewed => keys.pick_skewed(&mut state),
                        Choice::EverNew => &format!("new-{:08x}", NEWCOMERS.fetch_add(1, Relaxed)),
                    };
                    let started = (decisions % TIMED == 0).then(Instant::now);
                    assert_eq!(decider.allows(key).await, has_room, "the decision is right");
                    latencies.extend(started.map(|started| started.elapsed()));
                    decisions += 1;
                    // A local answer never waits, and must not starve the other tasks.
                    tokio::task::coop::consume_budget().await;
                }
                (decisions, latencies)
            });
        }
        tokio::time::sleep(time).await;
        over.store(true, Relaxed);
        let (decisions, latencies): (Vec<_>, Vec<_>) = callers.join_all().await.into_iter().unzip();
        (decisions.iter().sum(), latencies.concat())
    }
}
