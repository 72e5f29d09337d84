//! Which requests a `match` or an `except` table holds for.

use std::fmt;

use crate::request::AddressSet;
use crate::request::facts::Facts;
use crate::request::path::PathPattern;
use crate::request::text::{fold, glob_text, hints_at_secret};

/// Conditions that must all hold. An empty list is no condition.
#[derive(Clone, Debug, Default)]
pub(crate) struct Matcher {
    pub strictness: Strictness,
    pub methods: Vec<String>,
    pub hosts: Vec<String>,
    pub paths: Vec<PathPattern>,
    pub addresses: Option<AddressSet>,
    pub fields: Vec<FieldMatcher>,
}

/// What lets a request off, or raises its limit, must hold only when there is no doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Strictness {
    /// Any reading of the path, and any value of a repeated field.
    #[default]
    Loose,
    /// Every reading, and every value.
    Sure,
    /// The path as it was sent, and every value.
    AsSent,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FieldMatcher {
    pub place: Place,
    pub name: String,
    pub wanted: Wanted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    Header,
    Query,
    Attr,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Wanted {
    Present,
    Absent,
    OneOf(Vec<String>),
}

impl Matcher {
    pub(crate) fn holds(&self, facts: &Facts<'_>) -> bool {
        self.unmet(facts).is_none()
    }

    /// The part of the request that fails the first condition, if one does.
    pub(crate) fn unmet(&self, facts: &Facts<'_>) -> Option<&str> {
        let method = |wanted: &String| {
            facts.method.is_some_and(|method| {
                method.eq_ignore_ascii_case(wanted)
                    || (wanted == "GET" && method.eq_ignore_ascii_case("HEAD"))
            })
        };
        let path = |pattern: &PathPattern| match self.strictness {
            Strictness::Loose => facts.path().is_some_and(|normal| pattern.matches(normal)),
            Strictness::Sure => facts.path().is_some_and(|normal| pattern.matches_surely(normal)),
            Strictness::AsSent => {
                facts.sent_path().is_some_and(|sent| pattern.matches_as_sent(sent))
            }
        };
        let host = |wanted: &String| facts.host().is_some_and(|host| glob_text(wanted, host));
        if !any_or_none(&self.methods, method) {
            Some("the method")
        } else if !any_or_none(&self.paths, path) {
            Some("the path")
        } else if !any_or_none(&self.hosts, host) {
            Some("the host")
        } else if self
            .addresses
            .as_ref()
            .is_some_and(|set| !facts.client.is_some_and(|client| set.contains(client)))
        {
            Some("the address")
        } else {
            let strict = self.strictness != Strictness::Loose;
            self.fields
                .iter()
                .find(|field| !field.holds(facts, strict))
                .map(|field| field.name.as_str())
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.covers(&Self::default())
    }

    /// Whether this surely holds wherever `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        fn all_covered<T>(ours: &[T], theirs: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            let covered = |their| ours.iter().any(|our| covers(our, their));
            ours.is_empty() || (!theirs.is_empty() && theirs.iter().all(covered))
        }
        all_covered(&self.methods, &other.methods, String::eq)
            && all_covered(&self.hosts, &other.hosts, |ours, theirs| glob_text(ours, theirs))
            && all_covered(&self.paths, &other.paths, PathPattern::covers)
            && (self.addresses.is_none() || self.addresses == other.addresses)
            && self.fields.iter().all(|field| other.fields.contains(field))
    }

    /// False only if no path fits both.
    pub(crate) fn may_share_paths(&self, other: &Self) -> bool {
        any_or_none(&self.paths, |ours| {
            any_or_none(&other.paths, |theirs| ours.may_overlap(theirs))
        })
    }
}

impl FieldMatcher {
    fn holds(&self, facts: &Facts<'_>, strict: bool) -> bool {
        // The site may not know the other spellings of a name.
        if strict && self.wanted != Wanted::Absent && !self.is_named_as_written(facts) {
            return false;
        }
        match self.place {
            Place::Header => self.wanted.holds(facts.header(&self.name), strict),
            Place::Attr => self.wanted.holds(facts.attr(&self.name), strict),
            Place::Query => self.wanted.holds(facts.query(&self.name).map(fold), strict),
        }
    }

    fn is_named_as_written(&self, facts: &Facts<'_>) -> bool {
        match self.place {
            Place::Header => facts.has_header(&self.name),
            Place::Attr => true,
            Place::Query => facts.query_fields().any(|(name, _)| name.to_lowercase() == self.name),
        }
    }
}

impl Wanted {
    /// Of a field that is given twice the site may read either, so `match` needs one value to
    /// fit, and `except` needs both.
    fn holds(&self, values: impl Iterator<Item = impl AsRef<str>>, strict: bool) -> bool {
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

impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_empty() {
            write!(f, "{} ", self.methods.join(" or "))?;
        }
        f.write_str("requests")?;
        if !self.paths.is_empty() {
            let paths: Vec<&str> = self.paths.iter().map(PathPattern::written).collect();
            write!(f, " to {}", paths.join(" or "))?;
        }
        if !self.hosts.is_empty() {
            write!(f, " on {}", self.hosts.join(" or "))?;
        }
        if let Some(addresses) = &self.addresses {
            write!(f, " from {addresses}")?;
        }
        for (index, field) in self.fields.iter().enumerate() {
            write!(f, " {} {field}", if index == 0 { "where" } else { "and" })?;
        }
        Ok(())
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

fn any_or_none<T>(wanted: &[T], holds: impl Fn(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(holds)
}
