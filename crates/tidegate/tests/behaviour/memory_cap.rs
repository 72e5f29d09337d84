//! The memory store under a flood of new keys.

use std::ops::Range;

use tidegate::Request;

use crate::rig::{MINUTE, Rig, Store, client};

const CAP: usize = 1 << 20;

async fn capped(algorithm: &str, limit: &str) -> Rig {
    Store::memory().rule(algorithm, limit, "[store]\nmax_memory = '1MiB'").await
}

/// Returns how many pass.
async fn flood(rig: &Rig, addresses: Range<u32>) -> usize {
    let mut passed = 0;
    for address in addresses {
        passed += usize::from(
            rig.limiter
                .check(&Request::new().ip(address.to_be_bytes()))
                .await
                .unwrap()
                .is_allowed(),
        );
    }
    assert!(rig.limiter.health().memory_bytes <= CAP + CAP / 16, "{:?}", rig.limiter.health());
    passed
}

#[tokio::test]
async fn a_flood_evicts_the_least_used_and_resets_nobody() {
    let rig = capped("sliding-window", "5/1h").await;
    let busy = || Request::new().ip([198, 51, 100, 1]);
    assert_eq!(rig.passes(5).await, 5);
    assert!(rig.allows(busy().cost(3)).await);

    assert_eq!(flood(&rig, 0..100_000).await, 100_000);
    assert!(rig.limiter.health().evicted > 80_000);
    assert!(!rig.allows(client()).await);
    assert_eq!(rig.check(busy()).await.remaining(), Some(1));
}

#[tokio::test]
async fn when_all_are_exhausted_new_keys_share_counters_until_there_is_room() {
    let rig = capped("fixed-window", "1/1h").await;
    assert!(flood(&rig, 0..40_000).await < 20_000);
    let health = rig.limiter.health();
    assert!(health.evicted == 0 && health.overflowed > 0, "{health:?}");
    assert_eq!(flood(&rig, 0..40_000).await, 0);

    assert_eq!(flood(rig.at(3_600_000), 50_000..55_000).await, 5_000);
}

#[tokio::test]
async fn growing_logs_count_towards_the_cap() {
    let rig = capped("sliding-log", "10000/1h").await;
    for millis in 0..400 {
        flood(rig.at(millis), 0..500).await;
    }
    assert!(rig.limiter.health().evicted > 0);
}

#[tokio::test]
async fn a_flood_on_one_rule_costs_no_other_rule_anything() {
    for flooded in ["1/1h", "1000/1h"] {
        let rig = Store::memory()
            .open(&format!(
                "rule = [{{ name = 'flooded', match.path = '/flood', limit = '{flooded}' }},
                         {{ name = 'quota', match.path = '/quota', key = 'attr.k', limit = '1000000/10h' }}]
                 store.max_memory = '1MiB'"
            ))
            .await;
        let customers = async |range: Range<u64>, used: u64| {
            for customer in range {
                let verdict =
                    rig.check(Request::new().path("/quota").attr("k", &customer.to_string())).await;
                assert_eq!(
                    verdict.remaining(),
                    Some(1_000_000 - used),
                    "{flooded}, customer {customer}"
                );
            }
        };
        customers(0..2_000, 1).await;
        for wave in 0..5u32 {
            rig.at(u64::from(wave) * 1_000);
            for address in wave * 10_000..(wave + 1) * 10_000 {
                let flood = Request::new().ip(address.to_be_bytes()).path("/flood");
                drop(rig.limiter.check(&flood).await.unwrap());
            }
            let newcomers = 2_000 + u64::from(wave) * 200;
            customers(newcomers..newcomers + 200, 1).await;
        }
        // In a later slice, each of these hits gives its counter a second bucket.
        rig.at(40 * MINUTE);
        customers(0..3_000, 2).await;
        assert!(rig.limiter.health().memory_bytes <= CAP + CAP / 16);
    }
}

#[tokio::test]
async fn a_shared_counter_bans_nobody() {
    let rig = Store::memory()
        .rule("fixed-window", "1/1h", "ban = '1h'\n[store]\nmax_memory = '1MiB'")
        .await;
    assert!(flood(&rig, 0..30_000).await < 20_000 && rig.bans().await.is_empty());
}
