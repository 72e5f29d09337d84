//! Telling the fleet that this node is alive, and learning how many nodes there are.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::engine::Engine;
use crate::stats::{BEAT, Node, measured_signals};
use crate::store::{Change, Fleet};

/// A node that measures nothing says that it is alive only this often.
const QUIET_BEAT: Duration = Duration::from_secs(2);
/// A node counts as alive for this long after its last heartbeat.
const ALIVE_FOR: Duration = Duration::from_secs(4);
/// The fleet counts as smaller only after this long, since an outage silences nodes that are alive.
const SHRINKS_AFTER: Duration = Duration::from_secs(10);

/// The nodes of the fleet apart from `own`, by name. There are none if the store cannot be reached.
pub(crate) async fn other_nodes(fleet: &dyn Fleet, own: &Node) -> Vec<Node> {
    let mut nodes = fleet.announce(None, ALIVE_FOR).await.unwrap_or_default();
    nodes.retain(|node| node.id != own.id);
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes
}

/// Runs until the task is aborted.
pub(super) async fn keep_beating(engine: &Engine, fleet: &dyn Fleet) {
    let mut smaller_since = None;
    let mut last_announced: Option<(Node, Instant)> = None;
    loop {
        let node = engine.heartbeat.beat();
        let has_news = node.load.is_some()
            || last_announced
                .as_ref()
                .is_none_or(|(last, when)| *last != node || when.elapsed() >= QUIET_BEAT);
        // The store logs why it fails, and the next beat tries again.
        if has_news && let Ok(nodes) = fleet.announce(Some(&node), ALIVE_FOR).await {
            update_size(fleet, nodes.len().max(1) as u64, &mut smaller_since);
            // Of the nodes that measure, the one with the least id writes the signals, so all read the same.
            let leader =
                nodes.iter().filter(|other| other.load.is_some()).map(|other| &other.id).min();
            if leader == Some(&node.id) {
                let signals = measured_signals(&nodes, &engine.store.replica.read(), fleet.now());
                let changes = signals.into_iter().map(|signal| Change::put(signal, u64::MAX, None));
                fleet.publish_signals(changes.collect()).await;
            }
            last_announced = Some((node, Instant::now()));
        }
        fleet.flush_pending_writes().await;
        sleep(BEAT).await;
    }
}

/// Takes a larger `size` at once, and a smaller one once it has lasted.
fn update_size(fleet: &dyn Fleet, size: u64, smaller_since: &mut Option<Instant>) {
    let is_smaller = size < fleet.status().size;
    *smaller_since = smaller_since.filter(|_| is_smaller);
    if !is_smaller || smaller_since.get_or_insert_with(Instant::now).elapsed() >= SHRINKS_AFTER {
        fleet.set_size(size);
    }
}
