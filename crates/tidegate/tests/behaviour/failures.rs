//! Failure rules: reservations, reports and tickets.

use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use tidegate::{Error, Reason, Report, Ticket};

use crate::rig::{ALGORITHMS, MINUTE, Rig, Store, client, headers, wait};

on_each_store!(
    parallel_attempts_get_only_the_count_and_those_in_flight_ban_nobody,
    only_failures_stay_counted_and_an_allowed_answer_does_not_show_them,
    a_late_give_back_is_no_credit_to_the_new_window,
    a_reservation_that_is_never_settled_counts_until_its_window_passes,
    a_success_clears_nothing_unless_the_rule_says_so,
    a_browsers_first_basic_auth_request_is_no_failure,
    responses_are_judged_by_status_or_header,
    a_refused_request_reserves_nothing,
    unreserved_rules_count_afterwards,
    a_last_chance_is_tried_and_bans_only_if_it_fails,
    a_ticket_settles_once_and_cannot_be_forged,
    a_failure_can_be_reported_without_a_ticket,
);

const BANNING: &str = "failure = { status = [401, 403] }\nban = '30m'\n";

async fn answered(rig: &Rig, status: u16, response: &[(&str, &str)]) {
    let response = headers(response);
    assert!(
        rig.attempt(client(), Report::Response(StatusCode::from_u16(status).unwrap(), &response))
            .await
            .is_allowed()
    );
}

async fn parallel_attempts_get_only_the_count_and_those_in_flight_ban_nobody(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "5/1h", BANNING).await;
        let parallel = (0..50).map(|_| {
            let rig = rig.clone();
            tokio::spawn(async move { rig.check(client()).await })
        });
        let verdicts: Vec<_> = join_all(parallel).await.into_iter().map(Result::unwrap).collect();
        let tickets: Vec<&Ticket> =
            verdicts.iter().filter_map(|verdict| verdict.ticket()).collect();
        assert_eq!(
            verdicts.iter().filter(|verdict| verdict.reason() == Reason::Limited).count(),
            45
        );
        assert_eq!((tickets.len(), rig.usage().await), (5, (5, 5)), "{algorithm}");

        for ticket in &tickets[1..] {
            assert_eq!(rig.at(300).report(ticket, Report::Failure).await, Ok(None));
        }
        assert_eq!(rig.reason(client()).await, Reason::Limited, "{algorithm}");
        assert_eq!(rig.report(tickets[0], Report::Success).await, Ok(None));
        rig.fail(1, client()).await;
        assert_eq!(rig.reason(client()).await, Reason::Banned, "{algorithm}");
    }
}

async fn only_failures_stay_counted_and_an_allowed_answer_does_not_show_them(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "5/1h", BANNING).await;
        rig.fail(2, client().cost(50)).await;
        for tick in 0..40 {
            let verdict = rig
                .at(tick * 7)
                .attempt(client(), [Report::Success, Report::Unanswered][tick as usize % 2])
                .await;
            let mut shown = HeaderMap::new();
            verdict.write_headers(&mut shown);
            assert!(
                verdict.is_allowed() && verdict.rule().is_none() && shown.is_empty(),
                "{verdict:?}"
            );
        }
        assert!(rig.check(client().cost(0)).await.ticket().is_none());
        assert_eq!(rig.usage().await, (2, 0), "{algorithm}");
    }
}

async fn a_late_give_back_is_no_credit_to_the_new_window(store: &Store) {
    for algorithm in ALGORITHMS {
        let rig = store.rule(algorithm, "2/1m", "failure = true").await;
        let slow = rig.ticket(client()).await;
        rig.at(MINUTE).fail(2, client()).await;
        assert_eq!(rig.report(&slow, Report::Success).await, Ok(None));
        assert_eq!(rig.reason(client()).await, Reason::Limited, "{algorithm}");
    }
}

async fn a_reservation_that_is_never_settled_counts_until_its_window_passes(store: &Store) {
    let rig = store.rule("sliding-window", "1/10m", BANNING).await;
    let lost = rig.ticket(client()).await;
    assert_eq!(wait(&rig.check(client()).await), 1_000, "it may be given back at any moment");
    assert_eq!(wait(&rig.at(MINUTE).check(client()).await), 9 * MINUTE);
    let refused = rig.at(10 * MINUTE - 1).check(client()).await;
    assert_eq!((refused.reason(), wait(&refused)), (Reason::Limited, 1));
    assert!(rig.at(10 * MINUTE).allows(client()).await);
    assert_eq!(
        rig.at(20 * MINUTE).report(&lost, Report::Success).await,
        Err(Error::AlreadySettled)
    );
}

async fn a_success_clears_nothing_unless_the_rule_says_so(store: &Store) {
    let per_account = "[[rule]]\nname = 'account'\nkey = 'attr.user'\nlimit = '3/10m'\nfailure = true\nreset_on_success = true";
    let rig = store.rule("sliding-window", "9/10m", &format!("{BANNING}{per_account}")).await;
    let user = |name| client().attr("user", name);
    rig.fail(2, user("a")).await;
    assert!(rig.attempt(user("b"), Report::Success).await.is_allowed());
    // An error of the site's is no proof that the password was right.
    assert!(
        rig.attempt(user("a"), Report::Response(StatusCode::BAD_REQUEST, &HeaderMap::new()))
            .await
            .is_allowed()
    );
    rig.fail(1, user("a")).await;
    assert_eq!(rig.check(user("a")).await.rule(), Some("account"));

    rig.fail(2, user("c")).await;
    assert!(rig.attempt(user("c"), Report::Success).await.is_allowed());
    rig.fail(3, user("c")).await;
    rig.fail(1, user("d")).await;
    assert_eq!(rig.reason(user("b")).await, Reason::Banned);
}

async fn a_browsers_first_basic_auth_request_is_no_failure(store: &Store) {
    let rig = store.rule("sliding-window", "5/10m", BANNING).await;
    let (basic, bearer) = (
        headers(&[("www-authenticate", "Basic realm=\"x\"")]),
        headers(&[("www-authenticate", "Bearer")]),
    );
    let [bare, password, form] =
        [("accept", "*/*"), ("authorization", "Basic eDp5"), ("content-length", "9")]
            .map(|header| headers(&[header]));
    for (request, challenge, used) in [
        (&bare, &basic, 0),
        (&password, &basic, 1),
        (&form, &basic, 2),
        (&bare, &bearer, 3),
        (&HeaderMap::new(), &basic, 4),
    ] {
        assert!(
            rig.attempt(
                client().headers(request),
                Report::Response(StatusCode::UNAUTHORIZED, challenge)
            )
            .await
            .is_allowed()
        );
        assert_eq!(rig.usage().await, (used, 0), "{request:?}");
    }
}

async fn responses_are_judged_by_status_or_header(store: &Store) {
    let signs = "failure = [{ status = ['4xx'] }, { status = 302, header = { Location = '*/login?error*' } }, { header = { x-failed = true } }]";
    let rig = store.rule("sliding-window", "50/10m", signs).await;
    for (status, header, used) in [
        (200, ("location", "/login?error"), 0),
        (302, ("location", "/home"), 0),
        (500, ("a", "b"), 0),
        (422, ("a", "b"), 1),
        (302, ("location", "https://a.example/LOGIN?error=1"), 2),
        (200, ("x-failed", "1"), 3),
    ] {
        answered(&rig, status, &[header]).await;
        assert_eq!(rig.usage().await.0, used, "{status} {header:?}");
    }
}

async fn a_refused_request_reserves_nothing(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "5/10m",
            &format!("{BANNING}[[rule]]\nname = 'pace'\nlimit = '1/1m'"),
        )
        .await;
    rig.fail(1, client()).await;
    for _ in 0..10 {
        let refused = rig.check(client()).await;
        assert_eq!((refused.rule(), refused.ticket()), (Some("pace"), None));
    }
    assert_eq!(rig.usage().await, (1, 0));
}

async fn unreserved_rules_count_afterwards(store: &Store) {
    let rig =
        store.rule("sliding-window", "3/1m", "failure = { status = 404 }\nreserve = false").await;
    let in_flight = join_all((0..10).map(|_| rig.ticket(client()))).await;
    answered(&rig, 200, &[]).await;
    assert_eq!(rig.usage().await, (0, 0));
    for ticket in &in_flight[..3] {
        assert_eq!(
            rig.report(ticket, Report::Response(StatusCode::NOT_FOUND, &HeaderMap::new())).await,
            Ok(None)
        );
        assert_eq!(rig.report(ticket, Report::Failure).await, Err(Error::AlreadySettled));
    }
    assert_eq!(wait(&rig.check(client()).await), MINUTE);
}

async fn a_last_chance_is_tried_and_bans_only_if_it_fails(store: &Store) {
    for (algorithm, reserve) in
        ALGORITHMS.into_iter().zip([true; 5]).chain([("sliding-window", false)])
    {
        let rig = store
            .rule(
                algorithm,
                "5/1h",
                &format!("failure = true\nban = '2h'\nlast_chance = true\nreserve = {reserve}"),
            )
            .await;
        rig.fail(5, client()).await;
        assert!(
            rig.attempt(client(), Report::Success).await.is_allowed()
                && rig.bans().await.is_empty(),
            "{algorithm}"
        );

        let last = rig.ticket(client()).await;
        assert_eq!(rig.reason(client()).await, if reserve { Reason::Limited } else { Reason::Ok });
        let refusal = rig.report(&last, Report::Failure).await.unwrap().unwrap();
        assert_eq!(
            (refusal.reason(), wait(&refusal), refusal.limit()),
            (Reason::Banned, 120 * MINUTE, Some(5))
        );
        assert_eq!(rig.bans().await[0].failures.len(), 6, "{algorithm}");
    }
}

async fn a_ticket_settles_once_and_cannot_be_forged(store: &Store) {
    let [rig, other_fleet] = [
        store.rule("fixed-window", "5/10m", BANNING).await,
        store.rule("fixed-window", "5/10m", BANNING).await,
    ];
    rig.fail(2, client()).await;
    assert_eq!(
        rig.report(&other_fleet.ticket(client()).await, Report::Success).await,
        Err(Error::AlreadySettled)
    );

    let ticket = rig.ticket(client()).await;
    let text = ticket.to_string();
    for at in 0..text.len() {
        let altered =
            [&text[..at], if &text[at..=at] == "A" { "B" } else { "A" }, &text[at + 1..]].concat();
        assert!(altered.parse::<Ticket>().is_err() && text[..at].parse::<Ticket>().is_err());
    }
    let reports = join_all((0..20).map(|_| rig.report(&ticket, Report::Success))).await;
    assert_eq!(
        (reports.iter().filter(|report| report.is_ok()).count(), rig.usage().await),
        (1, (2, 0))
    );
}

async fn a_failure_can_be_reported_without_a_ticket(store: &Store) {
    let rig = store
        .rule(
            "sliding-window",
            "2/10m",
            &format!("{BANNING}[[rule]]\nname = 'pace'\nlimit = '1/1m'"),
        )
        .await;
    for report in [Report::Failure, Report::Success, Report::Failure, Report::Failure] {
        assert_eq!(rig.limiter.report_unreserved(&client(), report).await, Ok(None));
    }
    assert_eq!(rig.check(client().cost(0)).await.remaining(), Some(1));
    assert_eq!(rig.reason(client()).await, Reason::Banned);
}
