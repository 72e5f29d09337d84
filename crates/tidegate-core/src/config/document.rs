//! The TOML of a policy file, with variables expanded and the position of every value known.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::environment::{Environment, MAX_FILE, Syntax, expand_variables};
use super::error::{ConfigError, PolicyError, Step};
use super::value_error::ValueError;
use crate::policy::TlsSettings;
use crate::suggestion::name_advice;

/// A parsed policy file, from which the policy and the server each read their own tables.
///
/// Its variables are expanded and its keys are in lower case. It knows the line of every value, so
/// errors point into the file.
pub struct Document<'t> {
    text: &'t str,
    file: Option<&'t Path>,
    environment: &'t dyn Environment,
    root: Spanned<DeTable<'t>>,
    /// The files that values have named with `@` so far.
    files_read: RefCell<Vec<PathBuf>>,
}

/// A mistake in the TOML, and the bytes of the file that it is at.
struct SpannedError {
    cause: ValueError,
    span: Range<usize>,
}

/// The part of a policy that a value is in, which decides how it is tidied.
#[derive(Clone, Copy, PartialEq)]
enum Section {
    Settings,
    /// A `match` or `except` table.
    Conditions,
    /// A table of fields within that, such as `header`.
    Fields {
        /// The names of query fields and cookies are the site's own, and keep their case.
        keeps_case: bool,
    },
    /// What such a field is compared with.
    FieldValue,
    /// The `path` of a `match` or `except` table.
    Path,
    Regex,
}

impl Section {
    /// Returns the section of the value of `key`, in a table of this section.
    fn inside(self, key: &str) -> Self {
        match (self, key) {
            (Self::Settings, "match" | "except") => Self::Conditions,
            (Self::Conditions, "query" | "cookie") => Self::Fields { keeps_case: true },
            (Self::Conditions, "header" | "attr") => Self::Fields { keeps_case: false },
            (Self::Fields { .. }, _) => Self::FieldValue,
            (Self::Conditions, "path") => Self::Path,
            (Self::FieldValue | Self::Path, "regex") => Self::Regex,
            _ => Self::Settings,
        }
    }

    fn syntax(self) -> Syntax {
        match self {
            Self::FieldValue => Syntax::Wildcards,
            Self::Regex => Syntax::Regex,
            _ => Syntax::Plain,
        }
    }
}

impl<'t> Document<'t> {
    /// Parses the TOML in `text`, and keeps the top-level tables whose lower-case names are
    /// `wanted`.
    ///
    /// `file` names the document in errors, and relative paths start from its folder.
    pub fn parse(
        text: &'t str,
        file: Option<&'t Path>,
        environment: &'t dyn Environment,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Self, PolicyError> {
        let text = text.trim_start_matches('\u{feff}');
        if text.len() > MAX_FILE.0 {
            return Err(PolicyError::new(file, format!("a policy may be at most {MAX_FILE}")));
        }
        let fail = |message: String, span| PolicyError::new(file, message).spanning(text, span);
        let odd_marks = ['\u{a0}', '\u{3000}', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}'];
        let hint = if text.contains(odd_marks) {
            " (the file has curly quotes or non-breaking spaces)"
        } else {
            ""
        };
        let mut root = DeTable::parse(text).map_err(|error| {
            fail(format!("this is not valid TOML: {}{hint}", error.message()), error.span())
        })?;
        let tables = std::mem::take(root.get_mut()).into_iter();
        *root.get_mut() = tables.filter(|(key, _)| wanted(&key.get_ref().to_lowercase())).collect();
        tidy_table(root.get_mut(), Section::Settings, environment)
            .map_err(|error| fail(error.cause.to_string(), Some(error.span)))?;
        Ok(Self { text, file, environment, root, files_read: RefCell::default() })
    }

    /// Reads the document as a `T`. An error gives its line, and suggests a name for an unknown
    /// key.
    pub fn deserialize<T: Deserialize<'t>>(&self) -> Result<T, PolicyError> {
        T::deserialize(Deserializer::from(self.root.clone()))
            .map_err(|error| self.error(reworded(error.message()), error.span()))
    }

    /// Adds the file and the line to `error`, by following its keys as far as the document has
    /// them.
    pub fn locate(&self, error: ConfigError) -> PolicyError {
        let mut found: Option<&Spanned<DeValue<'_>>> = None;
        for step in error.trail.iter().rev() {
            let inner = match (found.map(Spanned::get_ref), step) {
                (None, Step::Key(key)) => self.root.get_ref().get(key.as_str()),
                (Some(outer), Step::Key(key)) => outer.get(key.as_str()),
                (outer, Step::Index(index)) => outer.and_then(|outer| outer.get(*index)),
            };
            found = inner.or(found);
        }
        self.error(error.message, found.map(Spanned::span))
    }

    /// Returns where `path` leads when it starts from the policy file's folder.
    pub fn resolve_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.file.and_then(Path::parent).unwrap_or(Path::new("")).join(path)
    }

    /// Applies [`resolve_path`](Self::resolve_path) to a certificate, its key and a file of
    /// authorities.
    pub fn resolve_tls_paths(
        &self,
        identity: &mut Option<TlsSettings>,
        authorities: &mut Option<PathBuf>,
    ) {
        if let Some(tls) = identity {
            tls.cert = self.resolve_path(&tls.cert);
            tls.key = self.resolve_path(&tls.key);
        }
        if let Some(path) = authorities {
            *path = self.resolve_path(&path);
        }
    }

    /// Returns the files that have been read so far because a value named them with `@`.
    pub fn files_read(&self) -> Vec<PathBuf> {
        self.files_read.borrow().clone()
    }

    /// Returns the policy file's path, unless the policy was given as text.
    pub(super) fn file(&self) -> Option<&Path> {
        self.file
    }

    /// Returns the text of a file that a value names with `@`.
    pub(super) fn read(&self, path: &str) -> Result<String, ValueError> {
        let path = self.resolve_path(path.trim());
        self.files_read.borrow_mut().push(path.clone());
        let text = self
            .environment
            .read(&path)
            .map_err(|cause| ValueError::UnreadableFile { path, cause })?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    }

    /// Fails at the first top-level key that is not one of the `known`.
    pub(super) fn reject_unknown_keys(&self, known: &[&str]) -> Result<(), PolicyError> {
        match self.root.get_ref().keys().find(|key| !known.contains(&key.get_ref().as_ref())) {
            Some(key) => Err(self.error(unknown_key(key.get_ref(), known), Some(key.span()))),
            None => Ok(()),
        }
    }

    fn error(&self, message: String, span: Option<Range<usize>>) -> PolicyError {
        PolicyError::new(self.file, message).spanning(self.text, span)
    }
}

/// Puts the keys of `table` in lower case, and expands the variables in its values.
fn tidy_table(
    table: &mut DeTable<'_>,
    section: Section,
    environment: &dyn Environment,
) -> Result<(), SpannedError> {
    for (key, mut value) in std::mem::take(table) {
        let lower = match section {
            Section::Fields { keeps_case: true } => key.clone(),
            _ => Spanned::new(key.span(), Cow::Owned(key.get_ref().to_lowercase())),
        };
        tidy_value(&mut value, section.inside(lower.get_ref()), environment)?;
        if table.insert(lower, value).is_some() {
            return Err(SpannedError {
                cause: ValueError::RepeatedKey(key.get_ref().to_string()),
                span: key.span(),
            });
        }
    }
    Ok(())
}

fn tidy_value(
    value: &mut Spanned<DeValue<'_>>,
    section: Section,
    environment: &dyn Environment,
) -> Result<(), SpannedError> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) if text.contains("${") => {
            *text = expand_variables(text, environment, section.syntax())
                .map_err(|cause| SpannedError { cause, span })?
                .into();
            Ok(())
        }
        // `from = 2030-11-11` reads as the string does.
        DeValue::Datetime(time) => {
            *value.get_mut() = DeValue::String(time.to_string().into());
            Ok(())
        }
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| tidy_value(item, section, environment))
        }
        DeValue::Table(table) => tidy_table(table, section, environment),
        _ => Ok(()),
    }
}

/// Rewords an error from serde in the terms of a policy file.
fn reworded(message: &str) -> String {
    let names: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    match names.split_first() {
        Some((given, known)) if message.starts_with("unknown field") => unknown_key(given, known),
        Some((name, [])) if message.starts_with("missing field") => {
            format!("this table needs `{name}`")
        }
        _ => message
            .replace("invalid type: map", "found a table")
            .replace("invalid type: sequence", "found a list")
            .replace("invalid type:", "found"),
    }
}

fn unknown_key(given: &str, known: &[&str]) -> String {
    format!("unknown key `{given}`; {}", name_advice(given, known))
}
