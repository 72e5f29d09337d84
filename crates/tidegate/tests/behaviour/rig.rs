//! A limiter on a clock that the test moves.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;
use tidegate::{
    BanEntry, Clock, CounterName, Error, KeyLimit, Limiter, Reason, Report, Request, Ticket,
    Verdict, parse_policy,
};
use tidegate_testkit::{Cluster, Redis, store_table};

pub(crate) const ALGORITHMS: [&str; 5] =
    ["sliding-window", "sliding-log", "fixed-window", "calendar-window", "token-bucket"];
/// 2030-01-07T00:00:00Z, a Monday.
pub(crate) const START: u64 = 1_893_974_400_000;

pub(crate) const MINUTE: u64 = 60_000;

pub(crate) struct Store {
    pub redis: Option<Redis>,
    cluster: Option<Cluster>,
    fleets: AtomicUsize,
}

#[derive(Clone)]
pub(crate) struct Rig {
    pub limiter: Limiter,
    pub clock: Clock,
    /// Otherwise, a decision that falls back to memory fails the test.
    pub expects_outage: bool,
}

impl Store {
    pub(crate) fn memory() -> Self {
        Self { redis: None, cluster: None, fleets: 0.into() }
    }

    pub(crate) fn redis() -> Self {
        match std::env::var_os("TIDEGATE_TEST_CLUSTER") {
            Some(_) => Self { cluster: Some(Cluster::start(false)), ..Self::memory() },
            None => Self { redis: Some(Redis::start()), ..Self::memory() },
        }
    }

    pub(crate) fn is_memory(&self) -> bool {
        self.redis.is_none() && self.cluster.is_none()
    }

    /// A limiter that shares nothing with earlier ones.
    pub(crate) async fn open(&self, policy: &str) -> Rig {
        Rig::open(&self.with_store_table(policy)).await
    }

    /// Adds to `policy` a `[store]` table for this store, with a prefix that nothing has used.
    pub(crate) fn with_store_table(&self, policy: &str) -> String {
        let prefix = format!("fleet{}", self.fleets.fetch_add(1, Relaxed));
        let url = self.redis.as_ref().map(Redis::url).or(self.cluster.as_ref().map(Cluster::url));
        let store = url.map(|url| store_table(&url, &prefix)).unwrap_or_default();
        format!("{policy}\n{store}")
    }

    /// The same with one rule, named `r`.
    pub(crate) async fn rule(&self, algorithm: &str, limit: &str, more: &str) -> Rig {
        self.open(&format!(
            "[[rule]]\nname = 'r'\nalgorithm = '{algorithm}'\nlimit = '{limit}'\n{more}"
        ))
        .await
    }
}

impl Rig {
    pub(crate) async fn open(policy: &str) -> Self {
        let clock = Clock::manual(UNIX_EPOCH + Duration::from_millis(START));
        let limiter = Limiter::builder(parse_policy(policy).unwrap())
            .clock(clock.clone())
            .open()
            .await
            .unwrap();
        Self { limiter, clock, expects_outage: false }
    }

    /// Sets the clock, in milliseconds from the start.
    pub(crate) fn at(&self, millis: u64) -> &Self {
        self.clock.set(UNIX_EPOCH + Duration::from_millis(START + millis));
        self
    }

    pub(crate) async fn check(&self, request: Request<'_>) -> Verdict {
        let verdict = self.limiter.check(&request).await.unwrap();
        assert_eq!(self.limiter.health().outage.filter(|_| !self.expects_outage), None);
        verdict
    }

    pub(crate) async fn allows(&self, request: Request<'_>) -> bool {
        self.check(request).await.is_allowed()
    }

    /// Checks a request and, if it is allowed, reports how it ended. Returns what to answer with.
    pub(crate) async fn attempt(&self, request: Request<'_>, report: Report<'_>) -> Verdict {
        let verdict = self.check(request).await;
        let Some(ticket) = verdict.ticket() else { return verdict };
        self.report(ticket, report).await.unwrap().unwrap_or(verdict)
    }

    /// The ticket goes as text, as it would between programs.
    pub(crate) async fn report<'r>(
        &self,
        ticket: &Ticket,
        report: impl Into<tidegate::Ending<'r>>,
    ) -> Result<Option<Verdict>, Error> {
        self.limiter.report(&ticket.to_string().parse().unwrap(), report).await
    }

    pub(crate) async fn ticket(&self, request: Request<'_>) -> Ticket {
        self.check(request).await.ticket().expect("a ticket").clone()
    }

    /// So many failures of one request, each of which is let through.
    pub(crate) async fn fail(&self, times: usize, request: Request<'_>) {
        for _ in 0..times {
            assert!(self.attempt(request.clone(), Report::Failure).await.is_allowed());
        }
    }

    pub(crate) async fn reason(&self, request: Request<'_>) -> Reason {
        self.check(request).await.reason()
    }

    /// The usual client's usage under the rule `r`, and how much of it is in flight.
    pub(crate) async fn usage(&self) -> (u64, u64) {
        let counter = CounterName { rule: "r".into(), key: vec!["203.0.113.7".into()], ip: None };
        self.limiter.usage(&counter).await.map(|usage| (usage.used, usage.in_flight)).unwrap()
    }

    /// The usage of a key under a rule, and how much of it is in flight. `None` if Redis does not answer.
    pub(crate) async fn usage_of(&self, rule: &str, key: &[&str]) -> Option<(u64, u64)> {
        let key = key.iter().map(|part| part.to_string()).collect();
        let usage = self.limiter.usage(&CounterName { rule: rule.into(), key, ip: None }).await;
        usage.ok().map(|usage| (usage.used, usage.in_flight))
    }

    /// Waits until Redis is back, and has all that this node has counted without it.
    pub(crate) async fn catch_up(&self) {
        until("Redis has the local usage", async || {
            let health = self.limiter.health();
            health.outage.is_none() && health.unsent_counters == 0
        })
        .await;
    }

    /// The count in force for a request.
    pub(crate) async fn limit(&self, request: Request<'_>) -> u64 {
        self.check(request.cost(0)).await.limit().expect("a rule matches")
    }

    /// Overrides the rule `r`, for a key or for all, and for some minutes or for good.
    pub(crate) async fn set(&self, key: Option<&str>, count: &str, minutes: Option<u64>) {
        let limit =
            KeyLimit::new(key, count, minutes.map(|minutes| Duration::from_secs(minutes * 60)));
        self.limiter.operator("test").set_limits("r", &[limit]).await.unwrap();
    }

    pub(crate) fn reload(&self, policy: &str) -> &Self {
        self.limiter.set_policy(parse_policy(policy).unwrap());
        self
    }

    pub(crate) async fn bans(&self) -> Vec<BanEntry> {
        self.limiter.bans(None, 1_000).await.unwrap().items
    }

    /// How many of so many requests from the usual client pass.
    pub(crate) async fn passes(&self, requests: usize) -> usize {
        let mut passed = 0;
        for _ in 0..requests {
            passed += usize::from(self.allows(client()).await);
        }
        passed
    }
}

/// Waits for something that happens in the background.
pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds().await {
        assert!(start.elapsed() < Duration::from_secs(30), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A request from the usual client.
pub(crate) fn client<'a>() -> Request<'a> {
    from("203.0.113.7")
}

pub(crate) fn from<'a>(address: &str) -> Request<'a> {
    Request::new().ip(address.parse::<IpAddr>().unwrap())
}

pub(crate) fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

pub(crate) fn wait(verdict: &Verdict) -> u64 {
    verdict.retry_after().expect("a wait").as_millis() as u64
}
