//! The edges of calendar windows.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::units::{DAY, HOUR, MINUTE, SECOND, Span, WEEK};

/// Minutes, hours, days, weeks or months in one time zone.
pub struct Calendar {
    unit: Unit,
    zone: TimeZone,
    /// The latest window, in seconds: its start, above `LENGTH_BITS` of its length.
    latest: AtomicU64,
}

/// The times from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The first millisecond.
    pub start: u64,
    /// The first millisecond of the next window.
    pub end: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    Minute,
    Hour,
    Day,
    Week,
    Month,
}

const LENGTH_BITS: u32 = 24;

impl Calendar {
    /// Returns the calendar for `period` in `zone`, or `None` unless the period is one minute, hour,
    /// day, week or month. There are few calendars, so each is made once and kept, and terms can be copied.
    pub(crate) fn of(period: Span, zone: TimeZone) -> Option<&'static Self> {
        static ALL: Mutex<Vec<&'static Calendar>> = Mutex::new(Vec::new());
        let wanted = Self::new(period, zone)?;
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        let known = all.iter().copied().find(|known| **known == wanted);
        Some(known.unwrap_or_else(|| *all.push_mut(Box::leak(Box::new(wanted)))))
    }

    fn new(period: Span, zone: TimeZone) -> Option<Self> {
        let unit = match period.millis() {
            _ if period.is_month() => Unit::Month,
            MINUTE => Unit::Minute,
            HOUR => Unit::Hour,
            DAY => Unit::Day,
            WEEK => Unit::Week,
            _ => return None,
        };
        Some(Self { unit, zone, latest: AtomicU64::new(0) })
    }

    /// The window that contains `now`.
    pub fn window(&self, now: u64) -> Window {
        let latest = self.latest.load(Relaxed);
        let start = (latest >> LENGTH_BITS) * SECOND;
        let end = start + (latest & ((1 << LENGTH_BITS) - 1)) * SECOND;
        if (start..end).contains(&now) {
            return Window { start, end };
        }
        // Only times past the year 9999 have no date.
        let window = self.work_out(now).unwrap_or(Window { start: now, end: now + DAY });
        let length = (window.end - window.start) / SECOND;
        self.latest.store((window.start / SECOND) << LENGTH_BITS | length, Relaxed);
        window
    }

    fn work_out(&self, now: u64) -> Option<Window> {
        let now = Timestamp::from_second((now / SECOND).try_into().ok()?).ok()?;
        let today = self.zone.to_datetime(now).date();
        let (first_day, length) = match self.unit {
            Unit::Minute => return self.clock_window(now, 60),
            Unit::Hour => return self.clock_window(now, 3600),
            Unit::Day => (today, 1.day()),
            Unit::Week => {
                let since_monday = today.weekday().to_monday_zero_offset().days();
                (today.checked_sub(since_monday).ok()?, 1.week())
            }
            Unit::Month => (today.first_of_month(), 1.month()),
        };
        let midnight = |day: jiff::civil::Date| self.zone.to_timestamp(day.into()).ok();
        let end = midnight(first_day.checked_add(length).ok()?)?;
        // Where clocks go back across midnight, a stretch of the old date lies in the new day.
        let now = now.as_second();
        if now >= end.as_second() {
            let next = first_day.checked_add(length).ok()?.checked_add(length).ok()?;
            return Some(seconds(end.as_second(), midnight(next)?.as_second()));
        }
        Some(seconds(midnight(first_day)?.as_second(), end.as_second()))
    }

    /// A change of the clocks is an edge too, so a repeated hour is a window of its own.
    fn clock_window(&self, now: Timestamp, length: i64) -> Option<Window> {
        let local = now.as_second() + i64::from(self.zone.to_offset(now).seconds());
        let start = now.as_second() - local.rem_euclid(length);
        let last_change = self.zone.preceding(now.checked_add(1.second()).ok()?).next();
        let next_change = self.zone.following(now).next();
        Some(seconds(
            last_change.map_or(start, |change| start.max(change.timestamp().as_second())),
            next_change
                .map_or(i64::MAX, |change| change.timestamp().as_second())
                .min(start + length),
        ))
    }
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        self.unit == other.unit && self.zone == other.zone
    }
}

/// Without the latest window, since a policy's fingerprint is made from this.
impl fmt::Debug for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {self}", self.unit)
    }
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.zone.iana_name().unwrap_or("UTC"))
    }
}

fn seconds(start: i64, end: i64) -> Window {
    let millis = |second: i64| u64::try_from(second).unwrap_or(0) * SECOND;
    Window { start: millis(start), end: millis(end) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_window(period: &str, zone: &str, now: &str, start: &str, end: &str) {
        let millis = |text: &str| text.parse::<Timestamp>().unwrap().as_millisecond() as u64;
        let calendar =
            Calendar::new(period.parse().unwrap(), TimeZone::get(zone).unwrap()).unwrap();
        let expected = Window { start: millis(start), end: millis(end) };
        for now in [millis(now), expected.start, expected.end - 1] {
            assert_eq!(calendar.work_out(now), Some(expected));
            assert_eq!(calendar.window(now), expected);
        }
    }

    #[test]
    fn windows_follow_the_zone() {
        let now = "2028-02-10T20:10Z";
        assert_window("1m", "UTC", now, "2028-02-10T20:10Z", "2028-02-10T20:11Z");
        assert_window("1h", "Asia/Kolkata", now, "2028-02-10T19:30Z", "2028-02-10T20:30Z");
        assert_window("1d", "Asia/Shanghai", now, "2028-02-10T16:00Z", "2028-02-11T16:00Z");
        assert_window("1w", "UTC", now, "2028-02-07T00:00Z", "2028-02-14T00:00Z");
        assert_window("month", "UTC", now, "2028-02-01T00:00Z", "2028-03-01T00:00Z");
    }

    #[test]
    fn windows_follow_changes_of_the_clocks() {
        let berlin = "Europe/Berlin";
        assert_window("1d", berlin, "2024-03-31T12:00Z", "2024-03-30T23:00Z", "2024-03-31T22:00Z");
        assert_window("1h", berlin, "2024-10-27T01:30Z", "2024-10-27T01:00Z", "2024-10-27T02:00Z");
        let half_hour = "Australia/Lord_Howe";
        assert_window(
            "1h",
            half_hour,
            "2024-04-06T15:10Z",
            "2024-04-06T15:00Z",
            "2024-04-06T15:30Z",
        );
        let no_midnight = "America/Santiago";
        assert_window(
            "1d",
            no_midnight,
            "2024-09-08T12:00Z",
            "2024-09-08T04:00Z",
            "2024-09-09T03:00Z",
        );
    }
}
