//! What was stored while the clock was years ahead.

use std::time::Duration;

use tidegate::{Limiter, Reason};

use crate::rig::{ALGORITHMS, Rig, Store, client, from, until};

on_each_store!(what_was_stored_in_the_future_locks_nobody_out);

async fn what_was_stored_in_the_future_locks_nobody_out(store: &Store) {
    let folder = tempfile::tempdir().unwrap();
    let rules = ALGORITHMS
        .map(|name| format!("{{ name = '{name}', algorithm = '{name}', limit = '1/1h' }}"));
    let trap = "{ name = 'trap', match.path = '/trap', limit = '0/1m', ban = '30m' }";
    let policy = store.with_store_table(&format!("rule = [{trap}, {}]", rules.join(", ")));
    let table = if store.is_memory() { "[store]" } else { "" };
    let policy = format!("{policy}{table}\nstate_dir = '{}'", folder.path().display());
    let ahead = Rig::open(&policy).await;
    ahead.clock.set(std::time::SystemTime::now() + Duration::from_hours(40 * 24));
    assert_eq!(ahead.passes(2).await, 1);
    assert_eq!(ahead.reason(from("192.0.2.1").path("/trap")).await, Reason::Banned);
    ahead.limiter.close().await.unwrap();
    drop(ahead);

    let limiter = Limiter::from_toml(&policy).await.unwrap();
    assert!(limiter.check(&client()).await.unwrap().is_allowed());
    assert!(
        limiter.check(&client()).await.unwrap().retry_after().unwrap() <= Duration::from_hours(1)
    );
    until("the ban has its own length again", async || {
        let refusal = limiter.check(&from("192.0.2.1")).await.unwrap();
        assert_eq!(refusal.reason(), Reason::Banned);
        refusal.retry_after().unwrap() <= Duration::from_mins(30)
    })
    .await;
}
