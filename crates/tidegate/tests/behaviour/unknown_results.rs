//! Calls that time out, and may or may not have been applied.

use futures_util::future::join_all;
use tidegate::{Error, Report};
use tidegate_testkit::{Cluster, Redis, Relay, store_table};

use crate::rig::{Rig, client, until};

/// Its timeout is long enough that a busy test machine is not taken for an outage.
async fn open(rules: &str, url: &str) -> Rig {
    let store = store_table(url, "shop").replace("20s", "1s");
    Rig { expects_outage: true, ..Rig::open(&format!("{rules}\n{store}")).await }
}

/// Runs `test` once for calls that are lost, and once for replies that are.
async fn with_each_loss(rules: &str, test: impl AsyncFn(&Rig, &dyn Fn(bool))) {
    for loses_calls in [true, false] {
        let redis = Redis::start();
        let relay = Relay::before(redis.port);
        let node = open(rules, &format!("redis://127.0.0.1:{}", relay.port)).await;
        test(&node, &|is_losing| relay.lose(is_losing && loses_calls, is_losing)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_that_are_taken_or_freed_during_a_pause_all_come_back() {
    let rule = "rule = [{ name = 'r', key = 'global', algorithm = 'concurrency', limit = 50, lease = '1h' }]";
    with_each_loss(rule, async |node, lose| {
        let request = client();
        let attempts =
            async |count| join_all((0..count).map(|_| node.limiter.attempt(&request))).await;
        let (kept, ending) = (attempts(5).await, attempts(20).await);
        lose(true);
        drop(ending);
        let during = attempts(20).await;
        assert!(during.iter().all(|attempt| attempt.as_ref().unwrap().verdict().is_allowed()));
        lose(false);
        drop(during);
        until("only the kept slots are taken", async || {
            node.usage_of("r", &[]).await == Some((5, 0))
        })
        .await;
        assert_eq!(
            attempts(46).await.iter().flatten().filter(|one| one.verdict().is_allowed()).count(),
            45
        );
        drop(kept);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn right_passwords_that_are_answered_during_a_pause_leave_nothing_reserved() {
    with_each_loss(
        "rule = [{ name = 'r', failure = true, limit = '8/10m' }]",
        async |node, lose| {
            let request = client();
            node.fail(2, client()).await;
            let attempts = join_all((0..5).map(|_| node.limiter.attempt(&request))).await;
            lose(true);
            let settled = attempts
                .into_iter()
                .map(|attempt| node.limiter.settle(attempt.unwrap(), Report::Success));
            let (_, late) =
                tokio::join!(join_all(settled), node.attempt(client(), Report::Success));
            assert!(late.is_allowed());
            lose(false);
            until("only the failures count", async || {
                node.usage_of("r", &["203.0.113.7"]).await == Some((2, 0))
            })
            .await;
        },
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refund_whose_result_is_unknown_is_made_once() {
    with_each_loss("rule = [{ name = 'r', limit = '9/1h' }]", async |node, lose| {
        assert_eq!(node.passes(5).await, 5);
        lose(true);
        node.limiter.refund(&client()).await.unwrap();
        assert_eq!(node.passes(1).await, 1);
        lose(false);
        node.catch_up().await;
        assert_eq!(node.usage().await, (5, 0));
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_cluster_the_retry_finishes_a_report_whichever_part_has_timed_out() {
    let cluster = Cluster::start(false);
    let rules = "rule = [{ name = 'address', failure = true, limit = '9/1h' },
                         { name = 'account', key = 'attr.user', failure = true, limit = '9/1h' }]";
    let node = open(rules, &cluster.url()).await;
    let mut timeouts = 0;
    for server in &cluster.nodes {
        let ticket = node.ticket(client().attr("user", "bob")).await;
        server.query::<()>(&["CLIENT", "PAUSE", "60000", "WRITE"]);
        let mut answer = node.report(&ticket, Report::Success).await;
        timeouts += usize::from(answer.is_err());
        server.query::<()>(&["CLIENT", "UNPAUSE"]);
        while answer == Err(Error::Unavailable) {
            answer = node.report(&ticket, Report::Success).await;
        }
        assert_eq!(answer, Ok(None));
        node.catch_up().await;
        assert_eq!(node.usage_of("address", &["203.0.113.7"]).await, Some((0, 0)));
        assert_eq!(node.usage_of("account", &["bob"]).await, Some((0, 0)));
        assert_eq!(node.report(&ticket, Report::Success).await, Err(Error::AlreadySettled));
    }
    assert_eq!(timeouts, 2, "the two keys are on different servers");
}
