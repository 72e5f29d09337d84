//! A `[[rule]]` as it is written, and its checks.

use std::sync::Arc;

use serde::Deserialize;

use super::error::{At, Mistake};
use super::failure_table::{self, Lifetime, SignEntry};
use super::match_table::MatchTable;
use super::rule::{Delay, Mode, OnMissing, RefusalPages, Rule, RuleId, Throttle, digest};
use super::values::{Count, List, Text, choose, deserialize_from_str, one_or_many};
use super::when_table::WhenTable;
use super::{Context, OnOutage};
use crate::algorithm::{Algorithm, Calendar, DEFAULT_BUCKETS, Shape};
use crate::failure::Failures;
use crate::key::{KeySpec, Normalize, Source};
use crate::matcher::Strictness;
use crate::units::{DAY, Limit, MAX_COUNT, MINUTE, Span};

const MAX_BUCKETS: u64 = 1_000;
/// A log keeps an entry for each hit.
const MAX_LOG: u64 = 10_000_000;
/// Giving an attempt back rewrites the whole log.
const MAX_FAILURE_LOG: u64 = 1_000;
const MAX_FILL: u64 = 3_660 * DAY;
const MAX_DELAY: u64 = 5 * MINUTE;
const DEFAULT_QUEUE: u64 = 1_000;
const MAX_KEY_PARTS: usize = 8;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[rule]] table")]
pub(super) struct RuleTable {
    name: Text,
    limit: Limit,
    #[serde(rename = "match")]
    matcher: Option<MatchTable>,
    #[serde(default, deserialize_with = "one_or_many")]
    except: Vec<MatchTable>,
    key: Option<List<Source>>,
    normalize: Option<Text>,
    #[serde(default)]
    secret: bool,
    on_missing: Option<Text>,
    algorithm: Option<Text>,
    buckets: Option<Count>,
    burst: Option<Count>,
    cost: Option<Count>,
    failure: Option<List<SignEntry>>,
    reserve: Option<bool>,
    reset_on_success: Option<bool>,
    last_chance: Option<bool>,
    ban: Option<List<Lifetime>>,
    ban_scope: Option<Text>,
    ban_forget: Option<Span>,
    #[serde(default, deserialize_with = "one_or_many")]
    when: Vec<WhenTable>,
    on_outage: Option<OnOutage>,
    action: Option<Text>,
    #[serde(default)]
    shadow: bool,
    throttle: Option<ThrottleTable>,
    max_delay: Option<Span>,
    max_queue: Option<Count>,
    #[serde(default)]
    refusal: RefusalTable,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `html` or `json`")]
struct RefusalTable {
    html: Option<String>,
    json: Option<String>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as { rule = \"api\", limit = 10, for = \"15m\" }"
)]
struct ThrottleTable {
    rule: Text,
    limit: Count,
    #[serde(rename = "for")]
    length: Span,
}

deserialize_from_str!(Source: "a key such as \"ip\" or \"header.x-api-key\"");

impl RuleTable {
    pub(super) fn build(self, context: &Context<'_>) -> Result<Rule, Mistake> {
        let name = rule_name(&self.name.0).at("name")?;
        let algorithm = self.algorithm(context)?;
        self.check_companions()?;
        let mode = self.mode()?;
        let cost = self.cost.map_or(1, |cost| cost.0);
        let spare = if self.last_chance == Some(true) { cost } else { 0 };
        let terms = algorithm.terms(self.limit.count, spare, self.limit.period.millis());
        let (greatest_count, advice) = match algorithm {
            Algorithm::SlidingLog if self.failure.is_some() => {
                (MAX_FAILURE_LOG, "; use sliding-window")
            }
            Algorithm::SlidingLog => (MAX_LOG, "; use sliding-window"),
            _ => (MAX_COUNT - spare, ""),
        };
        if self.limit.count > greatest_count || terms.capacity > MAX_COUNT {
            return Err(format!("this rule counts to at most {greatest_count}{advice}"))
                .at("limit");
        }
        let whens = self
            .when
            .into_iter()
            .enumerate()
            .map(|(index, table)| table.build(self.limit, greatest_count, context).at(index));
        let whens = whens.collect::<Result<_, _>>().at("when")?;
        if self.max_delay.is_some_and(|delay| !(1..=MAX_DELAY).contains(&delay.millis())) {
            return Err("max_delay must be from 1ms to 5m").at("max_delay");
        }
        let failures =
            self.failure.map(failure_table::signs).transpose().at("failure")?.map(|signs| {
                Failures {
                    signs,
                    reserve: self.reserve.unwrap_or(true),
                    reset_on_success: self.reset_on_success.unwrap_or(false),
                    last_chance: spare > 0,
                }
            });
        if matches!(terms.shape, Shape::Tokens { fill } if fill > MAX_FILL) {
            return Err("this burst would take more than 10 years to come back").at("burst");
        }
        let on_missing = self.on_missing.map_or(Ok(OnMissing::Ip), |text| {
            let choices =
                [("ip", OnMissing::Ip), ("skip", OnMissing::Skip), ("deny", OnMissing::Deny)];
            choose("a way to treat a missing key", &text.0, &choices)
        });
        let key = key_spec(self.key, self.normalize, self.secret)?;
        let exceptions = self.except.into_iter().enumerate();
        let exceptions =
            exceptions.map(|(index, table)| table.build(Strictness::AsSent, context).at(index));
        Ok(Rule {
            id: RuleId::new(name, &key, &algorithm),
            name_id: digest(&[&name.to_ascii_lowercase()]),
            key_id: digest(&[&name.to_ascii_lowercase(), &key.to_string()]),
            name: name.into(),
            mode,
            on_outage: self.on_outage.unwrap_or(context.on_outage),
            whens,
            greatest_count,
            throttle: self.throttle.map(|table| Throttle {
                rule: table.rule.0,
                count: table.limit.0,
                length: table.length,
            }),
            delay: self.max_delay.map(|longest| Delay {
                longest: longest.millis(),
                queue: self.max_queue.map_or(DEFAULT_QUEUE, |count| count.0) as usize,
            }),
            matcher: self
                .matcher
                .map(|table| table.build(Strictness::Loose, context))
                .transpose()
                .at("match")?,
            exceptions: exceptions.collect::<Result<_, _>>().at("except")?,
            key,
            on_missing: on_missing.at("on_missing")?,
            limit: self.limit,
            algorithm,
            terms,
            cost,
            failures,
            sentence: self
                .ban
                .map(|lengths| failure_table::sentence(lengths, self.ban_scope, self.ban_forget))
                .transpose()?,
            pages: self.refusal.build(context).at("refusal")?,
        })
    }

    fn mode(&self) -> Result<Mode, Mistake> {
        let choices = [("refuse", Mode::Refuse), ("flag", Mode::Flag)];
        let action = self
            .action
            .as_ref()
            .map_or(Ok(Mode::Refuse), |text| choose("an action", &text.0, &choices))
            .at("action")?;
        for (key, given) in [
            ("ban", self.ban.is_some()),
            ("last_chance", self.last_chance.is_some()),
            ("max_delay", self.max_delay.is_some()),
        ] {
            if given && action == Mode::Flag {
                return Err(format!(
                    "a rule that flags lets every request through, so `{key}` would do nothing"
                ))
                .at(key);
            }
        }
        Ok(if self.shadow { Mode::Shadow } else { action })
    }

    /// A key that would do nothing is a mistake.
    fn check_companions(&self) -> Result<(), Mistake> {
        let (failure, ban) = (("failure", self.failure.is_some()), ("ban", self.ban.is_some()));
        for (key, given, (needed, present)) in [
            ("reserve", self.reserve.is_some(), failure),
            ("reset_on_success", self.reset_on_success.is_some(), failure),
            ("last_chance", self.last_chance.is_some(), failure),
            ("ban_scope", self.ban_scope.is_some(), ban),
            ("max_queue", self.max_queue.is_some(), ("max_delay", self.max_delay.is_some())),
            ("ban_forget", self.ban_forget.is_some(), ban),
        ] {
            if given && !present {
                return Err(format!("`{key}` needs `{needed}` in the same rule")).at(key);
            }
        }
        Ok(())
    }

    fn algorithm(&self, context: &Context<'_>) -> Result<Algorithm, Mistake> {
        type Build = fn(&RuleTable, &Context<'_>) -> Result<Algorithm, Mistake>;
        let choices: [(&str, Build); 5] = [
            ("sliding-window", |table, _| {
                match table.buckets.map_or(DEFAULT_BUCKETS, |count| count.0) {
                    buckets @ 1..=MAX_BUCKETS => Ok(Algorithm::SlidingWindow { buckets }),
                    _ => Err(format!("buckets must be from 1 to {MAX_BUCKETS}")).at("buckets"),
                }
            }),
            ("sliding-log", |_, _| Ok(Algorithm::SlidingLog)),
            ("fixed-window", |_, _| Ok(Algorithm::FixedWindow)),
            ("calendar-window", |table, context| {
                let calendar = Calendar::new(table.limit.period, context.zone.clone());
                let message =
                    "the period of a calendar-window is one minute, hour, day, week or month";
                Ok(Algorithm::CalendarWindow(Arc::new(calendar.ok_or(message).at("limit")?)))
            }),
            ("token-bucket", |table, _| match table.burst {
                Some(Count(0)) => Err("the burst must be at least 1").at("burst"),
                burst => Ok(Algorithm::TokenBucket {
                    burst: burst.map_or(table.limit.count, |burst| burst.0),
                }),
            }),
        ];
        let name = self.algorithm.as_ref().map_or(choices[0].0, |name| &name.0);
        let algorithm = choose("an algorithm", name, &choices).at("algorithm")?(self, context)?;
        for (key, given, owner) in
            [("burst", self.burst, "token-bucket"), ("buckets", self.buckets, "sliding-window")]
        {
            if given.is_some() && algorithm.name() != owner {
                return Err(format!(
                    "`{key}` needs algorithm = \"{owner}\"; this rule is a {algorithm}"
                ))
                .at(key);
            }
        }
        Ok(algorithm)
    }
}

impl RefusalTable {
    fn build(self, context: &Context<'_>) -> Result<RefusalPages, Mistake> {
        let text = |text: String| {
            text.strip_prefix('@').map_or(Ok(text.clone()), |file| context.read(file))
        };
        let html = self.html.map(text).transpose().at("html")?;
        let json = self.json.map(text).transpose().at("json")?;
        if let Some(json) = &json {
            serde_json::from_str::<serde::de::IgnoredAny>(
                &json.replace(RefusalPages::RETRY_AFTER, "0"),
            )
            .map_err(|error| format!("this is not valid JSON: {error}"))
            .at("json")?;
        }
        Ok(RefusalPages { html, json })
    }
}

/// Names go into headers, pages and logs as they are.
fn rule_name(name: &str) -> Result<&str, &'static str> {
    let name = name.trim();
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/ ".contains(&byte);
    match (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
        true => Ok(name),
        false => Err("a rule's name is 1 to 64 ASCII letters, digits, spaces and `- _ . : /`"),
    }
}

fn key_spec(
    sources: Option<List<Source>>,
    normalize: Option<Text>,
    secret: bool,
) -> Result<KeySpec, Mistake> {
    let sources = sources.map_or(vec![Source::Ip], |list| list.0);
    if sources.len() > MAX_KEY_PARTS {
        return Err(format!("a key has at most {MAX_KEY_PARTS} parts")).at("key");
    }
    let choices =
        [("fold", Normalize::Fold), ("exact", Normalize::Exact), ("phone", Normalize::Phone)];
    let normalize = normalize.map(|text| choose("a way to normalize", &text.0, &choices));
    Ok(KeySpec::new(sources, normalize.transpose().at("normalize")?, secret))
}
