//! Tells when a file has been edited or replaced.
//!
//! Files are polled, since notifications miss some ways of replacing them, such as Kubernetes' swap
//! of a symlink.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The metadata that changes whenever a file is edited or replaced.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stamp {
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanos: i64,
}

/// The stamps of several files. A missing file has `None`.
pub(crate) type Stamps = Vec<Option<Stamp>>;

pub(crate) fn stamps(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Stamps {
    let stamp = |path: &Path| {
        let file = path.metadata().ok()?;
        Some(Stamp {
            inode: file.ino(),
            size: file.size(),
            changed_seconds: file.ctime(),
            changed_nanos: file.ctime_nsec(),
        })
    };
    files.into_iter().map(|path| stamp(path.as_ref())).collect()
}
