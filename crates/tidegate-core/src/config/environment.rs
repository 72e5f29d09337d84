//! What a policy file can refer to outside itself: variables and other files.

use std::io;
use std::path::Path;

use super::error::PolicyError;
use super::value_error::ValueError;
use crate::units::Size;

/// The largest policy file, and the largest file that one may name.
pub const MAX_FILE: Size = Size(16 << 20);

/// The environment variables and files that a policy file can refer to.
pub trait Environment {
    /// Returns the value of an environment variable, if it is set.
    fn var(&self, name: &str) -> Option<String>;
    /// Returns the text of a file. Fails if the file is larger than [`MAX_FILE`].
    fn read(&self, path: &Path) -> io::Result<String>;
}

/// Returns the text of the policy file at `file`.
pub fn read_policy_file(file: &Path, environment: &dyn Environment) -> Result<String, PolicyError> {
    environment
        .read(file)
        .map_err(|error| PolicyError::new(Some(file), format!("cannot read the policy: {error}")))
}

/// What the text that a variable stands in is.
#[derive(Clone, Copy)]
pub(super) enum Syntax {
    Plain,
    Wildcards,
    Regex,
}

/// Replaces each `${NAME}` in `text` with the value of that variable, and `$${` with `${`.
/// In a pattern, a variable's value is escaped, so that it matches only itself.
pub(super) fn expand_variables(
    mut text: &str,
    environment: &dyn Environment,
    syntax: Syntax,
) -> Result<String, ValueError> {
    let has_wildcard = text.contains('*');
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (name, rest) = after.split_once('}').ok_or(ValueError::UnclosedVariable)?;
        let value = environment.var(name).ok_or_else(|| ValueError::UnsetVariable(name.into()))?;
        expanded += &match syntax {
            Syntax::Regex if value.is_empty() => {
                return Err(ValueError::EmptyVariable(name.into()));
            }
            Syntax::Wildcards if value.is_empty() && has_wildcard => {
                return Err(ValueError::EmptyVariable(name.into()));
            }
            Syntax::Regex => regex::escape(&value),
            Syntax::Wildcards => value.replace('*', "\\*"),
            Syntax::Plain => value,
        };
        text = rest;
    }
    Ok(expanded + text)
}
