//! Redis as hosted services run it. Each stand-in is made of real Redis processes.

use futures_util::future::join_all;
use tidegate::{Limiter, Reason, Request, Trail};
use tidegate_testkit::{Redis, Relay, eventually, free_port, store_table};

use crate::rig::{Rig, client, from};
use crate::topologies::use_every_feature;

const RECORDS: &str = "shop:{live}:records";

/// Sends five requests from each of 200 addresses, 40 at a time. Returns how many pass for each.
async fn crowd(node: &Rig) -> Vec<usize> {
    let mut passed = vec![0; 200];
    let addresses: Vec<u32> = (0..200).cycle().take(1_000).collect();
    for callers in addresses.chunks(40) {
        let requests =
            callers.iter().map(|address| node.allows(Request::new().ip(address.to_be_bytes())));
        for (address, is_allowed) in callers.iter().zip(join_all(requests).await) {
            passed[*address as usize] += usize::from(is_allowed);
        }
    }
    passed
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sharded_redis_behind_one_address_is_exact_with_no_setting() {
    let redis = Redis::start_with_all_slots(&[]);
    redis.query::<()>(&["ACL", "SETUSER", "default", "-info", "-config"]);
    let rules = "rule = [{ name = 'r', limit = '2/1h' }, { name = 'site', key = 'global', limit = '9999/1h' }]";
    let node = Rig::open(&format!("{rules}\n{}", redis.store_table("crowd"))).await;
    assert_eq!(crowd(&node).await, [2; 200]);
    let health = node.limiter.health();
    assert_eq!((health.local_decisions, health.store_errors), (0, 0));

    use_every_feature(&redis.store_table("shop"), |entry| redis.query(entry)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sharded_redis_that_does_not_serve_yet_is_probed_again() {
    let redis = Redis::start_with_all_slots(&[]);
    redis.query::<()>(&["ACL", "SETUSER", "default", "-info"]);
    redis.query::<()>(&["CLUSTER", "DELSLOTSRANGE", "0", "16383"]);
    let policy =
        format!("rule = [{{ name = 'r', limit = '2/1h' }}]\n{}", redis.store_table("shop"));
    let node = Rig::open(&policy).await;

    redis.query::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    eventually("Redis serves", || {
        redis.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
    });
    // The last error is reported for three seconds, and the node probes once a second.
    eventually("the outage is over", || node.limiter.health().outage.is_none());
    assert_eq!(crowd(&node).await, [2; 200]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tls_cluster_may_announce_addresses_and_prove_only_its_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let start = |name: &str| {
        let certified = rcgen::generate_simple_self_signed([name.into()]).unwrap();
        let (cert, key) = (path(name), path(&format!("{name}.key")));
        std::fs::write(&cert, certified.cert.pem()).unwrap();
        std::fs::write(&key, certified.signing_key.serialize_pem()).unwrap();
        let port = free_port().to_string();
        let tls = [
            "--tls-port",
            &port,
            "--tls-cert-file",
            &cert,
            "--tls-key-file",
            &key,
            "--tls-ca-cert-file",
            &cert,
        ];
        let redis = Redis::start_with_all_slots(
            &[&tls[..], &["--tls-auth-clients", "no", "--tls-cluster", "yes"]].concat(),
        );
        (redis, port, cert)
    };
    let store = |hosts: &str, authority: &str| {
        store_table(&format!("rediss+cluster://{hosts}"), "shop") + &format!("ca = '{authority}'")
    };

    let (redis, port, cert) = start("localhost");
    use_every_feature(&store(&format!("localhost:{port}"), &cert), |entry| redis.query(entry))
        .await;

    let (_impostor, port, cert) = start("other.test");
    let node = Rig::open(&store(&format!("127.0.0.1:{port},localhost:{port}"), &cert)).await;
    assert!(node.limiter.health().outage.unwrap().contains("certificate"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_forbids_time_in_scripts_is_asked_for_it_outside_them() {
    // The server knows the command by another name, which the relay puts in. A script's call is not relayed.
    let redis = Redis::start_with(&["--rename-command", "TIME", "XIME"]);
    let relay = Relay::editing(redis.port, |bytes| {
        const COMMAND: &[u8] = b"$4\r\nTIME\r\n";
        while let Some(at) = bytes.windows(COMMAND.len()).position(|window| window == COMMAND) {
            bytes[at + 4] = b'X';
        }
    });
    let store = |prefix| store_table(&format!("redis://127.0.0.1:{}", relay.port), prefix);
    let policy = format!("rule = [{{ name = 'r', limit = '3/1h' }}]\n{}", store("clock"));
    let nodes =
        [Limiter::from_toml(&policy).await.unwrap(), Limiter::from_toml(&policy).await.unwrap()];
    for (node, remaining) in nodes.iter().cycle().zip([2, 1, 0]) {
        assert_eq!(node.check(&client()).await.unwrap().remaining(), Some(remaining));
    }
    let wait = nodes[1].check(&client()).await.unwrap().retry_after_secs().unwrap();
    assert!((3_500..=3_601).contains(&wait), "{wait}");
    assert!(nodes.iter().all(|node| node.health().local_decisions == 0));

    use_every_feature(&store("shop"), |entry| redis.query(entry)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_starts_while_redis_is_full_has_the_bans_and_the_fleet_and_gets_unbans() {
    let redis = Redis::start();
    let first = Rig::open(&redis.store_table("shop")).await;
    first.limiter.operator("ana").ban(&["192.0.2.1"], None).await.unwrap();
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);

    let late = Rig { expects_outage: true, ..Rig::open(&redis.store_table("shop")).await };
    assert_eq!(late.reason(from("192.0.2.1")).await, Reason::Banned);
    eventually("it knows of the other node", || late.limiter.health().fleet_size == 2);
    first.limiter.operator("ana").unban("192.0.2.1").await.unwrap();
    eventually("the unban arrives", || late.limiter.ban_count() == 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_flush_the_records_are_put_back_at_the_next_idle_read() {
    let redis = Redis::start();
    let node = Rig::open(&redis.store_table("shop")).await;
    let ban = node.limiter.operator("ana").ban(&["192.0.2.1"], None).await.unwrap().remove(0);
    let reads = || redis.info("cmdstat_xread:calls=");
    let before = reads();
    redis.query::<()>(&["FLUSHALL"]);
    eventually("the ban is back", || redis.query(&["HEXISTS", RECORDS, &ban.id]));
    // Each read waits for a second. The inbox is read too.
    assert!(reads() - before < 7.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn volatile_eviction_spares_the_records_and_the_trail_and_lost_usage_is_counted() {
    let redis = Redis::start_with(&["--maxmemory-policy", "volatile-lru"]);
    let node = Rig::open(&format!(
        "rule = [{{ name = 'r', limit = '9/1h' }}]\n{}shards = 1",
        redis.store_table("shop")
    ))
    .await;
    let hour = Some(std::time::Duration::from_secs(3_600));
    node.limiter.operator("ana").ban(&["192.0.2.1"], hour).await.unwrap();
    assert_eq!(node.passes(1).await, 1);
    let [counters] = &redis.query::<Vec<String>>(&["KEYS", "*:counters:*"])[..] else {
        panic!("one shard")
    };
    let progress = || redis.query::<Vec<u8>>(&["HGET", counters, "sweep"]);
    let before = progress();
    node.at(5_000);
    eventually("the shard is swept again", || progress() != before);
    assert_eq!(node.limiter.health().lost_shards, 0);

    // Redis evicts all that it may.
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    eventually("the counter is evicted", || redis.counter_fields() == 0);
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
    eventually("the loss is noticed", || node.limiter.health().lost_shards > 0);

    drop(node);
    let later = Rig::open(&redis.store_table("shop")).await;
    assert_eq!(later.reason(from("192.0.2.1")).await, Reason::Banned);
    assert_eq!(later.limiter.audit(Trail::Operators, None, 9).await.unwrap().items.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_an_earlier_version_gave_an_expiry_lose_it() {
    let redis = Redis::start();
    let node = Rig::open(&redis.store_table("shop")).await;
    let hour = Some(std::time::Duration::from_secs(3_600));
    node.limiter.operator("ana").ban(&["192.0.2.1"], hour).await.unwrap();
    drop(node);
    let keys = ["records", "expiries", "audit:operators", "secrets"]
        .map(|name| format!("shop:{{live}}:{name}"));
    for key in &keys {
        assert!(redis.query::<bool>(&["EXPIRE", key, "86400"]), "{key}");
    }

    let _node = Rig::open(&redis.store_table("shop")).await;
    assert_eq!(keys.map(|key| redis.query::<i64>(&["TTL", &key])), [-1; 4]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_of_the_wrong_type_affects_only_its_own_shard_and_is_named() {
    let redis = Redis::start();
    let policy =
        format!("rule = [{{ name = 'r', limit = '2/1h' }}]\n{}", redis.store_table("shop"));
    let node = Rig::open(&policy).await;
    assert_eq!(crowd(&node).await, [2; 200]);
    let [broken] = &redis.query::<Vec<String>>(&["KEYS", "*:counters:0:*"])[..] else {
        panic!("one key")
    };
    let in_shard = redis
        .query::<Vec<Vec<u8>>>(&["HKEYS", broken])
        .iter()
        .filter(|field| field.len() == 14)
        .count();
    redis.query::<()>(&["SET", broken, "text"]);

    // These requests are new to the node, so it cannot repeat a refusal.
    node.reload("rule = [{ name = 'r', limit = '3/1h' }]");
    assert_eq!(crowd(&node).await, [1; 200]);
    assert_eq!(node.limiter.health().local_decisions, 5 * in_shard as u64);
    for node in [&node, &Rig::open(&policy).await] {
        assert!(
            node.limiter
                .store_warnings()
                .await
                .concat()
                .contains(&format!("the key {broken} holds"))
        );
    }

    redis.query::<()>(&["DEL", broken]);
    let is_named = || {
        tokio::runtime::Handle::current()
            .block_on(node.limiter.store_warnings())
            .concat()
            .contains(broken)
    };
    tokio::task::block_in_place(|| eventually("the key is no longer named", || !is_named()));
}
