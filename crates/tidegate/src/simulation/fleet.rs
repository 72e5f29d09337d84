//! The nodes of a simulation, their store and their clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::scenario::{Event, Scenario};
use crate::clock::Clock;
use crate::engine::Engine;
use crate::entries::AuditEntry;
use crate::stats::Traffic;
use crate::store::simulated::{Connection, Server};

/// 2030-01-08T12:00:00Z, far from the edge of a day or a week.
const START: Duration = Duration::from_secs(1_894_104_000);
/// The engines' clock moves in steps of this length.
pub(super) const TICK: Duration = Duration::from_millis(5);

pub(super) struct Fleet {
    pub scenario: Scenario,
    pub server: Arc<Server>,
    /// Each ban that a rule has started, and when.
    pub bans: Arc<Mutex<Vec<(Duration, AuditEntry)>>>,
    /// Every node that has run, including those that have crashed.
    pub all_nodes: Mutex<Vec<Arc<Node>>>,
    clock: Clock,
    start: Instant,
}

pub(super) struct Node {
    /// Its index in `all_nodes`.
    pub id: usize,
    /// Its place in the fleet, which it passes on when it restarts.
    number: usize,
    pub engine: Arc<Engine>,
    connection: Arc<Connection>,
    pub crashed_at: Mutex<Option<Duration>>,
}

impl Fleet {
    pub(super) fn start(scenario: Scenario) -> Arc<Self> {
        let (clock, start) = (Clock::manual(UNIX_EPOCH + START), Instant::now());
        let ticking = clock.clone();
        tokio::spawn(async move {
            loop {
                sleep(TICK).await;
                ticking.set(UNIX_EPOCH + START + start.elapsed());
            }
        });
        let Scenario { seed, shards, ref faults, .. } = scenario;
        let server = Server::new(
            scenario.policy(0),
            shards,
            faults.clone(),
            clock.clone(),
            Rng::with_seed(seed),
        );
        let (bans, all_nodes) = Default::default();
        let fleet = Self { scenario, server: Arc::new(server), bans, all_nodes, clock, start };
        (0..fleet.scenario.nodes).for_each(|number| fleet.start_node(number));
        Arc::new(fleet)
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub(super) async fn wait_until(&self, time: Duration) {
        sleep_until(self.start + time).await;
    }

    /// The node that has this place in the fleet now.
    pub(super) fn node(&self, number: usize) -> Arc<Node> {
        self.all_nodes.lock().iter().rfind(|node| node.number == number).unwrap().clone()
    }

    /// Makes the scenario's events happen, each at its time.
    pub(super) async fn restart_and_reload(&self) {
        for (count, (at, number, event)) in self.scenario.events.iter().enumerate() {
            self.wait_until(*at).await;
            let node = self.node(*number);
            match event {
                Event::Reload => node.engine.set_policy(self.scenario.policy((count + 1) % 2)),
                Event::Restart => {
                    node.connection.has_crashed.store(true, Relaxed);
                    *node.crashed_at.lock() = Some(*at);
                    self.start_node(*number);
                }
            }
        }
    }

    fn start_node(&self, number: usize) {
        let (bans, start) = (self.bans.clone(), self.start);
        let listener =
            Arc::new(move |entry: &AuditEntry| bans.lock().push((start.elapsed(), entry.clone())));
        let (connection, store) =
            Connection::open(&self.server, (number, self.scenario.nodes), &self.clock, listener);
        let engine =
            Engine::new(self.scenario.policy(0), store, Traffic::new(false, true)).unwrap();
        let sending = engine.clone();
        tokio::spawn(async move { sending.keep_sending_local_usage().await });
        let mut all_nodes = self.all_nodes.lock();
        let id = all_nodes.len();
        all_nodes.push(Arc::new(Node {
            id,
            number,
            engine,
            connection,
            crashed_at: Mutex::default(),
        }));
    }
}

impl Node {
    pub(super) fn has_crashed(&self) -> bool {
        self.crashed_at.lock().is_some()
    }
}
