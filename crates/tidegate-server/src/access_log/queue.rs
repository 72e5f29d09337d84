//! The lines that wait for the log's thread. A slow or full disk costs lines, and nothing else.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tidegate::supervise::supervise_thread;
use tidegate_core::wording::counted;

use super::output::{AccessLogError, Output};

/// How often the waiting lines are written.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);
/// When this much is waiting, it is written at once.
const WRITE_BYTES: usize = 256 << 10;
/// Beyond this, further lines are dropped.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// How long a gate that stops waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The access log of a proxy.
#[derive(Default)]
pub(crate) struct AccessLog {
    queue: Mutex<Queue>,
    /// Wakes the log's thread.
    has_lines: Condvar,
    has_written: Condvar,
    lost_lines: AtomicU64,
    /// Why the last attempt to write failed.
    trouble: Mutex<Option<String>>,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
}

impl AccessLog {
    /// Opens the file at `path`, or standard output for `-`, and starts the thread that writes it.
    pub(crate) fn start(path: &Path) -> Result<Arc<Self>, AccessLogError> {
        let failed = |source| AccessLogError { path: path.into(), source };
        let mut output = Output::open(path).map_err(failed)?;
        let log = Arc::new(Self::default());
        let writing = log.clone();
        let thread = std::thread::Builder::new().name("tidegate-access".into());
        thread
            .spawn(move || supervise_thread("access log", || writing.keep_writing(&mut output)))
            .map_err(failed)?;
        Ok(log)
    }

    /// Queues a `line` that ends in a newline, or drops it if too much is waiting.
    pub(super) fn push(&self, line: &[u8]) {
        let mut queue = self.queue.lock();
        if queue.lines.len() + line.len() > MAX_WAITING_BYTES {
            self.lost_lines.fetch_add(1, Relaxed);
            return;
        }
        queue.lines.extend_from_slice(line);
        if queue.lines.len() >= WRITE_BYTES {
            self.has_lines.notify_one();
        }
    }

    /// Blocks until the waiting lines are written, or for a second at most.
    pub(crate) fn flush(&self) {
        let mut queue = self.queue.lock();
        self.has_lines.notify_one();
        let is_pending = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        self.has_written.wait_while_for(&mut queue, is_pending, FLUSH_TIMEOUT);
    }

    pub(crate) fn lost_lines(&self) -> u64 {
        self.lost_lines.load(Relaxed)
    }

    /// Returns a warning if the log is failing, and another if it has lost lines.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let lost = self.lost_lines();
        let loss = (lost > 0).then(|| {
            format!(
                "the access log has lost {}: its disk or its reader was too slow, or had no room",
                counted(lost, "line")
            )
        });
        self.trouble.lock().clone().into_iter().chain(loss)
    }

    fn keep_writing(&self, output: &mut Output) {
        let mut lines = Vec::new();
        loop {
            let mut queue = self.queue.lock();
            queue.is_writing = false;
            self.has_written.notify_all();
            if queue.lines.len() < WRITE_BYTES {
                self.has_lines.wait_for(&mut queue, WRITE_INTERVAL);
            }
            lines.clear();
            std::mem::swap(&mut lines, &mut queue.lines);
            queue.is_writing = true;
            drop(queue);
            if !lines.is_empty() {
                self.write(output, &lines);
            }
        }
    }

    fn write(&self, output: &mut Output, lines: &[u8]) {
        let reopened = output.follow_rotation();
        let mut trouble =
            reopened.err().map(|error| format!("the access log cannot be opened again: {error}"));
        if let Err((error, lost)) = output.write(lines) {
            self.lost_lines.fetch_add(lost as u64, Relaxed);
            trouble = Some(format!("the access log cannot be written: {error}"));
        }
        let earlier = std::mem::replace(&mut *self.trouble.lock(), trouble.clone());
        if let Some(trouble) = trouble.filter(|trouble| earlier.as_ref() != Some(trouble)) {
            tracing::warn!("{trouble}");
        }
    }
}
