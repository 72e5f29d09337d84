//! Converts the store's time to a form that can be displayed.

use jiff::Timestamp;

/// Converts milliseconds since 1970 to a timestamp.
pub fn timestamp(millis: u64) -> Timestamp {
    i64::try_from(millis)
        .ok()
        .and_then(|millis| Timestamp::from_millisecond(millis).ok())
        .unwrap_or(Timestamp::MAX)
}
