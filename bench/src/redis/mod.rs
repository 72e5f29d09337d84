//! The library on Redis, beside one pipelined script call for each decision.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use redis::aio::MultiplexedConnection;
use tidegate::{Limiter, Request};
use tidegate_testkit::{Cluster, Redis};
use tokio::task::JoinSet;

use crate::measure::{self, Keys, OTHER_CORE, ROUND, SUBJECT_CORE, Sample};

const PERIOD_MS: u64 = 60_000;
const SLIDING: (&str, &str) = ("sliding-window", include_str!("../lua/sliding_window.lua"));
const TOKENS: (&str, &str) = ("token-bucket", include_str!("../lua/token_bucket.lua"));

struct Case {
    callers: u64,
    keys: Arc<Keys>,
    count: u64,
}

#[derive(Clone)]
enum Decider {
    Tidegate(Limiter),
    Script { connections: Vec<MultiplexedConnection>, digest: Arc<str>, count: u64 },
}

pub(crate) fn run() {
    let server = Redis::start();
    let servers = std::slice::from_ref(&server);
    measure::pin(server.process.0.id(), OTHER_CORE);
    measure::pin_this_thread(SUBJECT_CORE);
    measure::heading(
        "The library on Redis, beside one pipelined script call per decision",
        &["Redis µs", "node µs", "Redis bytes a key"],
    );
    for (name, algorithm, callers, keys, count) in [
        ("256 callers, 100,000 keys", SLIDING, 256, 100_000, 1_000),
        ("256 callers, 100,000 keys", TOKENS, 256, 100_000, 1_000),
        ("16 callers, 100,000 keys", SLIDING, 16, 100_000, 1_000),
        ("1 caller, 100,000 keys", SLIDING, 1, 100_000, 1_000),
        ("256 callers, one refused key", SLIDING, 256, 1, 10),
    ] {
        let case = Case { callers, keys: Arc::new(Keys::new(keys)), count };
        measure::compare(
            &format!("`{}`, {name}", algorithm.0),
            || case.round(servers, Decider::tidegate(&server.url(), algorithm.0, count)),
            || case.round(servers, Decider::script(servers, algorithm.1, count)),
        );
    }

    // The baseline is the same, with a connection to each primary and the slot worked out locally.
    measure::pin_this_thread(OTHER_CORE);
    let cluster = Cluster::start(false);
    measure::pin_this_thread(SUBJECT_CORE);
    let (case, (algorithm, source)) =
        (Case { callers: 256, keys: Arc::new(Keys::new(100_000)), count: 1_000 }, SLIDING);
    measure::compare(
        &format!("`{algorithm}`, 256 callers, 100,000 keys, a cluster of three"),
        || case.round(&cluster.nodes, Decider::tidegate(&cluster.url(), algorithm, case.count)),
        || case.round(&cluster.nodes, Decider::script(&cluster.nodes, source, case.count)),
    );
}

impl Case {
    fn round(&self, servers: &[Redis], decider: impl Future<Output = Decider>) -> Sample {
        servers.iter().for_each(|server| server.query(&["FLUSHALL"]));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let decider = decider.await;
            let bytes = self.fill(servers, &decider).await;
            let cpu = || {
                [
                    servers.iter().map(|server| measure::cpu_micros(server.process.0.id())).sum(),
                    measure::cpu_micros(std::process::id()),
                ]
            };
            let (before, started) = (cpu(), Instant::now());
            let (decisions, allowed) = self.load(&decider).await;
            let (after, elapsed) = (cpu(), started.elapsed());
            assert_eq!(
                allowed,
                decisions.min(self.keys.all().len() as u64 * (self.count - 1)),
                "the decisions are right"
            );
            if let Decider::Tidegate(limiter) = &decider {
                assert_eq!(limiter.health().memory_keys, 0, "Redis made every decision");
            }
            let each = |index: usize| (after[index] - before[index]) / decisions as f64;
            let mut details = vec![each(0), each(1)];
            details.extend((self.keys.all().len() > 1).then_some(bytes));
            Sample { per_second: decisions as f64 / elapsed.as_secs_f64(), details }
        })
    }

    /// Gives each key one hit, and returns the bytes that one takes.
    async fn fill(&self, servers: &[Redis], decider: &Decider) -> f64 {
        let used = || servers.iter().map(|server| server.info("used_memory:")).sum::<f64>();
        let before = used();
        let mut callers = JoinSet::new();
        for caller in 0..64 {
            let (mut decider, keys) = (decider.clone(), self.keys.clone());
            callers.spawn(async move {
                for key in keys.all().iter().skip(caller).step_by(64) {
                    assert!(decider.allows(key).await);
                }
            });
        }
        callers.join_all().await;
        (used() - before) / self.keys.all().len() as f64
    }

    /// Returns how many decisions were made, and how many allowed.
    async fn load(&self, decider: &Decider) -> (u64, u64) {
        let (over, mut callers) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
        for mut state in 0..self.callers {
            let (mut decider, keys, over) = (decider.clone(), self.keys.clone(), over.clone());
            callers.spawn(async move {
                let (mut decisions, mut allowed) = (0, 0);
                while !over.load(Relaxed) {
                    allowed += u64::from(decider.allows(keys.pick(&mut state)).await);
                    decisions += 1;
                    // A local answer never waits, and must not starve the other tasks.
                    tokio::task::coop::consume_budget().await;
                }
                (decisions, allowed)
            });
        }
        tokio::time::sleep(ROUND).await;
        over.store(true, Relaxed);
        callers
            .join_all()
            .await
            .into_iter()
            .fold((0, 0), |sum, caller| (sum.0 + caller.0, sum.1 + caller.1))
    }
}

impl Decider {
    async fn tidegate(url: &str, algorithm: &str, count: u64) -> Self {
        let rule = format!(
            "{{ name = 'r', key = 'attr.user', algorithm = '{algorithm}', limit = '{count}/{PERIOD_MS}ms' }}"
        );
        let store = format!("{{ url = '{url}', prefix = 'bench' }}");
        Self::Tidegate(
            Limiter::from_toml(&format!("rule = [{rule}]\nstore = {store}")).await.unwrap(),
        )
    }

    async fn script(servers: &[Redis], source: &str, count: u64) -> Self {
        use redis::IntoConnectionInfo;
        // The default buffer would hold the pipeline to 50 commands, and a timer would cost each one.
        let config = redis::AsyncConnectionConfig::new()
            .set_pipeline_buffer_size(1024)
            .set_response_timeout(None);
        let (mut connections, mut digest) = (Vec::new(), String::new());
        for server in servers {
            let tcp = redis::io::tcp::TcpSettings::default().set_nodelay(true);
            let client = redis::Client::open(
                server.url().into_connection_info().unwrap().set_tcp_settings(tcp),
            )
            .unwrap();
            connections
                .push(client.get_multiplexed_async_connection_with_config(&config).await.unwrap());
            digest = server.query(&["SCRIPT", "LOAD", source]);
        }
        Self::Script { connections, digest: digest.into(), count }
    }

    async fn allows(&mut self, key: &str) -> bool {
        match self {
            Self::Tidegate(limiter) => {
                limiter.check(&Request::new().attr("user", key)).await.unwrap().is_allowed()
            }
            Self::Script { connections, digest, count } => {
                let key = format!("bench:r:{key}");
                let slot = if connections.len() > 1 {
                    crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % 16_384
                } else {
                    0
                };
                let connection = &mut connections[Cluster::first_owner(slot)];
                let mut call = redis::cmd("EVALSHA");
                call.arg(&**digest).arg(1).arg(key).arg(*count).arg(PERIOD_MS).arg(1);
                let (allowed, _remaining, _wait): (bool, u64, u64) =
                    call.query_async(connection).await.unwrap();
                allowed
            }
        }
    }
}
