//! What bans and lists cost a decision, what a banned flood costs Redis, and how fast news spreads.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use tidegate::{Limiter, Reason, Report, Request};
use tidegate_testkit::Redis;

use crate::measure::{self, Keys, OTHER_CORE, ROUND, SUBJECT_CORE};
use crate::memory::{self, at_once};

const MANY: u32 = 100_000;
const RULE: &str = "rule = [{ name = 'r', key = ['ip', 'attr.user'], limit = '10000000/1m' }]";
const LOGIN: &str = "rule = [{ name = 'login', failure = true, limit = '5/10m', ban = '30m' }, { name = 'day', limit = '1000000000/1d' }]";
const CHANGES: usize = 200;

pub(crate) fn run() {
    measure::heading("The library in memory with long lists, beside the same with none", &[]);
    let keys = Keys::new(100_000);
    let round = |limiter: &Limiter| {
        memory::round(&keys, 1, |key| {
            // Addresses from all over, in none of the ranges.
            let address = u32::from_str_radix(&key[5..], 16).unwrap() | 1 << 8;
            at_once(limiter.check(&Request::new().ip(address.to_be_bytes()).attr("user", key)))
                .unwrap()
                .is_allowed()
        })
    };
    let open = |more: &str| at_once(Limiter::from_toml(&format!("{RULE}\n{more}"))).unwrap();
    let spread =
        || (0..MANY).map(|index| Ipv4Addr::from(index.wrapping_mul(2_654_435_761) & !(1 << 8)));
    let ranges: Vec<String> = spread().map(|address| format!("{address}/24")).collect();
    let banning = |subjects: Vec<String>| {
        let limiter = open("");
        at_once(limiter.operator("bench").ban(&subjects, None)).unwrap();
        limiter
    };
    for (case, limiter) in [
        ("100,000 ranges denied", open(&format!("clients.deny = {ranges:?}"))),
        ("100,000 ranges banned", banning(ranges.clone())),
        (
            "100,000 keys banned",
            banning((0..MANY).map(|index| format!("attr.user=banned-{index}")).collect()),
        ),
    ] {
        let plain = open("");
        measure::compare(case, || round(&limiter), || round(&plain));
    }

    let server = Redis::start();
    measure::pin(server.process.0.id(), OTHER_CORE);
    measure::pin_this_thread(SUBJECT_CORE);
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(on_redis(&server));
}

async fn on_redis(server: &Redis) {
    let policy = format!("{LOGIN}\nstore = {{ url = '{}', prefix = 'bench' }}", server.url());
    let (node, other) =
        (Limiter::from_toml(&policy).await.unwrap(), Limiter::from_toml(&policy).await.unwrap());
    println!("\n### Two nodes on Redis\n\n| case | measured |\n| --- | --- |");

    let guesser = Request::new().ip([203, 0, 113, 7]);
    while let Some(ticket) = node.check(&guesser).await.unwrap().ticket() {
        node.report(ticket, Report::Failure).await.unwrap();
    }
    let commands = || server.info("total_commands_processed:");
    let (before, started, mut requests) = (commands(), Instant::now(), 0);
    while started.elapsed() < ROUND {
        assert_eq!(node.check(&guesser).await.unwrap().reason(), Reason::Banned);
        tokio::task::coop::consume_budget().await;
        requests += 1;
    }
    let commands = commands() - before;
    println!(
        "| a flood from a banned address | {commands} Redis commands in all, for {requests} requests |"
    );

    let (operator, visitor) = (node.operator("bench"), Request::new().ip([192, 0, 2, 1]).cost(0));
    let mut delays = [Vec::new(), Vec::new()];
    for banned in [true, false].into_iter().cycle().take(2 * CHANGES) {
        let started = Instant::now();
        match banned {
            true => operator.ban(&["192.0.2.1"], None).await,
            false => operator.unban("192.0.2.1").await,
        }
        .unwrap();
        while other.check(&visitor).await.unwrap().is_allowed() == banned {
            tokio::task::yield_now().await;
        }
        delays[usize::from(banned)].push(started.elapsed());
    }
    for (case, delays) in ["an unban", "a ban"].into_iter().zip(delays) {
        print_delays(case, delays);
    }
}

fn print_delays(change: &str, mut delays: Vec<Duration>) {
    delays.sort_unstable();
    let [median, worst] =
        [delays[delays.len() / 2], delays[delays.len() - 1]].map(|delay| delay.as_secs_f64() * 1e3);
    println!(
        "| from {change} to its effect on the other node | median {median:.2} ms, worst of {} {worst:.2} ms |",
        delays.len()
    );
}
