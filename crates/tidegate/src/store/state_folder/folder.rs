//! Reading the state folder at the start, and queueing writes to it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use redb::ReadableTable;
use tidegate_core::records::{Record, RecordId};
use tokio::sync::oneshot;

use super::disk::Disk;
use super::format::{AUDIT, COUNTERS, RECORDS, SECRETS, SavedCounter, SecretName, TRAFFIC};
use super::writer::{Job, Unwritten, Write};
use crate::entries::AuditEntry;
use crate::store::error::StoreError;
use crate::supervise::supervise_thread;

/// An open state folder. A thread of its own makes the queued writes, once it has been read.
pub(crate) struct StateFolder {
    disk: Arc<Disk>,
    jobs: mpsc::Sender<Job>,
    /// The other end of `jobs`, until the thread starts.
    queued: Mutex<Option<mpsc::Receiver<Job>>>,
    has_unwritten_counters: Arc<AtomicBool>,
    thread: OnceLock<JoinHandle<()>>,
}

impl StateFolder {
    pub(crate) fn open(path: &Path) -> Result<Self, StoreError> {
        let (jobs, queued) = mpsc::channel();
        Ok(Self {
            disk: Arc::new(Disk::open(path)?),
            jobs,
            queued: Some(queued).into(),
            has_unwritten_counters: Arc::default(),
            thread: OnceLock::new(),
        })
    }

    /// Starts to make the queued writes. Call it when all has been read, since a write that fails closes the
    /// database.
    pub(crate) fn start_writing(&self) -> Result<(), StoreError> {
        let Some(jobs) = self.queued.lock().take() else { return Ok(()) };
        let (disk, has_counters) = (self.disk.clone(), self.has_unwritten_counters.clone());
        let thread = thread::Builder::new().name("tidegate-state".into()).spawn(move || {
            let mut unwritten = Unwritten::default();
            supervise_thread("state folder", || {
                unwritten.keep_writing(&disk, &jobs, &has_counters)
            });
        });
        let thread = thread.map_err(|error| StoreError::Thread(error.into()))?;
        self.thread.get_or_init(|| thread);
        Ok(())
    }

    /// Queues `writes`. The future ends when they are on disk, or have failed and are kept to be tried
    /// again. They are made even if it is dropped.
    pub(crate) fn write(
        &self,
        writes: Vec<Write>,
    ) -> impl Future<Output = Result<(), StoreError>> + use<> {
        if matches!(writes.last(), Some(Write::Counters(_))) {
            self.has_unwritten_counters.store(true, Relaxed);
        }
        let (done, result) = oneshot::channel();
        // If the thread has ended, `done` is dropped, and that is the answer.
        let _ = self.jobs.send(Job { writes, done });
        async { result.await.unwrap_or(Err(StoreError::FolderClosed)) }
    }

    /// Whether counters have been queued that are not on disk yet.
    pub(crate) fn has_unwritten_counters(&self) -> bool {
        self.has_unwritten_counters.load(Relaxed)
    }

    /// Why the folder cannot be written, if it cannot.
    pub(crate) fn trouble(&self) -> Option<String> {
        self.disk.trouble()
    }

    /// What was lost and what to do, if the file was damaged when this process started.
    pub(crate) fn loss(&self) -> Option<String> {
        self.disk.loss.clone()
    }

    /// Returns the secret of this name. If the folder has none yet, it makes and stores one.
    pub(crate) fn secret(&self, name: SecretName) -> Result<[u8; 32], StoreError> {
        let mut kept = None;
        self.disk.read(|transaction| {
            kept = transaction.open_table(SECRETS)?.get(name.as_str())?.map(|kept| *kept.value());
            Ok(())
        })?;
        if let Some(kept) = kept {
            return Ok(kept);
        }
        let mut fresh = [0; 32];
        getrandom::fill(&mut fresh)?;
        drop(self.write(vec![Write::Secret(name, fresh)]));
        Ok(fresh)
    }

    pub(crate) fn read_records(
        &self,
        mut visit: impl FnMut(RecordId, Record),
    ) -> Result<(), StoreError> {
        self.disk.read(|transaction| {
            for row in transaction.open_table(RECORDS)?.iter()? {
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
        self.disk.read(|transaction| {
            for row in transaction.open_table(AUDIT)?.iter()? {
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
        self.disk.read(|transaction| {
            for row in transaction.open_table(TRAFFIC)?.range((now, "")..)? {
                let (key, text) = row?;
                visit(key.value().1, text.value());
            }
            Ok(())
        })
    }

    /// Calls `visit` with each saved counter. One that comes again replaces what came before.
    pub(crate) fn read_counters(
        &self,
        mut visit: impl FnMut(SavedCounter<'_>),
    ) -> Result<(), StoreError> {
        self.disk.read(|transaction| {
            for row in transaction.open_table(COUNTERS)?.iter()? {
                let list: Vec<SavedCounter<'_>> = postcard::from_bytes(row?.1.value())?;
                list.into_iter().for_each(&mut visit);
            }
            Ok(())
        })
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
