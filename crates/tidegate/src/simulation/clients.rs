//! A client of the simulated fleet, and what it sees.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tidegate_core::decide::{LocalTicket, Ticket};
use tidegate_core::policy::Report;
use tidegate_core::request::Request;
use tokio::time::{sleep, timeout};

use super::fleet::{Fleet, Node};
use super::scenario::{Arrival, Manner};
use crate::engine::{Attempt, Caller};
use crate::error::Error;

/// What came of an [`Arrival`].
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Visit {
    pub arrival: Arrival,
    /// `None` if the client never had a verdict.
    pub is_admitted: Option<bool>,
    pub was_decided_locally: bool,
    pub decided: Duration,
    pub ended: Duration,
    /// The ids of the nodes that it has dealt with.
    pub nodes: Vec<usize>,
}

impl Visit {
    /// When the site was working on it, if it was admitted.
    pub(super) fn at_the_site(&self) -> Range<Duration> {
        self.decided..self.decided + self.arrival.lasts
    }
}

pub(super) fn user_name(user: usize) -> String {
    format!("user{user}")
}

pub(super) async fn visit(fleet: Arc<Fleet>, arrival: Arrival) -> Visit {
    fleet.wait_until(arrival.at).await;
    let Arrival { path, cost, manner, lasts, .. } = arrival;
    let (node, user) = (fleet.node(arrival.node), user_name(arrival.user));
    let request = Request::new().path(path).attr("user", &user).cost(cost);
    let (mut local_ticket, mut was_decided_locally) = (None, false);
    let reports = matches!(manner, Manner::Reports { .. });
    let caller = if reports { Caller::ReportsByTicket } else { Caller::Settles };
    let deciding = node.engine.decide(&request, caller, |decision| {
        was_decided_locally = decision.reply.readings.iter().any(|reading| reading.in_memory);
        local_ticket = LocalTicket::of(decision).filter(|_| !reports);
    });
    let patience = if let Manner::HangsUp(after) = manner { after } else { Duration::MAX };
    let verdict =
        timeout(patience, deciding).await.ok().map(Result::unwrap).filter(|_| !node.has_crashed());
    let mut visit = Visit {
        is_admitted: verdict.as_ref().map(|verdict| verdict.is_allowed()),
        was_decided_locally,
        decided: fleet.elapsed(),
        ended: fleet.elapsed(),
        nodes: vec![node.id],
        arrival,
    };
    let Some(verdict) = verdict.filter(|verdict| verdict.is_allowed()) else { return visit };

    sleep(lasts).await;
    let headers =
        HeaderMap::from_iter([("x-cost".parse().unwrap(), visit.arrival.true_cost.into())]);
    let report = Report::Response(StatusCode::from_u16(visit.arrival.status).unwrap(), &headers);
    if let (Manner::Reports { node: number }, Some(ticket)) = (manner, verdict.ticket()) {
        // Only the node that has reserved something in its own memory can settle it.
        let chosen = if was_decided_locally { node } else { fleet.node(number) };
        let next = fleet.node((number + 1) % fleet.scenario.nodes);
        visit.nodes.extend([chosen.id, next.id]);
        let first = report_until_answered(&chosen, ticket, report).await;
        assert!(first != Some(Err(Error::AlreadySettled)), "a report was not finished: {visit:?}");
        if first.is_some() && !was_decided_locally {
            let again = report_until_answered(&next, ticket, report).await;
            assert!(again != Some(Ok(())), "a ticket was settled twice: {visit:?}");
        }
    } else {
        drop(
            Attempt::new(&node.engine, verdict, local_ticket)
                .settle(&node.engine, report.into())
                .await,
        );
    }
    visit.ended = fleet.elapsed();
    visit
}

/// Returns `None` if the node crashes first.
async fn report_until_answered(
    node: &Node,
    ticket: &Ticket,
    report: Report<'_>,
) -> Option<Result<(), Error>> {
    while !node.has_crashed() {
        match node.engine.report(ticket, report.into()).await {
            Err(Error::Unavailable) => sleep(Duration::from_millis(30)).await,
            answer => return (!node.has_crashed()).then(|| answer.map(drop)),
        }
    }
    None
}
