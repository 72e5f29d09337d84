//! The admin token that a gate on loopback generates, and stores for the operator's commands.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tidegate::Policy;
use tidegate_core::policy::Secret;

use crate::random::random_token;

/// Why the generated admin token cannot be stored or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// The policy has neither an admin token nor a state folder. Set `admin.token`.
    #[error("set admin.token: there is no state folder to keep one in")]
    NoStateFolder,
    /// This token file cannot be created. Set `admin.token`, or a writable `store.state_dir`.
    #[error("cannot keep an admin token in {}: set admin.token or store.state_dir", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// This token file is missing or unreadable. Start the gate once, and run as its user.
    #[error("cannot read the admin token in {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    /// This token file is empty. Delete it, and restart the gate.
    #[error("{} is empty: delete it, and restart the gate", .0.display())]
    Empty(PathBuf),
}

/// Reads the token that a gate with this policy has generated in its state folder.
pub fn read(policy: &Policy) -> Result<Secret, TokenError> {
    let path = path(policy)?;
    let text = fs::read_to_string(&path).map_err(|error| TokenError::Read(path.clone(), error))?;
    text.parse().map_err(|_| TokenError::Empty(path))
}

pub(super) fn read_or_generate(policy: &Policy) -> Result<Secret, TokenError> {
    let path = path(policy)?;
    if !path.exists() {
        write_new(&path).map_err(|error| TokenError::Write(path, error))?;
    }
    read(policy)
}

/// Creates the token file atomically. If two gates start at once, both use the first one's token.
fn write_new(path: &Path) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    let draft = path.with_extension(random_token());
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{}", random_token())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(draft)?;
    match linked {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn path(policy: &Policy) -> Result<PathBuf, TokenError> {
    let folder = policy.store.state_dir.as_ref().ok_or(TokenError::NoStateFolder)?;
    Ok(folder.join("admin-token"))
}
