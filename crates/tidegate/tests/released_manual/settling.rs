//! Tickets, attempts, and reports of outcomes and true costs.

use tidegate::{Error, Limiter, Reason, Report, Request, Ticket};

use crate::Outcome;

const LOGIN: &str = "rule = [{ name = 'login', failure = true, limit = '5/10m', ban = '30m' }]";

#[tokio::test]
async fn five_reported_failures_ban_the_next_attempt() -> Outcome {
    let limiter = Limiter::from_toml(LOGIN).await?;
    let login = Request::new().ip([203, 0, 113, 7]);

    for _ in 0..5 {
        let verdict = limiter.check(&login).await?;
        assert!(verdict.is_allowed());
        if let Some(ticket) = verdict.ticket() {
            limiter.report(ticket, Report::Failure).await?;
        }
    }
    assert_eq!(limiter.check(&login).await?.reason(), Reason::Banned);
    Ok(())
}

#[tokio::test]
async fn a_ticket_travels_as_text_and_settles_once() -> Outcome {
    let limiter = Limiter::from_toml(LOGIN).await?;
    let login = Request::new().ip([203, 0, 113, 7]);

    // Neither outcome is a failure, so more than five pass.
    for report in [Report::Success, Report::Unanswered].repeat(4) {
        let verdict = limiter.check(&login).await?;
        let ticket: Ticket = verdict.ticket().expect("a ticket").to_string().parse()?;
        assert!(limiter.report(&ticket, report).await?.is_none());
        assert!(matches!(limiter.report(&ticket, report).await, Err(Error::AlreadySettled)));
    }
    Ok(())
}

#[tokio::test]
async fn attempt_and_settle_count_as_tickets_do() -> Outcome {
    let limiter = Limiter::from_toml(LOGIN).await?;
    let login = Request::new().ip([203, 0, 113, 7]);

    for report in [Report::Success, Report::Success].into_iter().chain([Report::Failure; 5]) {
        let attempt = limiter.attempt(&login).await?;
        assert!(attempt.verdict().is_allowed() && attempt.awaits_outcome());
        assert!(limiter.settle(attempt, report).await.is_allowed());
    }
    assert_eq!(limiter.attempt(&login).await?.verdict().reason(), Reason::Banned);
    Ok(())
}

#[tokio::test]
async fn a_true_cost_replaces_the_estimate() -> Outcome {
    let limiter = Limiter::from_toml(
        "rule = [{ name = 'tokens', key = 'attr.user', limit = '1000/1h', cost = 200, true_cost = true }]",
    )
    .await?;
    let request = Request::new().attr("user", "alice");
    let look = Request::new().attr("user", "alice").cost(0);

    let verdict = limiter.check(&request).await?;
    assert_eq!(verdict.remaining(), Some(800));
    limiter.report(verdict.ticket().expect("a ticket"), Report::Success.costing(50)).await?;
    assert_eq!(limiter.check(&look).await?.remaining(), Some(950));

    let attempt = limiter.attempt(&request).await?;
    assert!(limiter.settle(attempt, Report::Success.costing(300)).await.is_allowed());
    assert_eq!(limiter.check(&look).await?.remaining(), Some(650));
    Ok(())
}
