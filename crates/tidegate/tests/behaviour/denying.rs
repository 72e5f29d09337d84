//! `action = "deny"`.

use tidegate::{KeyLimit, Reason};

use crate::rig::{Store, client, from};

on_each_store!(
    a_denied_request_gets_a_403_and_uses_no_other_rules_count,
    a_banned_client_is_told_no_wait_for_a_request_that_is_denied,
    a_shadow_only_reports_what_it_would_deny,
    a_rule_that_denies_does_so_by_name_too,
    why_tells_what_a_rule_denies_and_no_override_changes_that,
);

const POLICY: &str = "clients.allow = '198.51.100.1'
    [[rule]]\nname = 'r'\nlimit = '2/1m'\nban = '1h'
    [[rule]]\nname = 'private'\nmatch.path = '/admin/**'\nexcept.ip = '198.51.100.2'\naction = 'deny'\n";

async fn a_denied_request_gets_a_403_and_uses_no_other_rules_count(store: &Store) {
    let rig = store.open(POLICY).await;
    for _ in 0..3 {
        let verdict = rig.check(client().path("/Admin/users")).await;
        assert_eq!((verdict.reason(), verdict.rule()), (Reason::Denied, Some("private")));
        assert_eq!((verdict.status().as_u16(), verdict.retry_after()), (403, None));
    }
    assert_eq!(rig.check(client().path("/")).await.remaining(), Some(1));
    for address in ["198.51.100.1", "198.51.100.2"] {
        assert!(rig.allows(from(address).path("/admin")).await);
    }
}

async fn a_banned_client_is_told_no_wait_for_a_request_that_is_denied(store: &Store) {
    let rig = store.open(POLICY).await;
    rig.passes(3).await;
    assert_eq!(rig.reason(client().path("/")).await, Reason::Banned);
    let verdict = rig.check(client().path("/admin")).await;
    assert_eq!((verdict.reason(), verdict.retry_after()), (Reason::Denied, None));
}

async fn a_shadow_only_reports_what_it_would_deny(store: &Store) {
    let rig = store.open(&format!("{POLICY}shadow = true")).await;
    let verdict = rig.check(client().path("/admin")).await;
    assert_eq!((verdict.is_allowed(), verdict.remaining()), (true, Some(1)));
    assert_eq!(verdict.shadow_refused().collect::<Vec<_>>(), ["private"]);
}

async fn why_tells_what_a_rule_denies_and_no_override_changes_that(store: &Store) {
    let rig = store.open(POLICY).await;
    let found = rig.limiter.why("203.0.113.7").await.unwrap();
    let denials: Vec<_> = found.usage.iter().filter_map(|usage| usage.denial.as_deref()).collect();
    assert!(
        !found.blocked && matches!(denials[..], [only] if only.contains("/admin/**")),
        "{found:?}"
    );

    let raised = [KeyLimit::new(Some("203.0.113.7"), "5", None)];
    let error = rig.limiter.operator("test").set_limits("private", &raised).await.unwrap_err();
    assert!(error.to_string().contains("has no count"));
}

async fn a_rule_that_denies_does_so_by_name_too(store: &Store) {
    let rig = store.open(POLICY).await;
    let rule = rig.limiter.rule("private").unwrap();
    assert_eq!(rule.check_key("192.0.2.1").await.reason(), Reason::Denied);
    assert!(rule.check_key("198.51.100.2").await.is_allowed());
}
