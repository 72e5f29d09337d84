//! Signals, and the thresholds that a `when` compares them with.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::error::RecordError;
use super::id::RecordId;

/// The hysteresis of thresholds. Once a condition is met, the value must come back past its
/// threshold by this share before it stops being met.
const BAND: f64 = 0.05;

/// A named number that an operator sets or the fleet measures, and that a `when` can test.
///
/// `high` and `low` trail the value by up to the hysteresis. They sum up its history for every
/// threshold at once, so a node that has just started agrees with the others on which conditions
/// are met.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signal {
    /// The signal's name.
    pub name: SmolStr,
    /// The latest value.
    pub value: f64,
    high: f64,
    low: f64,
    /// When the signal stops having a value. `None` is never.
    pub ends: Option<u64>,
}

/// A comparison with a number, such as `> 0.9`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Threshold {
    above: bool,
    or_equal: bool,
    number: f64,
}

impl Signal {
    /// The bytes that the id of every signal starts with.
    pub const GROUP: &[u8] = b"s";
    /// The names of the signals that the fleet measures itself.
    pub const MEASURED: [&str; 4] =
        ["requests_per_second", "requests_in_flight", "upstream_latency_ms", "upstream_error_rate"];

    /// Creates the signal that replaces `earlier`. `name` must come from
    /// [`parse_name`](Self::parse_name).
    pub fn new(name: &str, value: f64, ends: Option<u64>, earlier: Option<&Self>) -> Self {
        let one = value / (1.0 - BAND);
        let other = value / (1.0 + BAND);
        let high = earlier.map_or(value, |earlier| earlier.high.min(one.max(other)).max(value));
        let low = earlier.map_or(value, |earlier| earlier.low.max(one.min(other)).min(value));
        Self { name: name.into(), value, high, low, ends }
    }

    /// Checks a signal's name, and returns it as it is stored.
    pub fn parse_name(written: &str) -> Result<SmolStr, RecordError> {
        let name = written.trim().to_ascii_lowercase().replace('-', "_");
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.:".contains(&byte);
        if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
            Ok(name.into())
        } else {
            Err(RecordError::SignalName)
        }
    }

    /// Parses a signal's value: a finite number, or a percentage as its fraction.
    pub fn parse_value(text: &str) -> Result<f64, RecordError> {
        let (digits, divisor) =
            text.trim().strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
        let number = digits.trim().parse::<f64>().ok().filter(|number| number.is_finite());
        number
            .map(|number| number / divisor)
            .ok_or_else(|| RecordError::MalformedNumber(text.trim().into()))
    }

    /// Returns the record id of the signal with this name.
    pub fn id(name: &str) -> RecordId {
        RecordId::of(Self::GROUP, &name)
    }
}

impl Threshold {
    pub(crate) fn is_met(self, signal: &Signal) -> bool {
        let (more, less) =
            if self.above { (signal.high, self.number) } else { (self.number, signal.low) };
        more > less || (self.or_equal && more == less)
    }
}

impl FromStr for Threshold {
    type Err = RecordError;

    fn from_str(text: &str) -> Result<Self, RecordError> {
        let Some((operator @ (">" | "<"), rest)) = text.trim().split_at_checked(1) else {
            return Err(RecordError::MalformedThreshold(text.into()));
        };
        let number = Signal::parse_value(rest.strip_prefix('=').unwrap_or(rest))?;
        Ok(Self { above: operator == ">", or_equal: rest.starts_with('='), number })
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{} {}",
            if self.above { ">" } else { "<" },
            if self.or_equal { "=" } else { "" },
            self.number
        )
    }
}
