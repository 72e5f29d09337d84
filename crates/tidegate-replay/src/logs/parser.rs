//! Picks the parser for each line. One file may mix formats.

use super::entry::{Draft, Wants};
use super::line_error::LineError;
use super::template::Template;
use super::time::Times;
use super::{json, lines, text};

pub(super) struct Parser {
    template: Option<Template>,
    times: Times,
    /// The fields of the line that was parsed last.
    pub draft: Draft,
}

impl Parser {
    pub(super) fn new(template: Option<Template>, wants: Wants) -> Self {
        Self { template, times: Times::default(), draft: Draft::new(wants) }
    }

    /// Parses `line` into the draft, and returns its time. A line that fails is tried again without
    /// what copying from a terminal or a web page adds.
    #[inline]
    pub(super) fn parse(&mut self, line: &[u8]) -> Result<u64, LineError> {
        self.parse_as_is(line)
            .or_else(|error| self.parse_as_is(&without_formatting(line)).map_err(|_| error))
    }

    #[inline]
    fn parse_as_is(&mut self, line: &[u8]) -> Result<u64, LineError> {
        let Self { template, times, draft } = self;
        if line.len() > lines::LONGEST {
            return Err(LineError::TooLong);
        }
        draft.clear();
        // Leading spaces matter in a custom format, whose first field may be empty.
        let line = if template.is_some() { line } else { line.trim_ascii_start() };
        let line = text::without_runtime_prefix(line);
        match (template, line.first()) {
            (Some(template), _) => template.parse(line, times, draft),
            (None, Some(b'{')) => json::parse(line, times, draft),
            (None, _) => text::parse(line, times, draft),
        }?;
        draft.time.ok_or(LineError::NoTime)
    }
}

/// Removes colour codes, and replaces no-break spaces with spaces.
fn without_formatting(line: &[u8]) -> Vec<u8> {
    console::strip_ansi_codes(&String::from_utf8_lossy(line)).replace('\u{a0}', " ").into()
}
