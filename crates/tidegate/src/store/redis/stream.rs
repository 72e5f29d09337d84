//! The entries of Redis streams.

use std::fmt;

/// The id of an entry of a stream. The default is before all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamId {
    pub time: u64,
    sequence: u64,
}

/// An entry's id, and its field names and values in turn.
pub(super) type StreamEntry = (String, Vec<String>);

impl StreamId {
    /// Reads an id such as `1700000000000-0`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (time, sequence) = text.split_once('-')?;
        Some(Self { time: time.parse().ok()?, sequence: sequence.parse().ok()? })
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.time, self.sequence)
    }
}
