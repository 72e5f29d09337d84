//! The longest that a decision, or a command in Redis, takes while tables grow, expire or are read.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tidegate::{KeyLimit, Limiter, Request};
use tidegate_testkit::Redis;
use tokio::task::JoinSet;

use crate::measure::{self, OTHER_CORE, SUBJECT_CORE};

const MILLION: u32 = 1_000_000;
/// Records in one call.
const BATCH: u32 = 10_000;

/// Callers that ask about ever-new keys.
#[derive(Default)]
struct Load {
    decisions: AtomicU64,
    slowest_micros: AtomicU64,
    is_over: AtomicBool,
}

pub(crate) fn run() {
    println!("\n### Pauses, under a load of ever-new keys\n");
    println!(
        "| case | store | slowest decision, ms | slowest command in Redis, ms | decisions /s |\n{}|",
        "| --- ".repeat(5)
    );
    let server = crate::redis::start();
    server.query::<()>(&[
        "CONFIG",
        "SET",
        "slowlog-log-slower-than",
        "1000",
        "slowlog-max-len",
        "100000",
    ]);
    // Redis goes first: giving back the memory of the other cases could hold up its core.
    for redis in [Some(&server), None] {
        let keys = if redis.is_some() { 3 } else { 10 };
        pause(&format!("growing to {keys} million keys"), redis, "1h", async |_, load| {
            while load.decisions.load(Relaxed) < u64::from(keys * MILLION) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        pause("keys expiring as fast as they come", redis, "2s", async |_, _| {
            tokio::time::sleep(Duration::from_secs(20)).await;
        });
        pause(
            "a million bans and a million overrides, set and listed",
            redis,
            "2s",
            async |limiter, _| {
                set_and_list(limiter).await;
            },
        );
    }
    println!(
        "\nLoops that decide nothing, one on each core:\n\n| loop | longest pause, ms |\n| --- | --- |"
    );
    idle_loops("reading the clock", |_| {});
    idle_loops("also writing to 100 MB of new memory a second", |memory| {
        memory.push(vec![1; 1 << 16]);
    });
}

/// Prints the longest that either core stands still in a loop that calls `now_and_then` 1,500 times a second.
fn idle_loops(case: &str, now_and_then: fn(&mut Vec<Vec<u8>>)) {
    let longest_pause = |core| {
        measure::pin_this_thread(core);
        let started = Instant::now();
        let (mut memory, mut last, mut calls, mut longest) =
            (Vec::new(), started, 0, Duration::ZERO);
        while last < started + Duration::from_secs(20) {
            if last > started + Duration::from_secs(calls) / 1_500 {
                now_and_then(&mut memory);
                calls += 1;
            }
            let now = Instant::now();
            (longest, last) = (longest.max(now - last), now);
        }
        longest
    };
    let longest = std::thread::scope(|scope| {
        let loops = [SUBJECT_CORE, OTHER_CORE].map(|core| scope.spawn(move || longest_pause(core)));
        loops.map(|one| one.join().unwrap()).into_iter().max().unwrap_or_default()
    });
    println!("| {case} | {:.1} |", longest.as_secs_f64() * 1e3);
}

async fn set_and_list(limiter: &Limiter) {
    let operator = limiter.operator("bench");
    for first in (0..MILLION).step_by(BATCH as usize) {
        let addresses: Vec<String> = (first..first + BATCH)
            .map(|index| Ipv4Addr::from_bits((11 << 24) + index).to_string())
            .collect();
        let limits: Vec<KeyLimit> =
            addresses.iter().map(|key| KeyLimit::new([key], 7, None)).collect();
        operator.ban(&addresses, None).await.unwrap();
        operator.set_limits("r", &limits).await.unwrap();
    }
    let (mut after, mut listed) = (None, 0);
    while listed < MILLION as usize {
        let page = limiter.bans(after.as_deref(), 1_000).await.unwrap();
        (after, listed) = (page.next, listed + page.items.len());
    }
}

/// The callers have one core, and `work` shares the other with Redis.
fn pause(
    case: &str,
    redis: Option<&Redis>,
    period: &str,
    work: impl AsyncFnOnce(&Limiter, &Load) + Send,
) {
    let store = redis.map_or("store.max_memory = '2GiB'".into(), |redis| {
        redis.query::<()>(&["FLUSHALL"]);
        redis.query::<()>(&["SLOWLOG", "RESET"]);
        redis.store_table("bench")
    });
    let policy =
        format!("rule = [{{ name = 'r', key = 'attr.user', limit = '5/{period}' }}]\n{store}");
    let (load, started) = (Arc::new(Load::default()), Instant::now());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // The threads that a limiter starts go to the other core.
    measure::pin_this_thread(OTHER_CORE);
    let limiter = runtime.block_on(Limiter::from_toml(&policy)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            runtime.handle().block_on(work(&limiter, &load));
            load.is_over.store(true, Relaxed);
        });
        measure::pin_this_thread(SUBJECT_CORE);
        runtime.block_on(async {
            let callers = if redis.is_some() { 256 } else { 1 };
            let callers: JoinSet<()> =
                (0..callers).map(|_| load.clone().call(limiter.clone())).collect();
            callers.join_all().await;
        });
    });
    let command = redis.map_or(String::new(), |redis| {
        let log: Vec<(u64, u64, u64, redis::Value, String, String)> =
            redis.query(&["SLOWLOG", "GET", "-1"]);
        log.iter()
            .map(|entry| entry.2)
            .max()
            .map_or("under 1".into(), |micros| format!("{:.1}", micros as f64 / 1e3))
    });
    println!(
        "| {case} | {} | {:.1} | {command} | {:.0} |",
        if redis.is_some() { "Redis" } else { "memory" },
        load.slowest_micros.load(Relaxed) as f64 / 1e3,
        load.decisions.load(Relaxed) as f64 / started.elapsed().as_secs_f64()
    );
}

impl Load {
    async fn call(self: Arc<Self>, limiter: Limiter) {
        while !self.is_over.load(Relaxed) {
            let user = self.decisions.fetch_add(1, Relaxed).to_string();
            let (request, started) =
                (Request::new().ip([192, 0, 2, 1]).attr("user", &user), Instant::now());
            assert!(limiter.check(&request).await.unwrap().is_allowed());
            self.slowest_micros.fetch_max(started.elapsed().as_micros() as u64, Relaxed);
            tokio::task::coop::consume_budget().await;
        }
    }
}
