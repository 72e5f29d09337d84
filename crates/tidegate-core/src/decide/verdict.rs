//! The answer to a request.

use std::time::Duration;

use http::StatusCode;
use smol_str::SmolStr;

use super::reference::Reference;
use super::standing::Standing;
use super::ticket::Ticket;
use crate::policy::{Mode, Rule};

/// Whether a request may pass, and why. It serializes as the reply of `POST /v1/check`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Verdict {
    pub(super) reason: Reason,
    /// The only standing. If there are several, they are among the `rare` parts instead.
    standing: Option<Standing>,
    /// What few verdicts have is kept apart, so that the usual one is small.
    pub(super) rare: Option<Box<Rare>>,
    pub(super) reference: Option<Reference>,
    pub(crate) now: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Rare {
    /// The rule that denied or banned the request.
    pub refused_by: Option<SmolStr>,
    /// How long a ban lasts, in milliseconds, if it has an end.
    pub ban_wait: Option<u64>,
    /// All the standings, if there are several. The tightest comes first.
    standings: Vec<Standing>,
    pub skipped: Vec<SmolStr>,
    pub flagged: Vec<SmolStr>,
    pub shadowed: Vec<SmolStr>,
    pub ticket: Option<Ticket>,
}

/// Why a request passes or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The request passes.
    Ok,
    /// A limit is used up for now.
    Limited,
    /// A ban covers the request.
    Banned,
    /// The request costs more than a rule ever admits, so waiting will not help.
    TooCostly,
    /// The client is on the deny list, a rule denies such requests, or a key that a rule demands is missing.
    Denied,
    /// Redis gave no answer, and a rule has `on_outage = "deny"`.
    Outage,
}

impl Verdict {
    /// Whether the request may pass. If so, it has been charged.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.reason == Reason::Ok
    }

    /// Why the request may or may not pass.
    #[inline]
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The HTTP status to answer with.
    pub fn status(&self) -> StatusCode {
        match self.reason {
            Reason::Ok => StatusCode::OK,
            Reason::Banned if self.retry_after().is_none() => StatusCode::FORBIDDEN,
            Reason::Limited | Reason::Banned | Reason::TooCostly => StatusCode::TOO_MANY_REQUESTS,
            Reason::Denied => StatusCode::FORBIDDEN,
            Reason::Outage => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    /// The rule that banned or denied; else the refusing rule with the longest wait; else the
    /// rule with the least remaining.
    pub fn rule(&self) -> Option<&str> {
        let refused_by = self.rare.as_ref().and_then(|rare| rare.refused_by.as_deref());
        refused_by.or_else(|| self.standings().first().map(Standing::rule))
    }

    /// The count in force under the [`rule`](Self::rule).
    pub fn limit(&self) -> Option<u64> {
        self.standings().first().map(Standing::limit)
    }

    /// How much of the [`limit`](Self::limit) is left.
    pub fn remaining(&self) -> Option<u64> {
        self.standings().first().map(Standing::remaining)
    }

    /// How long until the same request passes, if it is refused and waiting will help.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.reason {
            Reason::Limited => self.standings().first()?.reset_after(),
            _ => self.rare.as_ref()?.ban_wait.map(Duration::from_millis),
        }
    }

    /// [`retry_after`](Self::retry_after) in whole seconds, rounded up, as `Retry-After` has it.
    pub fn retry_after_secs(&self) -> Option<u64> {
        self.retry_after().map(|wait| (wait.as_millis() as u64).div_ceil(1000))
    }

    /// When the store made the decision, in milliseconds since 1970, if it had a part in it.
    pub fn decided_at(&self) -> Option<u64> {
        (self.now > 0).then_some(self.now)
    }

    /// What to report the request's outcome with, if it is allowed and a rule awaits that.
    pub fn ticket(&self) -> Option<&Ticket> {
        self.rare.as_ref()?.ticket.as_ref()
    }

    /// The code to show with a refusal, by which support can find what blocks the client.
    pub fn reference(&self) -> Option<Reference> {
        self.reference
    }

    /// Gives a refusal the code to show with it.
    #[inline]
    pub fn set_reference(&mut self, reference: Option<Reference>) {
        self.reference = reference;
    }

    /// Adds the standings and flags from another limiter that has admitted the same request.
    pub fn merge(&mut self, other: &Self) {
        for standing in other.standings() {
            self.push(standing.clone());
        }
        self.sort_standings(true);
        if let Some(theirs) = &other.rare {
            let ours = self.rare();
            ours.flagged.extend_from_slice(&theirs.flagged);
            ours.shadowed.extend_from_slice(&theirs.shadowed);
        }
    }

    /// Each rule that counted an allowed request, but for failure rules; or each rule that
    /// refused. The tightest comes first.
    #[inline]
    pub fn standings(&self) -> &[Standing] {
        match (&self.standing, &self.rare) {
            (None, Some(rare)) => &rare.standings,
            (only, _) => only.as_slice(),
        }
    }

    /// The rules that matched, but had neither their key nor an address to count under.
    pub fn skipped(&self) -> impl Iterator<Item = &str> {
        self.rare.iter().flat_map(|rare| &rare.skipped).map(SmolStr::as_str)
    }

    /// The rules with `action = "flag"` that an allowed request is over.
    pub fn flagged(&self) -> impl Iterator<Item = &str> {
        self.rare.iter().flat_map(|rare| &rare.flagged).map(SmolStr::as_str)
    }

    /// The `shadow` rules that an allowed request is over.
    pub fn shadow_refused(&self) -> impl Iterator<Item = &str> {
        self.rare.iter().flat_map(|rare| &rare.shadowed).map(SmolStr::as_str)
    }

    #[inline(always)]
    pub(super) fn new(reason: Reason, standing: Option<Standing>, now: u64) -> Self {
        Self { reason, standing, rare: None, reference: None, now }
    }

    #[inline]
    pub(super) fn sort_standings(&mut self, allowed: bool) {
        if let Some(rare) = &mut self.rare {
            rare.standings.sort_by_key(|standing| standing.slack(allowed));
        }
    }

    /// Adds a standing. A key that was given twice shows once, by its tighter counter.
    #[inline]
    pub(super) fn add(&mut self, standing: Standing, allowed: bool) {
        let last = self
            .standing
            .as_mut()
            .or(self.rare.as_mut().and_then(|rare| rare.standings.last_mut()));
        match last.filter(|last| last.rule == standing.rule) {
            Some(last) if standing.slack(allowed) < last.slack(allowed) => *last = standing,
            Some(_) => {}
            None => self.push(standing),
        }
    }

    #[inline]
    fn push(&mut self, standing: Standing) {
        if self.standings().is_empty() {
            self.standing = Some(standing);
            return;
        }
        let first = self.standing.take();
        let all = &mut self.rare().standings;
        all.extend(first);
        all.push(standing);
    }

    /// Notes that an allowed request is over a flagging or shadow `rule`.
    pub(super) fn note_over(&mut self, rule: &Rule) {
        let rare = self.rare();
        let names = if rule.mode == Mode::Flag { &mut rare.flagged } else { &mut rare.shadowed };
        if names.last() != Some(&rule.name) {
            names.push(rule.name.clone());
        }
    }

    pub(super) fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }
}

impl Reason {
    /// Every reason, in the order in which they are declared.
    pub const ALL: &[Self] =
        &[Self::Ok, Self::Limited, Self::Banned, Self::TooCostly, Self::Denied, Self::Outage];

    /// The reason as replies and metrics spell it, such as `too_costly`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Limited => "limited",
            Self::Banned => "banned",
            Self::TooCostly => "too_costly",
            Self::Denied => "denied",
            Self::Outage => "outage",
        }
    }
}
