//! Picks the parser for each line. One file may mix formats.

use super::entry::{Draft, WantedFields};
use super::line_error::LineError;
use super::template::Template;
use super::time::TimeParser;
use super::{json, lines, text};

pub(super) struct Parser {
    template: Option<Template>,
    time_parser: TimeParser,
    /// The fields of the line that was parsed last.
    pub draft: Draft,
}

impl Parser {
    pub(super) fn new(template: Option<Template>, wanted_fields: WantedFields) -> Self {
        Self { template, time_parser: TimeParser::default(), draft: Draft::new(wanted_fields) }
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
        let Self { template, time_parser, draft } = self;
        if line.len() > lines::MAX_LINE_BYTES {
            return Err(LineError::TooLong);
        }
        draft.clear();
        // Leading spaces matter in a custom format, whose first field may be empty.
        let line = if template.is_some() { line } else { line.trim_ascii_start() };
        let line = text::without_runtime_prefix(line);
        match (template, line.first()) {
            (Some(template), _) => template.parse(line, time_parser, draft),
            (None, Some(b'{')) => json::parse(line, time_parser, draft),
            (None, _) => text::parse(line, time_parser, draft),
        }?;
        draft.time.ok_or(LineError::NoTime)
    }
}

/// Removes colour codes, and replaces no-break spaces with spaces.
fn without_formatting(line: &[u8]) -> Vec<u8> {
    console::strip_ansi_codes(&String::from_utf8_lossy(line)).replace('\u{a0}', " ").into()
}
