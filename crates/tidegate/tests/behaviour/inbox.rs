//! Changes from a system that has only a Redis client.

use tidegate::{Action, Reason, Trail};
use tidegate_testkit::{Redis, eventually};

use crate::rig::{Rig, client, wait};

const POLICY: &str = "rule = [{ name = 'r', key = 'query.user', limit = '100/1m', when = { signal.load = '> 1', scale = 0.5 } }]";

fn write(redis: &Redis, fields: &str) {
    redis.query::<()>(
        &[&["XADD", "shop:inbox", "*"][..], &fields.split(' ').collect::<Vec<_>>()].concat(),
    );
}

/// Waits until the nodes have taken every entry, and have heard of the result.
async fn settle(redis: &Redis, nodes: &[Rig]) {
    eventually("the inbox is empty", || redis.query::<u32>(&["XLEN", "shop:inbox"]) == 0);
    for node in nodes {
        node.bans().await;
    }
}

async fn fleet(redis: &Redis) -> [Rig; 2] {
    let policy = format!("{POLICY}\n{}", redis.store_table("shop"));
    [Rig::open(&policy).await, Rig::open(&policy).await]
}

#[tokio::test(flavor = "multi_thread")]
async fn entries_apply_once_and_in_order_on_every_node() {
    let redis = Redis::start();
    for count in 1..=30 {
        write(&redis, &format!("action limit rule r key ALICE count {count} for 15m by risk"));
    }
    let (nodes, alice) = (fleet(&redis).await, || client().path("/?user=alice"));
    for (fields, limit) in
        [("Action Signal name load value 2", 30), ("action unlimit rule r key alice", 50)]
    {
        write(&redis, fields);
        settle(&redis, &nodes).await;
        assert_eq!([nodes[0].limit(alice()).await, nodes[1].limit(alice()).await], [limit; 2]);
    }
    let trail = nodes[0].limiter.audit(Trail::Operators, None, 99).await.unwrap().items;
    assert_eq!((trail.len(), trail[31].by.as_deref()), (32, Some("inbox:risk")));

    write(&redis, "action ban rule r key Alice for 1m reason fraud");
    settle(&redis, &nodes).await;
    assert_eq!(wait(&nodes[1].check(alice()).await), 60_000);
    write(&redis, "action unban subject query.user=alice");
    settle(&redis, &nodes).await;
    assert_eq!(nodes[0].reason(alice()).await, Reason::Ok);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_entry_is_reported_and_ignored() {
    let redis = Redis::start();
    let nodes = fleet(&redis).await;
    let malformed = [
        ("rule r", "`action` must be"),
        ("action limit rule r key a count 5 fro 1m", "field 5 is none of"),
        ("action limit rule rr key a count 5", "did you mean `r`?"),
        ("action limit rule r key  count 5", "is empty"),
        ("action limit rule r key a count ten", "whole number"),
        ("action limit rule r key a count 5 count 6", "given twice"),
        ("action ban rule r", "give either"),
    ];
    malformed.iter().for_each(|(fields, _)| write(&redis, fields));
    redis.query::<()>(&[
        "EVAL",
        "redis.call('XADD', KEYS[1], '*', 'action', '\\255')",
        "1",
        "shop:inbox",
    ]);
    write(&redis, "action ban subject 192.0.2.1");
    settle(&redis, &nodes).await;

    let trail = nodes[0].limiter.audit(Trail::Operators, None, 99).await.unwrap().items;
    for (entry, (_, cause)) in trail.iter().rev().zip(malformed.iter().chain([&("", "not UTF-8")]))
    {
        assert!(
            entry.action == Action::Ignore && entry.detail.as_ref().unwrap().contains(cause),
            "{entry:?}"
        );
    }
    assert_eq!((trail.len(), nodes[1].bans().await.len()), (9, 1));
    assert!(nodes[1].limiter.limits(None, None, 1).await.unwrap().items.is_empty());
}
