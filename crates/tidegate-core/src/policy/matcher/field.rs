//! Conditions on one header, query field, cookie or attr.

use std::fmt;

use super::value_patterns::{ValuePattern, ValuePatterns};
use crate::request::facts::Facts;
use crate::request::text::{fold, hints_at_secret};

/// How many of a condition's values its description shows.
const MAX_DESCRIBED: usize = 12;

/// How certain a match must be. A condition that exempts a request or raises its limit must be met
/// only when there is no doubt how the site reads the request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Strictness {
    /// Any reading of the path may fit, and any value of a repeated field.
    #[default]
    Loose,
    /// Every reading of the path must fit, and every value.
    Sure,
    /// The path must fit as it was sent, and so must every value.
    AsSent,
}

/// A condition on one header, query field, cookie or attr.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FieldMatcher {
    pub place: Place,
    /// The field's folded name.
    pub name: String,
    /// The name as the policy spells it. A strict condition on a query field or a cookie needs that spelling.
    pub written_name: String,
    pub wanted: Wanted,
    /// What a value may match, in place of being one of those that are wanted.
    pub patterns: Option<Box<ValuePatterns>>,
}

/// Where in a request a field is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Header,
    Query,
    Cookie,
    Attr,
}

/// What a condition requires of a field's values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Wanted {
    Present,
    Absent,
    OneOf(Vec<String>),
}

impl Place {
    /// Returns whether a condition with this `strictness` compares the values here in their folded form.
    pub(crate) fn folds_values(self, strictness: Strictness) -> bool {
        self == Self::Query && strictness != Strictness::AsSent
    }
}

impl FieldMatcher {
    pub(super) fn is_met(&self, facts: &Facts<'_>, strictness: Strictness) -> bool {
        let strict = strictness != Strictness::Loose;
        // The site may not know the other spellings of a name, and then finds no such field.
        let depends_on_spelling = strict != (self.wanted == Wanted::Absent);
        if depends_on_spelling && !self.is_named_as_written(facts, strictness) {
            return !strict;
        }
        match self.place {
            Place::Header => self.is_met_by(facts.header(&self.name), facts, strict),
            Place::Cookie => self.is_met_by(facts.cookie(&self.name), facts, strict),
            Place::Attr => self.is_met_by(facts.attr(&self.name), facts, strict),
            Place::Query if strictness == Strictness::AsSent => {
                self.is_met_by(facts.merged_query(&self.name), facts, strict)
            }
            Place::Query => {
                // Folding may change letters that a regex names, such as `ß`, so it also sees them as sent.
                let compared = |value| match &self.patterns {
                    Some(patterns) if !facts.is_redacted() && patterns.is_match(value) => {
                        value.into()
                    }
                    _ => fold(value),
                };
                self.is_met_by(facts.merged_query(&self.name).map(compared), facts, strict)
            }
        }
    }

    /// Returns whether a field's `values` meet the condition. A site may read any value of a
    /// repeated field, so one that fits is enough for `match`, while a `strict` condition needs all
    /// to fit.
    fn is_met_by(
        &self,
        values: impl IntoIterator<Item = impl AsRef<str>>,
        facts: &Facts<'_>,
        strict: bool,
    ) -> bool {
        let matches_pattern = |value: &str| match &self.patterns {
            Some(patterns) if facts.is_redacted() => patterns.is_match_in_log(value),
            Some(patterns) => patterns.is_match(value),
            None => false,
        };
        let fits = |value: &str| match &self.wanted {
            Wanted::Present => !value.is_empty(),
            Wanted::Absent => value.is_empty(),
            Wanted::OneOf(wanted) => {
                wanted.iter().any(|wanted| wanted == value) || matches_pattern(value)
            }
        };
        let mut fitting = values.into_iter().map(|value| fits(value.as_ref())).peekable();
        match fitting.peek() {
            None => self.wanted == Wanted::Absent,
            Some(_) if strict => fitting.all(|fits| fits),
            Some(_) => fitting.any(|fits| fits),
        }
    }

    fn is_named_as_written(&self, facts: &Facts<'_>, strictness: Strictness) -> bool {
        match self.place {
            Place::Header => facts.has_header(&self.name),
            Place::Cookie => facts.has_cookie(&self.written_name),
            Place::Attr => true,
            Place::Query if strictness == Strictness::Sure => {
                facts.plain_query_names().any(|name| name.to_lowercase() == self.name)
            }
            Place::Query => facts.plain_query_names().any(|name| name == self.written_name),
        }
    }
}

impl fmt::Display for FieldMatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.place {
            Place::Header => "header",
            Place::Query => "query",
            Place::Cookie => "cookie",
            Place::Attr => "attr",
        };
        let name = if self.place == Place::Cookie { &self.written_name } else { &self.name };
        write!(f, "{place}.{name} ")?;

        match &self.wanted {
            Wanted::OneOf(_) if hints_at_secret(&format!("{place}.{}", self.name)) => {
                f.write_str("has a listed value")
            }
            Wanted::OneOf(exact) if let Some(patterns) = &self.patterns => {
                let exact = exact.iter().map(|value| format!("{value:?}"));
                let mut all: Vec<_> =
                    exact.chain(patterns.iter().map(ValuePattern::to_string)).collect();
                if let more @ 2.. = all.len().saturating_sub(MAX_DESCRIBED) {
                    all.truncate(MAX_DESCRIBED);
                    all.push(format!("one of {more} more"));
                }
                write!(f, "is {}", all.join(" or "))
            }
            wanted => wanted.fmt(f),
        }
    }
}

impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Present => f.write_str("is present"),
            Self::Absent => f.write_str("is absent"),
            Self::OneOf(values) => {
                let values: Vec<String> = values.iter().map(|value| format!("{value:?}")).collect();
                write!(f, "is {}", values.join(" or "))
            }
        }
    }
}
