//! A `[[rule.when]]` as it is written, and its checks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;

use super::context::Context;
use super::error::{At, ConfigError};
use super::match_table::MatchTable;
use super::value_error::ValueError;
use super::values::{List, Text};
use crate::from_text::deserialize_from_str;
use crate::policy::matcher::Strictness;
use crate::policy::when::{DAY_NAMES, When, Zone};
use crate::records::{Amount, Signal, Threshold};
use crate::units::{Factor, Limit, parse_count};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a [[rule.when]] table")]
pub(super) struct WhenTable {
    /// The count that then applies.
    limit: Option<Text>,
    /// What the count is then multiplied by.
    scale: Option<Scale>,
    /// For these requests.
    #[serde(rename = "match")]
    matcher: Option<MatchTable>,
    /// Such as "22:00-06:00".
    between: Option<Text>,
    /// Such as "mon-fri".
    days: Option<List<Text>>,
    /// A date or time.
    from: Option<Text>,
    /// A date or time, which is excluded.
    until: Option<Text>,
    /// Thresholds by signal, such as { load = "> 0.9" }.
    #[serde(default)]
    signal: BTreeMap<String, List<Threshold>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a scale is a number such as 0.5, or a percentage such as \"50%\"")]
enum Scale {
    Number(f64),
    Text(String),
}

deserialize_from_str!(Threshold: "a threshold such as \"> 0.9\"");

impl WhenTable {
    pub(super) fn build(
        self,
        usual: Limit,
        greatest: u64,
        context: &Context<'_>,
    ) -> Result<When, ConfigError> {
        let amount = match (self.limit, self.scale) {
            (Some(limit), None) => Amount::Count(count(&limit.0, usual, greatest).at("limit")?),
            (None, Some(Scale::Number(number))) => {
                Amount::Share(number.to_string().parse().at("scale")?)
            }
            (None, Some(Scale::Text(text))) => Amount::Share(text.parse().at("scale")?),
            _ => return Err("a `when` needs either `limit` or `scale`".into()),
        };
        let raises = match amount {
            Amount::Count(count) => count > usual.count,
            Amount::Share(share) => share > Factor::ONE,
        };
        let strictness = if raises { Strictness::Sure } else { Strictness::Loose };
        let instant =
            |text: Option<Text>| text.map(|text| instant(&text.0, &context.zone)).transpose();
        let mut when = When {
            amount,
            matcher: self
                .matcher
                .map(|table| table.build(strictness, context))
                .transpose()
                .at("match")?,
            between: self.between.map(|text| between(&text.0)).transpose().at("between")?,
            days: self.days.map(days).transpose().at("days")?,
            from: instant(self.from).at("from")?,
            until: instant(self.until).at("until")?,
            signals: Vec::new(),
            zone: Zone(context.zone.clone()),
        };
        for (written, thresholds) in self.signal {
            let name = Signal::parse_name(&written).at(written.as_str()).at("signal")?;
            when.signals
                .extend(thresholds.0.into_iter().map(|threshold| (name.clone(), threshold)));
        }
        if when.from.zip(when.until).is_some_and(|(from, until)| until <= from) {
            return Err(
                "`until` is excluded, so it must be after `from`; for one whole day, give the next",
            )
            .at("until");
        }
        if when.to_string().is_empty() {
            return Err(
                "a `when` needs a condition: match, between, days, from, until or signal".into()
            );
        }
        Ok(when)
    }
}

/// Parses the `limit` of a `when`: a count, which may repeat the rule's period.
fn count(text: &str, usual: Limit, greatest: u64) -> Result<u64, ValueError> {
    let count = match text.parse::<Limit>() {
        Ok(limit) if limit.period == usual.period => limit.count,
        Ok(_) => {
            return Err(ValueError::ChangedPeriod(usual.period));
        }
        Err(_) => parse_count(text.trim())?,
    };
    if count > greatest { Err(ValueError::CountTooLarge(greatest)) } else { Ok(count) }
}

fn between(text: &str) -> Result<(Time, Time), ValueError> {
    let time = |text: &str| {
        let (hour, minute) = text.trim().split_once(':')?;
        let hour = hour.parse().ok()?;
        let minute = minute.parse().ok()?;
        if (hour, minute) == (24, 0) { Some(Time::MIN) } else { Time::new(hour, minute, 0, 0).ok() }
    };
    let (start, end) = text.split_once(['-', '–']).unwrap_or_default();
    match time(start).zip(time(end)) {
        Some((first, last)) if first != last || start.trim() != end.trim() => Ok((first, last)),
        _ => Err(ValueError::TimesOfDay(text.into())),
    }
}

fn days(list: List<Text>) -> Result<[bool; 7], ValueError> {
    let day = |name: &str| {
        DAY_NAMES.iter().position(|day| name.trim().len() >= 3 && day.starts_with(name.trim()))
    };
    let mut days = [false; 7];
    for item in list.0.iter().flat_map(|text| text.0.split(',')) {
        let lower = item.trim().to_lowercase();
        let (first, last) = match lower.trim_end_matches('s') {
            "weekday" => ("mon", "fri"),
            "weekend" => ("sat", "sun"),
            _ => lower.split_once(['-', '–']).unwrap_or((&lower, &lower)),
        };
        let unknown = || ValueError::Day(item.into());
        let (first, last) = day(first).zip(day(last)).ok_or_else(unknown)?;
        for day in first..=first + (last + 7 - first) % 7 {
            days[day % 7] = true;
        }
    }
    Ok(days)
}

fn instant(text: &str, zone: &TimeZone) -> Result<Timestamp, ValueError> {
    let local = || zone.to_timestamp(text.trim().parse::<DateTime>()?);
    text.trim().parse().or_else(|_| local()).map_err(|_: jiff::Error| ValueError::Date(text.into()))
}
