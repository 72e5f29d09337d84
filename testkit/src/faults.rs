//! Things that go wrong with Redis, on real processes.

use crate::process::eventually;
use crate::redis::Redis;
use crate::relay::Relay;
use crate::topology::{Cluster, Sentinel};

/// One way for Redis to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is killed, and comes back with its data.
    Kill,
    /// It is stopped with its sockets open.
    Freeze,
    /// It is killed, and comes back empty.
    RestartEmpty,
    /// Bytes are lost in silence, both ways.
    PacketLoss,
    /// The primary is killed, and a sentinel promotes its replica.
    SentinelFailover,
    /// A sentinel promotes the replica, and demotes a primary that is alive.
    SentinelDemotion,
    /// One of a cluster's primaries is killed, and its replica takes over.
    ClusterFailover,
    /// `CLUSTER FAILOVER` demotes a primary that keeps its connections.
    ClusterDemotion,
    /// A third of the slots move.
    Resharding,
    /// It is out of memory, under `noeviction`.
    Full,
    /// `SCRIPT FLUSH`.
    ScriptFlush,
}

/// The servers for one fault.
pub(crate) enum Stage {
    Single(Redis, Option<Relay>),
    Sentinel(Sentinel),
    Cluster(Cluster, Vec<String>),
}

impl Fault {
    /// Every one.
    pub const ALL: [Self; 11] = [
        Self::Kill,
        Self::Freeze,
        Self::RestartEmpty,
        Self::PacketLoss,
        Self::SentinelFailover,
        Self::SentinelDemotion,
        Self::ClusterFailover,
        Self::ClusterDemotion,
        Self::Resharding,
        Self::Full,
        Self::ScriptFlush,
    ];

    /// The most that a fleet may admit in a period that spans the fault, if no node saw more than `left` of the limit unused.
    pub(crate) fn bound(self, limit: u64, nodes: u64, left: u64) -> u64 {
        let shares = nodes * left.div_ceil(nodes);
        match self {
            Self::Resharding | Self::ScriptFlush => limit,
            Self::RestartEmpty
            | Self::SentinelFailover
            | Self::SentinelDemotion
            | Self::ClusterFailover => 2 * limit + shares,
            _ => limit + shares,
        }
    }
}

impl Stage {
    pub(crate) fn set(fault: Fault) -> Self {
        match fault {
            Fault::SentinelFailover | Fault::SentinelDemotion => Self::Sentinel(Sentinel::start()),
            Fault::ClusterFailover | Fault::ClusterDemotion => {
                Self::Cluster(Cluster::start(true), Vec::new())
            }
            Fault::Resharding => Self::Cluster(Cluster::start(false), Vec::new()),
            Fault::Freeze => Self::Single(Redis::start_freezable(), None),
            _ => {
                let redis = Redis::start();
                let relay = (fault == Fault::PacketLoss).then(|| Relay::before(redis.port));
                Self::Single(redis, relay)
            }
        }
    }

    pub(crate) fn url(&self) -> String {
        match self {
            Self::Single(_, Some(relay)) => format!("redis://127.0.0.1:{}", relay.port),
            Self::Single(redis, None) => redis.url(),
            Self::Sentinel(sentinel) => sentinel.url(),
            Self::Cluster(cluster, _) => cluster.url(),
        }
    }

    pub(crate) fn strike(&mut self, fault: Fault) {
        match (self, fault) {
            (Self::Single(_, Some(relay)), _) => relay.lose(true, true),
            (Self::Single(redis, _), Fault::Freeze) => redis.process.signal("STOP"),
            (Self::Single(redis, _), Fault::Full) => {
                redis.query(&["CONFIG", "SET", "maxmemory", "1"])
            }
            (Self::Single(redis, _), Fault::ScriptFlush) => redis.query(&["SCRIPT", "FLUSH"]),
            (Self::Single(redis, _), _) => {
                if fault == Fault::Kill {
                    redis.query::<()>(&["SAVE"]);
                }
                redis.kill();
            }
            (Self::Sentinel(sentinel), Fault::SentinelFailover) => sentinel.servers[0].kill(),
            (Self::Sentinel(sentinel), _) => sentinel.ask(&["FAILOVER", "main"]),
            (Self::Cluster(cluster, _), Fault::ClusterFailover) => cluster.nodes[0].kill(),
            (Self::Cluster(cluster, _), Fault::ClusterDemotion) => {
                cluster.nodes[3].query(&["CLUSTER", "FAILOVER"])
            }
            (Self::Cluster(cluster, slots), _) => *slots = cluster.begin_resharding(),
        }
    }

    /// Returns when Redis is back.
    pub(crate) fn mend(&mut self, fault: Fault) {
        match (self, fault) {
            (Self::Single(_, Some(relay)), _) => relay.lose(false, false),
            (Self::Single(redis, _), Fault::Freeze) => redis.process.signal("CONT"),
            (Self::Single(redis, _), Fault::Full | Fault::ScriptFlush) => {
                redis.query(&["CONFIG", "SET", "maxmemory", "0"])
            }
            (Self::Single(redis, _), _) => redis.restart(),
            (Self::Sentinel(sentinel), _) => {
                eventually("the sentinel has a new primary", || sentinel.has_failed_over())
            }
            (Self::Cluster(cluster, slots), Fault::Resharding) => cluster.finish_resharding(slots),
            (Self::Cluster(cluster, _), _) => {
                eventually("the replica is promoted", || {
                    cluster.nodes[3]
                        .query::<String>(&["INFO", "replication"])
                        .contains("role:master")
                });
            }
        }
    }
}
