//! The time and the records that a decision goes by.

use std::cell::OnceCell;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::records::Records;
use crate::time::timestamp;

/// Most decisions need no time before they reach the store, so it is read only when asked for.
pub struct DecisionContext<'a> {
    pub(crate) records: Option<&'a Records>,
    clock: &'a dyn Fn() -> u64,
    now: OnceCell<u64>,
    local: OnceCell<DateTime>,
}

impl<'a> DecisionContext<'a> {
    /// `live` may be left out if it is empty.
    #[inline]
    pub fn new(records: Option<&'a Records>, clock: &'a dyn Fn() -> u64) -> Self {
        Self { records, clock, now: OnceCell::new(), local: OnceCell::new() }
    }

    pub(crate) fn now(&self) -> u64 {
        *self.now.get_or_init(self.clock)
    }

    /// `zone` is the policy's, and so the same in every call.
    pub(crate) fn local(&self, zone: &TimeZone) -> DateTime {
        *self.local.get_or_init(|| zone.to_datetime(timestamp(self.now())))
    }
}
