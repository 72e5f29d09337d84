//! Which requests a `match` or an `except` table holds for.

mod route;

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
    /// Folded.
    pub name: String,
    /// The name in the policy's own spelling, which a strict condition on a query insists on.
    pub written_name: String,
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

    /// Whether every condition holds for the request as it was sent, under every reading.
    pub(crate) fn holds_strictly(&self, facts: &Facts<'_>) -> bool {
        self.unmet_under(Strictness::AsSent, facts).is_none()
    }

    /// The part of the request that fails the first condition, if one does.
    pub(crate) fn unmet(&self, facts: &Facts<'_>) -> Option<&str> {
        self.unmet_under(self.strictness, facts)
    }

    /// Whether the conditions can hold once the request's body is known. `may_gain_attrs` says that
    /// the body may bring further attrs.
    pub(crate) fn may_hold_with_body(&self, facts: &Facts<'_>, may_gain_attrs: bool) -> bool {
        let may_hold = |field: &FieldMatcher| {
            field.place == Place::Query
                || (field.place == Place::Attr && may_gain_attrs)
                || field.holds(facts, self.strictness)
        };
        (self.names_rest_path() || self.path_holds(facts, self.strictness))
            && (facts.is_method("POST") || self.method_holds(facts, self.strictness))
            && self.host_holds(facts)
            && self.address_holds(facts)
            && self.fields.iter().all(may_hold)
    }

    /// Whether the conditions hold for all the requests of a client, or for none, given only its
    /// address and some of its attrs. `None` if that depends on the rest of each request.
    pub(crate) fn foresee(&self, facts: &Facts<'_>) -> Option<bool> {
        let is_known = |field: &&FieldMatcher| {
            field.place == Place::Attr && facts.attr(&field.name).next().is_some()
        };
        let knows_address = self.addresses.is_none() || facts.client.is_some();
        let mut known_fields = self.fields.iter().filter(is_known);
        if (knows_address && !self.address_holds(facts))
            || known_fields.any(|field| !field.holds(facts, self.strictness))
        {
            return Some(false);
        }
        let is_route_free =
            self.methods.is_empty() && self.paths.is_empty() && self.hosts.is_empty();
        (is_route_free && knows_address && self.fields.iter().all(|field| is_known(&field)))
            .then_some(true)
    }

    /// The names in its `query` conditions, which a framework may also take from the body.
    pub(crate) fn query_names(&self) -> impl Iterator<Item = &str> {
        let by_query = self.fields.iter().filter(|field| field.place == Place::Query);
        by_query.map(|field| field.name.as_str())
    }

    /// Whether `_method` in a `POST` can make the conditions hold, or make them fail if `strictness`
    /// is not loose.
    pub(crate) fn depends_on_method_field(&self, strictness: Strictness) -> bool {
        !self.methods.is_empty() && self.has_method("POST") != (strictness == Strictness::Loose)
    }

    /// The same for WordPress's `rest_route`.
    pub(crate) fn depends_on_rest_field(&self, strictness: Strictness) -> bool {
        self.names_rest_path() || (strictness != Strictness::Loose && !self.paths.is_empty())
    }

    fn unmet_under(&self, strictness: Strictness, facts: &Facts<'_>) -> Option<&str> {
        if !self.path_holds(facts, strictness) {
            Some("the path")
        } else if !self.method_holds(facts, strictness) {
            Some("the method")
        } else if !self.host_holds(facts) {
            Some("the host")
        } else if !self.address_holds(facts) {
            Some("the address")
        } else {
            // Only an exception keeps the values of a query as they were written.
            let strictness =
                if self.strictness == strictness { strictness } else { Strictness::Sure };
            let unmet = self.fields.iter().find(|field| !field.holds(facts, strictness));
            unmet.map(|field| field.name.as_str())
        }
    }

    fn host_holds(&self, facts: &Facts<'_>) -> bool {
        any_or_none(&self.hosts, |wanted| facts.host().is_some_and(|host| glob_text(wanted, host)))
    }

    fn address_holds(&self, facts: &Facts<'_>) -> bool {
        self.addresses
            .as_ref()
            .is_none_or(|set| facts.client.is_some_and(|client| set.contains(client)))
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
    fn holds(&self, facts: &Facts<'_>, strictness: Strictness) -> bool {
        let strict = strictness != Strictness::Loose;
        // The site may not know the other spellings of a name, and then finds no such field.
        let depends_on_spelling = strict != (self.wanted == Wanted::Absent);
        if depends_on_spelling && !self.is_named_as_written(facts, strictness) {
            return !strict;
        }
        match self.place {
            Place::Header => self.wanted.holds(facts.header(&self.name), strict),
            Place::Attr => self.wanted.holds(facts.attr(&self.name), strict),
            Place::Query if strictness == Strictness::AsSent => {
                self.wanted.holds(facts.merged_query(&self.name), strict)
            }
            Place::Query => self.wanted.holds(facts.merged_query(&self.name).map(fold), strict),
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
