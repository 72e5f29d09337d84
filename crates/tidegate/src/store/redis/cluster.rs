//! Which node of a Redis Cluster has which slot.

use std::collections::HashMap;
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
const CALM_REFRESH: Duration = Duration::from_secs(10);

pub(super) struct Cluster {
    connector: Arc<Connector>,
    clock: Clock,
    grace: Duration,
    map: RwLock<Map>,
    doubted: Notify,
}

#[derive(Default)]
struct Map {
    /// By slot. Empty until the map has been read.
    owners: Vec<Option<Arc<Link>>>,
    links: HashMap<Server, Arc<Link>>,
    /// Every node that has been heard of, replicas too.
    known: Vec<Server>,
    /// Why the map could not be read the last time.
    failure: Option<RedisFailure>,
}

/// The first and last slot, and the nodes that have them, the primary first.
type SlotRange = (usize, usize, Vec<Server>);

impl Cluster {
    pub(super) fn new(connector: Arc<Connector>, clock: Clock, grace: Duration) -> Self {
        let map = Map { known: connector.url.servers.clone(), ..Map::default() };
        Self { connector, clock, grace, map: map.into(), doubted: Notify::new() }
    }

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

    /// The link that a redirection names. An address with no host is on the host that gave it.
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
        self.doubted.notify_one();
    }

    /// Runs until the task is aborted.
    pub(super) async fn keep_current(&self) {
        loop {
            sleep(RETRY_PAUSE).await;
            for _ in 0..CALM_REFRESH.div_duration_f32(RETRY_PAUSE) as u32 {
                let is_calm = self.map.read().failure.is_none()
                    && self.links().iter().all(|link| link.outage().is_none());
                if !is_calm || timeout(RETRY_PAUSE, self.doubted.notified()).await.is_ok() {
                    break;
                }
            }
            self.refresh().await;
        }
    }

    pub(super) async fn refresh(&self) {
        let (mut candidates, links) = {
            let map = self.map.read();
            (map.known.clone(), map.links.clone())
        };
        candidates.sort_by_key(|server| links.get(server).is_none_or(|link| link.is_down()));
        let mut cause = RedisFailure::NoSlots;
        for server in candidates {
            match within(SHORT_TIMEOUT, self.read_slots(&server, links.get(&server))).await {
                Ok(ranges) => return self.adopt(&ranges, &server),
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
        let ranges = reply?.into_iter().map(|range| slot_range(range, server));
        ranges
            .collect::<Option<Vec<_>>>()
            .filter(|ranges| !ranges.is_empty())
            .ok_or(RedisFailure::NoSlots)
    }

    fn adopt(&self, ranges: &[SlotRange], informant: &Server) {
        let mut map = self.map.write();
        let mut owners = vec![None; CLUSTER_SLOTS];
        for (first, last, nodes) in ranges {
            owners[*first..=*last].fill(Some(self.link_to(&mut map, nodes[0].clone())));
        }
        map.links.retain(|server, link| {
            let is_primary = ranges.iter().any(|(_, _, nodes)| nodes[0] == *server);
            if !is_primary {
                link.retire();
            }
            is_primary
        });
        // The informant goes last, so that a node which is cut off is not the only one believed.
        let mut known: Vec<Server> = Vec::new();
        let heard =
            ranges.iter().flat_map(|(_, _, nodes)| nodes).chain(&self.connector.url.servers);
        for server in heard.filter(|server| *server != informant).chain([informant]) {
            if !known.contains(server) {
                known.push(server.clone());
            }
        }
        (map.owners, map.known, map.failure) = (owners, known, None);
    }

    fn link_to(&self, map: &mut Map, server: Server) -> Arc<Link> {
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

fn slot_range(range: Vec<Value>, asked: &Server) -> Option<SlotRange> {
    let mut items = range.into_iter();
    let mut slot = || redis::from_redis_value::<usize>(items.next()?).ok();
    let (first, last) =
        slot().zip(slot()).filter(|(first, last)| first <= last && *last < CLUSTER_SLOTS)?;
    let node = |node: Value| {
        let mut parts = node.into_sequence().ok()?.into_iter();
        let host = redis::from_redis_value::<Option<String>>(parts.next()?).ok()?;
        server_at(
            &host.unwrap_or_default(),
            redis::from_redis_value(parts.next()?).ok()?,
            Some(asked),
        )
    };
    Some((
        first,
        last,
        items.map(node).collect::<Option<Vec<_>>>().filter(|nodes| !nodes.is_empty())?,
    ))
}

fn server_at(host: &str, port: u16, asked: Option<&Server>) -> Option<Server> {
    match (host, asked) {
        ("", Some(Server::Tcp(host, _))) => Some(Server::Tcp(host.clone(), port)),
        ("", _) => None,
        _ => Some(Server::Tcp(host.into(), port)),
    }
}
