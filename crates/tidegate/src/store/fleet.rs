//! What a shared store does for the nodes of a fleet, beyond their counters and records.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::counters::BoxFuture;
use super::error::StoreError;
use super::records::Change;
use crate::error::Error;
use crate::stats::history::{Frame, FrameId};
use crate::stats::{Node, Traffic};
use crate::steady_time::Jumps;

/// A store that several nodes share.
pub(crate) trait Fleet: Send + Sync {
    /// The store's time, as near as this node knows it.
    fn now(&self) -> u64;

    /// How the clocks of the store's servers have jumped.
    fn clock_jumps(&self) -> Jumps;

    /// The runtime on which the store's tasks run.
    fn runtime(&self) -> &Handle;

    /// How the store is doing.
    fn status(&self) -> FleetStatus;

    /// Sets the number of nodes among which a limit is shared during an outage.
    fn set_size(&self, nodes: u64);

    /// Settings of the store that put limits or latency at risk.
    fn warnings(&self) -> BoxFuture<'_, Vec<String>>;

    /// Says that `node` is alive, if one is given. Returns the nodes that have said so `within` a time.
    fn announce<'a>(
        &'a self,
        node: Option<&'a Node>,
        within: Duration,
    ) -> BoxFuture<'a, Result<Vec<Node>, StoreError>>;

    /// Takes `node` off the list of those that are alive, and saves its copy of the records.
    fn leave<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, ()>;

    /// Stores the measured signals, without waiting for this node's copy to get them.
    fn publish_signals(&self, signals: Vec<Change>) -> BoxFuture<'_, ()>;

    /// Tries again to store the changes that so far apply on this node alone.
    fn flush_pending_writes(&self) -> BoxFuture<'_, ()>;

    /// Adds this node's new traffic figures and refusal notes to the fleet's.
    fn send_traffic<'a>(&'a self, traffic: &'a Traffic) -> BoxFuture<'a, ()>;

    /// Returns the fleet's counts for the `charted` frames, and its clients for the `ranked` ones.
    fn frames<'a>(
        &'a self,
        charted: &'a [FrameId],
        ranked: &'a [FrameId],
    ) -> BoxFuture<'a, Result<FleetFrames, StoreError>>;

    /// Returns what the fleet has noted of refusals under these `slots`, the oldest first.
    fn notes<'a>(&'a self, slots: &'a [u64]) -> BoxFuture<'a, Result<Vec<String>, StoreError>>;

    /// Gives each entry of the inbox to `handler`, on one node of the fleet. It never returns.
    fn read_inbox(&self, handler: Arc<dyn InboxHandler>) -> BoxFuture<'_, ()>;
}

/// Carries out the commands that other systems put in the inbox. An entry is its field names and
/// values in turn.
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only Redis has an inbox"))]
pub(crate) trait InboxHandler: Send + Sync {
    /// Whether `entry` names a rule that this node lacks, and that another may have.
    fn lacks_rule(&self, entry: &[Vec<u8>]) -> bool;

    /// Carries `entry` out, or reports it as malformed. An error means that it is to be tried again.
    fn apply<'a>(&'a self, id: &'a str, entry: &'a [Vec<u8>]) -> BoxFuture<'a, Result<(), Error>>;
}

/// The fleet's traffic in the frames that were asked for.
pub(crate) struct FleetFrames {
    /// These have only counts.
    pub charted: Vec<Frame>,
    /// These have only clients.
    pub ranked: Vec<Frame>,
}

/// How a shared store is doing.
pub(crate) struct FleetStatus {
    /// Why the store is not being used, if it is not.
    pub outage: Option<String>,
    /// How many nodes the fleet was last known to have.
    pub size: u64,
    /// How many calls have carried decisions to the store.
    pub calls: u64,
    /// How many of those calls failed.
    pub failed_calls: u64,
    /// How often this node has found that the store lost a shard's counters before they expired.
    pub lost_shards: u64,
    /// Why the node cannot save its copy of the records, if it cannot.
    pub disk_trouble: Option<String>,
}

/// The status of a node that is alone.
impl Default for FleetStatus {
    fn default() -> Self {
        Self {
            outage: None,
            size: 1,
            calls: 0,
            failed_calls: 0,
            lost_shards: 0,
            disk_trouble: None,
        }
    }
}
