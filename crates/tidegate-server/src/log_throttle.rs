//! Keeps a flood of like events from flooding the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PAUSE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Occasional {
    most: u32,
    /// When the first of the latest was, and how many there have been.
    latest: Mutex<Option<(Instant, u32)>>,
}

impl Occasional {
    pub(crate) fn allowing(most: u32) -> Self {
        Self { most, latest: Mutex::default() }
    }

    /// True at most so many times in ten seconds: by default, once.
    pub(crate) fn is_due(&self) -> bool {
        let mut latest = self.latest.lock();
        latest.take_if(|(first, _)| first.elapsed() >= PAUSE);
        let (_, count) = latest.get_or_insert_with(|| (Instant::now(), 0));
        *count = count.saturating_add(1);
        *count <= self.most
    }
}

impl Default for Occasional {
    fn default() -> Self {
        Self::allowing(1)
    }
}
