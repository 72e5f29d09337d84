//! Nothing that is shown of a secret key lets anyone test a guess at it.

use serde_json::{Value, json};
use tidegate::{CounterName, KeyLimit, Period, SubjectAttrs, Trail};
use tidegate_testkit::Redis;

use crate::rig::{Rig, Store, client};

on_each_store!(
    two_fleets_show_nothing_alike_for_one_secret,
    what_is_shown_of_a_secret_still_names_it
);

const RULE: &str =
    "[[rule]]\nname = 'r'\nkey = 'attr.pin'\nsecret = true\nlimit = '1/1h'\nban = '1h'\n";
const PIN: &str = "1234567826";

/// Bans the secret, overrides it, and gives it an attr.
async fn use_the_secret(rig: &Rig) {
    for _ in 0..2 {
        drop(rig.check(client().attr("pin", PIN)).await);
    }
    let operator = rig.limiter.operator("test");
    operator.set_limits("r", &[KeyLimit::new([PIN], 1, None)]).await.unwrap();
    let plan = SubjectAttrs {
        subject: format!("attr.pin={PIN}"),
        attrs: [("plan".into(), "pro".into())].into(),
    };
    operator.set_attrs(&[plan]).await.unwrap();
}

/// Every subject, handle and id of the secret in the lists and replies.
async fn all_that_is_shown(rig: &Rig) -> Vec<String> {
    fn collect(value: &Value, shown: &mut Vec<String>) {
        if value["subject"].as_str().is_some_and(|subject| subject.contains("pin")) {
            shown.extend(
                ["subject", "handle", "id"]
                    .iter()
                    .filter_map(|field| value[field].as_str())
                    .map(String::from),
            );
        }
        let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
        for inner in fields.chain(value.as_array().into_iter().flatten()) {
            collect(inner, shown);
        }
    }
    let limiter = &rig.limiter;
    let replies = json!([
        limiter.why(&format!("attr.pin={PIN}")).await.unwrap(),
        limiter.explain(&client().attr("pin", PIN)).await.unwrap(),
        limiter.audit(Trail::Rules, None, 9).await.unwrap(),
        limiter.audit(Trail::Operators, None, 9).await.unwrap(),
        limiter.traffic(Period::Hour).await,
    ]);
    let mut shown = Vec::new();
    collect(&replies, &mut shown);
    shown
}

async fn two_fleets_show_nothing_alike_for_one_secret(store: &Store) {
    let rigs = [store.open(RULE).await, store.open(RULE).await];
    let mut shown = Vec::new();
    for rig in &rigs {
        use_the_secret(rig).await;
        shown.push(all_that_is_shown(rig).await);
    }
    assert!(shown[0].len() > 15, "{shown:?}");
    for text in &shown[0] {
        assert!(!shown[1].contains(text) && !text.contains("…26"), "{text}");
    }
}

async fn what_is_shown_of_a_secret_still_names_it(store: &Store) {
    let rig = store.open(RULE).await;
    use_the_secret(&rig).await;
    let (limiter, ban) = (&rig.limiter, rig.bans().await.remove(0));
    let found = limiter.why(&ban.handle).await.unwrap();
    let counter = CounterName { rule: "r".into(), key: vec![ban.handle.clone()], ip: None };
    assert_eq!(limiter.usage(&counter).await.unwrap().used, 1);
    assert!(limiter.why(&ban.subject).await.is_err());
    assert!(store.open(RULE).await.limiter.why(&ban.handle).await.is_err());

    let operator = limiter.operator("test");
    operator.unset_limit(&found.overrides[0].id, &[""; 0], false).await.unwrap();
    operator.unset_attrs(&found.attrs[0].id, &[""; 0]).await.unwrap();
    operator.unban(&ban.id).await.unwrap();
    assert!(rig.allows(client().attr("pin", PIN)).await);
}

#[tokio::test]
async fn a_secret_is_shown_alike_on_every_node_and_after_a_restart() {
    let (redis, folder) = (Redis::start(), tempfile::tempdir().unwrap());
    for store in
        [redis.store_table("shop"), format!("[store]\nstate_dir = '{}'", folder.path().display())]
    {
        let first = Rig::open(&format!("{RULE}{store}")).await;
        use_the_secret(&first).await;
        let bans = first.bans().await;
        drop(first);
        assert_eq!(Rig::open(&format!("{RULE}{store}")).await.bans().await, bans);
    }
}

#[tokio::test]
async fn a_plain_digest_in_an_older_audit_entry_is_not_shown() {
    let redis = Redis::start();
    let entry = json!({ "time": "2030-01-07T00:00:00Z", "by": "ana", "action": "reset", "subject": "ip=192.0.2.1&attr.pin=…26#33e3be42" });
    redis.query::<()>(&["XADD", "shop:{live}:audit:operators", "*", "entry", &entry.to_string()]);
    let rig = Rig::open(&format!("{RULE}{}", redis.store_table("shop"))).await;
    let trail = rig.limiter.audit(Trail::Operators, None, 9).await.unwrap();
    assert_eq!(trail.items[0].subject, "ip=192.0.2.1&attr.pin=…");
}
