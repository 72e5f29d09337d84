//! Where the access log is written: standard output, or a file that may be rotated.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The log has clients' addresses in it, so other users may not read it.
const FILE_MODE: u32 = 0o640;

/// The access log cannot be opened. Check that its folder exists, and that the gate may write there.
#[derive(Debug, thiserror::Error)]
#[error("cannot open the access log {}", path.display())]
pub struct AccessLogError {
    pub(super) path: PathBuf,
    pub(super) source: io::Error,
}

pub(super) struct Output {
    /// It is `None` for standard output.
    path: Option<PathBuf>,
    file: File,
    /// The end of a line of which only the start could be written.
    unfinished: Vec<u8>,
}

/// Checks what can be checked of the log at `path` without creating it.
pub(crate) fn check_folder(path: &Path) -> Result<(), AccessLogError> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let checked = if path.is_dir() {
        Err(io::ErrorKind::IsADirectory.into())
    } else {
        folder.map_or(Ok(()), |folder| folder.metadata().map(drop))
    };
    checked.map_err(|source| AccessLogError { path: path.into(), source })
}

impl Output {
    /// Opens the file at `path`, or standard output for `-`.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let path = (path != "-").then(|| path.to_owned());
        let file = match &path {
            Some(path) => append_to(path)?,
            None => io::stdout().as_fd().try_clone_to_owned()?.into(),
        };
        Ok(Self { path, file, unfinished: Vec::new() })
    }

    /// Opens the file again if it has been renamed or removed, as logrotate does. If that fails, lines
    /// go on to the old one.
    pub(super) fn follow_rotation(&mut self) -> io::Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
        if path.metadata().map(identity).ok() != Some(identity(self.file.metadata()?)) {
            self.file = append_to(path)?;
            self.unfinished.clear();
        }
        Ok(())
    }

    /// Writes whole `lines`. If that fails, it returns the error and how many of them are lost.
    pub(super) fn write(&mut self, lines: &[u8]) -> Result<(), (io::Error, usize)> {
        let count = |text: &[u8]| text.iter().filter(|byte| **byte == b'\n').count();
        if let Err((error, written)) = write_all(&mut self.file, &self.unfinished) {
            self.unfinished.drain(..written);
            return Err((error, count(lines)));
        }
        self.unfinished.clear();
        write_all(&mut self.file, lines).map_err(|(error, written)| {
            let (done, rest) = lines.split_at(written);
            if done.last().is_some_and(|byte| *byte != b'\n') {
                self.unfinished =
                    rest.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default().into();
            }
            (error, count(&rest[self.unfinished.len()..]))
        })
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(FILE_MODE).open(path)
}

/// Writes all of `bytes`. If that fails, it returns the error and how many have been written.
fn write_all(file: &mut File, bytes: &[u8]) -> Result<(), (io::Error, usize)> {
    let mut written = 0;
    while written < bytes.len() {
        match file.write(&bytes[written..]) {
            Ok(0) => return Err((io::ErrorKind::WriteZero.into(), written)),
            Ok(length) => written += length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err((error, written)),
        }
    }
    Ok(())
}
