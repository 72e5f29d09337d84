//! Signals, and the thresholds that `when` holds them against.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::RecordId;

/// A value must come back this share of a threshold past it before its condition stops holding.
const BAND: f64 = 0.05;

/// A number that the fleet is told, or measures.
///
/// `high` and `low` trail the value by up to the band. They sum up its history for every threshold
/// at once, so a node that has just started judges a condition as all the others do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signal {
    /// Its name.
    pub name: SmolStr,
    /// The latest value.
    pub value: f64,
    high: f64,
    low: f64,
    /// When it stops having a value, if it does.
    pub ends: Option<u64>,
}

/// Such as `> 0.9`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Threshold {
    above: bool,
    or_equal: bool,
    number: f64,
}

impl Signal {
    /// What the ids of signals start with.
    pub const GROUP: &[u8] = b"s";
    /// The names of those that the fleet measures itself.
    pub const MEASURED: [&str; 4] =
        ["requests_per_second", "requests_in_flight", "upstream_latency_ms", "upstream_error_rate"];

    /// The signal that follows `earlier`. `name` is as [`name`](Self::name) gives it.
    pub fn new(name: &str, value: f64, ends: Option<u64>, earlier: Option<&Self>) -> Self {
        let (one, other) = (value / (1.0 - BAND), value / (1.0 + BAND));
        let high = earlier.map_or(value, |earlier| earlier.high.min(one.max(other)).max(value));
        let low = earlier.map_or(value, |earlier| earlier.low.max(one.min(other)).min(value));
        Self { name: name.into(), value, high, low, ends }
    }

    /// A name as it is stored.
    pub fn name(written: &str) -> Result<SmolStr, String> {
        let name = written.trim().to_ascii_lowercase().replace('-', "_");
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.:".contains(&byte);
        match (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
            true => Ok(name.into()),
            false => Err("a signal's name is 1 to 64 ASCII letters, digits and `_ - . :`".into()),
        }
    }

    /// Reads a finite number, or a percentage as its fraction.
    pub fn number(text: &str) -> Result<f64, String> {
        let (digits, divisor) =
            text.trim().strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
        let number = digits.trim().parse::<f64>().ok().filter(|number| number.is_finite());
        number
            .map(|number| number / divisor)
            .ok_or_else(|| format!("{:?} is not a number such as 0.9 or 90%", text.trim()))
    }

    /// The id of the signal of this name.
    pub fn id(name: &str) -> RecordId {
        RecordId::of(Self::GROUP, &name)
    }
}

impl Threshold {
    pub(crate) fn holds(self, signal: &Signal) -> bool {
        let (more, less) =
            if self.above { (signal.high, self.number) } else { (self.number, signal.low) };
        more > less || (self.or_equal && more == less)
    }
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((sign @ (">" | "<"), rest)) = text.trim().split_at_checked(1) else {
            return Err(format!(
                "{text:?} is not a threshold: write >, >=, < or <= and a number, such as \"> 0.9\""
            ));
        };
        let number = Signal::number(rest.strip_prefix('=').unwrap_or(rest))?;
        Ok(Self { above: sign == ">", or_equal: rest.starts_with('='), number })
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
