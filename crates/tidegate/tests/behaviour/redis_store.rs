//! What only the Redis store does.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{CounterName, Limiter, Request};
use tidegate_testkit::{Redis, eventually};

use crate::rig::{ALGORITHMS, Rig, client, headers, wait};

const THREE_A_MINUTE: &str = "rule = [{ name = 'r', limit = '3/1m' }]";

async fn node(redis: &Redis, prefix: &str, policy: &str) -> Rig {
    Rig::open(&format!("{policy}\n{}", redis.store_table(prefix))).await
}

/// On Redis's own clock, with a timeout that the test will reach.
async fn impatient_node(redis: &Redis) -> Limiter {
    let store = redis.store_table("shop").replace("20s", "500ms");
    Limiter::from_toml(&format!("{THREE_A_MINUTE}\n{store}")).await.unwrap()
}

async fn remaining(limiter: &Limiter) -> Option<u64> {
    let verdict = limiter.check(&client()).await.unwrap();
    verdict.remaining().filter(|_| verdict.is_allowed())
}

#[tokio::test]
async fn a_prefix_names_the_fleet_and_everything_under_it_expires() {
    let redis = Redis::start();
    let rules = ALGORITHMS.map(|name| {
        format!("{{ name = '{name}', algorithm = '{name}', key = 'bearer', limit = '3/1m' }}")
    });
    let policy = format!("rule = [{}]", rules.join(","));
    let token = headers(&[("authorization", "Bearer s3cret{x}")]);
    for (prefix, left) in [("shop", 2), ("shop", 1), ("blog", 2)] {
        assert_eq!(
            node(&redis, prefix, &policy).await.check(client().headers(&token)).await.remaining(),
            Some(left)
        );
    }
    for key in redis.query::<Vec<String>>(&["KEYS", "*"]) {
        assert!(key.starts_with("shop:") || key.starts_with("blog:"), "{key}");
        assert!((1..=80).contains(&redis.query::<i64>(&["TTL", &key])), "{key}");
        let stored = redis.query::<Vec<Vec<u8>>>(&["HGETALL", &key]).concat();
        assert!(!String::from_utf8_lossy(&stored).contains("s3cret"));
    }
}

#[tokio::test]
async fn a_hash_outlives_its_longest_counter() {
    let redis = Redis::start();
    let policy = "rule = [{ name = 'brief', limit = '9/1s' }, { name = 'long', match = { path = '/x' }, limit = '9/30d' }]";
    let rig = node(&redis, "shop", policy).await;
    assert!(
        rig.allows(client()).await
            && rig.allows(client().path("/x")).await
            && rig.at(60_000).allows(client()).await
    );
    let ttls = redis
        .query::<Vec<String>>(&["KEYS", "*"])
        .into_iter()
        .map(|key| redis.query::<i64>(&["TTL", &key]));
    assert!(ttls.max().unwrap() > 30 * 86_400);
}

#[tokio::test]
async fn waiting_decisions_go_as_one_call_and_a_flood_is_answered_locally() {
    let redis = Redis::start();
    let rig = node(
        &redis,
        "shop",
        "rule = [{ name = 'r', limit = '3/1m' }, { name = 'u', key = 'attr.u', limit = '9/1m' }]",
    )
    .await;
    let calls = || redis.info("cmdstat_evalsha:calls=");
    let before = calls();
    let crowd = (0..1_000u32).map(|address| rig.allows(Request::new().ip(address.to_be_bytes())));
    assert!(join_all(crowd).await.into_iter().all(|allowed| allowed));
    assert!(calls() - before < 100.0);

    assert_eq!(rig.passes(3).await, 3);
    let before = calls();
    for user in 0..2_000 {
        assert_eq!(wait(&rig.check(client().attr("u", &user.to_string())).await), 60_000);
    }
    assert!(calls() - before < 100.0);
}

#[tokio::test]
async fn a_node_adopts_the_recorded_number_of_shards() {
    let redis = Redis::start();
    let first = node(&redis, "shop", THREE_A_MINUTE).await;
    let second =
        Rig::open(&format!("{THREE_A_MINUTE}\n{}shards = 5", redis.store_table("shop"))).await;
    for address in 0..40u32 {
        let request = || Request::new().ip(address.to_be_bytes());
        assert_eq!(
            (first.check(request()).await.remaining(), second.check(request()).await.remaining()),
            (Some(2), Some(1))
        );
    }
}

#[tokio::test]
async fn a_newer_format_is_named_and_left_alone() {
    let redis = Redis::start();
    drop(node(&redis, "shop", THREE_A_MINUTE).await);
    let [first] = &redis.query::<Vec<String>>(&["KEYS", "*:counters:*"])[..] else {
        panic!("one key")
    };
    redis.query::<()>(&["HSET", first, "meta", "\u{2}anything"]);
    let before: Vec<u8> = redis.query(&["DUMP", first]);

    let limiter = impatient_node(&redis).await;
    assert!(limiter.health().outage.unwrap().contains("has format 2"));
    assert_eq!(remaining(&limiter).await, Some(2));
    assert_eq!(
        (
            redis.query::<Vec<u8>>(&["DUMP", first]),
            redis.query::<Vec<String>>(&["KEYS", "*:counters:*"]).len()
        ),
        (before, 1)
    );
}

#[tokio::test]
async fn a_flushed_script_is_loaded_again_and_counts_once() {
    let redis = Redis::start();
    let rig = node(&redis, "shop", THREE_A_MINUTE).await;
    assert_eq!(rig.passes(1).await, 1);
    redis.query::<()>(&["SCRIPT", "FLUSH"]);
    assert_eq!(rig.check(client()).await.remaining(), Some(1));
}

#[tokio::test(flavor = "multi_thread")]
async fn while_redis_is_frozen_memory_decides_and_each_hit_is_charged_once() {
    let redis = Redis::start_freezable();
    let limiter = impatient_node(&redis).await;
    assert_eq!(remaining(&limiter).await, Some(2));

    redis.process.signal("STOP");
    for expected in [Some(1), Some(0), None, None] {
        assert_eq!(
            tokio::time::timeout(Duration::from_secs(10), remaining(&limiter)).await.unwrap(),
            expected
        );
    }
    eventually("all four calls have failed", || limiter.health().store_errors >= 4);
    eventually("the outage is known", || limiter.health().outage.is_some());
    redis.process.signal("CONT");
    eventually("Redis has the local usage", || limiter.health().unsent_counters == 0);
    let counter = CounterName { rule: "r".into(), key: vec!["203.0.113.7".into()], ip: None };
    assert_eq!(limiter.usage(&counter).await.unwrap().used, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_starts_without_redis_and_joins_when_it_can() {
    let mut redis = Redis::start();
    redis.kill();
    let limiter = impatient_node(&redis).await;
    assert!(limiter.health().outage.unwrap().contains("refused"));
    assert_eq!([remaining(&limiter).await, remaining(&limiter).await], [Some(2), Some(1)]);

    redis.restart();
    eventually("Redis has the local usage", || limiter.health().unsent_counters == 0);
    assert_eq!((remaining(&limiter).await, redis.counter_fields()), (Some(0), 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_redis_is_swept_until_it_has_room() {
    let redis = Redis::start();
    let rig =
        Rig::open(&format!("{THREE_A_MINUTE}\n{}shards = 1", redis.store_table("shop"))).await;
    join_all((0..20_000u32).map(|address| rig.allows(Request::new().ip(address.to_be_bytes()))))
        .await;
    redis.query::<()>(&[
        "CONFIG",
        "SET",
        "maxmemory",
        &(redis.info("used_memory:") - 600_000.0).to_string(),
    ]);
    assert_eq!(remaining(&rig.limiter).await, Some(2));
    assert!(rig.limiter.health().outage.unwrap().contains("out of memory"));

    rig.at(61_000);
    eventually("the counters are swept", || redis.counter_fields() < 1_000);
    eventually("the outage is over", || rig.limiter.health().outage.is_none());
    assert_eq!(rig.check(client()).await.remaining(), Some(2));
}
