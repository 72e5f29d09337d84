//! Request matchers: the compiled form of a `match` or an `except` table.

mod conditions;
mod field;
mod route;
mod value_patterns;

pub(crate) use conditions::Matcher;
pub(crate) use field::{FieldMatcher, Place, Strictness, Wanted};
pub(crate) use value_patterns::{MATCH_MARK, ValuePattern, ValuePatterns};
