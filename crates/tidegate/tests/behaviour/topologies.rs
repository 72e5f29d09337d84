//! Cluster, Sentinel, TLS, Unix sockets and ACLs.

use futures_util::future::join_all;
use tidegate::{Reason, Report, Request};
use tidegate_testkit::{Cluster, Redis, Sentinel, eventually, free_port, store_table};

use crate::rig::{Rig, client, from};

const RULES: &str = "rule = [{ name = 'r', failure = true, limit = '2/10m', ban = '1h' }, { name = 'user', key = 'attr.user', limit = '50/1m' },
                             { name = 'site', key = 'global', limit = '100/1m', when = { signal.requests_per_second = '> 1e9', limit = 1 } }]";

fn store(url: &str, more: &str) -> String {
    store_table(url, "shop") + more
}

/// Counters, tickets, bans, the audit trail, heartbeats, measured signals and the inbox.
pub(crate) async fn use_every_feature(store: &str, write_inbox: impl Fn(&[&str])) {
    let policy = format!("{RULES}\n{store}");
    let nodes = [Rig::open(&policy).await, Rig::open(&policy).await];
    let request = || client().attr("user", "alice");
    for report in [Report::Success, Report::Failure, Report::Failure] {
        assert_eq!(nodes[1].report(&nodes[0].ticket(request()).await, report).await, Ok(None));
    }
    assert_eq!(
        (nodes[0].reason(request()).await, nodes[1].bans().await.len()),
        (Reason::Banned, 1)
    );
    write_inbox(&["XADD", "shop:inbox", "*", "action", "unban", "subject", "203.0.113.7"]);
    eventually("the ban is lifted", || {
        nodes
            .iter()
            .all(|node| node.limiter.ban_count() == 0 && node.limiter.health().fleet_size == 2)
    });
    assert_eq!(nodes[1].check(request()).await.remaining(), Some(46));
    assert_eq!(
        nodes[1].limiter.audit(tidegate::Trail::Rules, None, 9).await.unwrap().items.len(),
        1
    );
    let signals = || {
        tokio::runtime::Handle::current()
            .block_on(nodes[0].limiter.signals(None, 9))
            .unwrap()
            .items
            .len()
    };
    tokio::task::block_in_place(|| eventually("the fleet measures itself", || signals() == 4));
    nodes[0].limiter.close().await.unwrap();
    assert!(nodes.iter().all(|node| node.limiter.health().memory_keys == 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_feature_works_on_a_cluster_and_behind_sentinels() {
    let cluster = Cluster::start(false);
    let slot: u16 = cluster.nodes[0].query(&["CLUSTER", "KEYSLOT", "shop:inbox"]);
    let owner = &cluster.nodes[Cluster::first_owner(slot)];
    use_every_feature(&store(&cluster.url(), ""), |entry| owner.query(entry)).await;
    let single = Rig::open(&cluster.nodes[0].store_table("shop")).await;
    assert!(single.limiter.health().outage.unwrap().contains("write redis+cluster://"));

    let sentinel = Sentinel::start();
    use_every_feature(&store(&sentinel.url(), ""), |entry| sentinel.servers[0].query(entry)).await;
    let replica = Rig::open(&sentinel.servers[1].store_table("shop")).await;
    assert!(replica.limiter.health().outage.unwrap().contains("read-only replica"));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_feature_works_on_a_unix_socket_with_the_acl_in_the_manual() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("redis.sock").display().to_string();
    let redis = Redis::start_with(&["--unixsocket", &socket]);
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/redis.md"))
            .unwrap();
    let acl = manual.split_once("```text\n").unwrap().1.split_once("```").unwrap().0;
    redis.query::<()>(&acl.split_whitespace().collect::<Vec<_>>());
    use_every_feature(&store(&format!("redis+unix://tidegate:PASSWORD@{socket}"), ""), |entry| {
        redis.query(entry)
    })
    .await;
    assert_eq!(redis.query::<Vec<redis::Value>>(&["ACL", "LOG"]), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_feature_works_over_tls_with_a_client_certificate_and_a_stranger_is_not_trusted() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    for name in ["server", "client"] {
        let mut parameters = rcgen::CertificateParams::new(["localhost".into()]).unwrap();
        parameters.distinguished_name.push(rcgen::DnType::CommonName, name);
        let key = rcgen::KeyPair::generate().unwrap();
        std::fs::write(path(name), parameters.self_signed(&key).unwrap().pem()).unwrap();
        std::fs::write(path(&format!("{name}.key")), key.serialize_pem()).unwrap();
    }
    let port = free_port().to_string();
    let redis = Redis::start_with(&[
        "--tls-port",
        &port,
        "--tls-cert-file",
        &path("server"),
        "--tls-key-file",
        &path("server.key"),
        "--tls-ca-cert-file",
        &path("client"),
    ]);
    let trusting = |authority| {
        let files = format!(
            "ca = '{}'\ntls = {{ cert = '{}', key = '{}' }}",
            path(authority),
            path("client"),
            path("client.key")
        );
        store(&format!("rediss://localhost:{port}"), &files)
    };
    use_every_feature(&trusting("server"), |entry| redis.query(entry)).await;
    assert!(
        Rig::open(&trusting("client"))
            .await
            .limiter
            .health()
            .outage
            .unwrap()
            .contains("certificate")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_cluster_rules_on_different_keys_hold_while_slots_move_and_a_dead_node_has_only_its_own()
 {
    let mut cluster = Cluster::start(false);
    let rules = "rule = [{ name = 'site', key = 'global', limit = '1000/1m' }, { name = 'address', limit = '50/1m', algorithm = 'sliding-log' },
                         { name = 'user', key = 'attr.user', limit = '2/1m' }]";
    let node = Rig {
        expects_outage: true,
        ..Rig::open(&format!("{rules}\n{}", store(&cluster.url(), ""))).await
    };
    let users: Vec<String> = (0..20).map(|user| user.to_string()).collect();
    let round = async || {
        let mut passed = 0;
        for user in &users {
            passed += join_all((0..5).map(|_| node.allows(client().attr("user", user))))
                .await
                .into_iter()
                .filter(|allowed| *allowed)
                .count();
        }
        passed
    };
    let address = |number: u32| Request::new().ip(number.to_be_bytes());
    join_all((0..200).map(|number| node.allows(address(number)))).await;
    assert!(cluster.nodes.iter().all(|server| server.counter_fields() > 60), "the load is spread");

    let slots = cluster.begin_resharding();
    assert_eq!(round().await, 40);
    cluster.finish_resharding(&slots);
    assert_eq!(round().await, 0);
    let left: Vec<u64> = node
        .check(client().attr("user", "new").cost(0))
        .await
        .standings()
        .iter()
        .map(|standing| standing.remaining())
        .collect();
    assert_eq!((left, node.limiter.health().memory_keys), (vec![2, 10, 760], 0));

    cluster.nodes[2].kill();
    node.reload("rule = [{ name = 'address', limit = '50/1m', algorithm = 'sliding-log' }]");
    let verdicts = join_all((0..200).map(|number| node.check(address(number)))).await;
    let in_redis = verdicts.iter().filter(|verdict| verdict.remaining() == Some(48)).count();
    assert!(
        (100..170).contains(&in_redis) && node.limiter.health().memory_keys == 200 - in_redis,
        "{in_redis}"
    );
    assert!(node.allows(from("192.0.2.1")).await);
}
