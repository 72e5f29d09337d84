//! The TOML under a policy: variables expanded, keys in one case, and every part's place known.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::error::{ConfigError, PolicyError, Step, nearest};
use super::{Environment, MAX_FILE};

pub(super) struct Document<'t> {
    text: &'t str,
    file: Option<&'t Path>,
    root: Spanned<DeTable<'t>>,
}

type Fault = (String, Range<usize>);

impl<'t> Document<'t> {
    pub(super) fn parse(
        text: &'t str,
        file: Option<&'t Path>,
        environment: &dyn Environment,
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
        tidy_table(root.get_mut(), environment)
            .map_err(|(message, span)| fail(message, Some(span)))?;
        Ok(Self { text, file, root })
    }

    pub(super) fn deserialize<T: Deserialize<'t>>(&self) -> Result<T, PolicyError> {
        T::deserialize(Deserializer::from(self.root.clone()))
            .map_err(|error| self.error(reworded(error.message()), error.span()))
    }

    /// Follows the mistake's trail as far as the file has it.
    pub(super) fn locate(&self, error: ConfigError) -> PolicyError {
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

    fn error(&self, message: String, span: Option<Range<usize>>) -> PolicyError {
        PolicyError::new(self.file, message).spanning(self.text, span)
    }
}

fn tidy_table(table: &mut DeTable<'_>, environment: &dyn Environment) -> Result<(), Fault> {
    for (key, mut value) in std::mem::take(table) {
        let lower = Spanned::new(key.span(), Cow::Owned(key.get_ref().to_lowercase()));
        match value.get_mut() {
            // These keys are the site's names for its fields, so they keep their case.
            DeValue::Table(fields) if lower.get_ref() == "query" => {
                fields.iter_mut().try_for_each(|(_, value)| tidy_value(value, environment))?;
            }
            _ => tidy_value(&mut value, environment)?,
        }
        if table.insert(lower, value).is_some() {
            return Err((
                format!("`{}` is given twice, in different case", key.get_ref()),
                key.span(),
            ));
        }
    }
    Ok(())
}

fn tidy_value(
    value: &mut Spanned<DeValue<'_>>,
    environment: &dyn Environment,
) -> Result<(), Fault> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) if text.contains("${") => {
            *text = expand(text, environment).map_err(|message| (message, span))?.into();
            Ok(())
        }
        // `from = 2030-11-11` reads as the string does.
        DeValue::Datetime(time) => {
            *value.get_mut() = DeValue::String(time.to_string().into());
            Ok(())
        }
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| tidy_value(item, environment))
        }
        DeValue::Table(table) => tidy_table(table, environment),
        _ => Ok(()),
    }
}

fn expand(mut text: &str, environment: &dyn Environment) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (name, rest) = after
            .split_once('}')
            .ok_or("`${` has no `}`; write `$${` for the characters themselves")?;
        let value = environment.var(name);
        expanded += &value.ok_or_else(|| format!("the environment variable {name} is not set"))?;
        text = rest;
    }
    Ok(expanded + text)
}

/// Serde's words, in those of a policy file.
fn reworded(message: &str) -> String {
    let names: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    match names.split_first() {
        Some((given, known)) if message.starts_with("unknown field") => {
            format!("unknown key `{given}`; {}", nearest(given, known))
        }
        Some((name, [])) if message.starts_with("missing field") => {
            format!("this table needs `{name}`")
        }
        _ => message
            .replace("invalid type: map", "found a table")
            .replace("invalid type: sequence", "found a list")
            .replace("invalid type:", "found"),
    }
}
