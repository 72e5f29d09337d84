//! A `[[rule]]` as it is written, and its checks.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::Deserialize;

use super::context::Context;
use super::error::{At, ConfigError};
use super::failure_table::{Lifetime, ResponseEntry, ban_policy, response_matchers};
use super::match_table::{FieldValue, MatchTable};
use super::value_error::ValueError;
use super::values::{Count, List, Text, choose, one_or_many};
use super::when_table::WhenTable;
use crate::counter::{Algorithm, Calendar, DEFAULT_BUCKETS, MAX_FILL, Shape};
use crate::key::{KeySpec, Normalize};
use crate::policy::failure::FailurePolicy;
use crate::policy::label::Label;
use crate::policy::matcher::Strictness;
use crate::policy::{Delay, Mode, OnMissing, OnOutage, RefusalPages, Rule, RuleId, Throttle};
use crate::records::override_id;
use crate::request::Source;
use crate::request::names::header_name;
use crate::request::text::is_invisible;
use crate::units::{Limit, MAX_COUNT, MAX_PERIOD, MINUTE, Span, parse_count};

const MAX_BUCKETS: u64 = 1_000;
/// The greatest count of a `sliding-log`, which keeps an entry for each hit.
const MAX_LOG: u64 = 10_000_000;
/// The greatest count of a `sliding-log` of failures. Giving an attempt back rewrites the whole
/// log.
const MAX_FAILURE_LOG: u64 = 1_000;

const MAX_DELAY: u64 = 5 * MINUTE;
const DEFAULT_LEASE: Span = Span::from_secs(60);
/// What stands for the limit of a rule that denies.
const NO_REQUESTS: Limit = Limit { count: 0, period: Span::from_secs(60) };
const COST_HEADER: &str = "tidegate-cost";
const DEFAULT_QUEUE: u64 = 1_000;
const MAX_KEY_PARTS: usize = 8;
/// The statuses that `success = true` stands for.
const NOT_ERRORS: RangeInclusive<u16> = 200..=399;
/// The statuses that `refund = true` stands for.
const SERVER_ERRORS: RangeInclusive<u16> = 500..=599;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[rule]] table")]
#[schemars(extend("anyOf" = [{ "required": ["limit"] }, { "required": ["action"] }]))]
pub(super) struct RuleTable {
    /// Clients see it.
    name: Text,
    /// A count and a period, such as "100/1m"; for `concurrency`, a count alone. A rule that denies has none.
    limit: Option<Text>,
    /// Which requests it counts. The default is all.
    #[serde(rename = "match")]
    matcher: Option<MatchTable>,
    /// Requests that it lets off.
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(with = "List<MatchTable>")]
    except: Vec<MatchTable>,
    /// What it counts by: one source or a list. The default is "ip".
    key: Option<List<Source>>,
    /// How a key's values are spelt.
    #[schemars(extend("examples" = ["fold", "exact", "phone"]))]
    normalize: Option<Text>,
    /// Keep only a digest of the key's values.
    #[serde(default)]
    secret: bool,
    /// What becomes of a request without the key.
    #[schemars(extend("examples" = ["ip", "skip", "deny"]))]
    on_missing: Option<Text>,
    /// How it counts.
    #[schemars(extend("examples" = ["sliding-window", "sliding-log", "fixed-window", "calendar-window", "token-bucket", "concurrency"]))]
    algorithm: Option<Text>,
    /// How many slices a `sliding-window` has.
    buckets: Option<Count>,
    /// How many tokens a `token-bucket` holds.
    burst: Option<Count>,
    /// What a request costs.
    cost: Option<Count>,
    /// Makes `cost` an estimate: true, or the response header that has the true one.
    true_cost: Option<FieldValue>,
    /// Responses for which the charge is given back.
    refund: Option<List<ResponseEntry>>,
    /// When a `concurrency` slot comes back by itself.
    lease: Option<Span>,
    /// Count only the requests that get these responses.
    failure: Option<List<ResponseEntry>>,
    /// The responses that are a sign-in. The default is any below 400 that is no failure.
    success: Option<List<ResponseEntry>>,
    /// False counts failures afterwards.
    reserve: Option<bool>,
    /// A success clears the key's failures.
    reset_on_success: Option<bool>,
    /// Try one more attempt, and refuse it only if it fails.
    last_chance: Option<bool>,
    /// How long a refusal bans the key; a list for repeat offenders.
    ban: Option<List<Lifetime>>,
    /// Which requests a ban covers.
    #[schemars(extend("examples" = ["all", "rule", "host"]))]
    ban_scope: Option<Text>,
    /// When a repeat offender starts over.
    ban_forget: Option<Span>,
    /// Other counts, for some times, loads or requests.
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(with = "List<WhenTable>")]
    when: Vec<WhenTable>,
    /// In place of the store's.
    on_outage: Option<OnOutage>,
    /// What becomes of a request over the limit. With "deny", every request that matches gets a 403.
    #[schemars(extend("examples" = ["refuse", "flag", "deny"]))]
    action: Option<Text>,
    /// Count and report, but refuse nobody.
    #[serde(default)]
    shadow: bool,
    /// Lower another rule for a key that goes over this one.
    throttle: Option<ThrottleTable>,
    /// Hold a request this long until it fits.
    max_delay: Option<Span>,
    /// How many requests a node holds.
    max_queue: Option<Count>,
    /// The rule's own answers.
    #[serde(default)]
    refusal: RefusalTable,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `html` or `json`")]
struct RefusalTable {
    html: Option<String>,
    json: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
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

/// The choices for `action`.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Refuse,
    Flag,
    Deny,
}

impl RuleTable {
    pub(super) fn build(self, index: usize, context: &Context<'_>) -> Result<Rule, ConfigError> {
        let name = rule_name(&self.name.0).at("name")?;
        let action = self.action()?;
        let limit = if action == Action::Deny { NO_REQUESTS } else { self.limit()? };
        let algorithm = self.algorithm(limit, context)?;
        self.check_companions()?;
        let mode = match action {
            _ if self.shadow => Mode::Shadow,
            Action::Flag => Mode::Flag,
            Action::Refuse | Action::Deny => Mode::Refuse,
        };
        let cost = self.cost.map_or(1, |cost| cost.0);
        let spare = if self.last_chance == Some(true) { cost } else { 0 };
        let terms = algorithm.terms(limit.count, spare, limit.period.millis());
        let (greatest_count, advice) = match algorithm {
            _ if action == Action::Deny => (0, ""),
            Algorithm::SlidingLog if self.failure.is_some() => {
                (MAX_FAILURE_LOG, "; use sliding-window")
            }
            Algorithm::SlidingLog => (MAX_LOG, "; use sliding-window"),
            _ => (MAX_COUNT - spare, ""),
        };
        if limit.count > greatest_count || terms.capacity > MAX_COUNT {
            return Err(format!("this rule counts to at most {greatest_count}{advice}"))
                .at("limit");
        }
        let whens = self
            .when
            .into_iter()
            .enumerate()
            .map(|(index, table)| table.build(limit, greatest_count, context).at(index));
        let whens = whens.collect::<Result<_, _>>().at("when")?;
        if self.max_delay.is_some_and(|delay| !(1..=MAX_DELAY).contains(&delay.millis())) {
            return Err("max_delay must be from 1ms to 5m").at("max_delay");
        }
        let success_responses =
            self.success.map(|entries| response_matchers(entries, &[NOT_ERRORS]));
        let success_responses = success_responses.transpose().at("success")?.unwrap_or_default();
        let failures = self
            .failure
            .map(|entries| response_matchers(entries, &[401..=401, 403..=403]))
            .transpose()
            .at("failure")?
            .map(|failure_responses| FailurePolicy {
                failure_responses,
                success_responses,
                reserve: self.reserve.unwrap_or(true),
                reset_on_success: self.reset_on_success.unwrap_or(false),
                last_chance: spare > 0,
            });
        if matches!(terms.shape, Shape::Tokens { fill } if fill > MAX_FILL) {
            return Err("this burst would take more than 10 years to come back").at("burst");
        }
        let on_missing = self.on_missing.map_or(Ok(OnMissing::Ip), |text| {
            let choices =
                [("ip", OnMissing::Ip), ("skip", OnMissing::Skip), ("deny", OnMissing::Deny)];
            choose("a way to treat a missing key", &text.0, &choices)
        });
        let refunds = self.refund.map(|entries| response_matchers(entries, &[SERVER_ERRORS]));
        let true_cost = match self.true_cost {
            None | Some(FieldValue::Present(false)) => None,
            Some(_) if cost == 0 => {
                return Err("with `true_cost`, `cost` is the estimate and must be at least 1")
                    .at("cost");
            }
            Some(FieldValue::Present(true)) => Some(header_name(COST_HEADER)),
            Some(FieldValue::Text(name)) => Some(header_name(&name.0)),
        };
        let key = key_spec(self.key, self.normalize, self.secret)?;
        let exceptions = self.except.into_iter().enumerate();
        let exceptions =
            exceptions.map(|(index, table)| table.build(Strictness::AsSent, context).at(index));
        Ok(Rule {
            index,
            id: RuleId::new(name, &key, &algorithm),
            name_id: override_id(name, None),
            key_id: override_id(name, Some(&key.to_string())),
            name: name.into(),
            label: Label::of(name),
            only_counts: false,
            mode,
            denies: action == Action::Deny,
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
            limit,
            algorithm,
            terms,
            cost,
            failures,
            refunds: refunds.transpose().at("refund")?.unwrap_or_default(),
            true_cost: true_cost.transpose().at("true_cost")?,
            ban_policy: self
                .ban
                .map(|lengths| ban_policy(lengths, self.ban_scope, self.ban_forget))
                .transpose()?,
            pages: self.refusal.build(context).at("refusal")?,
        })
    }

    fn is_concurrency(&self) -> bool {
        self.algorithm
            .as_ref()
            .is_some_and(|name| name.0.trim().eq_ignore_ascii_case("concurrency"))
    }

    /// Parses the rule's limit. The period of a concurrency limit is its lease.
    fn limit(&self) -> Result<Limit, ConfigError> {
        let Some(Text(limit)) = &self.limit else { return Err("this table needs `limit`".into()) };
        if !self.is_concurrency() {
            let hint = if parse_count(limit.trim()).is_ok() {
                "; a count alone needs algorithm = \"concurrency\""
            } else {
                ""
            };
            return limit.parse().map_err(|error| format!("{error}{hint}")).at("limit");
        }
        let count = parse_count(limit.trim())
            .map_err(|_| "a concurrency limit is a count with no period, such as 10");
        let period = self.lease.unwrap_or(DEFAULT_LEASE);
        if !(1..=MAX_PERIOD).contains(&period.millis()) {
            return Err("a lease must be from 1 ms to 366 days").at("lease");
        }
        Ok(Limit { count: count.at("limit")?, period })
    }

    /// Parses the rule's action, and rejects the keys that would do nothing with it.
    fn action(&self) -> Result<Action, ConfigError> {
        let choices = [("refuse", Action::Refuse), ("flag", Action::Flag), ("deny", Action::Deny)];
        let action = self
            .action
            .as_ref()
            .map_or(Ok(Action::Refuse), |text| choose("an action", &text.0, &choices))
            .at("action")?;
        if let Some(key) = self.first_key_for_counting().filter(|_| action == Action::Deny) {
            let advice = match key {
                "ban" | "throttle" => {
                    ": to punish the client too, write limit = \"0/1m\" in place of the action"
                }
                _ => "",
            };
            return Err(format!(
                "a rule that denies counts nothing, so `{key}` would do nothing{advice}"
            ))
            .at(key);
        }
        for (key, given) in [
            ("ban", self.ban.is_some()),
            ("last_chance", self.last_chance.is_some()),
            ("max_delay", self.max_delay.is_some()),
        ] {
            if given && action == Action::Flag {
                return Err(format!(
                    "a rule that flags lets every request through, so `{key}` would do nothing"
                ))
                .at(key);
            }
        }
        Ok(action)
    }

    /// Returns a key of this table that only a rule that counts can use. Keys that need one of these
    /// beside them are left to the check for that.
    fn first_key_for_counting(&self) -> Option<&'static str> {
        let keys = [
            ("ban", self.ban.is_some()),
            ("throttle", self.throttle.is_some()),
            ("limit", self.limit.is_some()),
            ("key", self.key.is_some()),
            ("normalize", self.normalize.is_some()),
            ("secret", self.secret),
            ("on_missing", self.on_missing.is_some()),
            ("algorithm", self.algorithm.is_some()),
            ("buckets", self.buckets.is_some()),
            ("burst", self.burst.is_some()),
            ("lease", self.lease.is_some()),
            ("cost", self.cost.is_some()),
            ("true_cost", self.true_cost.is_some()),
            ("refund", self.refund.is_some()),
            ("failure", self.failure.is_some()),
            ("when", !self.when.is_empty()),
            ("on_outage", self.on_outage.is_some()),
            ("max_delay", self.max_delay.is_some()),
        ];
        keys.into_iter().find(|(_, is_given)| *is_given).map(|(key, _)| key)
    }

    /// Rejects a key that would do nothing, given the rule's other keys.
    fn check_companions(&self) -> Result<(), ConfigError> {
        let failure = ("failure", self.failure.is_some());
        let ban = ("ban", self.ban.is_some());
        for (key, given, (needed, present)) in [
            ("success", self.success.is_some(), failure),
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
        let slots = self.is_concurrency();
        let fails = self.failure.is_some();
        for (key, clashes) in [
            ("failure", fails && slots),
            ("refund", self.refund.is_some() && (slots || fails)),
            ("true_cost", self.true_cost.is_some() && (slots || fails)),
        ] {
            if clashes {
                let counted = if slots { "requests in flight" } else { "failures" };
                return Err(format!("this rule counts {counted}, so `{key}` would do nothing"))
                    .at(key);
            }
        }
        Ok(())
    }

    fn algorithm(&self, limit: Limit, context: &Context<'_>) -> Result<Algorithm, ConfigError> {
        type Build = fn(&RuleTable, Limit, &Context<'_>) -> Result<Algorithm, ConfigError>;
        let choices: [(&str, Build); 6] = [
            ("sliding-window", |table, _, _| {
                match table.buckets.map_or(DEFAULT_BUCKETS, |count| count.0) {
                    buckets @ 1..=MAX_BUCKETS => Ok(Algorithm::SlidingWindow { buckets }),
                    _ => Err(format!("buckets must be from 1 to {MAX_BUCKETS}")).at("buckets"),
                }
            }),
            ("sliding-log", |_, _, _| Ok(Algorithm::SlidingLog)),
            ("concurrency", |_, _, _| Ok(Algorithm::Concurrency)),
            ("fixed-window", |_, _, _| Ok(Algorithm::FixedWindow)),
            ("calendar-window", |_, limit, context| {
                let calendar = Calendar::of(limit.period, context.zone.clone());
                let message =
                    "the period of a calendar-window is one minute, hour, day, week or month";
                Ok(Algorithm::CalendarWindow(calendar.ok_or(message).at("limit")?))
            }),
            ("token-bucket", |table, limit, _| match table.burst {
                Some(Count(0)) => Err("the burst must be at least 1").at("burst"),
                burst => {
                    Ok(Algorithm::TokenBucket { burst: burst.map_or(limit.count, |burst| burst.0) })
                }
            }),
        ];
        let name = self.algorithm.as_ref().map_or(choices[0].0, |name| &name.0);
        let algorithm =
            choose("an algorithm", name, &choices).at("algorithm")?(self, limit, context)?;
        for (key, given, owner) in [
            ("burst", self.burst.is_some(), "token-bucket"),
            ("buckets", self.buckets.is_some(), "sliding-window"),
            ("lease", self.lease.is_some(), "concurrency"),
        ] {
            if given && algorithm.name() != owner {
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
    fn build(self, context: &Context<'_>) -> Result<RefusalPages, ConfigError> {
        let text = |text: String| {
            text.strip_prefix('@').map_or(Ok(text.clone()), |file| context.document.read(file))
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

/// Checks a rule's name. Names go into pages, logs and metrics unescaped, so they must contain
/// nothing that would need escaping.
fn rule_name(name: &str) -> Result<&str, ValueError> {
    let name = name.trim();
    let is_allowed = |c: char| {
        if c.is_ascii() {
            c.is_ascii_alphanumeric() || "-_.:/ ".contains(c)
        } else {
            !c.is_control() && !c.is_whitespace() && !is_invisible(c)
        }
    };
    if (1..=64).contains(&name.len()) && name.chars().all(is_allowed) {
        Ok(name)
    } else {
        Err(ValueError::RuleName)
    }
}

fn key_spec(
    sources: Option<List<Source>>,
    normalize: Option<Text>,
    secret: bool,
) -> Result<KeySpec, ConfigError> {
    let sources = sources.map_or(vec![Source::Ip], |list| list.0);
    if sources.len() > MAX_KEY_PARTS {
        return Err(format!("a key has at most {MAX_KEY_PARTS} parts")).at("key");
    }
    let choices =
        [("fold", Normalize::Fold), ("exact", Normalize::Exact), ("phone", Normalize::Phone)];
    let normalize = normalize.map(|text| choose("a way to normalize", &text.0, &choices));
    let key = KeySpec::new(sources, normalize.transpose().at("normalize")?, secret);
    if key.0.iter().filter(|part| part.normalize == Normalize::Phone).count() > 1 {
        return Err("only one part of a key can be a phone number, and here several could be")
            .at("normalize");
    }
    Ok(key)
}
