//! The Lua step compared with the Rust step, with no wrapper but the batching.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use tidegate_core::charge::{Op, StoreReply};
use tidegate_core::context::DecisionContext;
use tidegate_core::decide::Plan;
use tidegate_core::policy::Policy;
use tidegate_core::policy::StoreUrl;
use tidegate_core::request::Request;
use tidegate_testkit::Redis;
use tokio::time::Instant;

use super::client::{Client, RedisStore};
use super::counters::UnansweredCall;
use super::{call, scripts, sweeper};
use crate::clock::Clock;
use crate::files::parse_policy;
use crate::store::counters::{CallOptions, CounterStore, OnFailure};
use crate::store::memory::MemoryStore;
use crate::store::wrappers::{Batch, BatchItem, BatchStore};

const ALGORITHMS: [&str; 5] =
    ["sliding-window", "sliding-log", "fixed-window", "calendar-window", "token-bucket"];
const START: u64 = 1_900_000_000_000;

/// Both stores, on one clock.
struct Twins {
    memory: MemoryStore,
    redis: RedisStore,
    batch: Batch<Client>,
    clock: Clock,
}

#[derive(Clone, Debug)]
struct Move {
    /// In thousandths of the first rule's period. The clock may step back.
    elapsed: i64,
    /// Which of two policies is in force: limits and periods change under the same counters.
    changed: bool,
    /// For each request of one batch: a key, a cost in thousandths of the count, a choice of
    /// operation, and how many moves ago that looks back.
    requests: Vec<(u8, u64, u8, usize)>,
}

impl Twins {
    async fn open(server: &Redis, prefix: &str) -> Self {
        let clock = Clock::manual(UNIX_EPOCH + Duration::from_millis(START));
        let mut redis = open_store(server, prefix, clock.clone()).await;
        // The sweeper runs on real time. Neither store is swept unless a test asks for it.
        redis._tasks.shutdown().await;
        Self {
            memory: MemoryStore::new(1 << 30, clock.clone()).unwrap(),
            batch: batch_for(&redis),
            redis,
            clock,
        }
    }

    fn set_time(&self, millis: u64) {
        self.clock.set(UNIX_EPOCH + Duration::from_millis(millis));
    }

    /// Sends the plans as one batch, and returns what both stores agree on.
    async fn apply(&self, plans: &[Plan<'_>]) -> Vec<StoreReply> {
        let asked = plans.iter().map(|plan| async {
            let mut charges = plan.charges.clone();
            self.batch
                .apply(&mut charges, CallOptions::new(OnFailure::Fail))
                .await
                .expect("Redis answers")
        });
        let in_lua = join_all(asked).await;
        let in_rust: Vec<StoreReply> =
            plans.iter().map(|plan| self.memory.apply_now(&plan.charges)).collect();
        assert_eq!(in_lua, in_rust, "{plans:#?}");
        in_rust
    }

    async fn sweep(&self) {
        let client = &self.redis.client;
        for shard in 0..16 {
            while sweeper::sweep(client, shard).await.unwrap().pause.is_zero() {}
        }
    }
}

async fn open_store(server: &Redis, prefix: &str, clock: Clock) -> RedisStore {
    let settings = parse_policy(&server.store_table(prefix)).unwrap().store;
    let StoreUrl::Redis(url) = &settings.url else { panic!("not Redis") };
    let mask =
        Arc::new(arc_swap::ArcSwap::from_pointee(tidegate_core::records::Mask::new([0; 32])));
    super::open::connect(url, &settings, mask, clock, Arc::new(|_| {})).await.unwrap()
}

/// The timeout is 0, so a call has only the time that the router gives any call to a healthy server.
fn batch_for(store: &RedisStore) -> Batch<Client> {
    Batch::new(store.client.clone(), Duration::ZERO, store.runtime.clone())
}

fn plan(policy: &Policy, key: u64, cost: u64) -> Plan<'_> {
    let mut plan = Plan::default();
    plan.fill(
        policy,
        &Request::new().attr("k", &key.to_string()).cost(cost),
        &DecisionContext::new(None, &|| 0),
    );
    plan
}

/// The plan with another operation: that of `choice`, for the time `at`.
fn varied(mut plan: Plan<'_>, choice: u8, at: u64) -> Plan<'_> {
    for (index, charge) in plan.charges.iter_mut().enumerate() {
        charge.op = match choice {
            0 if index == 0 => Op::Look,
            1 if index == 0 => Op::Try,
            2 if index == 0 => Op::Claim(at),
            2..=5 => Op::TakeBack(at),
            6 => Op::Clear,
            7 | 8 => Op::Force,
            9 => Op::TAKE_BACK_NEWEST,
            10..=14 => Op::Backdate(at.saturating_sub(u64::from(choice) % 3)),
            _ => Op::Charge,
        };
    }
    plan
}

fn policy(algorithms: &[&str], limits: &[(u64, usize)]) -> Policy {
    let rules = algorithms.iter().zip(limits).enumerate().map(|(index, (algorithm, (count, period)))| {
        let (count, periods) = match *algorithm {
            "calendar-window" => (*count, ["1m", "1m", "1h", "1d", "1w", "month"]),
            "sliding-log" => (*count.min(&10_000_000), ["7ms", "3s", "1m", "1h", "30d", "366d"]),
            _ => (*count, ["7ms", "3s", "1m", "1h", "30d", "366d"]),
        };
        let burst = if *algorithm == "token-bucket" && index == 1 { format!("burst = {}", count / 3 + 1) } else { String::new() };
        let key = if index == 2 { "global" } else { "attr.k" };
        format!("[[rule]]\nname = 'r{index}'\nkey = '{key}'\nalgorithm = '{algorithm}'\nlimit = '{count}/{}'\n{burst}\n", periods[*period])
    });
    parse_policy(&format!("timezone = 'Europe/Berlin'\n{}", rules.collect::<String>())).unwrap()
}

#[test]
fn rust_and_lua_give_identical_results() {
    let count =
        prop_oneof![0..8u64, 1..300u64, 1..100_000u64, 999_999_999_990..=1_000_000_000_000u64];
    let limits = || prop::collection::vec((count.clone(), 0..6usize), 3);
    let algorithms = prop::collection::vec(prop::sample::select(&ALGORITHMS[..]), 1..=3);
    let cost = prop_oneof![4 => Just(1u64), 1 => Just(0), 3 => 1..300u64, 1 => 900..1100u64];
    let elapsed = prop_oneof![2 => Just(0), 8 => 0..80i64, 2 => 0..1200i64, 1 => -300..0i64];
    let moves = (
        elapsed,
        prop::bool::weighted(0.1),
        prop::collection::vec((0..3u8, cost, 0..38u8, 0..6usize), 1..5),
    );
    let moves = prop::collection::vec(
        moves.prop_map(|(elapsed, changed, requests)| Move { elapsed, changed, requests }),
        1..80,
    );

    let server = Redis::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let config = Config {
        cases: 300,
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let cases = (algorithms, limits(), limits(), moves);
    let result = runner.run(&cases, |(algorithms, usual, other, moves)| {
        server.query::<()>(&["FLUSHALL"]);
        let policies = [policy(&algorithms, &usual), policy(&algorithms, &other)];
        let limit = policies[0].rules()[0].limit();
        runtime.block_on(async {
            let twins = Twins::open(&server, "twins").await;
            let mut now = START;
            let mut times = Vec::new();
            for Move { elapsed, changed, requests } in moves {
                now = now.saturating_add_signed(
                    elapsed * limit.period.millis() as i64 / 1000 + elapsed % 3,
                );
                twins.set_time(now);
                times.insert(0, now);
                let cost = |share: u64| {
                    if share > 1 { (share * limit.count).div_ceil(1000) } else { share }
                };
                let plans = requests.iter().map(|(key, share, choice, ago)| {
                    let plan = plan(&policies[usize::from(changed)], (*key).into(), cost(*share));
                    varied(plan, *choice, times[ago % times.len()])
                });
                twins.apply(&plans.collect::<Vec<_>>()).await;
            }
        });
        Ok(())
    });
    result.unwrap();
}

#[tokio::test]
async fn a_long_log_agrees_through_its_chunks_and_leaves_none_behind() {
    let server = Redis::start();
    let twins = Twins::open(&server, "long").await;
    let log = |count| policy(&["sliding-log"], &[(count, 2)]);
    let usual = log(3_000);
    let lowered = log(700);
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut now, mut refused, mut most_fields) = (START, 0, 0);
    for step in 1..=9_000 {
        now += if step % 2_500 == 0 { 45_000 } else { rng.next_u64() % 50 };
        twins.set_time(now);
        let cost = [1, 1, 1, 1, 1, 2, 3, 1][step % 8] + if step % 997 == 0 { 300 } else { 0 };
        let plans =
            [plan(&usual, 0, cost), plan(&lowered, 0, if step % 50 == 0 { 650 } else { 0 })];
        // A call of one charge takes a shortcut in the script.
        let sent = &plans[..if step % 2 == 0 { 2 } else { 1 }];
        refused += usize::from(!twins.apply(sent).await[0].admits(&plans[0].charges));
        if step % 331 == 0 {
            let back = (0..50)
                .map(|ago| varied(plan(&usual, 0, 2), 3, now - step as u64 % 7 * 4_000 - ago));
            twins.apply(&back.collect::<Vec<_>>()).await;
        }
        if step % 211 == 0 {
            let earlier = (0..3)
                .map(|ago| varied(plan(&usual, 0, 2), 10, now - step as u64 % 5 * 2_000 - ago));
            twins.apply(&earlier.collect::<Vec<_>>()).await;
        }
        if step % 500 == 0 {
            most_fields = most_fields.max(server.counter_fields());
        }
    }
    assert!(refused > 100, "{refused}");
    assert!((3..40).contains(&most_fields), "{most_fields}");

    twins.set_time(now + 60_000);
    twins.sweep().await;
    assert_eq!(server.counter_fields(), 0);
}

#[tokio::test]
async fn sweeping_deletes_what_has_expired_and_nothing_else() {
    let server = Redis::start();
    let twins = Twins::open(&server, "sweep").await;
    let brief = policy(&["token-bucket"], &[(5, 2)]);
    let lasting = policy(&["fixed-window"], &[(5, 3)]);
    for keys in (0..20_000).collect::<Vec<u64>>().chunks(1_000) {
        let plans =
            keys.iter().map(|key| plan(if key % 100 == 0 { &lasting } else { &brief }, *key, 1));
        twins.apply(&plans.collect::<Vec<_>>()).await;
    }
    assert_eq!(server.counter_fields(), 20_000);
    for second in [60, 80, 100] {
        twins.set_time(START + second * 1000);
        twins.sweep().await;
    }
    assert_eq!(server.counter_fields(), 200);
}

#[tokio::test]
async fn a_call_writes_nothing_after_its_deadline() {
    let server = Redis::start();
    let store = open_store(&server, "late", Clock::default()).await;
    let policy = policy(&["calendar-window"], &[(5, 5)]);
    let charges = plan(&policy, 0, 1).charges;

    let client = &store.client;
    let items = [BatchItem::new(&charges[0], client.layout.places(&charges)[0])];
    let times = client.router.link("").unwrap().time.times(Instant::now());
    let late = call::Times { deadline: times.now, ..times };
    let id = client.receipts.next_call(0);
    let call = call::encode([&items[..]].into_iter(), &client.layout, 16, &late, &id);
    let reply: Vec<u8> = client.eval("", &scripts::DECIDE, &call).await.unwrap();
    assert_eq!(call::decode(&reply).unwrap().batch.readings.len(), 0);
    assert_eq!(server.counter_fields(), 0);
}

#[tokio::test]
async fn a_call_is_found_by_its_receipt_or_is_stopped_by_its_fence() {
    let server = Redis::start();
    let twins = Twins::open(&server, "lost").await;
    let client = &twins.redis.client;
    // One charge takes a shortcut in the script, once its shard has a hash.
    for (key, rules) in [(1, 1), (1, 1), (2, 3)] {
        let policy = policy(&ALGORITHMS[..rules], &[(50, 3); 3]);
        let charges = plan(&policy, key, 1).charges;
        let places = client.layout.places(&charges);
        let items: Vec<_> =
            charges.iter().zip(&places).map(|(charge, at)| BatchItem::new(charge, *at)).collect();
        let new_call = || UnansweredCall {
            id: client.receipts.next_call(0),
            shards: places.iter().map(|place| place.shard(16)).collect(),
        };
        let send = async |call: &UnansweredCall| {
            let times = client.router.link("").unwrap().time.times(Instant::now());
            let command =
                call::encode([&items[..]].into_iter(), &client.layout, 16, &times, &call.id);
            let reply: Vec<u8> = client.eval("", &scripts::DECIDE, &command).await.unwrap();
            call::decode(&reply).unwrap().batch.readings
        };
        let resolve = async |call| client.resolve(call).await.unwrap().map(|reply| reply.readings);

        let (applied, overtaken) = (new_call(), new_call());
        let readings = send(&applied).await;
        assert_eq!(resolve(&overtaken).await, None);
        assert_eq!(send(&overtaken).await, []);
        assert_eq!(send(&new_call()).await[0].used, readings[0].used + 1);
        assert_eq!(resolve(&applied).await, Some(readings));
    }
    twins.set_time(START + 2 * 3_600_000);
    twins.sweep().await;
    let keys: Vec<String> = server.query(&["KEYS", "*:counters:*"]);
    let fields = keys.iter().flat_map(|key| server.query::<Vec<Vec<u8>>>(&["HKEYS", key]));
    assert!(fields.into_iter().all(|field| field == b"meta" || field == b"sweep"));
}
