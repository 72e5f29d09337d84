//! A file with a node's copy of the records and the fleet's size, for a restart during an outage.
//!
//! It is replaced whole, and never locked, so nodes can share a state folder.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_core::records::Record;

use crate::entries::AuditEntry;

/// What the first line starts with, the format's version last. A digest of the rest follows it.
const HEADING: &str = "tidegate fleet copy 1 ";

/// The file of one fleet.
pub(super) struct SavedCopy {
    folder: PathBuf,
    file: PathBuf,
    has_changed: AtomicBool,
    /// Is locked while the file is being written.
    writing: Mutex<()>,
    /// Why the file could not be written the last time.
    trouble: Mutex<Option<String>>,
}

/// What the file has after its first line, as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    pub fleet_size: u64,
    pub records: Vec<Record>,
    pub pending_writes: Vec<PendingWrite>,
}

/// A record that Redis has yet to get. The fields are those of a change.
#[derive(Serialize, Deserialize)]
pub(super) struct PendingWrite {
    pub record: Record,
    pub yields_after: u64,
    pub entry: Option<AuditEntry>,
}

impl SavedCopy {
    /// The file in `folder` for the fleet with this `prefix` on the `store` of this name.
    pub(super) fn new(folder: &Path, store: &str, prefix: &str) -> Self {
        let fleet = blake3::hash(format!("{prefix} {store}").as_bytes());
        Self {
            folder: folder.into(),
            file: folder.join(format!("fleet-{:.16}", fleet.to_hex())),
            has_changed: false.into(),
            writing: Mutex::default(),
            trouble: Mutex::default(),
        }
    }

    pub(super) fn note_change(&self) {
        self.has_changed.store(true, Relaxed);
    }

    pub(super) fn has_changed(&self) -> bool {
        self.has_changed.load(Relaxed)
    }

    /// Why the file cannot be written, if it cannot.
    pub(super) fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    /// Returns what the file has. If it cannot be used, that is logged.
    pub(super) fn read(&self) -> Option<Contents> {
        match self.try_read() {
            Ok(contents) => Some(contents),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => {
                tracing::warn!(
                    "cannot use {}: {error}; this node has only the bans and overrides that Redis gives it",
                    self.file.display()
                );
                None
            }
        }
    }

    /// Writes `contents` if they have changed. A failure is logged once, and tried again the next time.
    pub(super) fn write(&self, contents: impl FnOnce() -> Contents) {
        let _writing = self.writing.lock();
        if !self.has_changed.swap(false, Relaxed) {
            return;
        }
        let trouble = self.try_write(&contents()).err().map(|error| {
            self.note_change();
            format!(
                "cannot write {}: {error}; if this node restarts while Redis is down, it will lack the \
                 latest bans and overrides: make store.state_dir writable",
                self.file.display()
            )
        });
        if let (None, Some(news)) = (self.trouble(), &trouble) {
            tracing::warn!("{news}");
        }
        *self.trouble.lock() = trouble;
    }

    fn try_read(&self) -> io::Result<Contents> {
        let text = std::fs::read_to_string(&self.file)?;
        let (digest, json) = text
            .strip_prefix(HEADING)
            .and_then(|rest| rest.split_once('\n'))
            .ok_or_else(|| io::Error::other("it is damaged, or a newer Tidegate wrote it"))?;
        if digest != blake3::hash(json.as_bytes()).to_hex().as_str() {
            return Err(io::Error::other("it is damaged"));
        }
        Ok(serde_json::from_str(json)?)
    }

    fn try_write(&self, contents: &Contents) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        let json = serde_json::to_vec(contents)?;
        writeln!(file, "{HEADING}{}", blake3::hash(&json))?;
        file.write_all(&json)?;
        file.as_file().sync_data()?;
        file.persist(&self.file)?;
        Ok(())
    }
}
