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

/// A mistake in a table, and the keys that lead to it.
///
/// Any displayable error converts into one. [`At`] adds the keys, and
/// [`Document::locate`](super::Document::locate) turns it into a [`PolicyError`].
#[derive(Debug)]
pub struct ConfigError {
    pub(super) message: String,
    pub(super) trail: Vec<Step>,
}

/// One step on the way from the top of a policy file to a value.
#[derive(Debug)]
pub enum Step {
    /// The key of a table.
    Key(String),
    /// The position in a list, from 0.
    Index(usize),
}

/// Adds to an error the place in the policy file where it arose.
pub trait At<T> {
    /// Puts the error under a key or a list position. Call it for the innermost step first.
    fn at(self, step: impl Into<Step>) -> Result<T, ConfigError>;
}

impl PolicyError {
    /// Creates an error about the policy file as a whole, with no line.
    pub fn new(file: Option<&Path>, message: impl Into<String>) -> Self {
        let file = file.map(Path::to_owned);
        Self(Box::new(Details { message: message.into(), file, line: None, excerpt: None }))
    }

    /// Returns what is wrong, without the file and the line.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Returns the line of the mistake, from 1, if it is known.
    pub fn line(&self) -> Option<usize> {
        self.0.line
    }

    /// Adds the line at which `span` starts in `text`, and an excerpt unless that could show a
    /// secret.
    pub(super) fn spanning(mut self, text: &str, span: Option<Range<usize>>) -> Self {
        let Some(span) = span else { return self };
        let (before, after) = text.split_at(text.floor_char_boundary(span.start));
        let number = before.matches('\n').count() + 1;
        let before = before.rsplit('\n').next().unwrap_or_default();
        let after = after.lines().next().unwrap_or_default();
        let line = [before, after].concat().replace(char::is_control, " ");
        let lower = line.to_lowercase();
        let may_contain_secret = (!lower.trim_start().starts_with("key ")
            && hints_at_secret(&lower.replace(" key =", "")))
            || lower.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
        if !may_contain_secret && line.len() <= 200 {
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
        if let Some(excerpt) = excerpt {
            write!(f, "\n{excerpt}")?;
        }
        Ok(())
    }
}

/// `Debug` prints the readable message too, since `main` and `unwrap` use it.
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

impl<E: fmt::Display> From<E> for ConfigError {
    fn from(cause: E) -> Self {
        Self { message: cause.to_string(), trail: Vec::new() }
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
