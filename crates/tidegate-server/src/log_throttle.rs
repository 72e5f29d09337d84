//! Limits how often a repeated event is logged.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(10);

/// Allows a fixed number of log lines in each ten-second window. The default is one line.
#[derive(Debug)]
pub(crate) struct LogThrottle {
    max_lines: u32,
    /// When the current window started, and how many events it has had.
    window: Mutex<Option<(Instant, u32)>>,
}

impl LogThrottle {
    pub(crate) fn new(max_lines: u32) -> Self {
        Self { max_lines, window: Mutex::default() }
    }

    /// Counts an event, and returns whether it may be logged.
    pub(crate) fn should_log(&self) -> bool {
        let mut window = self.window.lock();
        window.take_if(|(start, _)| start.elapsed() >= WINDOW);
        let (_, count) = window.get_or_insert_with(|| (Instant::now(), 0));
        *count = count.saturating_add(1);
        *count <= self.max_lines
    }
}

impl Default for LogThrottle {
    fn default() -> Self {
        Self::new(1)
    }
}
