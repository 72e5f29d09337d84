//! A `match` or `except` table as it is written, and its checks.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::address_list::AddressList;
use super::context::Context;
use super::error::{At, ConfigError};
use super::value_error::ValueError;
use super::values::{EMPTY_LIST, List, Text, parse_host};
use crate::policy::matcher::{
    FieldMatcher, Matcher, Place, Strictness, ValuePattern, ValuePatterns, Wanted,
};
use crate::request::expression;
use crate::request::names::header_name;
use crate::request::pattern::PathPattern;
use crate::request::text::fold;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { path = \"/login\" }")]
pub(super) struct MatchTable {
    method: Option<List<Text>>,
    host: Option<List<Text>>,
    path: Option<List<PathValue>>,
    ip: Option<AddressList>,
    #[serde(default)]
    header: BTreeMap<String, List<ConditionValue>>,
    #[serde(default)]
    query: BTreeMap<String, List<ConditionValue>>,
    #[serde(default)]
    cookie: BTreeMap<String, List<ConditionValue>>,
    #[serde(default)]
    attr: BTreeMap<String, List<ConditionValue>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a path, { regex = \"...\" }, or a list of them")]
enum PathValue {
    Text(Text),
    Regex(RegexTable),
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, { regex = \"...\" }, a list of them, or true or false for present or absent"
)]
enum ConditionValue {
    Present(bool),
    Text(Text),
    Regex(RegexTable),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RegexTable {
    /// A regular expression, which may match any part of the text.
    regex: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, a list of them, or true or false for present or absent"
)]
pub(super) enum FieldValue {
    Present(bool),
    Text(Text),
}

impl MatchTable {
    pub(super) fn build(
        self,
        strictness: Strictness,
        context: &Context<'_>,
    ) -> Result<Matcher, ConfigError> {
        let strict = strictness == Strictness::AsSent;
        let pattern = if strict { PathPattern::strict } else { PathPattern::loose };
        let paths = self.path.into_iter().flat_map(|list| list.0).enumerate();
        let paths = paths.map(|(index, path)| match path {
            PathValue::Text(Text(text)) => pattern(text.trim()).at(index),
            PathValue::Regex(RegexTable { regex }) => PathPattern::regex(&regex, !strict).at(index),
        });
        if self.ip.as_ref().is_some_and(AddressList::is_empty) {
            return Err(EMPTY_LIST).at("ip");
        }
        let mut matcher = Matcher {
            strictness,
            methods: each(self.method, method).at("method")?,
            hosts: each(self.host, parse_host).at("host")?,
            paths: paths.collect::<Result<_, _>>().at("path")?,
            addresses: self.ip.map(|list| list.resolve(context.document)).transpose().at("ip")?,
            fields: Vec::new(),
        };
        for (key, place, table) in [
            ("header", Place::Header, self.header),
            ("query", Place::Query, self.query),
            ("cookie", Place::Cookie, self.cookie),
            ("attr", Place::Attr, self.attr),
        ] {
            for (name, values) in table {
                matcher.fields.push(
                    field_matcher(place, &name, values, strictness).at(name.as_str()).at(key)?,
                );
            }
        }
        if strict && matcher.is_empty() {
            return Err("an empty `except` would let every request off".into());
        }
        Ok(matcher)
    }
}

fn each<T, E: Into<ConfigError>>(
    list: Option<List<Text>>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, ConfigError> {
    let items = list.into_iter().flat_map(|list| list.0).enumerate();
    items.map(|(index, item)| parse(item.0.trim()).at(index)).collect()
}

fn method(text: &str) -> Result<String, ValueError> {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
        Ok(text.to_ascii_uppercase())
    } else {
        Err(ValueError::Method(text.into()))
    }
}

fn field_matcher(
    place: Place,
    written_name: &str,
    values: List<ConditionValue>,
    strictness: Strictness,
) -> Result<FieldMatcher, ConfigError> {
    let name = match place {
        Place::Header => header_name(written_name)?.to_string(),
        Place::Query | Place::Cookie | Place::Attr => fold(written_name).into(),
    };
    let (wanted, patterns) = match values.0[..] {
        [ConditionValue::Present(true)] => (Wanted::Present, None),
        [ConditionValue::Present(false)] => (Wanted::Absent, None),
        _ => listed_values(values, place.folds_values(strictness))?,
    };
    Ok(FieldMatcher { place, name, written_name: written_name.into(), wanted, patterns })
}

/// Parts a condition's `values` into those that are compared exactly, and the patterns.
fn listed_values(
    values: List<ConditionValue>,
    is_folded: bool,
) -> Result<(Wanted, Option<Box<ValuePatterns>>), ConfigError> {
    let (mut exact, mut patterns) = (Vec::new(), Vec::new());
    for (index, value) in values.0.into_iter().enumerate() {
        let pattern = match value {
            ConditionValue::Present(_) => return Err(ValueError::BooleanInList.into()),
            ConditionValue::Text(Text(text)) if is_folded => ValuePattern::parse(&fold(&text)),
            ConditionValue::Text(Text(text)) => ValuePattern::parse(&text),
            ConditionValue::Regex(RegexTable { regex }) => {
                expression::compile(&regex, is_folded).at(index)?;
                ValuePattern::Regex(regex)
            }
        };
        match pattern {
            ValuePattern::Exact(text) => exact.push(text),
            pattern => patterns.push(pattern),
        }
    }
    let patterns =
        (!patterns.is_empty()).then(|| ValuePatterns::new(patterns, is_folded)).transpose()?;
    Ok((Wanted::OneOf(exact), patterns.map(Box::new)))
}

/// Returns what `values` require of a response's header.
pub(super) fn wanted(values: List<FieldValue>) -> Result<Wanted, ValueError> {
    let text = |value: &FieldValue| match value {
        FieldValue::Text(Text(text)) => Ok(text.clone()),
        FieldValue::Present(_) => Err(ValueError::BooleanInList),
    };
    Ok(match values.0[..] {
        [FieldValue::Present(true)] => Wanted::Present,
        [FieldValue::Present(false)] => Wanted::Absent,
        _ => Wanted::OneOf(values.0.iter().map(text).collect::<Result<_, _>>()?),
    })
}
