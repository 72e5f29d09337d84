//! What is counted as a replay runs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use tidegate::Reason;
use tidegate_core::policy::Need;
use tidegate_core::request::{normal_path, printable};
use tidegate_core::{Leaders, Subject, timestamp};

use super::player::Played;
use super::timeline::Timeline;
use crate::logs::{Entry, Wants};

const CLIENTS_KEPT: usize = 25_000;
const CLIENTS_LISTED: usize = 20;
const LONGEST_EXAMPLE: usize = 80;

#[derive(Default)]
pub(super) struct Tally {
    pub timeline: Timeline,
    pub reasons: BTreeMap<&'static str, u64>,
    pub refused: Clients,
    /// Those whose requests passed, but were over a shadow or flagging rule.
    pub caught: Clients,
}

/// Where two policies differ.
#[derive(Default)]
pub(super) struct Changes {
    pub other_refused: u64,
    pub newly_refused: Clients,
    pub newly_admitted: Clients,
}

/// Some requests, by whom they came from.
pub(super) struct Clients {
    requests: u64,
    leaders: Leaders<Subject, Client>,
}

#[derive(Serialize)]
pub(crate) struct Ranking {
    pub requests: u64,
    /// Null if there were too many to tell; a client's count may then be too low.
    pub clients: Option<usize>,
    pub top: Vec<Client>,
}

#[derive(Serialize)]
pub(crate) struct Client {
    pub client: String,
    pub requests: u64,
    /// The rule, and the request, of the first.
    pub rule: Option<String>,
    pub example: String,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Tally {
    #[inline]
    pub(super) fn add(&mut self, entry: &Entry<'_>, wants: &Wants, played: &Played) {
        self.timeline.add(entry.time, played.is_allowed());
        let reason = match played.verdict.as_ref().map(|verdict| (verdict.reason(), verdict)) {
            Ok((Reason::Ok, verdict)) => {
                if let Some(rule) = verdict.shadow_refused().chain(verdict.flagged()).next() {
                    self.caught.add(entry, wants, played, Some(rule));
                }
                return;
            }
            Ok((reason, _)) => reason.name(),
            Err(_) => "malformed",
        };
        *self.reasons.entry(reason).or_default() += 1;
        self.refused.add(entry, wants, played, None);
    }
}

impl Changes {
    pub(super) fn add(&mut self, entry: &Entry<'_>, wants: &Wants, ours: &Played, theirs: &Played) {
        self.other_refused += u64::from(!theirs.is_allowed());
        match (ours.is_allowed(), theirs.is_allowed()) {
            (false, true) => self.newly_refused.add(entry, wants, ours, None),
            (true, false) => self.newly_admitted.add(entry, wants, theirs, None),
            _ => {}
        }
    }
}

impl Clients {
    fn add(&mut self, entry: &Entry<'_>, wants: &Wants, played: &Played, rule: Option<&str>) {
        self.requests += 1;
        let (Some(subject), time) = (played.who(entry), timestamp(entry.time)) else { return };
        let first = || {
            let rule = rule.or_else(|| played.verdict.as_ref().ok()?.rule()).map(String::from);
            Client {
                client: String::new(),
                requests: 0,
                rule,
                example: example(entry, wants),
                first: time,
                last: time,
            }
        };
        self.leaders.add(subject, 1, first).last = time;
    }

    pub(super) fn ranking(self) -> Ranking {
        let clients = self.leaders.exact_len();
        let top = self
            .leaders
            .top(CLIENTS_LISTED, |subject, client| (client.first, subject.to_string()))
            .into_iter();
        let top = top.map(|(subject, requests, client)| Client {
            client: subject.to_string(),
            requests,
            ..client
        });
        Ranking { requests: self.requests, clients, top: top.collect() }
    }
}

impl Default for Clients {
    fn default() -> Self {
        Self { requests: 0, leaders: Leaders::new(CLIENTS_KEPT) }
    }
}

/// Without its query, which may hold a secret.
fn example(entry: &Entry<'_>, wants: &Wants) -> String {
    let [method, target] = [Need::Method, Need::Target].map(|need| entry.text(wants, &need));
    let words = [method, target.as_deref().map(normal_path)]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    printable(&words[..words.floor_char_boundary(LONGEST_EXAMPLE)])
}
