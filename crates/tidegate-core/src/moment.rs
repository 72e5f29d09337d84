//! The time and the records that a decision goes by.

use std::cell::OnceCell;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::live::Live;

/// Most decisions need no time before they reach the store, so it is read only when asked for.
pub struct Moment<'a> {
    pub(crate) live: Option<&'a Live>,
    clock: &'a dyn Fn() -> u64,
    now: OnceCell<u64>,
    local: OnceCell<DateTime>,
}

impl<'a> Moment<'a> {
    /// `live` may be left out if it is empty.
    #[inline]
    pub fn new(live: Option<&'a Live>, clock: &'a dyn Fn() -> u64) -> Self {
        Self { live, clock, now: OnceCell::new(), local: OnceCell::new() }
    }

    pub(crate) fn now(&self) -> u64 {
        *self.now.get_or_init(self.clock)
    }

    /// `zone` is the policy's, and so the same in every call.
    pub(crate) fn local(&self, zone: &TimeZone) -> DateTime {
        *self.local.get_or_init(|| zone.to_datetime(timestamp(self.now())))
    }
}

/// A time of the store's, for people to read.
pub fn timestamp(millis: u64) -> Timestamp {
    i64::try_from(millis)
        .ok()
        .and_then(|millis| Timestamp::from_millisecond(millis).ok())
        .unwrap_or(Timestamp::MAX)
}
