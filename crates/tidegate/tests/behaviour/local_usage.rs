//! Usage that is counted during an outage reaches Redis once, with its own times.

use tidegate::{Reason, Report};
use tidegate_testkit::Redis;

use crate::outages::fleet;
use crate::rig::{ALGORITHMS, MINUTE, Rig, client, headers};

const CLIENT: &[&str] = &["203.0.113.7"];

fn kill_and_keep_the_data(redis: &mut Redis) {
    redis.query::<()>(&["SAVE"]);
    redis.kill();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_monthly_quota_gets_it_once_through_two_outages() {
    let mut redis = Redis::start();
    let rules = ALGORITHMS
        .map(|name| format!("{{ name = '{name}', algorithm = '{name}', limit = '1000/1mo' }}"));
    let open = "{ name = 'open', limit = '1000/1mo', on_outage = 'allow' }";
    let nodes = fleet(&redis, &format!("rule = [{open}, {}]", rules.join(", "))).await;
    assert_eq!(nodes[0].passes(7).await, 7);
    for outage in 1..=2 {
        kill_and_keep_the_data(&mut redis);
        for (node, millis) in nodes.iter().cycle().zip(0..60) {
            assert!(node.at(outage * 100 + millis).allows(client()).await);
        }
        nodes[0].at(outage * 100 + 59);
        redis.restart();
        for node in &nodes {
            node.catch_up().await;
        }
        for rule in ALGORITHMS.iter().chain(&["open"]) {
            assert_eq!(nodes[0].usage_of(rule, CLIENT).await, Some((7 + outage * 60, 0)), "{rule}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_stops_counting_when_it_would_have_so_a_steady_client_is_not_banned() {
    let mut redis = Redis::start();
    let nodes = fleet(&redis, "rule = [{ name = 'r', limit = '10/10m', ban = '1h' }]").await;
    let minute = async |minute: u64| {
        nodes.iter().for_each(|node| _ = node.at(minute * MINUTE));
        assert_eq!(
            nodes[minute as usize % 2].reason(client()).await,
            Reason::Ok,
            "minute {minute}"
        );
    };
    kill_and_keep_the_data(&mut redis);
    for number in 0..9 {
        minute(number).await;
    }
    redis.restart();
    for node in &nodes {
        node.catch_up().await;
    }
    assert_eq!(nodes[0].usage().await, (9, 0));
    for number in 9..25 {
        minute(number).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_settled_before_or_after_it_is_sent_counts_as_settled() {
    let mut redis = Redis::start();
    let rules = "rule = [{ name = 'r', failure.status = 401, limit = '20/1h' },
                         { name = 'tokens', limit = '1000/1h', cost = 10, true_cost = 'x-cost' }]";
    let [node, _other] = fleet(&redis, rules).await;
    kill_and_keep_the_data(&mut redis);
    let mut tickets = Vec::new();
    for millis in 0..4 {
        tickets.push(node.at(millis).ticket(client()).await);
    }
    let mut settle = async |status: u16, cost| {
        let headers = headers(&[("x-cost", cost)]);
        let report = Report::Response(status.try_into().unwrap(), &headers);
        node.report(&tickets.pop().unwrap(), report).await.unwrap();
    };
    settle(401, "3").await;
    settle(200, "15").await;
    redis.restart();
    node.catch_up().await;
    assert_eq!(node.usage_of("tokens", CLIENT).await, Some((38, 0)));

    settle(401, "1").await;
    settle(200, "20").await;
    node.catch_up().await;
    assert_eq!(
        (node.usage().await, node.usage_of("tokens", CLIENT).await),
        ((2, 0), Some((39, 0)))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_allowed_leaves_a_bucket_no_debt_and_a_corrected_cost_uses_the_share() {
    let mut redis = Redis::start();
    let rules = "rule = [
        { name = 'open', match.path = '/open', algorithm = 'token-bucket', limit = '10/10s', on_outage = 'allow' },
        { name = 'r', match.path = '/r', limit = '1000/1h', true_cost = 'x-cost' }]";
    let [node, _other] = fleet(&redis, rules).await;
    kill_and_keep_the_data(&mut redis);
    for _ in 0..100 {
        assert!(node.allows(client().path("/open")).await);
    }
    assert!(node.limiter.check_unreserved(&client().path("/r")).await.unwrap().is_allowed());
    node.limiter.correct_cost(&client().path("/r"), 500).await.unwrap();
    assert!(!node.allows(client().path("/r")).await);
    redis.restart();
    node.catch_up().await;
    assert_eq!(node.usage().await, (500, 0));
    assert!(node.at(1_000).allows(client().path("/open")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_keys_loses_only_its_own_rules_hits_and_is_counted() {
    let mut redis = Redis::start();
    let policy = format!(
        "rule = [{{ name = 'flood', match.path = '/flood', key = 'attr.k', limit = '9/1h' }},
                 {{ name = 'r', match.path = '/r', limit = '9/1h' }}]\n{}max_memory = '1MiB'",
        redis.store_table("shop")
    );
    let node = Rig { expects_outage: true, ..Rig::open(&policy).await };
    kill_and_keep_the_data(&mut redis);
    for key in 0..1_100 {
        assert!(node.allows(client().path("/flood").attr("k", &key.to_string())).await);
    }
    assert!(node.allows(client().path("/r")).await);
    let health = node.limiter.health();
    assert_eq!((health.unsent_counters, health.lost_local_hits), (1_024 + 1, 1_100 - 1_024));
    redis.restart();
    node.catch_up().await;
    assert_eq!((node.usage().await, redis.counter_fields()), ((1, 0), 1_025));
}
