//! Opening the database, also when its file is damaged or its disk is full.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use redb::backends::InMemoryBackend;
use redb::{
    Builder, CommitError, Database, DatabaseError, ReadTransaction, ReadableDatabase,
    StorageBackend, StorageError, TableError, TransactionError,
};

use super::format::{DiskError, prepare};
use crate::store::error::StoreError;

const FILE: &str = "tidegate.redb";
const CACHE_BYTES: usize = 64 << 20;

/// The folder's database.
pub(super) struct Disk {
    folder: PathBuf,
    access: Mutex<Access>,
    /// Why the database cannot be written, if it cannot.
    trouble: Mutex<Option<String>>,
    /// What was lost, if the file was damaged when this process started.
    pub loss: Option<String>,
}

enum Access {
    Open(Database),
    /// The disk was full at the start, so this is a copy of the file in memory.
    ReadOnly(Database),
    /// After a failure the database refuses all work, so it is opened again for the next.
    Closed,
}

impl Disk {
    /// Opens the database in `folder`. A damaged one is kept aside, and a new one takes its place.
    pub(super) fn open(folder: &Path) -> Result<Self, StoreError> {
        let mut disk = Self {
            folder: folder.into(),
            access: Mutex::new(Access::Closed),
            trouble: Mutex::default(),
            loss: None,
        };
        let mut opened = disk.open_first_time();
        if let Err(cause) = &opened
            && is_damage(cause)
        {
            let loss = keep_aside(folder, cause).map_err(|error| disk.error(error.into()))?;
            tracing::error!("{loss}");
            disk.loss = Some(loss);
            opened = disk.open_first_time();
        }
        *disk.access.lock() = opened.map_err(|cause| disk.error(cause))?;
        Ok(disk)
    }

    pub(super) fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    pub(super) fn read(
        &self,
        work: impl FnOnce(&ReadTransaction) -> Result<(), DiskError>,
    ) -> Result<(), StoreError> {
        let read = |database: &Database| work(&database.begin_read()?);
        let result = match &*self.access.lock() {
            Access::Open(database) | Access::ReadOnly(database) => read(database),
            Access::Closed => Err("it cannot be opened again".into()),
        };
        result.map_err(|cause| self.error(cause))
    }

    /// Runs `work` on the database, which it opens if needed. A failure closes the database.
    pub(super) fn write(
        &self,
        work: impl FnOnce(&Database) -> Result<(), DiskError>,
    ) -> Result<(), StoreError> {
        let mut access = self.access.lock();
        let database = match std::mem::replace(&mut *access, Access::Closed) {
            Access::Open(database) => Ok(database),
            Access::ReadOnly(_) | Access::Closed => open_file(&self.folder),
        };
        let result = database.and_then(|database| {
            work(&database)?;
            *access = Access::Open(database);
            Ok(())
        });
        let result = result.map_err(|cause| self.error(cause));
        self.note_result(result.as_ref().err());
        result
    }

    fn open_first_time(&self) -> Result<Access, DiskError> {
        let file = self.folder.join(FILE);
        // redb would take an empty file for a new database.
        if fs::metadata(&file).is_ok_and(|file| file.len() == 0) {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is empty").into());
        }
        let is_new = !file.exists();
        match open_file(&self.folder) {
            Err(cause) if is_full_disk(&cause) => {
                self.note_result(Some(&self.error(cause)));
                let bytes = if is_new { Vec::new() } else { fs::read(&file)? };
                Ok(Access::ReadOnly(open_copy(&bytes)?))
            }
            opened => opened.map(Access::Open),
        }
    }

    /// Logs when writing starts to fail, and when it works again.
    fn note_result(&self, error: Option<&StoreError>) {
        let trouble = error
            .map(|error| format!("{error}; changes are kept in memory until it can be written"));
        match (std::mem::replace(&mut *self.trouble.lock(), trouble.clone()), trouble) {
            (None, Some(trouble)) => tracing::error!("{trouble}"),
            (Some(_), None) => tracing::info!("{} can be written again", self.folder.display()),
            _ => {}
        }
    }

    fn error(&self, cause: DiskError) -> StoreError {
        StoreError::Folder { path: self.folder.clone(), cause: cause.into() }
    }
}

/// Every page is checked against its checksum before it is trusted.
fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder
}

fn open_file(folder: &Path) -> Result<Database, DiskError> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let file = folder.join(FILE);
    let is_new = !file.exists();
    let database = match builder().create(&file) {
        Err(DatabaseError::DatabaseAlreadyOpen) => return Err("another process is using it".into()),
        // Half a new file would later pass for a damaged one.
        Err(error) if is_new => {
            drop(fs::remove_file(&file));
            return Err(error.into());
        }
        opened => opened?,
    };
    prepare(&database)?;
    Ok(database)
}

fn open_copy(bytes: &[u8]) -> Result<Database, DiskError> {
    let copy = InMemoryBackend::new();
    copy.set_len(bytes.len() as u64)?;
    copy.write(0, bytes)?;
    let database = builder().create_with_backend(copy)?;
    prepare(&database)?;
    Ok(database)
}

/// Renames the damaged file, and returns what to tell the operator.
fn keep_aside(folder: &Path, cause: &DiskError) -> io::Result<String> {
    let file = folder.join(FILE);
    let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
    let aside = folder.join(format!("{FILE}.damaged-{time}"));
    fs::rename(&file, &aside)?;
    let (file, aside) = (file.display(), aside.display());
    Ok(format!(
        "{file} was damaged ({cause}), and is kept as {aside}. Tidegate has started without its bans, \
         overrides, attributes, audit trail and counts. To get them back, stop Tidegate, put a backup \
         in place of {file}, and start it again; otherwise add the bans and overrides again"
    ))
}

fn is_damage(error: &DiskError) -> bool {
    matches!(storage_error(error), Some(StorageError::Corrupted(_)))
        || matches!(error.downcast_ref(), Some(DatabaseError::UpgradeRequired(_)))
        || matches!(io_error_kind(error), Some(ErrorKind::InvalidData | ErrorKind::UnexpectedEof))
}

fn is_full_disk(error: &DiskError) -> bool {
    matches!(
        io_error_kind(error),
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
    )
}

fn io_error_kind(error: &DiskError) -> Option<ErrorKind> {
    match storage_error(error) {
        Some(StorageError::Io(error)) => Some(error.kind()),
        _ => error.downcast_ref().map(io::Error::kind),
    }
}

/// Each kind of redb's work has an error type of its own round the one that matters here.
fn storage_error(error: &DiskError) -> Option<&StorageError> {
    match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
        (Some(DatabaseError::Storage(error)), ..)
        | (_, Some(TransactionError::Storage(error)), ..)
        | (.., Some(TableError::Storage(error)), _)
        | (.., Some(CommitError::Storage(error))) => Some(error),
        _ => error.downcast_ref(),
    }
}
