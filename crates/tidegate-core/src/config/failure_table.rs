//! The keys of a `[[rule]]` that are about failures and bans, as they are written.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, Visitor};

use super::error::{At, ConfigError};
use super::match_table::{FieldValue, wanted};
use super::value_error::ValueError;
use super::values::{List, Text, choose};
use crate::from_text::deserialize_from_str;
use crate::policy::failure::ResponseMatcher;
use crate::policy::{BanPolicy, ScopeKind};
use crate::request::names::header_name;
use crate::units::{DAY, Span};

/// One entry of `failure`: a table, or `true` for the usual statuses.
pub(super) struct ResponseEntry(ResponseTable);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ResponseTable {
    status: Option<List<Statuses>>,
    #[serde(default)]
    header: BTreeMap<String, List<FieldValue>>,
}

/// A status or a range of them, such as `401` or `4xx`.
pub(super) struct Statuses(RangeInclusive<u16>);

/// How long a ban or another record lasts, such as `30m` or `forever`.
pub struct Lifetime(Option<Span>);

impl Lifetime {
    /// Returns the length of time, or `None` for `forever`.
    pub fn duration(self) -> Option<std::time::Duration> {
        self.0.map(Span::duration)
    }
}

deserialize_from_str! {
    Statuses: "a status such as 401 or \"4xx\"",
    Lifetime: "a length of time such as \"30m\", or \"forever\"",
}

/// Compiles the entries of `failure`, `success` or `refund`. An entry that names no status and no
/// header stands for the `usual` statuses.
pub(super) fn response_matchers(
    entries: List<ResponseEntry>,
    usual: &[RangeInclusive<u16>],
) -> Result<Vec<ResponseMatcher>, ConfigError> {
    let compile = |ResponseEntry(table)| {
        let usual = if table.header.is_empty() { usual.to_vec() } else { Vec::new() };
        let header = |(name, values): (String, _)| {
            header_name(&name)
                .map_err(ValueError::from)
                .and_then(|header| Ok((header, wanted(values)?)))
                .at(name.as_str())
        };
        Ok(ResponseMatcher {
            statuses: table
                .status
                .map_or(usual, |list| list.0.into_iter().map(|statuses| statuses.0).collect()),
            headers: table.header.into_iter().map(header).collect::<Result<_, _>>().at("header")?,
        })
    };
    entries
        .0
        .into_iter()
        .enumerate()
        .map(|(index, entry)| Result::<_, ConfigError>::at(compile(entry), index))
        .collect()
}

pub(super) fn ban_policy(
    lengths: List<Lifetime>,
    scope: Option<Text>,
    forget: Option<Span>,
) -> Result<BanPolicy, ConfigError> {
    let lengths: Vec<Option<Span>> = lengths.0.into_iter().map(|length| length.0).collect();
    let choices = [("all", ScopeKind::All), ("rule", ScopeKind::Rule), ("host", ScopeKind::Host)];
    let scope = scope.map_or(Ok(ScopeKind::All), |text| choose("a scope", &text.0, &choices));
    let longest = lengths.iter().flatten().map(|length| length.millis()).max().unwrap_or(0);
    Ok(BanPolicy {
        scope: scope.at("ban_scope")?,
        forget: forget.unwrap_or(Span::from_millis(longest.max(DAY))),
        lengths,
    })
}

impl FromStr for Statuses {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let lower = text.trim().to_ascii_lowercase();
        let (first, last) = lower.split_once('-').unwrap_or((&lower, &lower));
        let status = |text: &str, digit| {
            text.trim()
                .replace('x', digit)
                .parse()
                .ok()
                .filter(|status| (100..600).contains(status))
        };
        match status(first, "0").zip(status(last, "9")) {
            Some((first, last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(ValueError::Status(text.into())),
        }
    }
}

impl FromStr for Lifetime {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if ["forever", "permanent"].iter().any(|word| text.trim().eq_ignore_ascii_case(word)) {
            return Ok(Self(None));
        }
        match text.parse::<Span>()? {
            length if length.millis() == 0 => Err(ValueError::ZeroLifetime),
            length => Ok(Self(Some(length))),
        }
    }
}

impl<'de> Deserialize<'de> for ResponseEntry {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self(ResponseTable::default()))
    }
}

impl<'de> Visitor<'de> for ResponseEntry {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a table such as { status = [401, 403] }")
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<Self, E> {
        if flag { Ok(self) } else { Err(E::custom("to turn this off, leave the key out")) }
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Self, A::Error> {
        ResponseTable::deserialize(MapAccessDeserializer::new(table)).map(Self)
    }
}
