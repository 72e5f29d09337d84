//! Sorts entries by time. Above a memory limit, waiting entries are moved to temporary files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::entry::Entry;
use crate::error::Error;

/// Entries are grouped into buckets of this many milliseconds, and each bucket is sorted alone.
const BUCKET_MS: u64 = 4_096;
const MAX_BYTES_IN_MEMORY: usize = 32 << 20;
const MAX_SPARE_BUFFERS: usize = 4;

#[derive(Default)]
pub(super) struct Sorter {
    buckets: BTreeMap<u64, Bucket>,
    in_memory: usize,
    /// Empty buffers to reuse, since allocating new ones is slow.
    spare: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Bucket {
    on_disk: Vec<SpilledBytes>,
    bytes: Vec<u8>,
}

/// A part of a bucket in a temporary file. The file is deleted when its last part is dropped.
struct SpilledBytes {
    file: Rc<File>,
    offset: u64,
    length: usize,
}

impl Sorter {
    #[inline]
    pub(super) fn add(&mut self, time: u64, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
        let bucket = match self.buckets.last_entry() {
            Some(last) if *last.key() == time / BUCKET_MS => last.into_mut(),
            _ => self.buckets.entry(time / BUCKET_MS).or_insert_with(|| Bucket {
                on_disk: Vec::new(),
                bytes: self.spare.pop().unwrap_or_default(),
            }),
        };
        let before = bucket.bytes.len();
        write(&mut bucket.bytes);
        self.in_memory += bucket.bytes.len() - before;
        if self.in_memory > MAX_BYTES_IN_MEMORY {
            self.spill().map_err(Error::Spill)
        } else {
            Ok(())
        }
    }

    /// Calls `each` with the entries of all buckets that end by `time`, in order of time, file and
    /// line. In the gate's own log, the refusals of a millisecond come after its other requests.
    #[inline]
    pub(super) fn release(
        &mut self,
        time: u64,
        mut each: impl FnMut(&Entry<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while let Some(first) =
            self.buckets.first_entry().filter(|first| *first.key() < time / BUCKET_MS)
        {
            let Bucket { on_disk, mut bytes } = first.remove();
            self.in_memory -= bytes.len();
            for SpilledBytes { file, offset, length } in on_disk {
                let start = bytes.len();
                bytes.resize(start + length, 0);
                file.read_exact_at(&mut bytes[start..], offset).map_err(Error::Spill)?;
            }
            let mut rest = &bytes[..];
            let mut entries: Vec<Entry<'_>> =
                std::iter::from_fn(|| Entry::take(&mut rest)).collect();
            entries
                .sort_by_key(|entry| (entry.time, entry.handling.rank(), entry.file, entry.line));
            entries.iter().try_for_each(&mut each)?;
            if self.spare.len() < MAX_SPARE_BUFFERS {
                bytes.clear();
                self.spare.push(bytes);
            }
        }
        Ok(())
    }

    fn spill(&mut self) -> std::io::Result<()> {
        let file = Rc::new(tempfile::tempfile()?);
        let mut offset = 0;
        for bucket in self.buckets.values_mut().filter(|bucket| !bucket.bytes.is_empty()) {
            let bytes = std::mem::take(&mut bucket.bytes);
            (&*file).write_all(&bytes)?;
            bucket.on_disk.push(SpilledBytes { file: file.clone(), offset, length: bytes.len() });
            offset += bytes.len() as u64;
        }
        self.in_memory = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::entry::{Draft, WantedFields};
    use super::*;

    #[test]
    fn entries_that_have_waited_on_disk_come_back_in_order() {
        let mut sorter = Sorter::default();
        let mut draft = Draft::new(WantedFields::new([]));
        let mut seen = Vec::new();
        draft.target(&[b'/'; 100_000]);
        for line in 0..1_000 {
            draft.time = Some(line * 7_919 % 20 * 1_000);
            sorter.add(draft.time.unwrap(), |bytes| draft.write(0, line, bytes)).unwrap();
            assert!(sorter.in_memory <= MAX_BYTES_IN_MEMORY);
        }
        let note = |entry: &Entry<'_>| {
            seen.push((entry.time, entry.line));
            Ok(())
        };
        sorter.release(u64::MAX, note).unwrap();
        assert!(seen.len() == 1_000 && seen.is_sorted());
    }
}
