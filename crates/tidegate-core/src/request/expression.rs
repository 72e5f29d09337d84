//! Regular expressions from a policy, within limits on their size.

use regex::{RegexSet, RegexSetBuilder};

use crate::units::Size;

const MAX_LENGTH: Size = Size(16 << 10);
/// The most memory that one expression may take once it is compiled. The time of a search grows with it.
const MAX_COMPILED: Size = Size(8 << 20);
/// The same for all the wildcards and expressions of one condition.
const MAX_COMPILED_TOGETHER: Size = Size(32 << 20);

/// Why a regular expression cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ExpressionError {
    #[error("this regex matches any text: look for a stray `|`")]
    MatchesAll,
    #[error("a regex cannot begin with `*`: for a wildcard, write plain text such as \"*bot*\"")]
    Wildcard,
    #[error("this regex can match no path, since each begins with a slash: write `^/`")]
    NoLeadingSlash,
    #[error("a regex may be at most {MAX_LENGTH} long: make it a list of shorter ones")]
    TooLong,
    #[error(
        "this regex takes more than {MAX_COMPILED} once it is compiled: repeat less, or write \
         ASCII classes such as [a-z0-9_] in place of \\w"
    )]
    TooLarge,
    #[error(
        "these patterns take more than {MAX_COMPILED_TOGETHER} once they are compiled: use fewer"
    )]
    TooMany,
    /// It has the cause, but not the expression, which may be a secret.
    #[error("this regex is not valid: {0}")]
    Syntax(String),
}

/// Compiles one expression that a policy has.
pub(crate) fn compile(expression: &str, ignores_case: bool) -> Result<RegexSet, ExpressionError> {
    if expression.len() > MAX_LENGTH.0 {
        return Err(ExpressionError::TooLong);
    }
    if expression.starts_with('*') {
        return Err(ExpressionError::Wildcard);
    }
    let compiled = build([expression], ignores_case, MAX_COMPILED, ExpressionError::TooLarge)?;
    // What matches all of these almost surely matches any text.
    if ["", "\n\0", "a", "0", "/", "A-b c.d"].iter().all(|text| compiled.is_match(text)) {
        return Err(ExpressionError::MatchesAll);
    }
    Ok(compiled)
}

/// Compiles `expressions` so that one search finds whether any of them matches.
pub(crate) fn compile_together(
    expressions: impl IntoIterator<Item = impl AsRef<str>>,
    ignores_case: bool,
) -> Result<RegexSet, ExpressionError> {
    build(expressions, ignores_case, MAX_COMPILED_TOGETHER, ExpressionError::TooMany)
}

fn build(
    expressions: impl IntoIterator<Item = impl AsRef<str>>,
    ignores_case: bool,
    max_size: Size,
    too_large: ExpressionError,
) -> Result<RegexSet, ExpressionError> {
    let mut builder = RegexSetBuilder::new(expressions);
    builder.case_insensitive(ignores_case).size_limit(max_size.0).dfa_size_limit(max_size.0);
    builder.build().map_err(|error| match error {
        // The lines before the last show the expression.
        regex::Error::Syntax(message) => {
            let cause = message.lines().last().unwrap_or_default();
            ExpressionError::Syntax(cause.trim_start_matches("error: ").into())
        }
        _ => too_large,
    })
}
