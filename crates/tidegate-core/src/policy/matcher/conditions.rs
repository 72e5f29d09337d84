//! Tests a request against all the conditions of a `match` or an `except` table.

use std::fmt;
use std::slice::from_ref;

use super::field::{FieldMatcher, Place, Strictness, Wanted};
use crate::policy::needs::Need;
use crate::request::facts::{Facts, NamedRule};
use crate::request::pattern::PathPattern;
use crate::request::{AddressSet, Source, glob_text};

/// Conditions on a request, which must all be met. An empty list is no condition.
#[derive(Clone, Debug, Default)]
pub(crate) struct Matcher {
    pub strictness: Strictness,
    pub methods: Vec<String>,
    pub hosts: Vec<String>,
    pub paths: Vec<PathPattern>,
    pub addresses: Option<AddressSet>,
    pub fields: Vec<FieldMatcher>,
}

impl Matcher {
    /// Returns whether the request meets every condition.
    pub(crate) fn is_met(&self, facts: &Facts<'_>) -> bool {
        self.first_unmet(facts).is_none()
    }

    /// Returns whether the request meets every condition as it was sent, under every reading.
    pub(crate) fn is_met_strictly(&self, facts: &Facts<'_>) -> bool {
        self.first_unmet_under(Strictness::AsSent, facts).is_none()
    }

    /// Returns the name of the first part of the request that fails its condition, if one does.
    pub(crate) fn first_unmet(&self, facts: &Facts<'_>) -> Option<&str> {
        self.first_unmet_under(self.strictness, facts)
    }

    /// Returns whether the conditions can be met once the request's body is known. `may_gain_attrs`
    /// says that the body may bring further attrs.
    pub(crate) fn may_be_met_with_body(&self, facts: &Facts<'_>, may_gain_attrs: bool) -> bool {
        let may_be_met = |field: &FieldMatcher| {
            field.place == Place::Query
                || (field.place == Place::Attr && may_gain_attrs)
                || field.is_met(facts, self.strictness)
        };
        (self.names_rest_path() || self.is_path_met(facts, self.strictness))
            && (facts.is_method("POST") || self.is_method_met(facts, self.strictness))
            && self.is_host_met(facts)
            && self.is_address_met(facts)
            && self.fields.iter().all(may_be_met)
    }

    /// Returns whether all of a client's requests meet the conditions or none does, given only its
    /// address and some of its attrs. Returns `None` if that depends on the rest of each request.
    pub(crate) fn predict(&self, facts: &Facts<'_>) -> Option<bool> {
        let is_known = |field: &&FieldMatcher| {
            field.place == Place::Attr && facts.attr(&field.name).next().is_some()
        };
        let knows_address = self.addresses.is_none() || facts.client.is_some();
        let mut known_fields = self.fields.iter().filter(is_known);
        if (knows_address && !self.is_address_met(facts))
            || known_fields.any(|field| !field.is_met(facts, self.strictness))
        {
            return Some(false);
        }
        let is_route_free =
            self.methods.is_empty() && self.paths.is_empty() && self.hosts.is_empty();
        (is_route_free && knows_address && self.fields.iter().all(|field| is_known(&field)))
            .then_some(true)
    }

    /// Returns whether the conditions read only attrs and the parts of a request that are in the
    /// key of a `named` rule.
    pub(crate) fn reads_only(&self, named: &NamedRule<'_>) -> bool {
        let has = |is_wanted: &dyn Fn(&Source) -> bool| {
            named.values.iter().any(|(source, _)| is_wanted(source))
        };
        let is_given = |field: &FieldMatcher| match field.place {
            Place::Attr => true,
            Place::Header => {
                has(&|source| matches!(source, Source::Header(name) if *name == field.name))
            }
            Place::Cookie => {
                has(&|source| matches!(source, Source::Cookie(name) if *name == field.name))
            }
            Place::Query => has(&|source| source.field_path() == Some(from_ref(&field.name))),
        };
        self.methods.is_empty()
            && (self.hosts.is_empty() || has(&|source| *source == Source::Host))
            && (self.paths.is_empty() || has(&|source| *source == Source::Path))
            && self.fields.iter().all(is_given)
    }

    /// Returns the names of the attrs that a request must lack.
    pub(crate) fn absent_attrs(&self) -> impl Iterator<Item = &str> {
        let absent = self
            .fields
            .iter()
            .filter(|field| field.place == Place::Attr && field.wanted == Wanted::Absent);
        absent.map(|field| field.name.as_str())
    }

    /// Returns the names in the `query` conditions, which a framework may also take from the body.
    pub(crate) fn query_names(&self) -> impl Iterator<Item = &str> {
        let by_query = self.fields.iter().filter(|field| field.place == Place::Query);
        by_query.map(|field| field.name.as_str())
    }

    /// Returns whether `_method` in a `POST` can change the result. Under a loose `strictness` it
    /// can make a request meet the conditions, and under any other it can make one fail them.
    pub(crate) fn depends_on_method_field(&self, strictness: Strictness) -> bool {
        !self.methods.is_empty() && self.has_method("POST") != (strictness == Strictness::Loose)
    }

    /// Returns whether WordPress's `rest_route` field can change the result under `strictness`.
    pub(crate) fn depends_on_rest_field(&self, strictness: Strictness) -> bool {
        self.names_rest_path() || (strictness != Strictness::Loose && !self.paths.is_empty())
    }

    fn first_unmet_under(&self, strictness: Strictness, facts: &Facts<'_>) -> Option<&str> {
        if !self.is_path_met(facts, strictness) {
            Some("the path")
        } else if !self.is_method_met(facts, strictness) {
            Some("the method")
        } else if !self.is_host_met(facts) {
            Some("the host")
        } else if !self.is_address_met(facts) {
            Some("the address")
        } else {
            // Only an exception keeps the values of a query as they were written.
            let strictness =
                if self.strictness == strictness { strictness } else { Strictness::Sure };
            let unmet = self.fields.iter().find(|field| !field.is_met(facts, strictness));
            unmet.map(|field| field.name.as_str())
        }
    }

    fn is_host_met(&self, facts: &Facts<'_>) -> bool {
        any_or_none(&self.hosts, |wanted| facts.host().is_some_and(|host| glob_text(wanted, host)))
    }

    fn is_address_met(&self, facts: &Facts<'_>) -> bool {
        self.addresses
            .as_ref()
            .is_none_or(|set| facts.client.is_some_and(|client| set.contains(client)))
    }

    /// Returns the parts of a request that the conditions read.
    pub(crate) fn needs(&self) -> impl Iterator<Item = Need> {
        let parts = [
            (self.methods.len(), Need::Method),
            (self.hosts.len(), Need::Host),
            (self.paths.len(), Need::Target),
        ];
        let fields = self.fields.iter().map(|field| match field.place {
            Place::Header => Need::Header(field.name.clone()),
            Place::Query => Need::Target,
            Place::Cookie => Need::Header("cookie".into()),
            Place::Attr => Need::Attr(field.name.clone()),
        });
        parts
            .into_iter()
            .filter(|(conditions, _)| *conditions > 0)
            .map(|(_, need)| need)
            .chain(fields)
    }

    /// Returns whether there are no conditions.
    pub(crate) fn is_empty(&self) -> bool {
        self.covers(&Self::default())
    }

    /// Returns whether every request that meets `other` surely meets these conditions too.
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

    /// Returns whether some path may fit both matchers. It can be wrong only by returning true.
    pub(crate) fn may_share_paths(&self, other: &Self) -> bool {
        any_or_none(&self.paths, |ours| {
            any_or_none(&other.paths, |theirs| ours.may_overlap(theirs))
        })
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

/// Returns whether `wanted` is empty, or has an item that fits.
pub(super) fn any_or_none<T>(wanted: &[T], fits: impl Fn(&T) -> bool) -> bool {
    wanted.is_empty() || wanted.iter().any(fits)
}
