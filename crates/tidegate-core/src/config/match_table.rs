//! A `match` or `except` table as it is written, and its checks.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::address_list::AddressList;
use super::context::Context;
use super::error::{At, ConfigError};
use super::value_error::ValueError;
use super::values::{EMPTY_LIST, List, Text, parse_host};
use crate::policy::matcher::{FieldMatcher, Matcher, Place, Strictness, Wanted};
use crate::request::names::header_name;
use crate::request::pattern::PathPattern;
use crate::request::text::fold;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { path = \"/login\" }")]
pub(super) struct MatchTable {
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
        if self.ip.as_ref().is_some_and(AddressList::is_empty) {
            return Err(EMPTY_LIST).at("ip");
        }
        let mut matcher = Matcher {
            strictness,
            methods: each(self.method, method).at("method")?,
            hosts: each(self.host, parse_host).at("host")?,
            paths: each(self.path, pattern).at("path")?,
            addresses: self.ip.map(|list| list.resolve(context.document)).transpose().at("ip")?,
            fields: Vec::new(),
        };
        for (key, place, table) in [
            ("header", Place::Header, self.header),
            ("query", Place::Query, self.query),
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
    values: List<FieldValue>,
    strictness: Strictness,
) -> Result<FieldMatcher, ValueError> {
    let name = match place {
        Place::Header => header_name(written_name)?.to_string(),
        Place::Query | Place::Attr => fold(written_name).into(),
    };
    let is_folded = place == Place::Query && strictness != Strictness::AsSent;
    Ok(FieldMatcher {
        place,
        name,
        written_name: written_name.into(),
        wanted: wanted(values, is_folded)?,
    })
}

pub(super) fn wanted(values: List<FieldValue>, folded: bool) -> Result<Wanted, ValueError> {
    let text = |value: &FieldValue| match value {
        FieldValue::Text(Text(text)) if folded => Ok(fold(text).into()),
        FieldValue::Text(Text(text)) => Ok(text.clone()),
        FieldValue::Present(_) => Err(ValueError::BooleanInList),
    };
    Ok(match values.0[..] {
        [FieldValue::Present(true)] => Wanted::Present,
        [FieldValue::Present(false)] => Wanted::Absent,
        _ => Wanted::OneOf(values.0.iter().map(text).collect::<Result<_, _>>()?),
    })
}
