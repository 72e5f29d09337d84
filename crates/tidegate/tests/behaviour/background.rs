//! Background tasks that panic.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tidegate::{Limiter, Reason, parse_policy};
use tidegate_testkit::{Redis, eventually};

use crate::rig::from;

#[tokio::test(flavor = "multi_thread")]
async fn a_task_that_panics_is_started_again_and_shows_in_the_health() {
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let redis = Redis::start();
    let builder = Limiter::builder(parse_policy(&redis.store_table("shop")).unwrap());
    // The task that reads the inbox calls this.
    let limiter = builder
        .on_change(|_| assert!(HAS_PANICKED.swap(true, SeqCst), "a broken listener"))
        .open()
        .await
        .unwrap();

    for address in ["192.0.2.1", "192.0.2.2"] {
        redis.query::<()>(&["XADD", "shop:inbox", "*", "action", "ban", "subject", address]);
    }
    eventually("the inbox is empty", || redis.query::<u32>(&["XLEN", "shop:inbox"]) == 0);
    assert_eq!(limiter.check(&from("192.0.2.2")).await.unwrap().reason(), Reason::Banned);
    assert_eq!(limiter.health().task_restarts["inbox"], 1);
}
