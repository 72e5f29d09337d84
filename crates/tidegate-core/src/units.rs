//! Limits, lengths of time and sizes, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// The greatest count, burst or cost. Sums of a few stay exact in Lua's doubles.
pub const MAX_COUNT: u64 = 1_000_000_000_000;
/// The longest period.
pub const MAX_PERIOD: u64 = 366 * DAY;

/// A second, in milliseconds.
pub const SECOND: u64 = 1_000;
/// A minute, in milliseconds.
pub const MINUTE: u64 = 60 * SECOND;
pub(crate) const HOUR: u64 = 60 * MINUTE;
pub(crate) const DAY: u64 = 24 * HOUR;
pub(crate) const WEEK: u64 = 7 * DAY;
const MONTH: u64 = 30 * DAY;
const LONGEST_SPAN: u64 = 36_500 * DAY;

/// Each unit's length in milliseconds, and its spellings. The first spelling is the one displayed.
const TIME_UNITS: [(u64, &[&str]); 8] = [
    (365 * DAY, &["year", "y", "yr"]),
    (MONTH, &["month", "mo"]),
    (WEEK, &["week", "w", "wk"]),
    (DAY, &["day", "d"]),
    (HOUR, &["hour", "h", "hr"]),
    (MINUTE, &["minute", "m", "min"]),
    (SECOND, &["second", "s", "sec"]),
    (1, &["millisecond", "ms", "msec"]),
];

/// A count and a period, such as `100/1m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// How much may be used in a period.
    pub count: u64,
    /// How long the period is.
    pub period: Span,
}

/// A length of time, such as `90s`, `1h30m` or `2 days`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    millis: u64,
    /// Whether it was written as one month. That is 30 days, except in a calendar window.
    month: bool,
}

/// A number of bytes, such as `256MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub usize);

/// A multiplier for a count, written as `0.5` or `50%` and kept in millionths.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Factor(u64);

/// Why some text is not a limit, a count, a share, a length of time or a size. Each variant has
/// that text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UnitError {
    /// A limit lacks its period. Write it as `100/1m` or `100 per minute`.
    #[error("{0:?} is not a limit: write a count and a period, such as \"100/1m\"")]
    MalformedLimit(String),
    /// A limit's period is 0 or too long. Give one from 1 ms to 366 days.
    #[error("the period of {0:?} must be from 1 ms to 366 days")]
    PeriodOutOfRange(String),
    /// A count is not a whole number. Write digits, perhaps in groups of three.
    #[error("the count {0:?} must be a whole number, 0 or more")]
    MalformedCount(String),
    /// A count is above [`MAX_COUNT`]. Count in larger units.
    #[error("the count {0} is above the greatest, {MAX_COUNT}")]
    CountTooLarge(String),
    /// A share is not a number in range. Write it as `0.5` or `50%`.
    #[error(
        "{0:?} is not a share above 0 and up to a million times, such as 50%; to refuse \
         everything, give the count 0"
    )]
    MalformedShare(String),
    /// A length of time lacks a number or a known unit. Write it as `90s` or `1h30m`.
    #[error(
        "{0:?} is not a length of time: write a number and a unit (ms, s, m, h, d, w, mo), \
         such as \"90s\" or \"1h30m\""
    )]
    MalformedSpan(String),
    /// A length of time is over 100 years. Give a shorter one.
    #[error("{0:?} is longer than 100 years")]
    SpanTooLong(String),
    /// A size lacks a number or a known unit. Write it as `256MiB`.
    #[error("{0:?} is not a size: write one such as \"256MiB\"")]
    MalformedSize(String),
}

impl Factor {
    pub(crate) const ONE: Self = Self(1_000_000);

    /// Returns the product of two factors.
    pub(crate) fn times(self, other: Self) -> Self {
        Self(other.of(self.0))
    }

    /// Returns `count` times this factor, rounded down. A count above 0 stays at least 1.
    pub(crate) fn of(self, count: u64) -> u64 {
        let product = u128::from(count) * u128::from(self.0) / u128::from(Self::ONE.0);
        u64::try_from(product).unwrap_or(u64::MAX).max(count.min(1))
    }
}

impl FromStr for Factor {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = text
            .trim()
            .strip_suffix('%')
            .map_or((text, Self::ONE.0), |number| (number, Self::ONE.0 / 100));
        let number = number.trim().parse::<f64>().map(|number| (number * unit as f64).round());
        match number {
            Ok(millionths) if (1.0..=1e12).contains(&millionths) => Ok(Self(millionths as u64)),
            _ => Err(UnitError::MalformedShare(text.trim().into())),
        }
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0 as f64 / 10_000.0)
    }
}

impl FromStr for Limit {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let lower = text.to_lowercase();
        let Some((count, period)) = lower.split_once('/').or_else(|| lower.split_once("per"))
        else {
            return Err(UnitError::MalformedLimit(text.into()));
        };
        let count = count.trim();
        let count = ["requests", "request", "req", "r"]
            .iter()
            .find_map(|noun| count.strip_suffix(noun))
            .unwrap_or(count);
        let count = parse_count(count.trim())?;
        let period: Span = period.parse()?;
        if !(1..=MAX_PERIOD).contains(&period.millis) {
            return Err(UnitError::PeriodOutOfRange(text.into()));
        }
        Ok(Self { count, period })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = self.period.to_string();
        write!(f, "{} per {}", self.count, period.strip_prefix("1 ").unwrap_or(&period))
    }
}

impl Span {
    /// Creates a span of this many milliseconds.
    pub const fn from_millis(millis: u64) -> Self {
        Self { millis, month: false }
    }

    /// Creates a span of this many seconds.
    pub const fn from_secs(seconds: u64) -> Self {
        Self::from_millis(seconds * SECOND)
    }

    /// Returns the span's length in milliseconds.
    pub const fn millis(self) -> u64 {
        self.millis
    }

    /// Returns the span as a [`Duration`].
    pub const fn duration(self) -> Duration {
        Duration::from_millis(self.millis)
    }

    /// Returns whether the span was written as one month, and not as 30 days.
    pub(crate) const fn is_month(self) -> bool {
        self.month
    }
}

impl FromStr for Span {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let malformed = || UnitError::MalformedSpan(text.trim().into());
        let lower = text.to_lowercase();
        let mut rest = lower.trim();
        let mut millis = 0u64;
        let mut month = false;
        loop {
            let (number, unit, tail) = split_quantity(rest);
            let length = time_unit(unit).ok_or_else(malformed)?;
            // Only a unit that stands alone, as in "100/minute", may leave its number out.
            let alone = number.is_empty() && millis == 0 && tail.is_empty();
            let part = if alone { Some(length) } else { scaled(number, length) };
            millis = millis.saturating_add(part.ok_or_else(malformed)?);
            month |= length == MONTH;
            rest = tail;
            if rest.is_empty() {
                break;
            }
        }
        if millis > LONGEST_SPAN {
            return Err(UnitError::SpanTooLong(text.trim().into()));
        }
        Ok(Self { millis, month: month && millis == MONTH })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.month {
            return f.write_str("1 month");
        }
        let (length, names) = TIME_UNITS[2..]
            .iter()
            .find(|(length, _)| self.millis >= *length && self.millis.is_multiple_of(*length))
            .unwrap_or(&TIME_UNITS[6]);
        let number = self.millis / length;
        write!(f, "{number} {}{}", names[0], if number == 1 { "" } else { "s" })
    }
}

impl FromStr for Size {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let lower = text.to_lowercase();
        let (number, unit, tail) = split_quantity(lower.trim());
        let unit = match unit {
            "" | "b" => Some(1),
            "k" | "kb" | "kib" => Some(1 << 10),
            "m" | "mb" | "mib" => Some(1 << 20),
            "g" | "gb" | "gib" => Some(1 << 30),
            "t" | "tb" | "tib" => Some(1 << 40),
            _ => None,
        };
        unit.filter(|_| tail.is_empty())
            .and_then(|unit| scaled(number, unit))
            .and_then(|bytes| usize::try_from(bytes).ok())
            .map(Self)
            .ok_or_else(|| UnitError::MalformedSize(text.into()))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
            .into_iter()
            .find(|(shift, _)| self.0 > 0 && self.0.trailing_zeros() >= *shift)
            .unwrap_or((0, "bytes"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}

/// Parses a whole number, perhaps in groups of three digits. "1,000" is accepted, while "1,5" and
/// "1.000" are ambiguous and are not.
pub(crate) fn parse_count(text: &str) -> Result<u64, UnitError> {
    let groups: Vec<&str> = text.split([',', '_', ' ']).collect();
    let digits = groups.concat();
    let grouped = groups[1..].iter().all(|group| group.len() == 3) && !groups[0].is_empty();
    if !grouped || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(UnitError::MalformedCount(text.into()));
    }
    let count = digits.parse().ok().filter(|count| *count <= MAX_COUNT);
    count.ok_or_else(|| UnitError::CountTooLarge(text.into()))
}

/// Splits "1.5 h 30m" into "1.5", "h" and "30m".
fn split_quantity(text: &str) -> (&str, &str, &str) {
    let after_number = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - after_number.len()];
    let after_number = after_number.trim_start();
    let tail = after_number.trim_start_matches(char::is_alphabetic);
    (number, &after_number[..after_number.len() - tail.len()], tail.trim_start())
}

/// Returns the length in milliseconds of the unit with this name, singular or plural.
fn time_unit(name: &str) -> Option<u64> {
    let find = |name| TIME_UNITS.iter().find(|(_, names)| names.contains(&name));
    let singular =
        name.strip_suffix('s').filter(|singular| singular.len() > 1 && !singular.ends_with('s'));
    find(name).or_else(|| find(singular?)).map(|(length, _)| *length)
}

/// Returns a decimal `number` times `unit`, or `None` if the product is not a whole number.
fn scaled(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = digits.checked_mul(unit.into())?;
    product.is_multiple_of(divisor).then(|| u64::try_from(product / divisor).unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_limit_agree() {
        let expected = Limit { count: 1000, period: Span::from_secs(60) };
        for text in [
            "1000/1m",
            "1000/minute",
            "1000 per minute",
            " 1,000 / 1 MIN ",
            "1_000 Requests PER 60 seconds",
            "1000r/m",
            "1000/0.5m 30s",
        ] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        assert_eq!(expected.to_string(), "1000 per minute");
    }

    #[test]
    fn unclear_limits_are_refused() {
        for text in [
            "100",
            "100/",
            "/1m",
            "-1/1m",
            "1.5/1s",
            "1,5/1s",
            "100/60",
            "1/0s",
            "1/2y",
            "1/0.1ms",
            "1/1mss",
            "1/m s",
            "1/1 fortnight",
        ] {
            assert!(text.parse::<Limit>().is_err(), "{text}");
        }
        let error = "1000000000001/1s".parse::<Limit>().unwrap_err();
        assert!(error.to_string().contains("1000000000000"), "{error}");
    }

    #[test]
    fn a_month_is_told_from_thirty_days() {
        let (month, days) = ("month".parse::<Span>().unwrap(), "30d".parse::<Span>().unwrap());
        assert_eq!(month.millis(), days.millis());
        assert_eq!((month.to_string(), days.to_string()), ("1 month".into(), "30 days".into()));
    }

    #[test]
    fn sizes() {
        assert_eq!("1.5 MB".parse(), Ok(Size(3 << 19)));
        assert_eq!(Size(256 << 20).to_string(), "256 MiB");
        assert!("lots".parse::<Size>().is_err());
    }
}
