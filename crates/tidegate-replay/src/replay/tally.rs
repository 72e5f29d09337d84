//! What is counted as a replay runs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use tidegate::Reason;
use tidegate_core::key::Subject;
use tidegate_core::policy::Need;
use tidegate_core::request::{normal_path, printable};
use tidegate_core::time::timestamp;
use tidegate_core::top_k::TopK;

use super::runner::Outcome;
use super::timeline::Timeline;
use crate::logs::{Entry, WantedFields};

const MAX_CLIENTS_TRACKED: usize = 25_000;
const MAX_CLIENTS_LISTED: usize = 20;
const MAX_EXAMPLE_BYTES: usize = 80;

#[derive(Default)]
pub(super) struct Tally {
    pub timeline: Timeline,
    pub reasons: BTreeMap<&'static str, u64>,
    pub refused: ClientCounts,
    /// The clients whose requests passed, but were over a shadow or flagging rule.
    pub caught: ClientCounts,
}

/// The requests on which two policies disagree.
#[derive(Default)]
pub(super) struct Changes {
    pub other_refused: u64,
    pub newly_refused: ClientCounts,
    pub newly_admitted: ClientCounts,
}

/// Counts requests by client, and keeps the busiest clients.
pub(super) struct ClientCounts {
    requests: u64,
    top_clients: TopK<Subject, Client>,
}

#[derive(Serialize)]
pub(crate) struct Ranking {
    pub requests: u64,
    /// How many clients there were. It is null if there were too many to count, and each client's
    /// count is then a lower bound.
    pub clients: Option<usize>,
    pub top: Vec<Client>,
}

#[derive(Serialize)]
pub(crate) struct Client {
    pub client: String,
    pub requests: u64,
    /// The rule that applied to this client's first counted request.
    pub rule: Option<String>,
    /// The method and the path of this client's first counted request.
    pub example: String,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Tally {
    #[inline]
    pub(super) fn add(
        &mut self,
        entry: &Entry<'_>,
        wanted_fields: &WantedFields,
        outcome: &Outcome,
    ) {
        self.timeline.add(entry.time, outcome.is_allowed());
        let reason = match outcome.verdict.as_ref().map(|verdict| (verdict.reason(), verdict)) {
            Ok((Reason::Ok, verdict)) => {
                if let Some(rule) = verdict.shadow_refused().chain(verdict.flagged()).next() {
                    self.caught.add(entry, wanted_fields, outcome, Some(rule));
                }
                return;
            }
            Ok((reason, _)) => reason.name(),
            Err(_) => "malformed",
        };
        *self.reasons.entry(reason).or_default() += 1;
        self.refused.add(entry, wanted_fields, outcome, None);
    }
}

impl Changes {
    pub(super) fn add(
        &mut self,
        entry: &Entry<'_>,
        wanted_fields: &WantedFields,
        ours: &Outcome,
        theirs: &Outcome,
    ) {
        self.other_refused += u64::from(!theirs.is_allowed());
        match (ours.is_allowed(), theirs.is_allowed()) {
            (false, true) => self.newly_refused.add(entry, wanted_fields, ours, None),
            (true, false) => self.newly_admitted.add(entry, wanted_fields, theirs, None),
            _ => {}
        }
    }
}

impl ClientCounts {
    fn add(
        &mut self,
        entry: &Entry<'_>,
        wanted_fields: &WantedFields,
        outcome: &Outcome,
        rule: Option<&str>,
    ) {
        self.requests += 1;
        let Some(subject) = outcome.client_of(entry) else { return };
        let time = timestamp(entry.time);
        let first = || {
            let rule = rule.or_else(|| outcome.verdict.as_ref().ok()?.rule()).map(String::from);
            Client {
                client: String::new(),
                requests: 0,
                rule,
                example: example(entry, wanted_fields),
                first: time,
                last: time,
            }
        };
        self.top_clients.add(subject, 1, first).last = time;
    }

    pub(super) fn ranking(self) -> Ranking {
        let clients = self.top_clients.exact_len();
        let top = self
            .top_clients
            .top(MAX_CLIENTS_LISTED, |subject, client| (client.first, subject.to_string()))
            .into_iter();
        let top = top.map(|(subject, requests, client)| Client {
            client: subject.to_string(),
            requests,
            ..client
        });
        Ranking { requests: self.requests, clients, top: top.collect() }
    }
}

impl Default for ClientCounts {
    fn default() -> Self {
        Self { requests: 0, top_clients: TopK::new(MAX_CLIENTS_TRACKED) }
    }
}

/// Returns an entry's method and path. The query is left out, since it may contain a secret.
fn example(entry: &Entry<'_>, wanted_fields: &WantedFields) -> String {
    let [method, target] =
        [Need::Method, Need::Target].map(|need| entry.text(wanted_fields, &need));
    let words = [method, target.as_deref().map(normal_path)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    printable(&words[..words.floor_char_boundary(MAX_EXAMPLE_BYTES)])
}
