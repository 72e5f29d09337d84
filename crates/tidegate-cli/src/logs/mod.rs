//! Access logs, read as one stream of requests in the order of their times.

mod common;
mod entry;
mod fields;
mod json;
mod lines;
mod order;
mod template;
mod text;
mod time;

use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tidegate_core::policy::Need;
use tidegate_core::request::printable;
use tidegate_core::units::Span;

use entry::Draft;
pub(crate) use entry::{Entry, Wants};
use lines::Lines;
use order::Sorter;
use template::Template;
pub(crate) use text::lossy;
use time::Times;

/// How many lines are read from one file before the next has a turn.
const TURN: usize = 512;
const MOST_SHOWN: usize = 20;
const LONGEST_EXCERPT: usize = 100;
/// An excerpt ends at any of these.
const BEFORE_SECRETS: [&str; 8] =
    ["?", "authorization", "bearer", "cookie", "headers", "body", "token", "passw"];

/// Stands for an `Authorization` header, whose value a log may hide.
pub(crate) const HAS_PASSWORD: &str = "tidegate-has-password";

/// Why a line is no request.
type Unparsed = &'static str;

#[derive(Args)]
pub(crate) struct LogFlags {
    /// Access logs, plain or gzip, in any order; - is standard input
    #[arg(value_name = "LOG", required = true)]
    pub logs: Vec<PathBuf>,
    /// For an nginx format of your own: its log_format string, or @FILE with the directive
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// How far out of order a line may be, and still be put in its place
    #[arg(long, value_name = "TIME", default_value = "1h")]
    late_allowance: Span,
}

/// What reading has found, beside the requests.
#[derive(Serialize)]
pub(crate) struct Reading {
    pub files: Vec<String>,
    pub unparsed: u64,
    /// The first of them.
    pub unparsed_lines: Vec<Odd>,
    /// Lines beyond the allowance.
    pub late: u64,
    pub late_lines: Vec<Odd>,
    pub late_allowance: String,
}

/// A line to tell the user of.
#[derive(Serialize)]
pub(crate) struct Odd {
    pub file: String,
    pub line: u64,
    pub why: String,
}

struct Source {
    index: u16,
    lines: Lines,
    newest: u64,
}

struct Parser {
    template: Option<Template>,
    times: Times,
    draft: Draft,
}

impl LogFlags {
    /// Calls `each` for every request. Its second argument says which of the `wants` the lines so far
    /// could have told.
    pub(crate) fn read(
        &self,
        wants: &Wants,
        mut each: impl FnMut(&Entry<'_>, &[bool]) -> anyhow::Result<()>,
    ) -> anyhow::Result<(Reading, Vec<Need>)> {
        let template = self
            .log_format
            .as_deref()
            .map(Template::from_argument)
            .transpose()
            .context("--log-format")?;
        let mut parser =
            Parser { template, times: Times::default(), draft: Draft::new(wants.clone()) };
        let (progress, mut sources) = self.open()?;
        let files = sources.iter().map(|source| source.lines.name.clone()).collect();
        let mut reading = Reading {
            files,
            unparsed: 0,
            unparsed_lines: Vec::new(),
            late: 0,
            late_lines: Vec::new(),
            late_allowance: self.late_allowance.to_string(),
        };
        let (mut sorter, mut requests, allowance) =
            (Sorter::default(), 0u64, self.late_allowance.millis());

        // The file that is furthest behind goes on, so files that overlap are merged.
        while let Some(behind) = (0..sources.len()).min_by_key(|index| sources[*index].newest) {
            let source = &mut sources[behind];
            sorter.release(source.newest.saturating_sub(allowance), |entry| {
                each(entry, &parser.draft.told)
            })?;
            for _ in 0..TURN {
                let Some((number, line)) = source.lines.next()? else {
                    sources.remove(behind);
                    break;
                };
                match parser
                    .parse(line)
                    .or_else(|why| parser.parse(&as_typed(line)).map_err(|_| why))
                {
                    Ok(time) => {
                        requests += 1;
                        if time + allowance < source.newest {
                            reading.note_late(source.index, number, source.newest - time);
                        }
                        source.newest = source.newest.max(time);
                        sorter
                            .add(time, |bytes| parser.draft.write(source.index, number, bytes))?;
                    }
                    Err(why) => reading.note_unparsed(source.index, number, why, line),
                }
            }
        }
        if requests == 0 {
            bail!(reading.nothing_parsed());
        }
        sorter.release(u64::MAX, |entry| each(entry, &parser.draft.told))?;
        progress.finish_and_clear();
        Ok((reading, wants.untold(&parser.draft.told).cloned().collect()))
    }

    fn open(&self) -> anyhow::Result<(ProgressBar, Vec<Source>)> {
        anyhow::ensure!(self.logs.len() <= 10_000, "give at most 10,000 logs at once");
        // If the limit stays, opening a file says so.
        let _ = rlimit::increase_nofile_limit(u64::MAX);
        let sizes = self
            .logs
            .iter()
            .map(|path| path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len()));
        let (progress, style) = match sizes.sum::<Option<u64>>() {
            Some(total) => {
                (ProgressBar::new(total), "{wide_bar} {bytes} of {total_bytes}, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes}"),
        };
        let progress = progress
            .with_style(ProgressStyle::with_template(style)?)
            .with_finish(indicatif::ProgressFinish::AndClear);
        let sources = (0..).zip(&self.logs).map(|(index, path)| {
            Ok(Source { index, lines: Lines::open(path, &progress)?, newest: 0 })
        });
        let sources = sources.collect::<anyhow::Result<_>>()?;
        Ok((progress, sources))
    }
}

impl Parser {
    /// Fills the draft, and returns its time. Each line has its own format, since files mix them.
    #[inline]
    fn parse(&mut self, line: &[u8]) -> Result<u64, Unparsed> {
        let Self { template, times, draft } = self;
        if line.len() > lines::LONGEST {
            return Err("it is longer than 4 MiB");
        }
        draft.clear();
        // A format's first field may be empty.
        let line = text::without_runtime_prefix(if template.is_some() {
            line
        } else {
            line.trim_ascii_start()
        });
        match (template, line.first()) {
            (Some(template), _) => template.parse(line, times, draft),
            (None, Some(b'{')) => json::parse(line, times, draft),
            (None, _) => text::parse(line, times, draft),
        }?;
        draft.time.ok_or("it has no time")
    }
}

impl Reading {
    /// Such as `access.log:17`.
    pub(crate) fn odd_lines(lines: &[Odd], all: u64) -> Vec<String> {
        let more =
            (all > lines.len() as u64).then(|| format!("and {} more", all - lines.len() as u64));
        lines
            .iter()
            .map(|odd| format!("{} line {}: {}", odd.file, odd.line, odd.why))
            .chain(more)
            .collect()
    }

    fn note_unparsed(&mut self, file: u16, line: u64, why: Unparsed, text: &[u8]) {
        self.unparsed += 1;
        if self.unparsed_lines.len() < MOST_SHOWN {
            let start = String::from_utf8_lossy(&text[..text.len().min(LONGEST_EXCERPT)]);
            let secrets =
                BEFORE_SECRETS.iter().filter_map(|word| start.to_ascii_lowercase().find(word));
            let why =
                format!("{why}: {}", printable(&start[..secrets.min().unwrap_or(start.len())]));
            self.unparsed_lines.push(Odd {
                file: self.files[usize::from(file)].clone(),
                line,
                why,
            });
        }
    }

    fn note_late(&mut self, file: u16, line: u64, by: u64) {
        self.late += 1;
        if self.late_lines.len() < MOST_SHOWN {
            let why = format!("{} late", tidegate_core::answer::wait_in_words(by.div_ceil(1000)));
            self.late_lines.push(Odd { file: self.files[usize::from(file)].clone(), line, why });
        }
    }

    fn nothing_parsed(&self) -> String {
        match self.unparsed_lines.first() {
            Some(Odd { file, line, why }) => format!(
                "no line is a request ({} read). A log is UTF-8 text, plain or gzip; for an nginx format of your own, give --log-format.\n{file} line {line}: {why}",
                self.unparsed
            ),
            None => format!("there are no lines in {}", self.files.join(" or ")),
        }
    }
}

/// A line without what a terminal or a web page adds when it is copied from there.
fn as_typed(line: &[u8]) -> Vec<u8> {
    console::strip_ansi_codes(&String::from_utf8_lossy(line)).replace('\u{a0}', " ").into()
}
