//! The lines of one log.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use indicatif::ProgressBar;
use memchr::memchr2;

use crate::error::Error;

/// The longest line that is parsed. A longer line is cut just past this, and then rejected.
pub(super) const MAX_LINE_BYTES: usize = 4 << 20;
const CHUNK_BYTES: usize = 64 << 10;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

pub(super) struct Lines {
    pub name: String,
    input: Box<dyn Read>,
    buffer: Vec<u8>,
    /// The unread part of the buffer.
    start: usize,
    end: usize,
    number: u64,
    /// Whether the last line ended with `\r`, so that a `\n` that follows is part of the same
    /// ending.
    after_return: bool,
}

impl Lines {
    pub(super) fn open(path: &Path, progress: &ProgressBar) -> Result<Self, Error> {
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        let open = || {
            let file: Box<dyn Read> =
                if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let mut file = progress.wrap_read(file);
            let mut magic = Vec::new();
            file.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
            let is_gzip = magic == GZIP_MAGIC;
            let whole = io::Cursor::new(magic).chain(file);
            io::Result::Ok(if is_gzip {
                Box::new(MultiGzDecoder::new(whole)) as Box<dyn Read>
            } else {
                Box::new(whole)
            })
        };
        let input = open().map_err(|error| Error::Open(name.clone(), error))?;
        Ok(Self {
            name,
            input,
            buffer: vec![0; CHUNK_BYTES],
            start: 0,
            end: 0,
            number: 0,
            after_return: false,
        })
    }

    /// Returns the next line that is not blank, with its line number.
    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<(u64, &[u8])>, Error> {
        let mut searched = 0;
        loop {
            let length = match memchr2(b'\n', b'\r', &self.buffer[self.start + searched..self.end])
            {
                Some(found) => searched + found,
                None => {
                    searched = (self.end - self.start).min(MAX_LINE_BYTES + 1);
                    self.end = self.start + searched;
                    let has_more = self.fill().map_err(|source| Error::Read {
                        file: self.name.clone(),
                        line: self.number,
                        source,
                    })?;
                    if has_more {
                        continue;
                    } else if searched == 0 {
                        return Ok(None);
                    }
                    searched
                }
            };
            let line = self.start..self.start + length;
            let ending = self.buffer[self.start + length];
            self.start = self.end.min(line.end + 1);
            searched = 0;
            let was_after_return = std::mem::replace(&mut self.after_return, ending == b'\r');
            self.number += u64::from(!(was_after_return && length == 0 && ending == b'\n'));
            if !trimmed(&self.buffer[line.clone()]).is_empty() {
                return Ok(Some((self.number, trimmed(&self.buffer[line]))));
            }
        }
    }

    /// Reads more input, and returns false at its end. The buffer then has spare bytes after `end`.
    fn fill(&mut self) -> io::Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.buffer.len() < self.end + CHUNK_BYTES / 2 {
            self.buffer.resize(self.end + CHUNK_BYTES, 0);
        }
        let count = self.input.read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count > 0)
    }
}

/// Removes trailing space and a byte order mark, which joined files can have on any line.
#[inline]
fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_end()
}
