//! Opening a limiter, and checking requests.

use std::fs;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tempfile::TempDir;
use tidegate::{
    Builder, Clock, Limiter, PolicyDraft, Reason, Request, RuleDraft, Verdict, parse_policy,
};
use tidegate_testkit::Redis;

use crate::{Outcome, PER_USER};

#[tokio::test]
async fn a_limit_of_three_admits_three_and_says_how_long_to_wait() -> Outcome {
    let limiter = Limiter::from_toml(
        r#"
        [[rule]]
        name = "per-user"
        key = "attr.user"
        limit = "3/1m"
        "#,
    )
    .await?;

    let request = Request::new().attr("user", "alice");
    for _ in 0..3 {
        assert!(limiter.check(&request).await?.is_allowed());
    }
    let fourth: Verdict = limiter.check(&request).await?;
    assert!(!fourth.is_allowed());
    assert_eq!((fourth.reason(), fourth.rule()), (Reason::Limited, Some("per-user")));
    let wait: Option<Duration> = fourth.retry_after();
    assert!(wait.is_some_and(|wait| !wait.is_zero() && wait <= Duration::from_secs(60)));

    let verdict = limiter.check(&Request::new().attr("user", "bob")).await?;
    assert!(verdict.is_allowed() && verdict.retry_after().is_none());
    Ok(())
}

#[tokio::test]
async fn clones_share_their_counts_across_tasks() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    for remaining in [2, 1, 0] {
        let clone = limiter.clone();
        let task =
            tokio::spawn(async move { clone.check(&Request::new().attr("user", "alice")).await });
        assert_eq!(task.await??.remaining(), Some(remaining));
    }
    assert!(!limiter.check(&Request::new().attr("user", "alice")).await?.is_allowed());
    Ok(())
}

#[test]
fn the_memory_store_needs_no_runtime() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).now_or_never().expect("it is ready")?;
    let request = Request::new().attr("user", "alice");
    for is_allowed in [true, true, true, false] {
        let verdict = limiter.check(&request).now_or_never().expect("it is ready")?;
        assert_eq!(verdict.is_allowed(), is_allowed);
    }
    Ok(())
}

#[tokio::test]
async fn the_programs_policy_file_loads_and_its_listeners_are_ignored() -> Outcome {
    let taken = std::net::TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?;
    let listeners = format!(
        "[proxy]\nlisten = '{address}'\nupstream = 'http://site.example'\n[api]\nlisten = '{address}'"
    );
    let folder = TempDir::new()?;
    let file = folder.path().join("tidegate.toml");
    fs::write(&file, format!("{PER_USER}\n{listeners}"))?;

    let limiter = Limiter::from_file(&file).await?;
    assert_eq!(limiter.check(&Request::new().attr("user", "alice")).await?.remaining(), Some(2));
    Ok(())
}

#[tokio::test]
async fn close_keeps_the_counters_over_a_restart() -> Outcome {
    let folder = TempDir::new()?;
    let file = folder.path().join("tidegate.toml");
    fs::write(&file, PER_USER)?;
    for remaining in [2, 1, 0] {
        let limiter = Limiter::from_file(&file).await?;
        let verdict = limiter.check(&Request::new().attr("user", "alice")).await?;
        assert_eq!(verdict.remaining(), Some(remaining));
        limiter.close().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_policy_may_be_written_in_code() -> Outcome {
    let api = || RuleDraft::new("api", "100/1m").key("attr.user").path("/api/**");
    let login = || RuleDraft::new("login", "5/10m").path("/login");
    for login in
        [login().set("failure", true).set("ban", "30m"), login().set("failure.status", [401, 403])]
    {
        let policy = PolicyDraft::new().rule(api()).rule(login);
        let limiter = Limiter::from_draft(&policy).await?;

        let verdict =
            limiter.check(&Request::new().path("/api/items").attr("user", "alice")).await?;
        assert_eq!(verdict.remaining(), Some(99));
        let verdict = limiter.check(&Request::new().path("/login").ip([203, 0, 113, 7])).await?;
        assert!(verdict.ticket().is_some());
    }

    let misspelt = PolicyDraft::new().rule(api().set("bann", "30m"));
    let error = Limiter::from_draft(&misspelt).await.unwrap_err();
    assert!(error.to_string().contains("bann"), "a draft has the checks of a file: {error}");
    Ok(())
}

#[tokio::test]
async fn a_manual_clock_jumps_through_time() -> Outcome {
    let policy = parse_policy("rule = [{ name = 'site', key = 'global', limit = '1/1h' }]")?;
    let clock = Clock::manual(SystemTime::now());
    let builder: Builder = Limiter::builder(policy);
    let limiter = builder.clock(clock.clone()).open().await?;

    assert!(limiter.check(&Request::new()).await?.is_allowed());
    assert!(!limiter.check(&Request::new()).await?.is_allowed());
    clock.advance(Duration::from_secs(3600));
    assert!(limiter.check(&Request::new()).await?.is_allowed());
    Ok(())
}

#[tokio::test]
async fn set_policy_changes_the_rules_and_keeps_usage() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    let request = Request::new().attr("user", "alice");
    assert_eq!(limiter.check(&request).await?.remaining(), Some(2));

    limiter.set_policy(parse_policy(&PER_USER.replace("3/1m", "10/1m"))?);
    let verdict = limiter.check(&request).await?;
    assert_eq!((verdict.limit(), verdict.remaining()), (Some(10), Some(8)));
    Ok(())
}

#[tokio::test]
async fn a_callers_cost_is_charged_and_cost_zero_only_looks() -> Outcome {
    let limiter = Limiter::from_toml(PER_USER).await?;
    let costing = |cost| Request::new().attr("user", "alice").cost(cost);
    assert_eq!(limiter.check(&costing(2)).await?.remaining(), Some(1));
    assert_eq!(limiter.check(&costing(0)).await?.remaining(), Some(1));
    let too_costly = limiter.check(&costing(4)).await?;
    assert_eq!((too_costly.reason(), too_costly.retry_after()), (Reason::TooCostly, None));
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn limiters_on_one_redis_share_their_counts() -> Outcome {
    let redis = Redis::start();
    let policy = format!("{PER_USER}\n{}", redis.store_table("shop"));
    let first = Limiter::from_toml(&policy).await?;
    let second = Limiter::from_toml(&policy).await?;

    let request = Request::new().attr("user", "alice");
    for (limiter, remaining) in [(&first, 2), (&second, 1), (&first, 0)] {
        assert_eq!(limiter.check(&request).await?.remaining(), Some(remaining));
    }
    assert!(!second.check(&request).await?.is_allowed());
    assert_eq!(second.health().outage, None);
    Ok(())
}
