//! Conditions on one header, query field or attr.

use std::fmt;

use crate::request::facts::Facts;
use crate::request::text::{fold, hints_at_secret};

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

/// A condition on one header, query field or attr.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FieldMatcher {
    pub place: Place,
    /// The field's folded name.
    pub name: String,
    /// The name as the policy spells it. A strict condition on a query field needs that spelling.
    pub written_name: String,
    pub wanted: Wanted,
}

/// Where in a request a field is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Header,
    Query,
    Attr,
}

/// What a condition requires of a field's values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Wanted {
    Present,
    Absent,
    OneOf(Vec<String>),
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
            Place::Header => self.wanted.is_met(facts.header(&self.name), strict),
            Place::Attr => self.wanted.is_met(facts.attr(&self.name), strict),
            Place::Query if strictness == Strictness::AsSent => {
                self.wanted.is_met(facts.merged_query(&self.name), strict)
            }
            Place::Query => self.wanted.is_met(facts.merged_query(&self.name).map(fold), strict),
        }
    }

    fn is_named_as_written(&self, facts: &Facts<'_>, strictness: Strictness) -> bool {
        match self.place {
            Place::Header => facts.has_header(&self.name),
            Place::Attr => true,
            Place::Query if strictness == Strictness::Sure => {
                facts.plain_query_names().any(|name| name.to_lowercase() == self.name)
            }
            Place::Query => facts.plain_query_names().any(|name| name == self.written_name),
        }
    }
}

impl Wanted {
    /// Returns whether a field's `values` meet the condition. A site may read any value of a
    /// repeated field, so one that fits is enough for `match`, while a `strict` condition needs all
    /// to fit.
    fn is_met(&self, values: impl Iterator<Item = impl AsRef<str>>, strict: bool) -> bool {
        let fits = |value: &str| match self {
            Self::Present => !value.is_empty(),
            Self::Absent => value.is_empty(),
            Self::OneOf(wanted) => wanted.iter().any(|wanted| wanted == value),
        };
        let mut fitting = values.map(|value| fits(value.as_ref())).peekable();
        match fitting.peek() {
            None => matches!(self, Self::Absent),
            Some(_) if strict => fitting.all(|fits| fits),
            Some(_) => fitting.any(|fits| fits),
        }
    }
}

impl fmt::Display for FieldMatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.place {
            Place::Header => "header",
            Place::Query => "query",
            Place::Attr => "attr",
        };
        write!(f, "{place}.{} ", self.name)?;

        match &self.wanted {
            Wanted::OneOf(_) if hints_at_secret(&format!("{place}.{}", self.name)) => {
                f.write_str("has a listed value")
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
