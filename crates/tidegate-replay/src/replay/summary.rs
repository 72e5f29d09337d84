//! The result of a replay, which serializes to the output of `--json`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use tidegate::BanEntry;
use tidegate_core::policy::Need;
use tidegate_core::time::timestamp;

use super::runner::PolicyRunner;
use super::tally::{Changes, Ranking, Tally};
use super::timeline::Step;
use crate::logs::ReadReport;
use crate::wording::counted;

/// The result of a replay. It serializes to the output of `tidegate replay --json`.
#[derive(Serialize)]
pub struct Summary {
    pub(crate) policy: String,
    pub(crate) requests: u64,
    pub(crate) allowed: u64,
    pub(crate) refused: u64,
    pub(crate) reasons: BTreeMap<&'static str, u64>,
    pub(crate) first: Timestamp,
    pub(crate) last: Timestamp,
    #[serde(flatten)]
    pub(crate) read_report: ReadReport,
    pub(crate) rules: Vec<RuleSummary>,
    pub(crate) most_refused: Ranking,
    /// The clients that were most often over a shadow or flagging rule.
    pub(crate) most_caught: Ranking,
    pub(crate) bans: u64,
    pub(crate) first_bans: Vec<BanEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) against: Option<Comparison>,
    pub(crate) warnings: Vec<String>,
    pub(crate) timeline_step_ms: u64,
    pub(crate) timeline: Vec<Step>,
}

#[derive(Serialize)]
pub(crate) struct RuleSummary {
    pub name: String,
    pub limit: String,
    /// The fields that the rule reads and the log does not have.
    pub lacks: Vec<String>,
    /// False if the rule was left out of the replay, in which case it has no figures.
    pub replayed: bool,
    #[serde(flatten)]
    pub figures: Option<RuleCounts>,
}

#[derive(Serialize)]
pub(crate) struct RuleCounts {
    pub admitted: u64,
    pub refused: u64,
    pub shadow_refused: u64,
    pub flagged: u64,
    pub bans: u64,
}

#[derive(Serialize)]
pub(crate) struct Comparison {
    pub policy: String,
    pub refused: u64,
    /// The requests that the replayed policy refuses and the other policy admits.
    pub newly_refused: Ranking,
    pub newly_admitted: Ranking,
}

impl Summary {
    /// Builds the summary. `forwarded` is how many lines had an `X-Forwarded-For` header.
    pub(super) fn new(
        runner: PolicyRunner,
        tally: Tally,
        other: Option<(PolicyRunner, Changes)>,
        read_report: ReadReport,
        lacking: &[Need],
        forwarded: u64,
    ) -> Self {
        let timeline = tally.timeline.steps();
        let (allowed, refused) = timeline
            .iter()
            .fold((0, 0), |sums, step| (sums.0 + step.allowed, sums.1 + step.refused));
        let (first, last) = tally.timeline.span.unwrap_or_default();
        let rules = runner.rule_summaries(lacking);
        let mut warnings: Vec<String> = rules.iter().filter_map(|rule| rule.warning("")).collect();
        if let Some((other, _)) = &other {
            warnings.extend(
                other
                    .rule_summaries(lacking)
                    .iter()
                    .filter_map(|rule| rule.warning(&format!(" of {}", other.name))),
            );
        }
        warnings.extend(runner.client_warning(lacking, forwarded));
        let bans = std::mem::take(&mut *runner.bans.lock());
        Self {
            policy: runner.name,
            requests: allowed + refused,
            allowed,
            refused,
            reasons: tally.reasons,
            first: timestamp(first),
            last: timestamp(last),
            read_report,
            rules,
            most_refused: tally.refused.ranking(),
            most_caught: tally.caught.ranking(),
            bans: bans.by_rule.values().sum(),
            first_bans: bans.first,
            against: other.map(|(other, changes)| Comparison {
                policy: other.name,
                refused: changes.other_refused,
                newly_refused: changes.newly_refused.ranking(),
                newly_admitted: changes.newly_admitted.ranking(),
            }),
            warnings,
            timeline_step_ms: tally.timeline.width(),
            timeline,
        }
    }
}

impl RuleSummary {
    fn warning(&self, policy_suffix: &str) -> Option<String> {
        let consequence =
            if self.replayed { "so its figures may be off" } else { "so it was left out" };
        (!self.lacks.is_empty()).then(|| {
            format!(
                "rule {:?}{policy_suffix} needs {}, which the log lacks, {consequence}",
                self.name,
                self.lacks.join(" and ")
            )
        })
    }
}

impl PolicyRunner {
    fn rule_summaries(&self, lacking: &[Need]) -> Vec<RuleSummary> {
        let rules = self.policy.rules().iter().zip(&self.set_aside).zip(&self.rule_verdicts);
        let summaries =
            rules.map(|((rule, set_aside), &[admitted, refused, shadow_refused, flagged])| {
                let lacks = rule
                    .needs()
                    .into_iter()
                    .filter(|need| lacking.contains(need) || set_aside.contains(need));
                let bans = self.bans.lock().by_rule.get(rule.name()).copied().unwrap_or(0);
                RuleSummary {
                    name: rule.name().into(),
                    limit: rule.limit_in_words(),
                    lacks: lacks.map(|need| need.to_string()).collect(),
                    replayed: set_aside.is_empty(),
                    figures: set_aside.is_empty().then_some(RuleCounts {
                        admitted,
                        refused,
                        shadow_refused,
                        flagged,
                        bans,
                    }),
                }
            });
        summaries.collect()
    }

    fn client_warning(&self, lacking: &[Need], forwarded: u64) -> Option<String> {
        let clients = &self.policy.clients;
        if clients.trusted_proxies.is_empty() {
            (forwarded > 0).then(|| {
                format!(
                    "the policy ignores the forwarded client in {}: behind a proxy of yours, set \
                 clients.trusted_proxies",
                    counted(forwarded, "line")
                )
            })
        } else {
            lacking.contains(&Need::Header(clients.header.to_string())).then(|| {
                format!(
                    "the log lacks the header {}, so all clients behind a trusted proxy count as \
                 that proxy; if it has it in a place of its own, give --log-format",
                    clients.header
                )
            })
        }
    }
}
