//! Two nodes under steady load through one fault. The tests judge the counts, and the benchmark
//! shows the times too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tidegate::{Limiter, Reason, Request};
use tokio::runtime::Runtime;

use crate::faults::{Fault, Stage};
use crate::process::eventually;

/// What each key may have in an hour.
pub const DRILL_LIMIT: u64 = 21;
/// How many nodes there are.
pub const DRILL_NODES: u64 = 2;
/// Enough to meet every server of a cluster.
const KEYS: usize = 32;
const CALLERS: usize = 8;
/// What each key has used before the fault, through the nodes in turn.
const USED_BEFORE: u64 = 10;
const DECISIONS_PER_STEP: u64 = 3_000;

/// What came of a drill. Any error, or a ban that does not hold, is a panic instead.
#[derive(Debug)]
pub struct Drill {
    /// The least and the most that any key was admitted.
    pub admitted: (u64, u64),
    /// The longest that a decision took.
    pub slowest: Duration,
    /// From Redis being back until both nodes count in it again.
    pub recovery: Duration,
}

#[derive(Default)]
struct Tally {
    admitted: [AtomicU64; KEYS],
    decisions: AtomicU64,
    slowest_micros: AtomicU64,
    over: AtomicBool,
}

/// The most that a drill may admit for one key through `fault`.
pub fn drill_bound(fault: Fault) -> u64 {
    // One node has not seen each key's last hit.
    fault.bound(DRILL_LIMIT, DRILL_NODES, DRILL_LIMIT - (USED_BEFORE - 1))
}

/// Runs one, with this store timeout.
pub fn drill(fault: Fault, timeout: &str) -> Drill {
    let (mut stage, runtime, tally) =
        (Stage::set(fault), Runtime::new().unwrap(), Arc::new(Tally::default()));
    let policy = format!(
        "rule = [{{ name = 'r', key = 'attr.k', limit = '{DRILL_LIMIT}/1h' }}]\nstore = {{ url = '{}', prefix = 'drill', timeout = '{timeout}' }}",
        stage.url()
    );
    let nodes =
        [(); DRILL_NODES as usize].map(|()| runtime.block_on(Limiter::from_toml(&policy)).unwrap());
    eventually("the nodes know of each other", || {
        nodes.iter().all(|node| node.health().fleet_size == DRILL_NODES)
    });
    runtime.block_on(nodes[0].operator("drill").ban(&["attr.k=before"], None)).unwrap();
    let is_banned = |key| {
        runtime.block_on(nodes[1].check(&Request::new().attr("k", key).cost(0))).unwrap().reason()
            == Reason::Banned
    };
    eventually("the ban has spread", || is_banned("before"));
    for node in nodes.iter().cycle().take(USED_BEFORE as usize) {
        (0..KEYS).for_each(|key| runtime.block_on(tally.decide(node, key)));
    }

    // Half of each limit is left, so that the load meets it during the fault and not before.
    stage.strike(fault);
    let callers = (0..CALLERS)
        .map(|caller| runtime.spawn(tally.clone().keep_calling(nodes[caller % 2].clone(), caller)));
    let callers: Vec<_> = callers.collect();
    tally.await_decisions();
    assert!(is_banned("before"), "{fault:?}: a known ban holds through the fault");
    stage.mend(fault);
    let (back, mut round) = (Instant::now(), 0..);
    eventually("the nodes count together again", || {
        runtime.block_on(count_together(&nodes, round.next()))
    });
    let recovery = back.elapsed();
    tally.await_decisions();
    tally.over.store(true, SeqCst);
    callers.into_iter().for_each(|caller| runtime.block_on(caller).unwrap());

    eventually("a new ban can be made", || {
        runtime.block_on(nodes[0].operator("drill").ban(&["attr.k=after"], None)).is_ok()
    });
    eventually("both bans hold on the other node", || is_banned("before") && is_banned("after"));
    let admitted = || tally.admitted.iter().map(|count| count.load(SeqCst));
    let slowest = Duration::from_micros(tally.slowest_micros.load(SeqCst));
    Drill { admitted: (admitted().min().unwrap(), admitted().max().unwrap()), slowest, recovery }
}

/// Whether each node sees the other's hit, on new keys of every shard.
async fn count_together(nodes: &[Limiter; 2], round: Option<u32>) -> bool {
    for key in (0..KEYS).map(|key| format!("probe {key} {round:?}")) {
        for (node, used) in nodes.iter().zip(1..) {
            if node.check(&Request::new().attr("k", &key)).await.unwrap().remaining()
                != Some(DRILL_LIMIT - used)
            {
                return false;
            }
        }
    }
    true
}

impl Tally {
    async fn decide(&self, node: &Limiter, key: usize) {
        let started = Instant::now();
        let verdict = node.check(&Request::new().attr("k", &key.to_string())).await.unwrap();
        self.slowest_micros.fetch_max(started.elapsed().as_micros() as u64, SeqCst);
        assert!(matches!(verdict.reason(), Reason::Ok | Reason::Limited), "{verdict:?}");
        self.admitted[key].fetch_add(verdict.is_allowed().into(), SeqCst);
        self.decisions.fetch_add(1, SeqCst);
    }

    async fn keep_calling(self: Arc<Self>, node: Limiter, first: usize) {
        for key in (0..KEYS).cycle().skip(first).take_while(|_| !self.over.load(SeqCst)) {
            self.decide(&node, key).await;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn await_decisions(&self) {
        let enough = self.decisions.load(SeqCst) + DECISIONS_PER_STEP;
        eventually("the load has gone on", || self.decisions.load(SeqCst) >= enough);
    }
}
