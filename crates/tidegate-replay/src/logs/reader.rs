//! Reads several logs as one stream of requests, in time order.

use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tidegate_core::policy::Need;
use tidegate_core::units::Span;

use super::entry::{Entry, WantedFields};
use super::lines::Lines;
use super::parser::Parser;
use super::report::ReadReport;
use super::sorter::Sorter;
use super::template::Template;
use crate::error::Error;

/// How many lines are read from one file before the next has a turn.
const LINES_PER_TURN: usize = 512;
const MAX_FILES: usize = 10_000;

/// Access logs, and how to read them. While they are read, a terminal shows a progress bar.
#[derive(Clone, Debug)]
pub struct Logs {
    /// The files, plain or gzip, in any order. `-` is standard input.
    pub files: Vec<PathBuf>,
    /// A custom nginx format: its `log_format` string, the whole directive, or `@` and a file with
    /// either. Without one, the format of each line is detected.
    pub log_format: Option<String>,
    /// How far out of time order a line may be and still be sorted into place.
    pub late_allowance: Span,
}

/// One open log.
struct Source {
    index: u16,
    lines: Lines,
    /// The latest time of any line so far.
    newest: u64,
}

impl Logs {
    /// Calls `each` with every request, and with which of the wanted fields the logs have had so
    /// far. Returns a report on the lines, and the wanted fields that no line had.
    pub(crate) fn read(
        &self,
        wanted_fields: &WantedFields,
        mut each: impl FnMut(&Entry<'_>, &[bool]) -> Result<(), Error>,
    ) -> Result<(ReadReport, Vec<Need>), Error> {
        let template = self.log_format.as_deref().map(Template::from_argument).transpose()?;
        let mut parser = Parser::new(template, wanted_fields.clone());
        let (progress, mut sources) = self.open()?;
        let files = sources.iter().map(|source| source.lines.name.clone()).collect();
        let mut read_report = ReadReport::new(files, self.late_allowance);
        let mut sorter = Sorter::default();
        let mut requests = 0u64;
        let allowance = self.late_allowance.millis();

        // Always read the file that is furthest behind, so that overlapping files are merged.
        while let Some(behind) = (0..sources.len()).min_by_key(|index| sources[*index].newest) {
            let source = &mut sources[behind];
            sorter.release(source.newest.saturating_sub(allowance), |entry| {
                each(entry, &parser.draft.present)
            })?;
            for _ in 0..LINES_PER_TURN {
                let Some((number, line)) = source.lines.next()? else {
                    sources.remove(behind);
                    break;
                };
                match parser.parse(line) {
                    Ok(time) => {
                        requests += 1;
                        if time + allowance < source.newest {
                            read_report.note_late(source.index, number, source.newest - time);
                        }
                        source.newest = source.newest.max(time);
                        sorter
                            .add(time, |bytes| parser.draft.write(source.index, number, bytes))?;
                    }
                    Err(error) => read_report.note_unparsed(source.index, number, error, line),
                }
            }
        }
        if requests == 0 {
            return Err(read_report.into_no_requests_error());
        }
        sorter.release(u64::MAX, |entry| each(entry, &parser.draft.present))?;
        progress.finish_and_clear();
        Ok((read_report, wanted_fields.missing(&parser.draft.present).cloned().collect()))
    }

    fn open(&self) -> Result<(ProgressBar, Vec<Source>), Error> {
        if self.files.len() > MAX_FILES {
            return Err(Error::TooManyLogs);
        }
        // If the limit cannot be raised and is too low, opening a file reports that.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let sizes = self
            .files
            .iter()
            .map(|path| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len()));
        let (progress, style) = match sizes.sum::<Option<u64>>() {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes}"),
        };
        let progress = progress
            .with_style(ProgressStyle::with_template(style).expect("both templates are valid"))
            .with_finish(ProgressFinish::AndClear);
        let sources = (0..).zip(&self.files).map(|(index, path)| {
            Ok(Source { index, lines: Lines::open(path, &progress)?, newest: 0 })
        });
        let sources = sources.collect::<Result<_, Error>>()?;
        Ok((progress, sources))
    }
}
