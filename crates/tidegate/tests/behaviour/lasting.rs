//! What outlasts a node: in the state folder, and in Redis.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{Action, Limiter, Reason, Report, Trail, parse_policy};
use tidegate_testkit::{Redis, eventually};

use crate::rig::{ALGORITHMS, MINUTE, Rig, client, from, wait};

const LOGIN: &str = "[[rule]]\nname = 'r'\nfailure = true\nlimit = '2/10m'\nban = ['30m', '2h']\n";

fn in_folder(folder: &tempfile::TempDir) -> String {
    format!("[store]\nstate_dir = '{}'\n", folder.path().display())
}

/// Every node here has just started, as after a restart.
async fn bans_strikes_and_the_trail_last(store: &str) {
    let node = async || Rig::open(&format!("{LOGIN}{store}")).await;
    let first = node().await;
    first.fail(2, client()).await;
    assert_eq!(first.reason(client()).await, Reason::Banned);
    first.limiter.operator("ana").ban(&["192.0.2.0/24", "query.u=lifted"], None).await.unwrap();
    first.limiter.operator("ana").unban("query.u=lifted").await.unwrap();
    let (bans, trail) = (first.bans().await, first.limiter.audit(Trail::Operators, None, 9).await);
    drop(first);

    let second = node().await;
    assert_eq!(
        [second.reason(client()).await, second.reason(from("192.0.2.9")).await],
        [Reason::Banned; 2]
    );
    assert_eq!(
        (second.bans().await, second.limiter.audit(Trail::Operators, None, 9).await),
        (bans, trail)
    );
    second.at(30 * MINUTE).fail(2, client()).await;
    assert_eq!(wait(&second.check(client()).await), 120 * MINUTE);
    second.limiter.operator("ana").unban("203.0.113.7").await.unwrap();
    drop(second);

    node().await.at(30 * MINUTE).fail(2, client()).await;
}

#[tokio::test]
async fn in_the_state_folder_bans_strikes_and_the_trail_last() {
    bans_strikes_and_the_trail_last(&in_folder(&tempfile::tempdir().unwrap())).await;
}

#[tokio::test]
async fn on_redis_bans_strikes_and_the_trail_last() {
    let redis = Redis::start();
    bans_strikes_and_the_trail_last(&redis.store_table("shop")).await;

    Rig::open(&redis.store_table("shop"))
        .await
        .limiter
        .operator("ana")
        .unban("192.0.2.0/24")
        .await
        .unwrap();
    let mut lasting: Vec<String> = redis.query(&["KEYS", "*"]);
    lasting.retain(|key| redis.query::<i64>(&["TTL", key]) == -1);
    lasting.sort();
    let names = ["audit:operators", "audit:rules", "records", "secrets"];
    assert_eq!(lasting, names.map(|name| format!("shop:{{live}}:{name}")), "all else expires");
}

#[tokio::test]
async fn saved_counters_come_back_and_tickets_do_so_once() {
    for algorithm in ALGORITHMS {
        let folder = tempfile::tempdir().unwrap();
        let policy = format!(
            "[[rule]]\nname = 'r'\nfailure = true\nalgorithm = '{algorithm}'\nlimit = '5/1h'\n{}",
            in_folder(&folder)
        );
        let first = Rig::open(&policy).await;
        first.fail(2, client()).await;
        let ticket = first.at(1).ticket(client()).await;
        first.limiter.close().await.unwrap();
        drop(first);

        let second = Rig::open(&policy).await;
        assert_eq!(second.at(2).usage().await, (3, 1), "{algorithm}");
        assert_eq!(
            (second.report(&ticket, Report::Success).await, second.usage().await),
            (Ok(None), (2, 0))
        );
        drop(second);
        let third = Rig::open(&policy).await;
        assert!(third.at(3).report(&ticket, Report::Success).await.is_err());
        assert_eq!(third.usage().await, (2, 0), "{algorithm}");
    }
}

#[tokio::test]
async fn a_folder_in_use_is_an_error_unless_only_counts_are_at_stake() {
    let folder = tempfile::tempdir().unwrap();
    let open = async |policy: &str| {
        std::fs::write(folder.path().join("gate.toml"), policy).unwrap();
        Limiter::from_file(folder.path().join("gate.toml")).await
    };
    let _first = open(LOGIN).await.unwrap();
    assert!(open(LOGIN).await.unwrap_err().to_string().contains("another process is using it"));
    assert!(open("rule = [{ name = 'r', limit = '1/1m' }]").await.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fleet_settles_bans_and_announces_as_one() {
    let (redis, told) = (Redis::start(), Arc::new(Mutex::new(Vec::new())));
    let mut nodes = Vec::new();
    for _ in 0..3 {
        let (told, policy) =
            (told.clone(), parse_policy(&format!("{LOGIN}{}", redis.store_table("shop"))).unwrap());
        nodes.push(
            Limiter::builder(policy)
                .on_change(move |entry| told.lock().unwrap().push(entry.action))
                .open()
                .await
                .unwrap(),
        );
    }
    for _ in 0..2 {
        let verdict = nodes[0].check(&client()).await.unwrap();
        assert_eq!(nodes[1].report(verdict.ticket().unwrap(), Report::Failure).await, Ok(None));
    }
    let request = client();
    let refusals =
        join_all(nodes[..2].iter().cycle().take(100).map(|node| node.check(&request))).await;
    assert!(refusals.into_iter().all(|verdict| verdict.unwrap().reason() == Reason::Banned));
    eventually("the idle node has the ban", || nodes[2].ban_count() == 1);

    assert_eq!(nodes[2].operator("ana").unban("203.0.113.7").await.unwrap()[0].strike, Some(1));
    eventually("every node has the unban", || nodes.iter().all(|node| node.ban_count() == 0));
    assert!(nodes[0].check(&request).await.unwrap().is_allowed());
    assert_eq!(*told.lock().unwrap(), [Action::Ban, Action::Unban]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_has_missed_changes_reads_everything_again() {
    let redis = Redis::start();
    let node = Rig::open(&redis.store_table("shop")).await;
    let ban = async |node: &Rig, subject| {
        node.limiter.operator("ana").ban(&[subject], Some(Duration::from_secs(60))).await.unwrap()
    };
    let missed = ban(&node, "192.0.2.1").await.remove(0);

    // As if the change that removed it had been trimmed from the stream.
    redis.query::<()>(&["HDEL", "shop:{live}:records", &missed.id]);
    redis.query::<()>(&["HSET", "shop:{live}:records", "head", "1-1"]);
    ban(&Rig::open(&redis.store_table("shop")).await, "192.0.2.2").await;
    assert_eq!(
        node.bans().await.iter().map(|ban| ban.subject.as_str()).collect::<Vec<_>>(),
        ["192.0.2.2"]
    );
}

#[tokio::test]
async fn a_flood_from_a_banned_client_is_answered_locally() {
    let redis = Redis::start();
    let rig = Rig::open(&format!(
        "{LOGIN}[[rule]]\nname = 'daily'\nkey = 'attr.u'\nlimit = '9/1d'\n{}",
        redis.store_table("shop")
    ))
    .await;
    rig.fail(2, client()).await;
    let before = redis.info("cmdstat_evalsha:calls=");
    for user in 0..5_000 {
        assert_eq!(rig.reason(client().attr("u", &user.to_string())).await, Reason::Banned);
    }
    assert!(redis.info("cmdstat_evalsha:calls=") - before < 50.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_that_comes_back_empty_gets_the_records_back_and_those_of_the_outage() {
    let mut redis = Redis::start();
    let policy = format!(
        "rule = [{{ name = 'r', match.path = '/trap', limit = '0/1m', ban = '1h' }}]\n{}",
        redis.store_table("shop")
    );
    let node = Rig { expects_outage: true, ..Rig::open(&policy).await };
    node.limiter.operator("ana").ban(&["192.0.2.1"], None).await.unwrap();
    node.set(Some("192.0.2.2"), "7", None).await;

    redis.kill();
    eventually("the outage is known", || node.limiter.health().outage.is_some());
    for request in [from("192.0.2.1"), client().path("/trap")] {
        assert_eq!(node.limiter.check(&request).await.unwrap().reason(), Reason::Banned);
    }
    redis.restart();
    eventually("Redis has all three", || {
        redis.query::<u32>(&["HLEN", "shop:{live}:records"]) == 3 + 3
    });
    let later = Rig::open(&policy).await;
    assert_eq!(
        (
            later.bans().await.len(),
            node.bans().await.len(),
            later.limit(from("192.0.2.2").path("/trap")).await
        ),
        (2, 2, 7)
    );
    assert_eq!(later.limiter.audit(Trail::Rules, None, 9).await.unwrap().items.len(), 1);
}
