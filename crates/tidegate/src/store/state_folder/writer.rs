//! The thread that writes to the database, and keeps what the disk does not take.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use redb::{Database, ReadableTable};
use tidegate_core::records::{Record, RecordId};
use tokio::sync::oneshot;

use super::disk::Disk;
use super::format::{AUDIT, COUNTERS, DiskError, RECORDS, SECRETS, SecretName, TRAFFIC, commit};
use crate::entries::AuditEntry;
use crate::stats::history::TrafficRow;
use crate::store::error::StoreError;
use crate::store::records::TRAIL_LENGTH;

/// How often a disk that has failed is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// One write to the state folder.
pub(crate) enum Write {
    /// Stores a record under its id, or with `None` removes it.
    Record(RecordId, Option<Record>),
    /// Stores an audit entry under its number in its trail.
    Audit(u64, Box<AuditEntry>),
    /// Stores a row of the traffic, and deletes the rows that have expired by `now`.
    Traffic {
        row: TrafficRow,
        now: u64,
    },
    Secret(SecretName, [u8; 32]),
    Counters(CounterPiece),
    /// Deletes all saved counters.
    ForgetCounters,
}

/// Some counters of one shard.
pub(crate) struct CounterPiece {
    pub shard: u32,
    /// Whether they take the place of all that were saved for the shard before.
    pub replaces: bool,
    /// A list of `SavedCounter`, encoded.
    pub bytes: Vec<u8>,
}

/// Writes that are made together, and where to send their result.
pub(super) struct Job {
    pub writes: Vec<Write>,
    pub done: oneshot::Sender<Result<(), StoreError>>,
}

/// The writes that are not on disk yet. A later one replaces an earlier one with the same target, so
/// they take no more memory than what they describe, however long the disk is full.
#[derive(Default)]
pub(super) struct Unwritten {
    writes: BTreeMap<Target, Write>,
    /// How many writes of counters there have been.
    counter_writes: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Record(RecordId),
    /// A trail, and a place in it as a ring.
    Audit(u8, u64),
    Traffic(u64, String),
    Secret(SecretName),
    /// The writes of counters are made in order, and this is their number.
    Counters(u64),
}

impl Unwritten {
    fn add(&mut self, write: Write) {
        let target = match &write {
            Write::Record(id, _) => Target::Record(*id),
            Write::Audit(number, entry) => {
                Target::Audit(entry.trail() as u8, number % TRAIL_LENGTH as u64)
            }
            Write::Traffic { row, now } => {
                let expired =
                    Target::Traffic(0, String::new())..Target::Traffic(*now, String::new());
                self.writes.extract_if(expired, |_, _| true).for_each(drop);
                Target::Traffic(row.expires, row.name.to_string())
            }
            Write::Secret(name, _) => Target::Secret(*name),
            Write::Counters(_) | Write::ForgetCounters => {
                self.counter_writes += 1;
                Target::Counters(self.counter_writes)
            }
        };
        self.writes.insert(target, write);
    }

    /// Makes the writes of `jobs` until that queue is closed. All that are waiting share a transaction.
    pub(super) fn keep_writing(
        &mut self,
        disk: &Disk,
        jobs: &Receiver<Job>,
        has_counters: &AtomicBool,
    ) {
        let mut is_closed = false;
        let mut failed: Option<Instant> = None;
        while !is_closed {
            let first = jobs.recv_timeout(RETRY_PAUSE);
            is_closed = matches!(first, Err(RecvTimeoutError::Disconnected));
            let mut waiting = Vec::new();
            for Job { writes, done } in first.into_iter().chain(jobs.try_iter()) {
                writes.into_iter().for_each(|write| self.add(write));
                waiting.push(done);
            }
            // A try after a failure checks the whole file, so it waits its turn unless someone waits for it.
            let is_too_soon = failed.is_some_and(|failed| failed.elapsed() < RETRY_PAUSE);
            if is_too_soon && !is_closed && waiting.iter().all(oneshot::Sender::is_closed) {
                continue;
            }
            let mut result = Ok(());
            if !self.writes.is_empty() {
                result = disk.write(|database| self.write_all(database));
            }
            failed = result.is_err().then(Instant::now);
            if result.is_ok() {
                self.writes.clear();
                has_counters.store(false, Relaxed);
            }
            for done in waiting {
                // Nobody waits for some writes.
                let _ = done.send(result.clone());
            }
        }
    }

    fn write_all(&self, database: &Database) -> Result<(), DiskError> {
        let transaction = database.begin_write()?;
        let mut records = transaction.open_table(RECORDS)?;
        let mut audit = transaction.open_table(AUDIT)?;
        let mut traffic = transaction.open_table(TRAFFIC)?;
        let mut counters = transaction.open_table(COUNTERS)?;
        for write in self.writes.values() {
            match write {
                Write::Traffic { row, now } => {
                    traffic.retain_in(..(*now, ""), |_, _| false)?;
                    traffic.insert((row.expires, &*row.name), &*row.text)?;
                }
                Write::Record(id, Some(record)) => {
                    records.insert(&*id.to_string(), &*serde_json::to_string(record)?)?;
                }
                Write::Record(id, None) => {
                    records.remove(&*id.to_string())?;
                }
                Write::Audit(number, entry) => {
                    let trail = entry.trail() as u8;
                    audit.insert((trail, *number), &*serde_json::to_string(entry)?)?;
                    if let Some(too_old) = number.checked_sub(TRAIL_LENGTH as u64) {
                        audit.retain_in((trail, 0)..=(trail, too_old), |_, _| false)?;
                    }
                }
                Write::Secret(name, secret) => {
                    transaction.open_table(SECRETS)?.insert(name.as_str(), secret)?;
                }
                Write::Counters(CounterPiece { shard, replaces, bytes }) => {
                    let of_shard = (*shard, 0)..=(*shard, u64::MAX);
                    if *replaces {
                        counters.retain_in(of_shard.clone(), |_, _| false)?;
                    }
                    let last = counters.range(of_shard)?.next_back().transpose()?;
                    let number = last.map_or(0, |(key, _)| key.value().1 + 1);
                    counters.insert((*shard, number), &bytes[..])?;
                }
                Write::ForgetCounters => counters.retain(|_, _| false)?,
            }
        }
        drop((records, audit, traffic, counters));
        commit(database, transaction)
    }
}
