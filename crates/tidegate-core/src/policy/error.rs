//! Mistakes in a policy file, and where they are.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::request::text::hints_at_secret;

/// Why a policy does not load. It prints as the file, the line and what to change.
#[derive(Clone, PartialEq, Eq)]
pub struct PolicyError(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    message: String,
    file: Option<PathBuf>,
    line: Option<usize>,
    /// The line with the mistake marked under it.
    excerpt: Option<String>,
}

/// A mistake, and the keys that lead to it from the innermost outwards.
pub(super) struct ConfigError {
    pub message: String,
    pub trail: Vec<Step>,
}

pub(super) enum Step {
    Key(String),
    Index(usize),
}

/// Says under which key an error arose.
pub(super) trait At<T> {
    fn at(self, step: impl Into<Step>) -> Result<T, ConfigError>;
}

impl PolicyError {
    /// An error about the file as a whole.
    pub fn new(file: Option<&Path>, message: impl Into<String>) -> Self {
        let file = file.map(Path::to_owned);
        Self(Box::new(Details { message: message.into(), file, line: None, excerpt: None }))
    }

    /// What is wrong, without the place.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The line, from 1.
    pub fn line(&self) -> Option<usize> {
        self.0.line
    }

    pub(super) fn spanning(mut self, text: &str, span: Option<Range<usize>>) -> Self {
        let Some(span) = span else { return self };
        let (before, after) = text.split_at(text.floor_char_boundary(span.start));
        let number = before.matches('\n').count() + 1;
        let before = before.rsplit('\n').next().unwrap_or_default();
        let after = after.lines().next().unwrap_or_default();
        let line = [before, after].concat().replace(char::is_control, " ");
        let lower = line.to_lowercase();
        let may_hold_secret = (!lower.trim_start().starts_with("key ")
            && hints_at_secret(&lower.replace(" key =", "")))
            || lower.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
        if !may_hold_secret && line.len() <= 200 {
            let marked = after[..after.floor_char_boundary(span.len())].chars().count().max(1);
            let marks = " ".repeat(before.chars().count()) + &"^".repeat(marked);
            self.0.excerpt = Some(format!("{number:>5} | {}\n      | {marks}", line.trim_end()));
        }
        self.0.line = Some(number);
        self
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, file, line, excerpt } = &*self.0;
        match (file, line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(message)?;
        excerpt.iter().try_for_each(|excerpt| write!(f, "\n{excerpt}"))
    }
}

/// `main` and `unwrap` print this form, so it is the readable one too.
impl fmt::Debug for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for PolicyError {}

impl<T, E: Into<ConfigError>> At<T> for Result<T, E> {
    fn at(self, step: impl Into<Step>) -> Result<T, ConfigError> {
        self.map_err(|error| {
            let mut error = error.into();
            error.trail.push(step.into());
            error
        })
    }
}

impl From<String> for ConfigError {
    fn from(message: String) -> Self {
        Self { message, trail: Vec::new() }
    }
}

impl From<&str> for ConfigError {
    fn from(message: &str) -> Self {
        message.to_owned().into()
    }
}

impl From<&str> for Step {
    fn from(key: &str) -> Self {
        Self::Key(key.into())
    }
}

impl From<usize> for Step {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

/// Advice for a name that is none of `names`: the nearest if one is near, or else all of them.
pub(crate) fn nearest(given: &str, names: &[&str]) -> String {
    let given: String = given.chars().take(64).collect();
    let scored = names.iter().map(|name| (strsim::jaro_winkler(&given, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness > 0.8 => format!("did you mean `{name}`?"),
        _ => format!("the choices are `{}`", names.join("`, `")),
    }
}
