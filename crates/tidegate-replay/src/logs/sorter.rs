//! Puts entries in the order of their times. Past a size, those that wait do so on disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use super::entry::Entry;
use crate::error::Error;

/// Entries are gathered by spans of so many milliseconds, and each span is sorted by itself.
const SPAN: u64 = 4_096;
const MOST_IN_MEMORY: usize = 32 << 20;
const MOST_SPARE: usize = 4;

#[derive(Default)]
pub(super) struct Sorter {
    spans: BTreeMap<u64, Gathered>,
    in_memory: usize,
    /// Emptied buffers, since new memory is slow to get.
    spare: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Gathered {
    /// Each with its offset and length. A file goes when its last span has.
    on_disk: Vec<(Rc<File>, u64, usize)>,
    bytes: Vec<u8>,
}

impl Sorter {
    #[inline]
    pub(super) fn add(&mut self, time: u64, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Error> {
        let span = match self.spans.last_entry() {
            Some(last) if *last.key() == time / SPAN => last.into_mut(),
            _ => self.spans.entry(time / SPAN).or_insert_with(|| Gathered {
                on_disk: Vec::new(),
                bytes: self.spare.pop().unwrap_or_default(),
            }),
        };
        let before = span.bytes.len();
        write(&mut span.bytes);
        self.in_memory += span.bytes.len() - before;
        if self.in_memory > MOST_IN_MEMORY { self.spill().map_err(Error::Spill) } else { Ok(()) }
    }

    /// Gives out the spans that end by `time`. Ties go by file, and then by line.
    #[inline]
    pub(super) fn release(
        &mut self,
        time: u64,
        mut each: impl FnMut(&Entry<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while let Some(first) = self.spans.first_entry().filter(|first| *first.key() < time / SPAN)
        {
            let Gathered { on_disk, mut bytes } = first.remove();
            self.in_memory -= bytes.len();
            for (file, offset, length) in on_disk {
                let start = bytes.len();
                bytes.resize(start + length, 0);
                file.read_exact_at(&mut bytes[start..], offset).map_err(Error::Spill)?;
            }
            let mut rest = &bytes[..];
            let mut entries: Vec<Entry<'_>> =
                std::iter::from_fn(|| Entry::take(&mut rest)).collect();
            entries.sort_by_key(|entry| (entry.time, entry.file, entry.line));
            entries.iter().try_for_each(&mut each)?;
            if self.spare.len() < MOST_SPARE {
                bytes.clear();
                self.spare.push(bytes);
            }
        }
        Ok(())
    }

    fn spill(&mut self) -> std::io::Result<()> {
        let (file, mut offset) = (Rc::new(tempfile::tempfile()?), 0);
        for span in self.spans.values_mut().filter(|span| !span.bytes.is_empty()) {
            let bytes = std::mem::take(&mut span.bytes);
            (&*file).write_all(&bytes)?;
            span.on_disk.push((file.clone(), offset, bytes.len()));
            offset += bytes.len() as u64;
        }
        self.in_memory = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::entry::{Draft, Wants};
    use super::*;

    #[test]
    fn entries_that_have_waited_on_disk_come_back_in_order() {
        let (mut sorter, mut draft, mut seen) =
            (Sorter::default(), Draft::new(Wants::new([])), Vec::new());
        draft.target(&[b'/'; 100_000]);
        for line in 0..1_000 {
            draft.time = Some(line * 7_919 % 20 * 1_000);
            sorter.add(draft.time.unwrap(), |bytes| draft.write(0, line, bytes)).unwrap();
            assert!(sorter.in_memory <= MOST_IN_MEMORY);
        }
        let note = |entry: &Entry<'_>| {
            seen.push((entry.time, entry.line));
            Ok(())
        };
        sorter.release(u64::MAX, note).unwrap();
        assert!(seen.len() == 1_000 && seen.is_sorted());
    }
}
