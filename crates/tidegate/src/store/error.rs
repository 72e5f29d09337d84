//! Why a store cannot be opened, read or changed.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::error::Error;

/// Why a store cannot be opened, read or changed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum StoreError {
    /// The system has no random numbers to give.
    #[error(transparent)]
    Random(#[from] getrandom::Error),
    /// A thread could not be started. The process may be at its limit of threads.
    #[error(transparent)]
    Thread(Arc<io::Error>),
    /// The state folder cannot be read or written. Check its permissions and the free space.
    #[error("cannot use the state folder {} (store.state_dir): {cause}", path.display())]
    Folder { path: PathBuf, cause: Arc<dyn std::error::Error + Send + Sync> },
    /// A change has been made in memory, and the state folder has not taken it.
    #[error("the change is in force, but is not on disk yet: {0}")]
    NotOnDisk(Box<Self>),
    /// The state folder's thread has ended, because the limiter is being dropped.
    #[error("the state folder is closed")]
    FolderClosed,
    /// The place in a list that was asked for is not one that this store gave.
    #[error("`after` must be the `next` of the page before")]
    BadPlace,
    /// The policy names Redis, and the library was built without it.
    #[cfg(not(feature = "redis"))]
    #[error("turn on the `redis` feature of the tidegate crate")]
    RedisNotBuilt,
    /// Redis was opened outside a Tokio runtime.
    #[cfg(feature = "redis")]
    #[error("it needs a Tokio runtime")]
    NoRuntime,
    /// A file that `store.ca` or `store.tls` names cannot be read.
    #[cfg(feature = "redis")]
    #[error("cannot read {}: {cause}", path.display())]
    TlsFile { path: PathBuf, cause: Arc<io::Error> },
    /// The certificates or the key in those files are not valid.
    #[cfg(feature = "redis")]
    #[error("store.ca or store.tls: {0}")]
    Tls(redis::RedisError),
    /// A shared store did not carry a command out. It is safe to try again.
    #[cfg(feature = "redis")]
    #[error("cannot use {store}: {cause}")]
    Shared { store: String, cause: Arc<dyn std::error::Error + Send + Sync> },
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::BadPlace => Self::Invalid(error.to_string()),
            _ => Self::Store(error.to_string()),
        }
    }
}
