//! What was counted while the clock was weeks ahead.

use std::time::{Duration, SystemTime};

use tidegate::Limiter;

use crate::rig::{ALGORITHMS, Rig, Store, client};

on_each_store!(a_counter_from_the_future_locks_nobody_out);

async fn a_counter_from_the_future_locks_nobody_out(store: &Store) {
    let folder = tempfile::tempdir().unwrap();
    let rules = ALGORITHMS
        .map(|name| format!("{{ name = '{name}', algorithm = '{name}', limit = '1/1d' }}"));
    let policy = store.with_store_table(&format!("rule = [{}]", rules.join(", ")));
    let table = if store.is_memory() { "[store]" } else { "" };
    let policy = format!("{policy}{table}\nstate_dir = '{}'", folder.path().display());
    let ahead = Rig::open(&policy).await;
    ahead.clock.set(SystemTime::now() + Duration::from_hours(40 * 24));
    assert_eq!(ahead.passes(2).await, 1);
    ahead.limiter.close().await.unwrap();
    drop(ahead);

    let limiter = Limiter::from_toml(&policy).await.unwrap();
    assert!(limiter.check(&client()).await.unwrap().is_allowed());
    let wait = limiter.check(&client()).await.unwrap().retry_after().unwrap();
    assert!(wait <= Duration::from_hours(24), "{wait:?}");
}
