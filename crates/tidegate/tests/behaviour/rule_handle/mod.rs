//! One rule, by name: `Limiter::rule` and `check_key`.

mod agreement;
mod blocking;
mod counting;
mod keys;
mod records;

use tidegate::{KeyParts, Reason, RuleHandle, Verdict};

use crate::rig::{Rig, Store};

const ADDRESS: &str = "203.0.113.7";

/// Opens a limiter with one rule, named `r`, that counts by `attr.user`.
async fn per_user(store: &Store, limit: &str, options: &str) -> Rig {
    store.rule("sliding-window", limit, &format!("key = 'attr.user'\n{options}")).await
}

fn handle(rig: &Rig) -> RuleHandle {
    rig.limiter.rule("r").unwrap()
}

/// Checks `key` under the rule `r`. A decision that falls back to memory fails the test.
async fn check_key(rig: &Rig, key: impl KeyParts) -> Verdict {
    let verdict = handle(rig).check_key(key).await;
    assert_eq!(rig.limiter.health().outage, None);
    verdict
}

async fn reason(rig: &Rig, key: impl KeyParts) -> Reason {
    check_key(rig, key).await.reason()
}
