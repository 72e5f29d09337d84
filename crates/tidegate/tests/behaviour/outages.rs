//! `on_outage`, and connections that fail.

use std::task::Poll;
use std::time::Duration;

use tidegate::{Limiter, Reason, Report};
use tidegate_testkit::{Redis, Relay, eventually};

use crate::rig::{ALGORITHMS, Rig, client, from, wait};

/// A fleet of two whose Redis is about to fail.
pub(crate) async fn fleet(redis: &Redis, policy: &str) -> [Rig; 2] {
    let policy = format!("{policy}\n{}", redis.store_table("shop"));
    let nodes = [Rig::open(&policy).await, Rig::open(&policy).await];
    eventually("the nodes know of each other", || {
        nodes.iter().all(|node| node.limiter.health().fleet_size == 2)
    });
    nodes.map(|node| Rig { expects_outage: true, ..node })
}

#[tokio::test(flavor = "multi_thread")]
async fn each_node_enforces_its_share_known_refusals_stay_and_a_share_starts_no_ban() {
    let mut redis = Redis::start();
    let rules = ALGORITHMS.map(|name| format!("[[rule]]\nname = '{name}'\nmatch.path = '/{name}'\nalgorithm = '{name}'\nlimit = '9/1h'\n"));
    let login =
        "[[rule]]\nname = 'r'\nmatch.path = '/login'\nfailure = true\nlimit = '5/10m'\nban = '1h'
         [[rule]]\nname = 'fast'\nmatch.path = '/fast'\nlimit = '4/1h'\nban = '1h'";
    let [node, _other] = fleet(&redis, &(rules.concat() + login)).await;
    let exhausted = || from("192.0.2.1").path("/sliding-log");
    assert!(node.allows(exhausted().cost(9)).await && !node.allows(exhausted()).await);

    redis.kill();
    assert_eq!(wait(&node.at(5_000).check(exhausted()).await), 3_595_000);
    for path in ALGORITHMS.map(|name| format!("/{name}")) {
        for expected in
            [Reason::Ok, Reason::Ok, Reason::Ok, Reason::Ok, Reason::Ok, Reason::Limited]
        {
            assert_eq!(node.reason(client().path(&path)).await, expected, "{path}");
        }
        assert!(
            node.allows(from("192.0.2.2").path(&path).cost(8)).await,
            "a cost that fits the whole fits a share"
        );
    }
    for expected in [Reason::Ok, Reason::Ok, Reason::Limited] {
        assert_eq!(node.reason(client().path("/fast")).await, expected);
    }
    // Typos lock nobody out before the whole count.
    node.fail(4, client().path("/login")).await;
    assert!(node.attempt(client().path("/login"), Report::Success).await.is_allowed());
    assert_eq!(node.limiter.ban_count(), 0);
    assert_eq!(node.limiter.health().local_decisions, 1 + 5 * 7 + 3 + 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_whose_share_is_the_whole_count_still_bans() {
    let mut redis = Redis::start();
    let rule = "rule = [{ name = 'r', failure = true, limit = '1/10m', ban = '1h' }]";
    let [node, _other] = fleet(&redis, rule).await;
    redis.kill();
    node.fail(1, client()).await;
    assert_eq!(node.reason(client()).await, Reason::Banned);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_has_spent_its_count_gets_nothing_more_and_others_share_the_rest() {
    let mut redis = Redis::start();
    let rules = ALGORITHMS.map(|name| {
        format!("[[rule]]\nname = '{name}'\nmatch.path = '/{name}'\nalgorithm = '{name}'\nlimit = '10/1h'\n")
    });
    let login = "[[rule]]\nname = 'r'\nmatch.path = '/login'\nfailure = true\nlimit = '5/10m'";
    let nodes = fleet(&redis, &(rules.concat() + login)).await;
    let paths = ALGORITHMS.map(|name| format!("/{name}"));
    for (path, node) in paths.iter().flat_map(|path| [path; 10]).zip(nodes.iter().cycle()) {
        assert!(node.allows(from("192.0.2.1").path(path)).await);
    }
    for node in nodes.iter().cycle().take(5) {
        node.fail(1, client().path("/login")).await;
    }
    for path in &paths {
        assert!(nodes[0].allows(client().path(path).cost(6)).await);
    }

    redis.kill();
    for node in &nodes {
        assert_eq!(node.reason(client().path("/login")).await, Reason::Limited);
        for path in &paths {
            assert_eq!(node.reason(from("192.0.2.1").path(path)).await, Reason::Limited, "{path}");
        }
    }
    for path in &paths {
        assert!(nodes[0].allows(client().path(path).cost(2)).await, "{path}");
        let refusal = nodes[0].check(client().path(path)).await;
        assert_eq!(
            wait(&refusal),
            5_000,
            "{path}: only the share is used, and Redis may be back soon"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_restarts_during_an_outage_keeps_its_records_and_the_fleets_size() {
    let (mut redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
    let policy = format!(
        "rule = [{{ name = 'r', limit = '4/1h' }}, {{ name = 'trap', match.path = '/trap', limit = '0/1m', ban = '1h' }}]
         {}state_dir = '{}'",
        redis.store_table("shop"),
        folder.path().display()
    );
    let open = async || Rig { expects_outage: true, ..Rig::open(&policy).await };
    let nodes = [open().await, open().await];
    eventually("the nodes know of each other", || {
        nodes.iter().all(|node| node.limiter.health().fleet_size == 2)
    });
    nodes[0].limiter.operator("ana").ban(&["192.0.2.1"], None).await.unwrap();
    nodes[0].set(Some("192.0.2.2"), "70", None).await;
    let [first, second] = nodes;
    second.limiter.close().await.unwrap();
    drop(second);

    redis.kill();
    assert_eq!(first.reason(from("192.0.2.3").path("/trap")).await, Reason::Banned);
    first.limiter.close().await.unwrap();
    drop(first);
    let nodes = [open().await, open().await];
    for node in &nodes {
        for banned in ["192.0.2.1", "192.0.2.3"] {
            assert_eq!(node.reason(from(banned)).await, Reason::Banned, "{banned}");
        }
        assert!(node.allows(from("192.0.2.2").cost(30)).await);
        assert_eq!(node.passes(9).await, 2);
    }

    redis.restart();
    eventually("Redis has all three", || {
        redis.query::<u32>(&["HLEN", "shop:{live}:records"]) == 3 + 3
    });

    // A ban that Redis never got is also sent by a node that finds Redis up.
    let [node, other] = nodes;
    drop(other);
    redis.kill();
    assert_eq!(node.reason(from("192.0.2.4").path("/trap")).await, Reason::Banned);
    node.limiter.close().await.unwrap();
    drop(node);
    redis.restart();
    assert_eq!(open().await.reason(from("192.0.2.4")).await, Reason::Banned);
}

#[tokio::test]
async fn a_node_that_is_paused_does_not_blame_redis() {
    let redis = Redis::start();
    let store = redis.store_table("shop").replace("20s", "600ms");
    let policy = format!("rule = [{{ name = 'r', limit = '9/1h' }}]\n{store}");
    let limiter = Limiter::from_toml(&policy).await.unwrap();
    assert_eq!(limiter.check(&client()).await.unwrap().remaining(), Some(8));
    // The pause comes at each stage of a call: queued, encoded, and sent.
    for stage in 0..3 {
        let checking = tokio::spawn({
            let limiter = limiter.clone();
            async move { limiter.check(&client()).await }
        });
        tokio::spawn(async move {
            for _ in 0..stage {
                go_to_the_back_of_the_queue().await;
            }
            // This runtime has one thread, so the whole node stands still.
            std::thread::sleep(Duration::from_millis(700));
        })
        .await
        .unwrap();
        assert_eq!(checking.await.unwrap().unwrap().remaining(), Some(7 - stage));
    }
    let health = limiter.health();
    assert_eq!((health.local_decisions, health.store_errors), (0, 0));
}

/// Lets the tasks run that are ready now. Unlike `yield_now`, it does not wait for those that they wake.
async fn go_to_the_back_of_the_queue() {
    let mut has_waited = false;
    std::future::poll_fn(|context| {
        context.waker().wake_by_ref();
        if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_may_allow_or_deny_instead() {
    let mut redis = Redis::start();
    let rules = "rule = [{ name = 'open', limit = '1/1h' }, { name = 'r', match.path = '/pay', limit = '9/1h', on_outage = 'deny' },
                         { name = 'share', match.method = 'POST', limit = '2/1h', on_outage = 'local' }]";
    let node = Rig {
        expects_outage: true,
        ..Rig::open(&format!("{rules}\n{}on_outage = 'allow'", redis.store_table("shop"))).await
    };
    redis.kill();
    assert_eq!(node.passes(5).await, 5);
    for _ in 0..3 {
        let denied = node.check(client().method("POST").path("/pay")).await;
        assert_eq!(
            (denied.reason(), denied.status().as_u16(), denied.rule()),
            (Reason::Outage, 503, Some("r"))
        );
    }
    assert_eq!(
        node.check(client().method("POST").cost(0)).await.standings().last().unwrap().remaining(),
        2
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_reply_never_counts_twice() {
    let redis = Redis::start();
    let relay = Relay::before(redis.port);
    let store = format!(
        "[store]\nurl = 'redis://127.0.0.1:{}'\nprefix = 'shop'\ntimeout = '1s'",
        relay.port
    );
    let node = Rig {
        expects_outage: true,
        ..Rig::open(&format!("rule = [{{ name = 'r', limit = '9/1h' }}]\n{store}")).await
    };
    assert_eq!(node.passes(1).await, 1);
    relay.lose(false, true);
    assert_eq!(node.passes(1).await, 1);
    eventually("the outage is known", || node.limiter.health().outage.is_some());
    relay.lose(false, false);
    node.catch_up().await;
    assert_eq!(node.usage().await, (2, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_that_closes_idle_connections_still_counts_the_next_request() {
    let redis = Redis::start_with(&["--timeout", "1"]);
    let node = Rig::open(&format!(
        "rule = [{{ name = 'r', limit = '9/1h' }}]\n{}",
        redis.store_table("shop")
    ))
    .await;
    assert_eq!(node.passes(1).await, 1);
    let mut idle = std::net::TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    assert_eq!(
        std::io::Read::read(&mut idle, &mut [0]).unwrap(),
        0,
        "Redis has closed a connection that was as idle"
    );
    assert_eq!(
        (node.check(client()).await.remaining(), node.limiter.health().memory_keys),
        (Some(7), 0)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_password_is_named_and_the_node_joins_when_it_fits_again() {
    let redis = Redis::start();
    redis.query::<()>(&["ACL", "SETUSER", "gate", "on", ">other", "~*", "+@all"]);
    let store = redis.store_table("shop").replace("redis://", "redis://gate:hunter2@");
    let node = Rig::open(&store).await;
    let cause = node.limiter.health().outage.unwrap();
    assert!(cause.to_lowercase().contains("password") && !cause.contains("hunter2"), "{cause}");
    redis.query::<()>(&["ACL", "SETUSER", "gate", ">hunter2"]);
    eventually("the node joins", || node.limiter.health().outage.is_none());
}

#[tokio::test]
async fn risky_settings_are_warned_of() {
    let redis =
        Redis::start_with(&["--maxmemory-policy", "volatile-lru", "--lazyfree-lazy-expire", "no"]);
    let node = Rig::open(&redis.store_table("shop")).await;
    let warnings = node.limiter.store_warnings().await.concat();
    assert!(
        warnings.contains("maxmemory-policy volatile-lru")
            && warnings.contains("lazyfree-lazy-expire no"),
        "{warnings}"
    );
    redis.query::<()>(&[
        "CONFIG",
        "SET",
        "maxmemory-policy",
        "noeviction",
        "lazyfree-lazy-expire",
        "yes",
    ]);
    assert!(node.limiter.store_warnings().await.is_empty());
}
