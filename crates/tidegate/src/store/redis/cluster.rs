//! Which node of a Redis Cluster has which slot.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use redis::Value;
use tidegate_core::policy::Server;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::connector::{Connector, RETRY_PAUSE, SHORT_TIMEOUT, within};
use super::failure::RedisFailure;
use super::layout::CLUSTER_SLOTS;
use super::link::{Link, Target};
use crate::clock::Clock;

/// How often the map is read while all is well. Redirections keep it right in between.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);

/// A Redis Cluster's map of slots, with a link to each primary.
pub(super) struct Cluster {
    connector: Arc<Connector>,
    clock: Clock,
    grace: Duration,
    map: RwLock<SlotMap>,
    refresh_wanted: Notify,
}

#[derive(Default)]
struct SlotMap {
    /// The primary of each slot. It is empty until the map has been read.
    owners: Vec<Option<Arc<Link>>>,
    links: HashMap<Server, Arc<Link>>,
    /// Every node that has been heard of, replicas too.
    known: Vec<Server>,
    /// Why the map could not be read the last time.
    failure: Option<RedisFailure>,
}

/// One entry of the reply to `CLUSTER SLOTS`.
struct SlotRange {
    slots: RangeInclusive<usize>,
    /// The nodes that have these slots, the primary first. There is at least one.
    nodes: Vec<Server>,
}

impl Cluster {
    pub(super) fn new(connector: Arc<Connector>, clock: Clock, grace: Duration) -> Self {
        let map = SlotMap { known: connector.url.servers.clone(), ..SlotMap::default() };
        Self { connector, clock, grace, map: map.into(), refresh_wanted: Notify::new() }
    }

    /// Returns the link to the primary that has `slot`.
    pub(super) fn owner(&self, slot: u16) -> Result<Arc<Link>, RedisFailure> {
        let map = self.map.read();
        let owner = map.owners.get(usize::from(slot)).cloned().flatten();
        owner.ok_or_else(|| map.failure.clone().unwrap_or(RedisFailure::SlotWithoutNode(slot)))
    }

    pub(super) fn links(&self) -> Vec<Arc<Link>> {
        let mut links: Vec<_> = self.map.read().links.values().cloned().collect();
        links.sort_by(|a, b| a.name.cmp(&b.name));
        links
    }

    /// Returns the link to the `address` that a redirection names, and records it as the owner of
    /// any `moved_slot`. An address with no host is on the host that gave it.
    pub(super) fn follow(
        &self,
        from: &Arc<Link>,
        address: &str,
        moved_slot: Option<u16>,
    ) -> Option<Arc<Link>> {
        let (host, port) = address.rsplit_once(':')?;
        let mut map = self.map.write();
        let asked = map
            .links
            .iter()
            .find(|(_, link)| Arc::ptr_eq(link, from))
            .map(|(server, _)| server.clone());
        let link = self.link_to(&mut map, server_at(host, port.parse().ok()?, asked.as_ref())?);
        if let Some(owner) = moved_slot.and_then(|slot| map.owners.get_mut(usize::from(slot))) {
            *owner = Some(link.clone());
            self.doubt();
        }
        Some(link)
    }

    /// Asks for the map to be read again soon.
    pub(super) fn doubt(&self) {
        self.refresh_wanted.notify_one();
    }

    /// Reads the map again at intervals, and soon after any trouble. It runs until the task is
    /// aborted.
    pub(super) async fn keep_current(&self) {
        loop {
            sleep(RETRY_PAUSE).await;
            for _ in 0..REFRESH_INTERVAL.div_duration_f32(RETRY_PAUSE) as u32 {
                let is_healthy = self.map.read().failure.is_none()
                    && self.links().iter().all(|link| link.outage().is_none());
                if !is_healthy || timeout(RETRY_PAUSE, self.refresh_wanted.notified()).await.is_ok()
                {
                    break;
                }
            }
            self.refresh().await;
        }
    }

    /// Reads the map from the first known node that answers.
    pub(super) async fn refresh(&self) {
        let mut candidates = self.map.read().known.clone();
        let links = self.map.read().links.clone();
        candidates.sort_by_key(|server| links.get(server).is_none_or(|link| link.is_down()));
        let mut cause = RedisFailure::NoSlots;
        for server in candidates {
            match within(SHORT_TIMEOUT, self.read_slots(&server, links.get(&server))).await {
                Ok(ranges) => return self.replace_slots(&ranges, &server),
                Err(error) => cause = RedisFailure::AtNode(server, error.into()),
            }
        }
        if self.map.write().failure.replace(cause.clone()).is_none() {
            tracing::warn!("cannot read the cluster's slots from any node: {cause}");
        }
    }

    async fn read_slots(
        &self,
        server: &Server,
        link: Option<&Arc<Link>>,
    ) -> Result<Vec<SlotRange>, RedisFailure> {
        let mut connection = match link.and_then(|link| link.healthy_session()) {
            Some(session) => session.connection,
            None => self.connector.connect(server).await?,
        };
        let reply = redis::cmd("CLUSTER")
            .arg("SLOTS")
            .query_async::<Vec<Vec<Value>>>(&mut connection)
            .await;
        let ranges = reply?.into_iter().map(|range| parse_slot_range(range, server));
        ranges
            .collect::<Option<Vec<_>>>()
            .filter(|ranges| !ranges.is_empty())
            .ok_or(RedisFailure::NoSlots)
    }

    fn replace_slots(&self, ranges: &[SlotRange], answered_by: &Server) {
        let mut map = self.map.write();
        let mut owners = vec![None; CLUSTER_SLOTS];
        for SlotRange { slots, nodes } in ranges {
            owners[slots.clone()].fill(Some(self.link_to(&mut map, nodes[0].clone())));
        }
        map.links.retain(|server, link| {
            let is_primary = ranges.iter().any(|range| range.nodes[0] == *server);
            if !is_primary {
                link.retire();
            }
            is_primary
        });
        // The node that answered is asked last next time, so that a node which is cut off is not
        // the only one believed.
        let mut known: Vec<Server> = Vec::new();
        let named = ranges.iter().flat_map(|range| &range.nodes).chain(&self.connector.url.servers);
        for server in named.filter(|server| *server != answered_by).chain([answered_by]) {
            if !known.contains(server) {
                known.push(server.clone());
            }
        }
        map.owners = owners;
        map.known = known;
        map.failure = None;
    }

    /// Returns the link to `server`, and starts it if there is none.
    fn link_to(&self, map: &mut SlotMap, server: Server) -> Arc<Link> {
        let start = |server: &Server| {
            Link::start(
                format!("the cluster's node {server}"),
                Target::Fixed(server.clone()),
                self.connector.clone(),
                self.clock.clone(),
                self.grace,
            )
        };
        map.links.entry(server).or_insert_with_key(start).clone()
    }
}

/// Parses one entry of the reply to `CLUSTER SLOTS`, which the server `asked` gave.
fn parse_slot_range(range: Vec<Value>, asked: &Server) -> Option<SlotRange> {
    let mut items = range.into_iter();
    let mut slot = || redis::from_redis_value::<usize>(items.next()?).ok();
    let first = slot()?;
    let last = slot().filter(|last| (first..CLUSTER_SLOTS).contains(last))?;
    let node = |node: Value| {
        let mut parts = node.into_sequence().ok()?.into_iter();
        let host = redis::from_redis_value::<Option<String>>(parts.next()?).ok()?;
        server_at(
            &host.unwrap_or_default(),
            redis::from_redis_value(parts.next()?).ok()?,
            Some(asked),
        )
    };
    let nodes: Vec<Server> = items.map(node).collect::<Option<_>>()?;
    (!nodes.is_empty()).then_some(SlotRange { slots: first..=last, nodes })
}

/// Returns the server at `host` and `port`. An empty host stands for that of the server `asked`.
fn server_at(host: &str, port: u16, asked: Option<&Server>) -> Option<Server> {
    match (host, asked) {
        ("", Some(Server::Tcp(host, _))) => Some(Server::Tcp(host.clone(), port)),
        ("", _) => None,
        _ => Some(Server::Tcp(host.into(), port)),
    }
}
