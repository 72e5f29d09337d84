//! The fleet, as Redis keeps it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidegate_core::records::Mask;
use tokio::runtime::Handle;

use super::client::{Client, RedisStore};
use super::inbox::keep_reading_inbox;
use super::records::json_or_empty;
use super::saved_copy::SavedCopy;
use super::saving::save;
use super::scripts::NODES;
use crate::stats::history::FrameId;
use crate::stats::{Node, Traffic};
use crate::steady_time::Jumps;
use crate::store::counters::BoxFuture;
use crate::store::error::StoreError;
use crate::store::fleet::{Fleet, FleetFrames, FleetStatus, InboxHandler};
use crate::store::records::Change;

impl Fleet for RedisStore {
    fn now(&self) -> u64 {
        self.client.now()
    }

    fn clock_jumps(&self) -> Jumps {
        self.client.router.clock_jumps()
    }

    fn runtime(&self) -> &Handle {
        &self.runtime
    }

    fn status(&self) -> FleetStatus {
        let client = &self.client;
        FleetStatus {
            outage: client.router.outage(),
            size: client.fleet_size.load(Relaxed),
            calls: client.calls.load(Relaxed),
            failed_calls: client.failed_calls.load(Relaxed),
            lost_shards: client.lost_shards.load(Relaxed),
            disk_trouble: client.saved_copy.as_ref().and_then(SavedCopy::trouble),
        }
    }

    fn set_size(&self, nodes: u64) {
        if self.client.fleet_size.swap(nodes, Relaxed) != nodes {
            self.client.note_unsaved_change();
        }
    }

    fn warnings(&self) -> BoxFuture<'_, Vec<String>> {
        Box::pin(self.client.router.warnings())
    }

    fn announce<'a>(
        &'a self,
        node: Option<&'a Node>,
        within: Duration,
    ) -> BoxFuture<'a, Result<Vec<Node>, StoreError>> {
        Box::pin(self.client.announce(node.map_or("", |node| &node.id), node, within))
    }

    fn leave<'a>(&'a self, node: &'a Node) -> BoxFuture<'a, ()> {
        Box::pin(async {
            save(&self.client).await;
            // If this fails, the node is forgotten a few seconds later.
            drop(self.client.announce(&node.id, None, Duration::ZERO).await);
        })
    }

    fn publish_signals(&self, signals: Vec<Change>) -> BoxFuture<'_, ()> {
        // If this fails, the next heartbeat has newer values.
        Box::pin(async move { drop(self.client.commit(&signals).await) })
    }

    fn flush_pending_writes(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.client.flush_pending_writes())
    }

    fn send_traffic<'a>(&'a self, traffic: &'a Traffic) -> BoxFuture<'a, ()> {
        Box::pin(self.client.send_traffic(traffic))
    }

    fn frames<'a>(
        &'a self,
        charted: &'a [FrameId],
        ranked: &'a [FrameId],
    ) -> BoxFuture<'a, Result<FleetFrames, StoreError>> {
        Box::pin(self.client.frames(charted, ranked))
    }

    fn notes<'a>(&'a self, slots: &'a [u64]) -> BoxFuture<'a, Result<Vec<String>, StoreError>> {
        Box::pin(self.client.notes(slots))
    }

    fn read_inbox(&self, handler: Arc<dyn InboxHandler>) -> BoxFuture<'_, ()> {
        Box::pin(async move { keep_reading_inbox(&self.client, &*handler).await })
    }
}

impl Client {
    /// Stores `node` under `id`, or with no node removes that id. Returns the nodes that have been
    /// heard from `within` that time. It also replaces this node's mask with the fleet's.
    pub(super) async fn announce(
        &self,
        id: &str,
        node: Option<&Node>,
        within: Duration,
    ) -> Result<Vec<Node>, StoreError> {
        let layout = &self.layout;
        let mut call = NODES.call(&[
            &layout.nodes,
            &layout.secrets,
            &layout.records,
            &layout.expiries,
            &layout.operators_trail,
            &layout.rules_trail,
        ]);
        let own_secret = *self.mask.load().secret();
        call.arg(id).arg(json_or_empty(node)).arg(within.as_millis() as u64).arg(&own_secret);
        call.arg(self.now());
        let reply: Vec<Vec<u8>> = self.eval(&layout.nodes, &NODES, &call).await?;

        let mut reply = reply.iter();
        let secret = reply.next().and_then(|secret| secret.as_array());
        if let Some(secret) = secret.filter(|secret| **secret != own_secret) {
            self.mask.store(Arc::new(Mask::new(*secret)));
        }
        Ok(reply.filter_map(|node| serde_json::from_slice(node).ok()).collect())
    }
}
