//! A rule's `[[rule.when]]` tables: counts that apply at some times, under some load, or to some
//! requests.

use std::fmt;

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use smol_str::SmolStr;

use super::matcher::Matcher;
use crate::context::DecisionContext;
use crate::records::{Amount, Threshold};
use crate::request::facts::Facts;
use crate::time::timestamp;

pub(crate) const DAY_NAMES: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Conditions that must all be met, and the `limit` or `scale` that then applies.
#[derive(Clone, Debug)]
pub(crate) struct When {
    pub amount: Amount,
    pub matcher: Option<Matcher>,
    /// The start and end, in local time. The end is excluded, and may be on the next day.
    pub between: Option<(Time, Time)>,
    /// Which days of the week are included, starting with Monday.
    pub days: Option<[bool; 7]>,
    pub from: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub signals: Vec<(SmolStr, Threshold)>,
    pub zone: Zone,
}

/// A time zone whose `Debug` output is its name, since a policy's fingerprint is made from that
/// output.
#[derive(Clone)]
pub(crate) struct Zone(pub TimeZone);

impl When {
    /// Returns whether all the conditions are met for a request.
    pub(crate) fn is_met(&self, facts: &Facts<'_>, context: &DecisionContext<'_>) -> bool {
        self.matcher.as_ref().is_none_or(|matcher| matcher.is_met(facts))
            && self.is_met_now(context)
    }

    /// Returns whether the conditions on the time and on signals are met.
    pub(crate) fn is_met_now(&self, context: &DecisionContext<'_>) -> bool {
        let signal = |(name, threshold): &(SmolStr, Threshold)| {
            context
                .records
                .and_then(|records| records.signal(name, context.now()))
                .is_some_and(|signal| threshold.is_met(signal))
        };
        self.signals.iter().all(signal)
            && self.from.is_none_or(|from| from <= timestamp(context.now()))
            && self.until.is_none_or(|until| timestamp(context.now()) < until)
            && self.is_on_schedule(context)
    }

    fn is_on_schedule(&self, context: &DecisionContext<'_>) -> bool {
        if self.between.is_none() && self.days.is_none() {
            return true;
        }
        let local = context.local(&self.zone.0);
        let (start, end) = self.between.unwrap_or_default();
        let started = start <= local.time();
        let ended = end <= local.time();
        // A night belongs to the day on which it began.
        let day = if started { local.weekday() } else { local.weekday().previous() };
        (if start < end { started && !ended } else { started || !ended })
            && self.days.is_none_or(|days| days[day.to_monday_zero_offset() as usize])
    }
}

/// The conditions, in words.
impl fmt::Display for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let local = |time: Timestamp| self.zone.0.to_datetime(time).strftime("%F %R").to_string();
        let mut parts = Vec::new();
        parts.extend(self.between.map(|(start, end)| {
            format!("from {} to {}", start.strftime("%R"), end.strftime("%R"))
        }));
        parts.extend(self.days.map(|days| {
            let names =
                DAY_NAMES.iter().zip(days).filter(|(_, on)| *on).map(|(name, _)| &name[..3]);
            format!("on {}", names.collect::<Vec<_>>().join(", "))
        }));
        parts.extend(self.from.map(|from| format!("from {}", local(from))));
        parts.extend(self.until.map(|until| format!("until just before {}", local(until))));
        if !parts.is_empty() {
            parts.push(format!("({:?})", self.zone));
        }
        parts.extend(self.matcher.iter().map(|matcher| format!("on {matcher}")));
        let signals: Vec<String> =
            self.signals.iter().map(|(name, threshold)| format!("{name} {threshold}")).collect();
        parts.extend((!signals.is_empty()).then(|| format!("while {}", signals.join(" and "))));
        f.write_str(&parts.join(" "))
    }
}

impl fmt::Debug for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}
