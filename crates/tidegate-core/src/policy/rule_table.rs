//! A `[[rule]]` as it is written, and its checks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::Context;
use super::error::{At, Mistake};
use super::rule::{OnMissing, RefusalPages, Rule, RuleId};
use super::values::{
    AddressList, Count, Text, choose, deserialize_from_str, header_name, one_or_many,
};
use crate::algorithm::{Algorithm, Calendar, Shape};
use crate::key::{KeySpec, Normalize, Source};
use crate::matcher::{FieldMatcher, Matcher, Place, Wanted};
use crate::request::path::PathPattern;
use crate::request::text;
use crate::units::{DAY, Limit};

const DEFAULT_BUCKETS: u64 = 20;
const MAX_BUCKETS: u64 = 1_000;
/// A log keeps an entry for each hit.
const MAX_LOG: u64 = 10_000_000;
const MAX_FILL: u64 = 3_660 * DAY;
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
    on_missing: Option<Text>,
    algorithm: Option<Text>,
    buckets: Option<Count>,
    burst: Option<Count>,
    cost: Option<Count>,
    #[serde(default)]
    refusal: RefusalTable,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { path = \"/login\" }")]
struct MatchTable {
    method: Option<List<Text>>,
    host: Option<List<Text>>,
    path: Option<List<Text>>,
    ip: Option<AddressList>,
    #[serde(default)]
    header: BTreeMap<String, List<FieldValue>>,
    #[serde(default)]
    query: BTreeMap<String, List<FieldValue>>,
    #[serde(default)]
    attr: BTreeMap<String, List<FieldValue>>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a string, a list of them, or true or false for present or absent"
)]
enum FieldValue {
    Present(bool),
    Text(Text),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `html` or `json`")]
struct RefusalTable {
    html: Option<String>,
    json: Option<String>,
}

/// One value or several. An empty list might mean all or none, so it is refused.
struct List<T>(Vec<T>);

deserialize_from_str!(Source: "a key such as \"ip\" or \"header.x-api-key\"");

impl RuleTable {
    pub(super) fn build(self, context: &Context<'_>) -> Result<Rule, Mistake> {
        let name = rule_name(&self.name.0).at("name")?;
        let algorithm = self.algorithm(context)?;
        let terms = algorithm.terms(self.limit.count, self.limit.period.millis());
        if matches!(terms.shape, Shape::Tokens { fill } if fill > MAX_FILL) {
            return Err("this burst would take more than 10 years to come back").at("burst");
        }
        let on_missing = self.on_missing.map_or(Ok(OnMissing::Ip), |text| {
            let choices =
                [("ip", OnMissing::Ip), ("skip", OnMissing::Skip), ("deny", OnMissing::Deny)];
            choose("a way to treat a missing key", &text.0, &choices)
        });
        let key = key_spec(self.key, self.normalize)?;
        let exceptions = self.except.into_iter().enumerate();
        let exceptions = exceptions.map(|(index, table)| table.build(true, context).at(index));
        Ok(Rule {
            id: RuleId::new(name, &key, &algorithm),
            name: name.into(),
            matcher: self
                .matcher
                .map(|table| table.build(false, context))
                .transpose()
                .at("match")?,
            exceptions: exceptions.collect::<Result<_, _>>().at("except")?,
            key,
            on_missing: on_missing.at("on_missing")?,
            limit: self.limit,
            algorithm,
            terms,
            cost: self.cost.map_or(1, |cost| cost.0),
            pages: self.refusal.build(context).at("refusal")?,
        })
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
            ("sliding-log", |table, _| match table.limit.count {
                0..=MAX_LOG => Ok(Algorithm::SlidingLog),
                _ => Err(format!("a sliding-log counts to at most {MAX_LOG}; use sliding-window"))
                    .at("limit"),
            }),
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

impl MatchTable {
    fn build(self, strict: bool, context: &Context<'_>) -> Result<Matcher, Mistake> {
        let pattern = if strict { PathPattern::strict } else { PathPattern::loose };
        if self.ip.as_ref().is_some_and(AddressList::is_empty) {
            return Err(EMPTY_LIST).at("ip");
        }
        let mut matcher = Matcher {
            strict,
            methods: each(self.method, method).at("method")?,
            hosts: each(self.host, host).at("host")?,
            paths: each(self.path, pattern).at("path")?,
            addresses: self.ip.map(|list| list.resolve(context)).transpose().at("ip")?,
            fields: Vec::new(),
        };
        for (key, place, table) in [
            ("header", Place::Header, self.header),
            ("query", Place::Query, self.query),
            ("attr", Place::Attr, self.attr),
        ] {
            for (name, values) in table {
                matcher.fields.push(field_matcher(place, &name, values).at(name.as_str()).at(key)?);
            }
        }
        if strict && matcher.is_empty() {
            return Err("an empty `except` would let every request off".into());
        }
        Ok(matcher)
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

const EMPTY_LIST: &str = "this list is empty: fill it, or leave it out";

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let items = one_or_many(input)?;
        if items.is_empty() { Err(serde::de::Error::custom(EMPTY_LIST)) } else { Ok(Self(items)) }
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

fn key_spec(sources: Option<List<Source>>, normalize: Option<Text>) -> Result<KeySpec, Mistake> {
    let sources = sources.map_or(vec![Source::Ip], |list| list.0);
    if sources.len() > MAX_KEY_PARTS {
        return Err(format!("a key has at most {MAX_KEY_PARTS} parts")).at("key");
    }
    let choices =
        [("fold", Normalize::Fold), ("exact", Normalize::Exact), ("phone", Normalize::Phone)];
    let normalize = normalize.map(|text| choose("a way to normalize", &text.0, &choices));
    Ok(KeySpec { sources, normalize: normalize.transpose().at("normalize")? })
}

fn each<T>(
    list: Option<List<Text>>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, Mistake> {
    let items = list.into_iter().flat_map(|list| list.0).enumerate();
    items.map(|(index, item)| parse(item.0.trim()).at(index)).collect()
}

fn method(text: &str) -> Result<String, String> {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
        true => Ok(text.to_ascii_uppercase()),
        false => Err(format!("{text:?} is not a method; for several, write [\"GET\", \"POST\"]")),
    }
}

fn host(text: &str) -> Result<String, String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.*:[]".contains(&byte);
    match !text.is_empty() && text.bytes().all(allowed) {
        true => Ok(text::host(text).into()),
        false => Err(format!(
            "{text:?} is not a host: write \"example.com\" or \"*.example.com\", in its xn-- form if it is not ASCII"
        )),
    }
}

fn field_matcher(
    place: Place,
    name: &str,
    values: List<FieldValue>,
) -> Result<FieldMatcher, String> {
    let name = match place {
        Place::Header => header_name(name)?.to_string(),
        Place::Query | Place::Attr => text::fold(name).into(),
    };
    let text = |value: &FieldValue| match value {
        FieldValue::Text(Text(text)) if place == Place::Query => Ok(text::fold(text).into()),
        FieldValue::Text(Text(text)) => Ok(text.clone()),
        FieldValue::Present(_) => {
            Err("true and false mean present and absent, and cannot be in a list")
        }
    };
    let wanted = match values.0[..] {
        [FieldValue::Present(true)] => Wanted::Present,
        [FieldValue::Present(false)] => Wanted::Absent,
        _ => Wanted::OneOf(values.0.iter().map(text).collect::<Result<_, _>>()?),
    };
    Ok(FieldMatcher { place, name, wanted })
}
