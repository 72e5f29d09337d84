//! The operator's changes, and the look-ups.

use std::sync::mpsc;
use std::time::Duration;

use tidegate::{
    Action, CounterName, KeyLimit, Limiter, Period, Reason, Request, SubjectAttrs, Trail,
    parse_policy,
};

use crate::{Outcome, PER_USER};

fn alice() -> Request<'static> {
    Request::new().attr("user", "alice")
}

#[tokio::test]
async fn bans_and_overrides_apply_and_are_listed_and_audited() -> Outcome {
    let limiter =
        Limiter::from_toml("rule = [{ name = 'api', key = 'attr.user', limit = '100/1m' }]")
            .await?;
    let operator = limiter.operator("on-call").because("scraping");
    let hour = Some(Duration::from_secs(3600));

    operator.ban(&["203.0.113.0/24"], hour).await?;
    assert_eq!(limiter.check(&Request::new().ip([203, 0, 113, 7])).await?.reason(), Reason::Banned);
    let bans = limiter.bans(None, 10).await?;
    assert_eq!((bans.items.len(), bans.next), (1, None));
    assert_eq!(bans.items[0].subject, "203.0.113.0/24");
    assert_eq!(bans.items[0].reason.as_deref(), Some("scraping"));

    operator.set_limits("api", &[KeyLimit::new(["alice"], "10%", hour)]).await?;
    assert_eq!(limiter.check(&Request::new().attr("user", "alice")).await?.limit(), Some(10));
    let limits = limiter.limits(Some("api"), None, 10).await?.items;
    assert_eq!(limits[0].subject.as_deref(), Some("attr.user=alice"));
    assert_eq!((limits[0].count.as_str(), limits[0].by.as_str()), ("10%", "on-call"));

    assert_eq!(operator.unban("203.0.113.0/24").await?.len(), 1);
    assert!(limiter.check(&Request::new().ip([203, 0, 113, 7])).await?.is_allowed());
    assert_eq!(operator.unset_limit("api", &["alice"], false).await?.len(), 1);
    assert_eq!(limiter.check(&alice()).await?.limit(), Some(100));

    let trail = limiter.audit(Trail::Operators, None, 10).await?.items;
    let actions: Vec<Action> = trail.iter().map(|entry| entry.action).collect();
    assert_eq!(actions, [Action::LimitUnset, Action::Unban, Action::LimitSet, Action::Ban]);
    assert!(trail.iter().all(|entry| entry.by.as_deref() == Some("on-call")));
    Ok(())
}

#[tokio::test]
async fn attrs_and_signals_move_a_limit() -> Outcome {
    let limiter = Limiter::from_toml(
        r#"
        [[rule]]
        name = "api"
        key = "attr.user"
        limit = "100/1m"
        when = [{ match.attr.plan = "pro", limit = 5000 }, { signal.load = "> 0.9", scale = 0.5 }]
        "#,
    )
    .await?;
    let operator = limiter.operator("billing");

    let plan = SubjectAttrs {
        subject: "attr.user=alice".into(),
        attrs: [("plan".into(), "pro".into())].into(),
    };
    operator.set_attrs(&[plan]).await?;
    assert_eq!(limiter.check(&alice()).await?.limit(), Some(5000));
    let attrs = limiter.attrs(None, 10).await?.items;
    assert_eq!((attrs[0].name.as_str(), attrs[0].value.as_str()), ("plan", "pro"));

    operator.set_signal("load", 0.93, Some(Duration::from_secs(300))).await?;
    assert_eq!(limiter.check(&alice()).await?.limit(), Some(2500));
    let signals = limiter.signals(None, 10).await?.items;
    assert_eq!((signals[0].name.as_str(), signals[0].value), ("load", 0.93));

    operator.unset_signal("load").await?;
    operator.unset_attrs("attr.user=alice", &["plan"]).await?;
    assert_eq!(limiter.check(&alice()).await?.limit(), Some(100));
    Ok(())
}

#[tokio::test]
async fn look_ups_charge_nothing_and_a_reset_clears_the_count() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    let counter = CounterName { rule: "per-user".into(), key: vec!["alice".into()], ip: None };
    assert!(limiter.check(&alice()).await?.is_allowed());

    let explanation = limiter.explain(&alice()).await?;
    assert!(explanation.verdict.is_allowed() && !explanation.held && explanation.ban.is_none());
    assert_eq!(explanation.analysis.rules.len(), 1);
    assert!(!limiter.why("attr.user=alice").await?.blocked);
    let usage = limiter.usage(&counter).await?;
    assert_eq!((usage.limit, usage.used, usage.remaining), (3, 1, 2));

    assert_eq!(limiter.operator("on-call").reset(&counter).await?.used, 0);
    assert_eq!(limiter.check(&alice()).await?.remaining(), Some(2));
    Ok(())
}

#[tokio::test]
async fn why_finds_a_client_by_its_code_and_forgive_lets_it_in() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    assert!(limiter.check(&alice().cost(3)).await?.is_allowed());
    let code = limiter.check(&alice()).await?.reference().expect("a refusal").to_string();

    let findings = limiter.why(&code).await?;
    assert!(findings.blocked);
    assert_eq!(findings.keys[0].subject, "attr.user=alice");
    assert!(!limiter.operator("support").forgive(&code).await?.now.blocked);
    assert!(limiter.check(&alice()).await?.is_allowed());
    Ok(())
}

#[tokio::test]
async fn traffic_in_memory_is_kept_only_with_keep_traffic() -> Outcome {
    for (setting, admitted, refused) in [("", 0, 0), ("store.keep_traffic = true", 3, 2)] {
        let limiter = Limiter::from_toml(&format!("{PER_USER}\n{setting}")).await?;
        for sent in 0..5 {
            assert_eq!(limiter.check(&alice()).await?.is_allowed(), sent < 3);
        }
        let traffic = limiter.traffic(Period::Minutes).await;
        assert_eq!(traffic.all.admitted.iter().sum::<u64>(), admitted);
        assert_eq!(traffic.all.refused.iter().sum::<u64>(), refused);
    }
    Ok(())
}

#[tokio::test]
async fn health_and_nodes_describe_a_lone_limiter() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    assert!(limiter.check(&alice()).await?.is_allowed());
    let health = limiter.health();
    assert_eq!((health.outage, health.memory_keys, health.held), (None, 1, 0));
    let nodes = limiter.nodes().await;
    assert_eq!((nodes.len(), &nodes[0].trouble), (1, &None));
    Ok(())
}

#[tokio::test]
async fn on_change_hears_of_each_change() -> Outcome {
    let (sender, changes) = mpsc::channel();
    let limiter = Limiter::builder(parse_policy(PER_USER)?)
        .on_change(move |entry| sender.send((entry.action, entry.subject.clone())).unwrap())
        .open()
        .await?;
    limiter.operator("on-call").ban(&["attr.user=alice"], None).await?;
    assert_eq!(changes.try_iter().collect::<Vec<_>>(), [(Action::Ban, "attr.user=alice".into())]);
    Ok(())
}

#[tokio::test]
async fn upstream_calls_are_timed_only_while_the_policy_tests_a_measured_signal() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    assert!(limiter.upstream_call().is_none());
    limiter.set_policy(parse_policy(
        "rule = [{ name = 'r', limit = '9/1m', when = { signal.upstream_error_rate = '> 5%', scale = 0.5 } }]",
    )?);
    limiter.upstream_call().expect("the policy tests the error rate").fail();
    Ok(())
}
