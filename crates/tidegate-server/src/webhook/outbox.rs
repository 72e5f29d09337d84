//! The deliveries that are waiting, as files in the state folder, so that they outlast the process.
//!
//! Each process locks one numbered folder. At its start it also takes over the files in any other folder
//! of its fleet that no process has locked, so nodes can share a state folder.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use tidegate_core::policy::StoreSettings;

use crate::log_throttle::LogThrottle;

/// The folder of all fleets' folders, with the format's version.
const FOLDER: &str = "webhooks-1";

/// One process's folder of deliveries. Each is a file with its body, and their names sort by age.
pub(super) struct Outbox {
    folder: PathBuf,
    _lock: File,
    /// The number in the last name that was given.
    last_number: u128,
    /// The deliveries that the disk has not taken yet, oldest first.
    unsaved: VecDeque<(Bytes, Weak<OnceLock<PathBuf>>)>,
    failure_log: LogThrottle,
}

/// A delivery that an earlier process left.
pub(super) struct SavedDelivery {
    pub file: PathBuf,
    pub body: Bytes,
}

impl Outbox {
    /// Opens an outbox in the state folder. Returns it, and the deliveries that were left, oldest first.
    pub(super) fn open(
        state_folder: &Path,
        store: &StoreSettings,
    ) -> io::Result<(Self, Vec<SavedDelivery>)> {
        let fleet = digest(&SHA256, format!("{} {}", store.prefix, store.url).as_bytes());
        let all = state_folder.join(FOLDER).join(hex::encode(&fleet.as_ref()[..8]));
        let mut number = 0;
        let (folder, lock) = loop {
            let folder = all.join(number.to_string());
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            if let Some(lock) = try_lock(&folder)? {
                break (folder, lock);
            }
            number += 1;
        };
        for other in children(&all)?.iter().filter(|other| other.is_dir() && **other != folder) {
            if let Some(_lock) = try_lock(other)? {
                for file in children(other)? {
                    fs::rename(&file, folder.join(file.file_name().unwrap_or_default()))?;
                }
            }
        }
        let files = children(&folder)?;
        let number_of = |file: &PathBuf| file.file_stem()?.to_str()?.parse().ok();
        let last_number = files.iter().filter_map(number_of).max().unwrap_or(0);
        let left =
            files.into_iter().map(|file| Ok(SavedDelivery { body: fs::read(&file)?.into(), file }));
        let (unsaved, failure_log) = Default::default();
        Ok((
            Self { folder, _lock: lock, last_number, unsaved, failure_log },
            left.collect::<io::Result<_>>()?,
        ))
    }

    /// Takes a delivery's `body` to be saved. `file` then gets its path, unless that has been dropped.
    pub(super) fn add(&mut self, body: Bytes, file: &Arc<OnceLock<PathBuf>>) {
        self.unsaved.push_back((body, Arc::downgrade(file)));
    }

    /// Saves as many deliveries as the disk takes.
    pub(super) fn save(&mut self) {
        while let Some((body, file)) = self.unsaved.pop_front() {
            let Some(waiting) = file.upgrade() else { continue };
            match self.write(&body) {
                Ok(path) => drop(waiting.set(path)),
                Err(error) => {
                    if self.failure_log.should_log() {
                        tracing::warn!(
                            "cannot save the webhooks that are waiting, so a restart would lose them: {error}"
                        );
                    }
                    return self.unsaved.push_front((body, file));
                }
            }
        }
    }

    fn write(&mut self, body: &[u8]) -> io::Result<PathBuf> {
        let now = jiff::Timestamp::now().as_nanosecond().unsigned_abs();
        self.last_number = now.max(self.last_number + 1);
        let file = self.folder.join(format!("{:020}.json", self.last_number));
        fs::write(&file, body).inspect_err(|_| drop(fs::remove_file(&file)))?;
        Ok(file)
    }
}

/// Returns the lock on `folder`, unless another process has it.
fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    let lock = File::open(folder)?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Returns what is in `folder`, by name.
fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
