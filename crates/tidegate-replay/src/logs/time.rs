//! The times in logs, as milliseconds since 1970.

use jiff::Timestamp;
use jiff::fmt::strtime;

/// Parses times and caches the last, since most lines have the same time as the line before.
#[derive(Default)]
pub(super) struct TimeParser {
    text: Vec<u8>,
    millis: Option<u64>,
}

impl TimeParser {
    /// Reads the common log format's time, RFC 3339, or seconds or milliseconds since 1970.
    #[inline]
    pub(super) fn read(&mut self, text: &[u8]) -> Option<u64> {
        if text != self.text {
            text.clone_into(&mut self.text);
            self.millis = str::from_utf8(text).ok().and_then(parse);
        }
        self.millis
    }
}

fn parse(text: &str) -> Option<u64> {
    let time = if text.contains('/') {
        strtime::parse("%d/%b/%Y:%H:%M:%S%.f %z", text).ok()?.to_timestamp()
    } else if text.contains(':') {
        text.parse()
    } else {
        // The half microsecond keeps a double that is just short of a millisecond from losing it.
        let seconds = text.parse::<f64>().ok().filter(|seconds| seconds.is_finite())?;
        // In seconds, so large a number would be after the year 5000.
        let millis = if seconds < 1e11 { seconds * 1000.0 } else { seconds };
        Timestamp::from_millisecond((millis + 0.0005).floor() as i64)
    };
    time.ok()?.as_millisecond().try_into().ok()
}
