//! Redis Cluster, and a primary with a replica and a sentinel.

use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::process::{Process, eventually, free_port};
use crate::redis::Redis;

/// Three primaries and, if asked for, a replica of the first.
pub struct Cluster {
    /// The primaries, and then the replica.
    pub nodes: Vec<Redis>,
}

/// A primary, its replica, and one sentinel, which knows the primary as `main`.
pub struct Sentinel {
    /// The first primary, and the first replica.
    pub servers: [Redis; 2],
    /// The sentinel's port.
    pub port: u16,
    _process: (Process, TempDir),
}

const PROMPT_SYNC: [&str; 2] = ["--repl-diskless-sync-delay", "0"];

impl Cluster {
    /// Starts one, and waits until it serves.
    pub fn start(with_replica: bool) -> Self {
        let node_timeout = if with_replica { "1500" } else { "15000" };
        let start = |_| {
            let bus = free_port().to_string();
            let options = [
                "--cluster-enabled",
                "yes",
                "--cluster-port",
                &bus,
                "--cluster-node-timeout",
                node_timeout,
                "--cluster-require-full-coverage",
                "no",
            ];
            (Redis::start_with(&[&options[..], &PROMPT_SYNC].concat()), bus.clone())
        };
        let (nodes, buses): (Vec<Redis>, Vec<String>) =
            (0..3 + usize::from(with_replica)).map(start).unzip();
        for (index, node) in nodes.iter().enumerate() {
            node.query::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
        }
        for (node, [first, last]) in
            nodes.iter().zip([["0", "5460"], ["5461", "10922"], ["10923", "16383"]])
        {
            node.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
        }
        for (index, (node, bus)) in nodes.iter().zip(&buses).enumerate() {
            nodes[..index].iter().for_each(|other| {
                other.query(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), bus])
            });
        }
        let has = |node: &Redis, command: &[&str], words: &str| {
            node.query::<String>(command).contains(words)
        };
        let is_whole = |node: &Redis| {
            ["cluster_state:ok", "cluster_slots_ok:16384"]
                .iter()
                .all(|words| has(node, &["CLUSTER", "INFO"], words))
        };
        eventually("the cluster serves", || nodes.iter().all(is_whole));
        if let Some(replica) = nodes.get(3) {
            replica.query::<()>(&["CLUSTER", "REPLICATE", &id(&nodes[0])]);
            eventually("the replica is known", || {
                nodes.iter().all(|node| has(node, &["CLUSTER", "NODES"], "slave"))
                    && is_in_sync(replica)
            });
        }
        Self { nodes }
    }

    /// Which node has a slot at the start.
    pub fn first_owner(slot: u16) -> usize {
        usize::from(slot > 5_460) + usize::from(slot > 10_922)
    }

    /// Its URL, which names only two of the nodes.
    pub fn url(&self) -> String {
        format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", self.nodes[0].port, self.nodes[1].port)
    }

    /// Moves the keys of the first node to the second, and returns their slots, still migrating.
    pub fn begin_resharding(&self) -> Vec<String> {
        let [from, to, ..] = &self.nodes[..] else { unreachable!("there are three") };
        let keys: Vec<String> = from.query(&["KEYS", "*"]);
        let slots: Vec<String> = keys
            .iter()
            .map(|key| from.query::<u16>(&["CLUSTER", "KEYSLOT", key]).to_string())
            .collect();
        for (key, slot) in keys.iter().zip(&slots) {
            to.query::<()>(&["CLUSTER", "SETSLOT", slot, "IMPORTING", &id(from)]);
            from.query::<()>(&["CLUSTER", "SETSLOT", slot, "MIGRATING", &id(to)]);
            from.query::<()>(&["MIGRATE", "127.0.0.1", &to.port.to_string(), key, "0", "5000"]);
        }
        slots
    }

    /// Gives those slots to the second node.
    pub fn finish_resharding(&self, slots: &[String]) {
        for (slot, index) in slots.iter().flat_map(|slot| [1, 0, 2].map(|index| (slot, index))) {
            self.nodes[index].query::<()>(&[
                "CLUSTER",
                "SETSLOT",
                slot,
                "NODE",
                &id(&self.nodes[1]),
            ]);
        }
    }
}

impl Sentinel {
    /// Starts them, and waits until a failover could succeed.
    pub fn start() -> Self {
        let primary = Redis::start_with(&PROMPT_SYNC);
        let replica = Redis::start_with(
            &[&["--replicaof", "127.0.0.1", &primary.port.to_string()][..], &PROMPT_SYNC].concat(),
        );
        eventually("the replica is in sync", || is_in_sync(&replica));
        let folder = TempDir::new().unwrap();
        let (process, port) = Process::serve(|port| {
            let config = format!(
                "bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n",
                primary.port
            );
            std::fs::write(folder.path().join("sentinel.conf"), config).unwrap();
            let mut command = Command::new(crate::redis::program());
            command
                .args(["sentinel.conf", "--sentinel"])
                .current_dir(&folder)
                .stdout(Stdio::null());
            command
        });
        let sentinel = Self { servers: [primary, replica], port, _process: (process, folder) };
        eventually("the sentinel knows the replica", || {
            sentinel
                .ask::<Vec<Vec<String>>>(&["REPLICAS", "main"])
                .concat()
                .windows(2)
                .any(|pair| pair == ["master-link-status", "ok"])
        });
        sentinel
    }

    /// Its URL, which names a sentinel that is down first.
    pub fn url(&self) -> String {
        format!("redis+sentinel://127.0.0.1:{},127.0.0.1:{}/main", free_port(), self.port)
    }

    /// Runs a `SENTINEL` command.
    pub fn ask<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        crate::redis::query(self.port, &[&["SENTINEL"], words].concat())
    }

    /// Whether the sentinel names the first replica as the primary.
    pub fn has_failed_over(&self) -> bool {
        self.ask::<(String, u16)>(&["GET-MASTER-ADDR-BY-NAME", "main"]).1 == self.servers[1].port
    }
}

fn id(node: &Redis) -> String {
    node.query(&["CLUSTER", "MYID"])
}

fn is_in_sync(replica: &Redis) -> bool {
    replica.query::<String>(&["INFO", "replication"]).contains("master_link_status:up")
}
