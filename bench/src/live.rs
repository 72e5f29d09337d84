//! What records and lists cost a decision, what a banned flood costs Redis, and how fast news spreads.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use tidegate::{KeyLimit, Limiter, Reason, Report, Request};
use tidegate_testkit::Redis;
use tokio::task::JoinSet;

use crate::measure::{self, Keys, ROUND};
use crate::memory::{self, at_once};

const MANY: u32 = 100_000;
const RULE: &str = "rule = [{ name = 'r', key = ['ip', 'attr.user'], limit = '10000000/1m' }]";
const PER_USER: &str =
    "rule = [{ name = 'r', key = 'attr.user', algorithm = 'token-bucket', limit = '10000000/1m' }]";
const LOGIN: &str = "rule = [{ name = 'login', failure = true, limit = '5/10m', ban = '30m' }, { name = 'day', limit = '1000000000/1d' }]";
const CHANGES: usize = 200;

pub(crate) fn run() {
    measure::heading("The library in memory with long lists, beside the same with none", &[]);
    let keys = Keys::new(100_000);
    let round = |limiter: &Limiter| {
        memory::round(&keys, |key| {
            // Addresses from all over, in none of the ranges.
            let address = measure::address_of(key).to_bits() | 1 << 8;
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

    let customers = Keys::new(1_000_000);
    let [plain, overridden] = [(); 2].map(|()| at_once(Limiter::from_toml(PER_USER)).unwrap());
    let limits: Vec<KeyLimit> =
        customers.all().iter().map(|key| KeyLimit::new([key], 20_000_000, None)).collect();
    at_once(overridden.operator("bench").set_limits("r", &limits)).unwrap();
    let round = |limiter: &Limiter| {
        memory::round(&customers, |key| {
            at_once(limiter.check(&Request::new().attr("user", key))).unwrap().is_allowed()
        })
    };
    measure::compare(
        "1,000,000 keys, each with an override",
        || round(&overridden),
        || round(&plain),
    );

    measure::block_on(on_redis(&crate::redis::start()));
}

async fn on_redis(server: &Redis) {
    let policy = format!("{LOGIN}\nstore = {{ url = '{}', prefix = 'bench' }}", server.url());
    let node = Limiter::from_toml(&policy).await.unwrap();
    println!("\n### Records on Redis\n\n| case | measured |\n| --- | --- |");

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

    changes_under_load(server).await;
}

/// Each change is made on one node, and timed until a decision on the other shows it.
async fn changes_under_load(server: &Redis) {
    let rule = "{ name = 'r', key = 'attr.user', limit = '100000/1m', when = { signal.load = '> 1', limit = 7 } }";
    let policy =
        format!("rule = [{rule}]\nstore = {{ url = '{}', prefix = 'changes' }}", server.url());
    let nodes =
        [Limiter::from_toml(&policy).await.unwrap(), Limiter::from_toml(&policy).await.unwrap()];
    let (keys, mut load) = (Arc::new(Keys::new(100_000)), JoinSet::new());
    for (mut state, node) in (0..64).zip(nodes.iter().cycle().cloned()) {
        let keys = keys.clone();
        load.spawn(async move {
            while node.check(&Request::new().attr("user", keys.pick(&mut state))).await.is_ok() {
                tokio::task::coop::consume_budget().await;
            }
        });
    }
    let (operator, alice) =
        (nodes[0].operator("bench"), Request::new().attr("user", "alice").cost(0));
    let inbox = |fields: &[&str]| {
        server.query::<()>(
            &[&["XADD", "changes:inbox", "*", "rule", "r", "key", "alice"], fields].concat(),
        )
    };
    for change in ["a ban or unban", "an override", "a signal", "an inbox entry"] {
        let mut delays = Vec::new();
        for on in [true, false].into_iter().cycle().take(CHANGES) {
            let started = Instant::now();
            match (change, on) {
                ("a ban or unban", true) => {
                    drop(operator.ban(&["attr.user=alice"], None).await.unwrap())
                }
                ("a ban or unban", false) => drop(operator.unban("attr.user=alice").await.unwrap()),
                ("an override", true) => {
                    operator.set_limits("r", &[KeyLimit::new(["alice"], 7, None)]).await.unwrap()
                }
                ("an override", false) => {
                    drop(operator.unset_limit("r", &["alice"], false).await.unwrap())
                }
                ("a signal", _) => drop(
                    operator.set_signal("load", if on { 2.0 } else { 0.0 }, None).await.unwrap(),
                ),
                (_, true) => inbox(&["action", "limit", "count", "7"]),
                (_, false) => inbox(&["action", "unlimit"]),
            }
            while (nodes[1].check(&alice).await.unwrap().limit() == Some(100_000)) == on {
                tokio::task::yield_now().await;
            }
            delays.push(started.elapsed());
        }
        delays.sort_unstable();
        let [median, worst] =
            [delays[CHANGES / 2], delays[CHANGES - 1]].map(|delay| delay.as_secs_f64() * 1e3);
        println!(
            "| from {change} to its effect on the other node, under load | median {median:.1} ms, worst of {CHANGES} {worst:.1} ms |"
        );
    }
}
