//! One suite of behaviour, run on each store with an injected clock.
//!
//! With `TIDEGATE_TEST_CLUSTER` set, the tests `on_redis` run on a cluster.

/// Makes a test for each store from each async function of a `Store`.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {
        mod in_memory {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                super::$test(&crate::rig::Store::memory()).await
            }
        )*}
        mod on_redis {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                super::$test(&crate::rig::Store::redis()).await
            }
        )*}
    };
}

mod arithmetic;
mod background;
mod bans;
mod clients;
mod clocks;
mod conditions;
mod denying;
mod evasions;
mod failures;
mod formats;
mod fuzz;
mod gentle;
mod hosted;
mod inbox;
mod keys;
mod lasting;
mod local_usage;
mod memory_cap;
mod operators;
mod outages;
mod overrides;
mod properties;
mod redis_store;
mod rig;
mod rule_handle;
mod secrets;
mod settling;
mod sign_ins;
mod spellings;
mod state_file;
mod support;
mod topologies;
mod tower_layer;
mod tower_options;
mod unknown_results;
mod waits;
mod when;
