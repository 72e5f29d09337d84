//! The log. A thread of its own writes it, so a full disk, a closed pipe or a reader that has
//! stopped costs log lines and nothing else.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// How many lines may wait to be written.
const QUEUE_LENGTH: usize = 1_024;
/// How long the program waits at its end for lines that are not yet written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static LOST_LINES: AtomicU64 = AtomicU64::new(0);
static WAITING_LINES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// A handle to the log's queue. It takes whole lines, and never blocks or fails. `tracing-appender`
/// is not used because it does not count failed writes, and because at exit it may print to
/// standard output, which can be the same blocked pipe.
#[derive(Clone)]
pub(crate) struct Log(SyncSender<Vec<u8>>);

impl Log {
    /// Sends the events that pass `filter`, and the messages of panics, to standard error.
    pub(crate) fn start(format: LogFormat, filter: Targets) -> io::Result<Self> {
        // With a descriptor of its own, a blocked write does not keep `Stderr` locked.
        let output = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let (sender, lines) = mpsc::sync_channel(QUEUE_LENGTH);
        std::thread::Builder::new()
            .name("tidegate-log".into())
            .spawn(move || write_lines(&lines, output))?;

        let log = Self(sender);
        let writer = log.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_writer(move || writer.clone())
            .with_target(false)
            .log_internal_errors(false);
        match format {
            LogFormat::Text => subscriber.finish().with(filter).init(),
            LogFormat::Json => subscriber.json().flatten_event(true).finish().with(filter).init(),
        }
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!("{}", panic.to_string().replace('\n', " "));
            // The process ends next.
            if std::thread::current().name() == Some("main") {
                flush();
            }
        }));
        Ok(log)
    }

    /// Writes `text` as it is, after the lines that are waiting.
    pub(crate) fn print(&self, text: impl Into<Vec<u8>>) {
        WAITING_LINES.fetch_add(1, Relaxed);
        if self.0.try_send(text.into()).is_err() {
            WAITING_LINES.fetch_sub(1, Relaxed);
            LOST_LINES.fetch_add(1, Relaxed);
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.print(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns how many lines could not be written, or were dropped because the queue was full.
pub(crate) fn lost_lines() -> u64 {
    LOST_LINES.load(Relaxed)
}

/// Waits up to a second for the queued lines to be written.
pub(crate) fn flush() {
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    while WAITING_LINES.load(Relaxed) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn write_lines(lines: &Receiver<Vec<u8>>, mut output: File) {
    for line in lines {
        if output.write_all(&line).is_err() {
            LOST_LINES.fetch_add(1, Relaxed);
        }
        WAITING_LINES.fetch_sub(1, Relaxed);
    }
}
