//! Parses lines by an nginx `log_format` string. A JSON format is treated as text with quotes.

use std::borrow::Cow;

use memchr::memmem;

use super::entry::Draft;
use super::fields::{Field, Line};
use super::line_error::LineError;
use super::scan::{closing_quote, unescaped};
use super::time::TimeParser;
use crate::error::LogFormatError;

pub(super) struct Template {
    start: Vec<u8>,
    variables: Vec<Variable>,
}

struct Variable {
    name: String,
    field: Option<Field>,
    /// The literal text between this variable and the next.
    suffix: Vec<u8>,
}

impl Template {
    /// Parses `--log-format`: the format string, the whole directive, or `@` and a file with
    /// either.
    pub(super) fn from_argument(argument: &str) -> Result<Self, LogFormatError> {
        let text = match argument.strip_prefix('@') {
            Some(file) => std::fs::read_to_string(file)
                .map_err(|error| LogFormatError::Read(file.into(), error))?,
            None => argument.into(),
        };
        let text = text.trim_start_matches('\u{feff}').trim();
        let directive = text
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .collect::<Vec<_>>()
            .join("\n");
        match directive.split("log_format").collect::<Vec<_>>()[..] {
            [_, rest] => Self::new(&joined_strings(rest)),
            [_] if text.starts_with('\'') => Self::new(&joined_strings(text)),
            [_] => Self::new(&text.replace("\\t", "\t")),
            _ => Err(LogFormatError::SeveralDirectives),
        }
    }

    fn new(format: &str) -> Result<Self, LogFormatError> {
        let format = format
            .trim_end()
            .replace("$uri$is_args$args", "$request_uri")
            .replace("$uri$is_args$query_string", "$request_uri");
        let mut pieces = format.split('$');
        let start = pieces.next().unwrap_or_default().into();
        let variables: Vec<Variable> = pieces.map(Variable::new).collect();
        let has = |matches: fn(&Field) -> bool| {
            variables.iter().flat_map(|variable| &variable.field).any(matches)
        };
        if !has(|field| matches!(field, Field::Time(_))) {
            return Err(LogFormatError::NoTime);
        }
        if !has(|field| matches!(field, Field::Peer(_) | Field::Forwarded(_))) {
            return Err(LogFormatError::NoClient);
        }
        for [first, second] in variables.array_windows() {
            let is_separated = !first.suffix.is_empty()
                || matches!(second.field, Some(Field::Target(_)))
                || (first.field.is_none() && second.field.is_none());
            if !is_separated {
                return Err(LogFormatError::NoSeparator(first.name.clone(), second.name.clone()));
            }
        }
        Ok(Self { start, variables })
    }

    pub(super) fn parse(
        &self,
        line: &[u8],
        time_parser: &mut TimeParser,
        draft: &mut Draft,
    ) -> Result<(), LineError> {
        let mut rest = line.strip_prefix(&self.start[..]).ok_or(LineError::FormatMismatch)?;
        let mut gathered = Line::default();
        for (index, variable) in self.variables.iter().enumerate() {
            let length = variable
                .length(rest, self.variables.get(index + 1))
                .ok_or(LineError::FormatMismatch)?;
            // A value with spaces or commas of its own shifts those after it, and this shows it.
            if variable.field == Some(Field::Status)
                && !rest[..length].iter().all(|byte| byte.is_ascii_digit() || *byte == b'-')
            {
                return Err(LineError::FormatMismatch);
            }
            if let Some(field) = &variable.field {
                gathered.add(field, decoded(&rest[..length]), draft);
            }
            rest = rest.get(length + variable.suffix.len()..).unwrap_or_default();
        }
        gathered.finish(false, time_parser, draft)
    }
}

impl Variable {
    fn new(piece: &str) -> Self {
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let braced = piece.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, suffix) = braced.unwrap_or_else(|| {
            piece.split_at(piece.find(|c| !is_in_name(c)).unwrap_or(piece.len()))
        });
        // In nginx, unlike Traefik, a name that starts with `request_` is not a header.
        let field = Field::named(name)
            .filter(|field| !(name.starts_with("request_") && matches!(field, Field::Header(_))));
        Self { name: name.into(), field, suffix: suffix.into() }
    }

    /// Returns the length of this variable's value at the start of `text`.
    fn length(&self, text: &[u8], next: Option<&Self>) -> Option<usize> {
        let spaces = match self.name.as_str() {
            "time_local" => 1,
            "request" if !text.starts_with(b"- ") => 2,
            _ => 0,
        };
        match (&self.suffix[..], next) {
            ([], Some(Self { field: Some(_), .. })) => text.iter().position(|byte| *byte == b'/'),
            ([], Some(_)) => Some(0),
            // A line may go on after the format, unless the last value has spaces of its own.
            ([], None) if matches!(self.field, Some(Field::Header(_) | Field::Body)) => {
                Some(text.len())
            }
            ([], None) => Some(value_end(text, b" ", spaces).unwrap_or(text.len())),
            ([b'"', ..], _) => {
                closing_quote(text).filter(|end| text[*end..].starts_with(&self.suffix))
            }
            (b" ", _) => value_end(text, b" ", spaces),
            (b",", _) => memmem::find_iter(text, b",").find(|at| text.get(at + 1) != Some(&b' ')),
            // A line's end is trimmed, and with it the gap before an empty value.
            (suffix, _) => {
                memmem::find(text, suffix).or(suffix.trim_ascii().is_empty().then_some(text.len()))
            }
        }
    }
}

/// Returns the position of the `gap` that ends a value. It skips the value's own `inner_gaps`, and
/// any gaps inside a list.
fn value_end(text: &[u8], gap: &[u8], inner_gaps: usize) -> Option<usize> {
    let is_in_list = |at: usize| {
        text[..at].ends_with(b",") || text[..at].ends_with(b" :") || text[at..].starts_with(b" : ")
    };
    memmem::find_iter(text, gap).filter(|at| !is_in_list(*at)).nth(inner_gaps)
}

/// Removes a value's escapes, which are JSON's with `escape=json`, and otherwise nginx's own.
fn decoded(value: &[u8]) -> Cow<'_, [u8]> {
    let as_json = || serde_json::from_slice::<String>(&[b"\"", value, b"\""].concat()).ok();
    value
        .contains(&b'\\')
        .then(as_json)
        .flatten()
        .map_or_else(|| unescaped(value), |text| text.into_bytes().into())
}

/// Concatenates the quoted strings of a directive, up to its `;`.
fn joined_strings(directive: &str) -> String {
    let mut joined = String::new();
    let mut quote = None;
    let mut characters = directive.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            (';', None) => break,
            ('#', None) => drop(characters.find(|c| *c == '\n')),
            ('\'' | '"', None) => quote = Some(character),
            (_, None) => {}
            ('\\', _) => joined.extend(
                characters.next().map(|escaped| if escaped == 't' { '\t' } else { escaped }),
            ),
            _ if quote == Some(character) => quote = None,
            _ => joined.push(character),
        }
    }
    joined
}
