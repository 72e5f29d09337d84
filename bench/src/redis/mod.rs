//! The library on Redis, beside one pipelined script call for each decision.

mod case;
mod decider;

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tidegate_testkit::{Cluster, Redis, Relay};

use crate::measure::{self, Keys, OTHER_CORE, ROUND, ROUNDS, SUBJECT_CORE, Sample, Target};
use case::{COLUMNS, Case, Choice, Side};

/// A twentieth of the period.
const SLICE: Duration = Duration::from_secs(180);

pub(crate) fn run() {
    let servers = [start()];
    let usual = Case::on(&servers);
    measure::heading_with_targets(
        "The library on Redis, beside one pipelined script call per decision",
        COLUMNS,
    );
    for (algorithm, ratio) in [
        ("sliding-window", 2.0),
        ("token-bucket", 2.0),
        ("fixed-window", 2.0),
        ("calendar-window", 2.0),
        ("sliding-log", 1.7),
    ] {
        usual
            .with(|case| case.rules.algorithm = algorithm)
            .compare(&format!("`{algorithm}`"), Target::Ratio(ratio));
    }
    usual
        .with(|case| case.history = (20, SLICE))
        .compare("all 20 buckets in use", Target::Ratio(1.7));
    usual
        .with(|case| {
            (case.choice, case.rules.period, case.history.0) = (Choice::EverNew, 2 * ROUND, 0)
        })
        .compare("ever-new keys, sweeping included", Target::Ratio(1.5));
    usual.with(|case| case.callers = 16).compare("16 callers", Target::Ratio(1.3));
    usual
        .with(|case| case.rules.are_three = true)
        .compare("three rules and a ban check", Target::Ratio(2.0));
    usual.with(|case| case.callers = 1).compare("one caller", Target::Ratio(0.95));
    usual
        .with(|case| (case.callers, case.rules.are_three) = (1, true))
        .compare("one caller, three rules", Target::Ratio(0.85));
    usual
        .with(|case| (case.keys, case.rules.count) = (Arc::new(Keys::new(1)), 1))
        .compare("a flood on one refused key", Target::Ratio(15.0));
    usual
        .with(|case| (case.choice, case.rules.count) = (Choice::Skewed, 100_000_000))
        .compare("skewed keys", Target::Unset);

    measure::pin_this_thread(OTHER_CORE);
    let (relay, cluster) =
        (Relay::delaying(servers[0].port, Duration::from_micros(500)), Cluster::start(false));
    measure::pin_this_thread(SUBJECT_CORE);
    let far = format!("redis://127.0.0.1:{}", relay.port);
    usual.with(|case| case.urls = (far.clone(), vec![far])).compare("1 ms away", Target::Unset);
    Case::on(&cluster.nodes)
        .with(|case| case.urls.0 = cluster.url())
        .compare("a cluster of three", Target::Unset);
    drop(cluster);

    let fixed = usual.with(|case| case.rules.algorithm = "fixed-window");
    fixed.flush();
    measure::compare_over(
        ROUNDS,
        "`fixed-window`, beside `rate-limiter-flexible`",
        Target::Ratio(5.0),
        || fixed.round(Side::Tidegate, ROUND),
        || flexible(&fixed),
    );
}

pub(crate) fn bytes() {
    let servers = [start()];
    println!(
        "\n### Redis memory for each client, in bytes\n\n| case | Tidegate | baseline |\n| --- | --- | --- |"
    );
    for (name, algorithm, history, keys) in [
        ("`fixed-window`", "fixed-window", (1, SLICE), 100_000),
        ("`token-bucket`", "token-bucket", (1, SLICE), 100_000),
        ("`sliding-window`, one hit", "sliding-window", (1, SLICE), 100_000),
        ("`sliding-window`, 20 buckets", "sliding-window", (20, SLICE), 20_000),
        ("`sliding-log`, 100 hits", "sliding-log", (100, SLICE / 10), 10_000),
    ] {
        let case = Case::on(&servers).with(|case| {
            (case.rules.algorithm, case.history, case.keys) =
                (algorithm, history, Arc::new(Keys::new(keys)));
        });
        let [ours, theirs] = [Side::Tidegate, Side::Script].map(|side| {
            case.flush();
            case.fill(side)
        });
        println!("| {name} | {ours:.0} | {theirs:.0} |");
    }
}

/// A Redis on the other core, with this thread left on the subject's.
pub(crate) fn start() -> Redis {
    measure::pin_this_thread(OTHER_CORE);
    let server = Redis::start();
    measure::pin_this_thread(SUBJECT_CORE);
    server
}

fn flexible(case: &Case<'_>) -> Sample {
    let numbers =
        [case.servers[0].port.into(), case.callers, case.keys.all().len() as u64, ROUND.as_secs()];
    let calls = || case.servers[0].info("cmdstat_incrby:calls=");
    let before = (case.redis_cpu(), calls());
    let mut node = Command::new("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/flexible.mjs"))
        .args(numbers.map(|number| number.to_string()));
    let output = node.output().unwrap();
    let [decisions, seconds, cpu, p50, p99] =
        measure::numbers(&String::from_utf8_lossy(&output.stdout))[..]
    else {
        panic!("{output:?}")
    };
    let redis = (case.redis_cpu() - before.0) / (calls() - before.1);
    Sample { per_second: decisions / seconds, details: vec![redis, cpu / decisions, p50, p99] }
}
