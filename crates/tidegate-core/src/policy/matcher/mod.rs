//! Request matchers: the compiled form of a `match` or an `except` table.

mod conditions;
mod field;
mod route;

pub(crate) use conditions::Matcher;
pub(crate) use field::{FieldMatcher, Place, Strictness, Wanted};
