//! The state folder: one database with the memory store's records, audit trails and counters.

use std::error::Error;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use hashbrown::HashMap;
use parking_lot::Mutex;
use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition};
use tidegate_core::records::{Record, RecordId};
use tokio::sync::oneshot;

use super::error::StoreError;
use super::records::TRAIL_LENGTH;
use crate::entries::AuditEntry;
use crate::stats::history::TrafficRow;
use crate::supervise::supervise_thread;

const FILE: &str = "tidegate.redb";
const FORMAT: u64 = 1;
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Each record's JSON, by its id.
const RECORDS: TableDefinition<&str, &str> = TableDefinition::new("records");
/// Each audit entry's JSON, by trail and number.
const AUDIT: TableDefinition<(u8, u64), &str> = TableDefinition::new("audit");
/// The memory store's counters, in the pieces in which it saved them.
const COUNTERS: TableDefinition<u64, &[u8]> = TableDefinition::new("counters");
/// Frames of the traffic, and notes on refusals, by when they expire and their name.
const TRAFFIC: TableDefinition<(u64, &str), &str> = TableDefinition::new("traffic");
/// Random values that must outlast the process, by name.
const SECRETS: TableDefinition<&str, &[u8; 32]> = TableDefinition::new("secrets");
const CACHE_BYTES: usize = 64 << 20;

type DiskError = Box<dyn Error + Send + Sync>;

/// An open state folder. A thread of its own makes the queued writes.
pub(crate) struct StateFolder {
    disk: Arc<Disk>,
    /// The queue of the folder's thread, which makes all the writes that are waiting in one transaction.
    jobs: mpsc::Sender<Job>,
    thread: Option<JoinHandle<()>>,
}

/// The folder's database, which its thread shares with readers.
struct Disk {
    path: PathBuf,
    /// After a failure the database refuses all work, so it is then opened again.
    database: Mutex<Option<Database>>,
}

/// One write to the state folder.
pub(crate) enum Write {
    /// Stores a record under its id, or with `None` removes it.
    Record(RecordId, Option<Record>),
    /// Stores an audit entry under its number in its trail.
    Audit(u64, Box<AuditEntry>),
    /// Stores a row of the traffic, and deletes the rows that have expired by `now`.
    Traffic { row: TrafficRow, now: u64 },
}

/// Writes that are made together, and where to send their result.
struct Job {
    writes: Vec<Write>,
    done: oneshot::Sender<Result<(), StoreError>>,
}

impl StateFolder {
    pub(crate) fn open(path: &Path) -> Result<Self, StoreError> {
        let disk = Arc::new(Disk { path: path.into(), database: Mutex::default() });
        disk.with_database(|_| Ok(()))?;
        let (sender, jobs) = mpsc::channel();
        let for_thread = disk.clone();
        let thread = thread::Builder::new().name("tidegate-state".into());
        let thread = thread
            .spawn(move || {
                // The records that failed to be written go first in the next try.
                let mut pending_writes = HashMap::new();
                supervise_thread("state folder", || {
                    keep_writing(&for_thread, &jobs, &mut pending_writes)
                });
            })
            .map_err(|error| StoreError::Thread(error.into()))?;
        Ok(Self { disk, jobs: sender, thread: Some(thread) })
    }

    /// Queues `writes`. The future ends when they are on disk; they are made even if it is dropped.
    pub(crate) fn write(
        &self,
        writes: Vec<Write>,
    ) -> impl Future<Output = Result<(), StoreError>> + use<> {
        let (done, result) = oneshot::channel();
        // If the thread has ended, `done` is dropped, and that is the answer.
        let _ = self.jobs.send(Job { writes, done });
        async { result.await.unwrap_or(Err(StoreError::FolderClosed)) }
    }

    /// Returns the secret of the mask. If the folder has none yet, it stores and returns `fresh`.
    pub(crate) fn mask_secret(&self, fresh: &[u8; 32]) -> Result<[u8; 32], StoreError> {
        let mut secret = *fresh;
        self.disk.with_database(|database| {
            let transaction = database.begin_write()?;
            let mut secrets = transaction.open_table(SECRETS)?;
            secret = secrets.get("mask")?.map_or(*fresh, |kept| *kept.value());
            secrets.insert("mask", &secret)?;
            drop(secrets);
            Ok(transaction.commit()?)
        })?;
        Ok(secret)
    }

    pub(crate) fn read_records(
        &self,
        mut visit: impl FnMut(RecordId, Record),
    ) -> Result<(), StoreError> {
        self.disk.with_database(|database| {
            for row in database.begin_read()?.open_table(RECORDS)?.iter()? {
                let (id, json) = row?;
                visit(id.value().parse()?, serde_json::from_str(json.value())?);
            }
            Ok(())
        })
    }

    pub(crate) fn read_audit(
        &self,
        mut visit: impl FnMut(u64, AuditEntry),
    ) -> Result<(), StoreError> {
        self.disk.with_database(|database| {
            for row in database.begin_read()?.open_table(AUDIT)?.iter()? {
                let (key, json) = row?;
                visit(key.value().1, serde_json::from_str(json.value())?);
            }
            Ok(())
        })
    }

    /// Calls `visit` with the name and text of each row of the traffic that has not expired by
    /// `now`.
    pub(crate) fn read_traffic(
        &self,
        now: u64,
        mut visit: impl FnMut(&str, &str),
    ) -> Result<(), StoreError> {
        self.disk.with_database(|database| {
            for row in database.begin_read()?.open_table(TRAFFIC)?.range((now, "")..)? {
                let (key, text) = row?;
                visit(key.value().1, text.value());
            }
            Ok(())
        })
    }

    /// Reads the saved counters and deletes them: after a crash, old counts would undo later resets.
    pub(crate) fn take_counters(
        &self,
        mut visit: impl FnMut(&[u8]) -> Result<(), DiskError>,
    ) -> Result<(), StoreError> {
        self.disk.with_database(|database| {
            let transaction = database.begin_write()?;
            for row in transaction.open_table(COUNTERS)?.iter()? {
                visit(row?.1.value())?;
            }
            transaction.delete_table(COUNTERS)?;
            Ok(transaction.commit()?)
        })
    }

    /// Replaces the saved counters with `pieces`.
    pub(crate) fn save_counters(
        &self,
        pieces: impl Iterator<Item = Vec<u8>>,
    ) -> Result<(), StoreError> {
        self.disk.with_database(|database| {
            let transaction = database.begin_write()?;
            transaction.delete_table(COUNTERS)?;
            let mut table = transaction.open_table(COUNTERS)?;
            for (index, piece) in (0..).zip(pieces) {
                table.insert(index, &piece[..])?;
            }
            drop(table);
            Ok(transaction.commit()?)
        })
    }
}

impl Disk {
    /// Runs `work` on the database, which it opens if needed. A failure closes the database.
    fn with_database(
        &self,
        work: impl FnOnce(&Database) -> Result<(), DiskError>,
    ) -> Result<(), StoreError> {
        let failed =
            |error: DiskError| StoreError::Folder { path: self.path.clone(), cause: error.into() };
        let mut open = self.database.lock();
        let database = match open.take() {
            Some(database) => database,
            None => open_database(&self.path).map_err(failed)?,
        };
        work(&database).map_err(failed)?;
        *open = Some(database);
        Ok(())
    }
}

/// Finishes the writes, and frees the folder for the next process.
impl Drop for StateFolder {
    fn drop(&mut self) {
        // The thread ends once its queue is closed and empty.
        self.jobs = mpsc::channel().0;
        if let Some(thread) = self.thread.take() {
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

fn open_database(path: &Path) -> Result<Database, DiskError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let database = match Database::builder().set_cache_size(CACHE_BYTES).create(path.join(FILE)) {
        Err(DatabaseError::DatabaseAlreadyOpen) => return Err("another process is using it".into()),
        opened => opened?,
    };
    let transaction = database.begin_write()?;
    let found =
        transaction.open_table(META)?.insert("format", FORMAT)?.map(|format| format.value());
    if let Some(found) = found.filter(|found| *found != FORMAT) {
        return Err(format!(
            "it has format {found}, and this Tidegate knows only {FORMAT}: upgrade it"
        )
        .into());
    }
    transaction.open_table(RECORDS)?;
    transaction.open_table(AUDIT)?;
    transaction.open_table(TRAFFIC)?;
    transaction.commit()?;
    Ok(database)
}

/// Makes the writes of `jobs` until the queue is closed. `pending_writes` keeps the records that
/// could not be written.
fn keep_writing(
    disk: &Disk,
    jobs: &mpsc::Receiver<Job>,
    pending_writes: &mut HashMap<RecordId, Write>,
) {
    let mut was_failing = false;
    while let Ok(first) = jobs.recv() {
        let waiting: Vec<Job> = std::iter::once(first).chain(jobs.try_iter()).collect();
        let writes: Vec<&Write> = waiting.iter().flat_map(|job| &job.writes).collect();
        let result = disk.with_database(|database| {
            write_all(database, pending_writes.values().chain(writes.iter().copied()))
        });
        match &result {
            Ok(()) => pending_writes.clear(),
            Err(error) => {
                for write in writes {
                    if let Write::Record(id, record) = write {
                        pending_writes.insert(*id, Write::Record(*id, record.clone()));
                    }
                }
                if !was_failing {
                    tracing::error!("{error}; changes are kept in memory until it can be written");
                }
            }
        }
        was_failing = result.is_err();
        for job in waiting {
            // Nobody waits for some writes.
            let _ = job.done.send(result.clone());
        }
    }
}

fn write_all<'w>(
    database: &Database,
    writes: impl Iterator<Item = &'w Write>,
) -> Result<(), DiskError> {
    let mut writes = writes.peekable();
    if writes.peek().is_none() {
        return Ok(());
    }
    let transaction = database.begin_write()?;
    let mut records = transaction.open_table(RECORDS)?;
    let mut audit = transaction.open_table(AUDIT)?;
    let mut traffic = transaction.open_table(TRAFFIC)?;
    for write in writes {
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
                if let Some(oldest) = number.checked_sub(TRAIL_LENGTH as u64) {
                    audit.remove((trail, oldest))?;
                }
            }
        }
    }
    drop((records, audit, traffic));
    Ok(transaction.commit()?)
}
