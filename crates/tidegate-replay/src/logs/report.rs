//! The lines that could not be parsed, or were too far out of order.

use std::fmt;

use serde::Serialize;
use tidegate::http::wait_in_words;
use tidegate_core::request::printable;
use tidegate_core::units::Span;

use super::line_error::LineError;
use crate::error::Error;

const MAX_LISTED_LINES: usize = 20;
const MAX_EXCERPT_BYTES: usize = 100;
/// An excerpt of a line is cut at the first of these, since a secret may follow.
const SECRET_MARKERS: [&str; 8] =
    ["?", "authorization", "bearer", "cookie", "headers", "body", "token", "passw"];

/// Which logs were read, and which of their lines had problems.
#[derive(Serialize)]
pub(crate) struct ReadReport {
    pub files: Vec<String>,
    /// How many lines could not be parsed.
    pub unparsed: u64,
    /// The first few lines that could not be parsed.
    pub unparsed_lines: Vec<ProblemLine>,
    /// How many lines were further out of order than `late_allowance`.
    pub late: u64,
    /// The first few late lines.
    pub late_lines: Vec<ProblemLine>,
    pub late_allowance: String,
}

/// Where an unparsed or late line is, and what is wrong with it.
#[derive(Serialize)]
pub(crate) struct ProblemLine {
    file: String,
    line: u64,
    why: String,
}

impl ReadReport {
    pub(super) fn new(files: Vec<String>, late_allowance: Span) -> Self {
        Self {
            files,
            unparsed: 0,
            unparsed_lines: Vec::new(),
            late: 0,
            late_lines: Vec::new(),
            late_allowance: late_allowance.to_string(),
        }
    }

    /// Describes each of the `listed` lines, and then says how many more of the `total` there are.
    pub(crate) fn describe_lines(listed: &[ProblemLine], total: u64) -> Vec<String> {
        let mut lines: Vec<String> = listed.iter().map(ProblemLine::to_string).collect();
        if total > listed.len() as u64 {
            lines.push(format!("and {} more", total - listed.len() as u64));
        }
        lines
    }

    pub(super) fn note_unparsed(&mut self, file: u16, line: u64, error: LineError, text: &[u8]) {
        self.unparsed += 1;
        if self.unparsed_lines.len() < MAX_LISTED_LINES {
            let start = String::from_utf8_lossy(&text[..text.len().min(MAX_EXCERPT_BYTES)]);
            let secrets =
                SECRET_MARKERS.iter().filter_map(|word| start.to_ascii_lowercase().find(word));
            let excerpt = printable(&start[..secrets.min().unwrap_or(start.len())]);
            let file = self.files[usize::from(file)].clone();
            self.unparsed_lines.push(ProblemLine {
                file,
                line,
                why: format!("{error}: {excerpt}"),
            });
        }
    }

    pub(super) fn note_late(&mut self, file: u16, line: u64, late_by_ms: u64) {
        self.late += 1;
        if self.late_lines.len() < MAX_LISTED_LINES {
            let why = format!("{} late", wait_in_words(late_by_ms.div_ceil(1000)));
            let file = self.files[usize::from(file)].clone();
            self.late_lines.push(ProblemLine { file, line, why });
        }
    }

    /// Returns the error for logs in which no line was a request.
    pub(super) fn into_no_requests_error(self) -> Error {
        match self.unparsed_lines.first() {
            Some(first) => {
                Error::NoRequests { lines: self.unparsed, first_problem: first.to_string() }
            }
            None => Error::Empty(self.files),
        }
    }
}

impl fmt::Display for ProblemLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} line {}: {}", self.file, self.line, self.why)
    }
}
