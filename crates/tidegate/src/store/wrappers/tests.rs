//! Each wrapper alone, round a store that counts its calls and fails on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tidegate_core::charge::{Charge, CounterKind, Op, StoreReply};
use tidegate_core::counter::Reading;
use tidegate_core::key::Key;
use tidegate_core::policy::Policy;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::*;
use crate::clock::Clock;
use crate::files::parse_policy;
use crate::store::counters::{CallOptions, CounterStore, OnFailure, Unavailable};
use crate::store::memory::MemoryStore;

const RULES: &str = "rule = [
    { name = 'four', key = 'attr.k', limit = '4/1m' },
    { name = 'one', key = 'attr.k', limit = '1/1h' },
    { name = 'open', key = 'attr.k', limit = '1/1m', on_outage = 'allow' },
    { name = 'shut', key = 'attr.k', limit = '9/1m', on_outage = 'deny' },
    { name = 'bans', key = 'attr.k', limit = '1/1m', ban = '1s' },
    { name = 'slots', key = 'attr.k', algorithm = 'concurrency', limit = 2 },
]";

/// A store that fails while it `is_down`.
struct Faulty {
    memory: MemoryStore,
    is_down: AtomicBool,
    calls: AtomicUsize,
}

impl CounterStore for Faulty {
    async fn apply(
        &self,
        charges: &mut [Charge<'_>],
        options: CallOptions<'_>,
    ) -> Result<StoreReply, Unavailable> {
        self.calls.fetch_add(1, Relaxed);
        if self.is_down.load(Relaxed) {
            Err(Unavailable)
        } else {
            self.memory.apply(charges, options).await
        }
    }
}

struct Rig {
    policy: Policy,
    clock: Clock,
}

impl Rig {
    fn new() -> Self {
        let start = UNIX_EPOCH + Duration::from_secs(1_900_000_000);
        Self { policy: parse_policy(RULES).unwrap(), clock: Clock::manual(start) }
    }

    fn memory(&self) -> MemoryStore {
        MemoryStore::new(1 << 24, self.clock.clone()).unwrap()
    }

    fn faulty(&self) -> Faulty {
        Faulty { memory: self.memory(), is_down: false.into(), calls: 0.into() }
    }

    fn fallback(&self, nodes: u64) -> Fallback<Faulty> {
        let fleet_size = Arc::new(AtomicU64::new(nodes));
        let local =
            LocalCounting::new(Arc::new(self.memory()), fleet_size, 1 << 24, self.clock.clone());
        Fallback { inner: self.faulty(), local: Arc::new(local) }
    }

    fn cache(&self) -> RefusalCache<Faulty> {
        self.cache_round(self.faulty())
    }

    fn cache_round<S>(&self, inner: S) -> RefusalCache<S> {
        RefusalCache { inner, refusals: Refusals::new(self.clock.clone()) }
    }

    /// A charge of 1 for each rule and key.
    fn charges(&self, counters: &[(&str, &str)]) -> Vec<Charge<'_>> {
        let charge = |(rule, key): &(&str, &str)| {
            let rule = self.policy.rule(rule).unwrap();
            let key = rule.key().key(&[key], None).unwrap();
            Charge::new(rule, CounterKind::Usage, key, Op::Charge, 1, rule.limit().count)
        };
        counters.iter().map(charge).collect()
    }

    async fn admits(&self, store: &impl CounterStore, counters: &[(&str, &str)]) -> bool {
        let mut charges = self.charges(counters);
        store
            .apply(&mut charges, CallOptions::new(OnFailure::FallBack))
            .await
            .unwrap()
            .admits(&charges)
    }

    /// How many of ten tries pass.
    async fn passes(&self, store: &impl CounterStore, counters: &[(&str, &str)]) -> usize {
        let tries = join_all((0..10).map(|_| self.admits(store, counters))).await;
        tries.into_iter().filter(|admitted| *admitted).count()
    }
}

#[tokio::test]
async fn the_fallback_gives_a_node_its_share_and_follows_on_outage() {
    let rig = Rig::new();
    let store = rig.fallback(2);
    assert_eq!(rig.passes(&store, &[("four", "before")]).await, 4);
    assert_eq!(store.local.unsent_counters(), 0);

    store.inner.is_down.store(true, Relaxed);
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 2);
    assert_eq!(rig.passes(&store, &[("open", "a")]).await, 10);
    assert_eq!(rig.passes(&store, &[("four", "b"), ("shut", "b")]).await, 0);
    assert_eq!(
        rig.passes(&store, &[("four", "b")]).await,
        2,
        "a denied request was charged to nothing"
    );

    let refused =
        store.apply(&mut rig.charges(&[("four", "c")]), CallOptions::new(OnFailure::Fail)).await;
    assert_eq!(refused, Err(Unavailable));
}

#[tokio::test]
async fn the_fallback_settles_in_memory_what_was_reserved_there() {
    let rig = Rig::new();
    let store = rig.fallback(1);
    let mut charges = rig.charges(&[("four", "a")]);
    charges[0].in_memory = true;
    let reply = store.apply(&mut charges, CallOptions::new(OnFailure::Fail)).await.unwrap();
    assert!(reply.readings[0].in_memory);
    assert_eq!(store.inner.calls.load(Relaxed), 0);
}

#[tokio::test]
async fn a_key_that_was_refused_before_an_outage_stays_refused_until_its_wait_ends() {
    let rig = Rig::new();
    let store = rig.cache_round(rig.fallback(1));
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 4);

    store.inner.inner.is_down.store(true, Relaxed);
    rig.clock.advance(Duration::from_secs(59));
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 0);
    rig.clock.advance(Duration::from_secs(1));
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 4);
}

#[tokio::test]
async fn the_fallback_shares_out_only_what_it_last_saw_left() {
    let rig = Rig::new();
    let store = rig.fallback(2);
    let shared = &store.inner.memory;
    // Each key's hits in turn: through this node, or through the other.
    for (key, through_this_node) in [
        ("spent", &[true, true, true, true][..]),
        ("half", &[true, true]),
        ("one left", &[true, true, true]),
        ("perhaps spent", &[true, false, true, false]),
    ] {
        for is_own in through_this_node {
            let admitted = if *is_own {
                rig.admits(&store, &[("four", key)]).await
            } else {
                rig.admits(shared, &[("four", key)]).await
            };
            assert!(admitted);
        }
    }
    store.inner.is_down.store(true, Relaxed);
    for (key, passes) in
        [("spent", 0), ("half", 1), ("one left", 1), ("perhaps spent", 0), ("new", 2)]
    {
        assert_eq!(rig.passes(&store, &[("four", key)]).await, passes, "{key}");
    }
}

#[tokio::test]
async fn a_banned_client_does_not_wipe_out_a_refusal_that_an_outage_needs() {
    let rig = Rig::new();
    let store = rig.cache_round(rig.fallback(1));
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 4);

    let banned = CallOptions { banned_client: Some(7), ..CallOptions::new(OnFailure::FallBack) };
    for is_down in [false, true] {
        store.inner.inner.is_down.store(is_down, Relaxed);
        rig.clock.advance(Duration::from_secs(1));
        for _ in 0..2 {
            let mut looks = rig.charges(&[("four", "a")]);
            looks[0].op = Op::Look;
            let reply = store.apply(&mut looks, banned).await.unwrap();
            assert!(!looks[0].fits(&reply.readings[0]), "with the store down: {is_down}");
        }
    }
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 0);
}

#[tokio::test]
async fn the_cache_repeats_a_refusal_for_a_quarter_of_a_second() {
    let rig = Rig::new();
    let store = rig.cache();
    assert_eq!(rig.passes(&store, &[("one", "a")]).await, 1);
    assert_eq!(store.inner.calls.load(Relaxed), 2);
    assert!(rig.admits(&store, &[("one", "b")]).await);

    rig.clock.advance(Duration::from_millis(249));
    assert!(!rig.admits(&store, &[("one", "a")]).await);
    assert_eq!(store.inner.calls.load(Relaxed), 3);
    rig.clock.advance(Duration::from_millis(1));
    assert!(!rig.admits(&store, &[("one", "a")]).await);
    assert_eq!(store.inner.calls.load(Relaxed), 4);
}

#[tokio::test]
async fn the_cache_counts_a_wait_from_when_the_store_was_asked() {
    /// A store whose reply takes an hour.
    struct Slow(MemoryStore, Clock);
    impl CounterStore for Slow {
        async fn apply(
            &self,
            charges: &mut [Charge<'_>],
            _: CallOptions<'_>,
        ) -> Result<StoreReply, Unavailable> {
            let reply = self.0.apply_now(charges);
            self.1.advance(Duration::from_secs(3_600));
            Ok(reply)
        }
    }
    let rig = Rig::new();
    let store = RefusalCache {
        inner: Slow(rig.memory(), rig.clock.clone()),
        refusals: rig.cache().refusals,
    };
    assert!(rig.admits(&store.inner.0, &[("one", "a")]).await);
    assert!(!rig.admits(&store, &[("one", "a")]).await);
    assert!(rig.admits(&store, &[("one", "a")]).await);
}

#[tokio::test]
async fn the_cache_gives_eight_different_requests_an_exact_answer() {
    let rig = Rig::new();
    let store = rig.cache();
    assert_eq!(rig.passes(&store, &[("one", "a")]).await, 1);
    for user in 0..100 {
        assert!(!rig.admits(&store, &[("one", "a"), ("four", &user.to_string())]).await);
    }
    assert_eq!(store.inner.calls.load(Relaxed), 2 + 8);
}

#[tokio::test]
async fn the_cache_forgets_a_cleared_counter_and_never_repeats_a_refusal_that_can_ban() {
    let rig = Rig::new();
    let store = rig.cache();
    assert_eq!(rig.passes(&store, &[("one", "a")]).await, 1);
    let mut clear = rig.charges(&[("one", "a")]);
    clear[0].op = Op::Clear;
    store.apply(&mut clear, CallOptions::new(OnFailure::Fail)).await.unwrap();
    assert!(rig.admits(&store, &[("one", "a")]).await);

    let before = store.inner.calls.load(Relaxed);
    assert_eq!(rig.passes(&store, &[("bans", "a")]).await, 1);
    assert_eq!(store.inner.calls.load(Relaxed) - before, 10);
}

#[tokio::test]
async fn the_cache_keeps_the_wait_of_a_banned_client_and_uses_it_for_nobody_else() {
    let rig = Rig::new();
    let store = rig.cache();
    assert!(rig.admits(&store, &[("bans", "a")]).await);
    let banned = CallOptions { banned_client: Some(7), ..CallOptions::new(OnFailure::FallBack) };
    for user in 0..100 {
        let mut looks = rig.charges(&[("bans", "a"), ("four", &user.to_string())]);
        for look in &mut looks {
            look.op = Op::Look;
        }
        let reply = store.apply(&mut looks, banned).await.unwrap();
        assert_eq!(reply.readings[0].ends - reply.now, 60_000);
    }
    assert_eq!(store.inner.calls.load(Relaxed), 1 + 4);

    assert!(!rig.admits(&store, &[("bans", "a")]).await);
    assert_eq!(store.inner.calls.load(Relaxed), 1 + 4 + 1);
}

#[tokio::test]
async fn the_partition_gives_back_earlier_parts_when_a_later_one_refuses() {
    let rig = Rig::new();
    let shard_of = |key: &Key| key.as_bytes().len();
    let store = Partition { inner: rig.faulty(), shard_of };
    assert!(rig.admits(&store, &[("four", "x"), ("one", "y")]).await);
    assert_eq!(store.inner.calls.swap(0, Relaxed), 1, "one shard is one step");

    assert!(rig.admits(&store, &[("four", "a"), ("one", "bb")]).await);
    assert_eq!(store.inner.calls.load(Relaxed), 2);
    assert_eq!(rig.passes(&store, &[("four", "a"), ("one", "bb")]).await, 0);
    assert_eq!(rig.passes(&store, &[("four", "a")]).await, 3);
}

#[tokio::test]
async fn the_partition_reads_the_parts_after_a_refusal_and_charges_none() {
    let rig = Rig::new();
    let store = Partition { inner: rig.faulty(), shard_of: |key: &Key| key.as_bytes().len() };
    assert!(rig.admits(&store, &[("one", "a"), ("four", "bb")]).await);
    let mut charges = rig.charges(&[("one", "a"), ("four", "bb")]);
    let reply = store.apply(&mut charges, CallOptions::new(OnFailure::FallBack)).await.unwrap();
    assert_eq!([reply.readings[0].used, reply.readings[1].used], [1, 1]);
    assert_eq!(rig.passes(&store, &[("four", "bb")]).await, 3);
}

/// A batch store that answers a call when it gets a permit. A reading's `used` is the place of its item.
struct Gated {
    permits: Semaphore,
    calls: Mutex<Vec<Vec<Op>>>,
}

impl BatchStore for Gated {
    type Place = u64;
    type Call = ();

    const REMEMBERS_CALLS_FOR: Duration = Duration::MAX;

    fn places(&self, charges: &[Charge<'_>]) -> SmallVec<u64, 3> {
        charges
            .iter()
            .map(|charge| {
                str::from_utf8(&charge.key.as_bytes()[2..]).unwrap().parse::<u64>().unwrap()
            })
            .collect()
    }

    fn lanes(&self) -> usize {
        1
    }

    fn uses_one_lane(&self) -> bool {
        true
    }

    fn lane_of(&self, _: &u64) -> usize {
        0
    }

    async fn apply_batch(
        &self,
        _: usize,
        lists: &[BatchedList<u64>],
        _: Instant,
    ) -> Result<BatchReply, BatchFailure<()>> {
        let items = || lists.iter().flat_map(|list| &list.items);
        self.calls.lock().push(items().map(|item| item.op).collect());
        self.permits.acquire().await.map_err(|_| BatchFailure::NotApplied)?.forget();
        let readings = items().map(|item| Reading { used: item.place, ..Reading::default() });
        Ok(BatchReply { now: 5, readings: readings.collect() })
    }

    async fn resolve(&self, (): &()) -> Result<Option<BatchReply>, Unavailable> {
        unreachable!("the result of each call is known")
    }
}

fn gated(permits: usize) -> (Arc<Gated>, Batch<Gated>) {
    let store = Arc::new(Gated { permits: Semaphore::new(permits), calls: Mutex::default() });
    (store.clone(), Batch::new(store, Duration::from_secs(1), Handle::current()))
}

#[tokio::test]
async fn lists_that_wait_together_share_a_call_and_each_gets_its_own_readings() {
    let rig = Rig::new();
    let (store, batch) = gated(100);
    let ask = async |number: u64| {
        let mut charges = rig.charges(&[("four", &number.to_string())]);
        batch
            .apply(&mut charges, CallOptions::new(OnFailure::Fail))
            .await
            .map(|reply| reply.readings[0].used)
    };
    assert_eq!(join_all((0..200).map(ask)).await, (0..200).map(Ok).collect::<Vec<_>>());
    let sizes: Vec<usize> = store.calls.lock().iter().map(Vec::len).collect();
    assert!(sizes.len() <= 3 && sizes.contains(&128), "{sizes:?}");

    store.permits.close();
    assert_eq!(ask(1).await, Err(Unavailable));
}

#[tokio::test]
async fn a_list_that_finds_the_queue_full_is_decided_locally() {
    let rig = Rig::new();
    let (_, batch) = gated(0);
    let store = Fallback { inner: batch, local: rig.fallback(1).local };
    let ask = || {
        let mut charges = rig.charges(&[("four", "0")]);
        let asking = store.apply(&mut charges, CallOptions::new(OnFailure::FallBack));
        tokio::task::coop::unconstrained(asking).now_or_never()
    };
    assert!((0..65_536).all(|_| ask().is_none()));
    assert!(ask().unwrap().unwrap().readings[0].in_memory);
}

#[tokio::test]
async fn a_caller_that_goes_away_gives_back_the_slot_that_its_call_takes() {
    let rig = Rig::new();
    let (store, batch) = gated(2);
    let mut charges = rig.charges(&[("slots", "0"), ("four", "0")]);
    assert!(batch.apply(&mut charges, CallOptions::new(OnFailure::Fail)).now_or_never().is_none());
    while store.calls.lock().len() < 2 {
        tokio::task::yield_now().await;
    }
    assert_eq!(*store.calls.lock(), [vec![Op::Charge, Op::Charge], vec![Op::TakeBack(5)]]);
}
