//! What a rule must be told of a request and its response.

use std::fmt;

use super::Policy;
use super::matcher::{Matcher, Place};
use super::rule::Rule;
use crate::key::Source;
use crate::request::AddressSet;

/// One thing that a rule reads. Names are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The method.
    Method,
    /// The host.
    Host,
    /// The path and query.
    Target,
    /// The body.
    Body,
    /// The response's status.
    Status,
    /// How long the request took.
    Duration,
    /// A header.
    Header(String),
    /// A header of the response.
    ResponseHeader(String),
    /// An attribute.
    Attr(String),
    /// A signal.
    Signal(String),
}

impl Policy {
    /// Makes a rule match no request.
    pub fn set_aside(&mut self, index: usize) {
        self.rules[index].matcher =
            Some(Matcher { addresses: Some(AddressSet::default()), ..Matcher::default() });
    }
}

impl Rule {
    /// Without these it cannot tell what to count, or for whom.
    pub fn essential_needs(&self) -> Vec<Need> {
        let keyed = self.key.sources().filter_map(|source| match source {
            Source::Ip | Source::Subnet | Source::Global => None,
            Source::Host => Some(Need::Host),
            Source::Path | Source::Query(_) => Some(Need::Target),
            Source::Bearer => Some(Need::Header("authorization".into())),
            Source::Cookie(_) => Some(Need::Header("cookie".into())),
            Source::Header(name) => Some(Need::Header(name.clone())),
            Source::Form(_) | Source::Json(_) => Some(Need::Body),
            Source::Attr(name) => Some(Need::Attr(name.clone())),
        });
        let judged =
            self.failures.iter().flat_map(|failures| &failures.signs).flat_map(|sign| sign.needs());
        sorted(
            keyed
                .chain(self.matcher.iter().flat_map(Matcher::needs))
                .chain(judged)
                .chain(self.counts_slots().then_some(Need::Duration)),
        )
    }

    /// Those, and what only bears on its exceptions, its count or its costs.
    pub fn needs(&self) -> Vec<Need> {
        let signals = self
            .whens
            .iter()
            .flat_map(|when| &when.signals)
            .map(|(name, _)| Need::Signal(name.to_string()));
        let costs = self.true_cost.iter().map(|name| Need::ResponseHeader(name.to_string()));
        let successes = self.failures.iter().flat_map(|failures| &failures.successes);
        let others = self
            .matchers()
            .flat_map(Matcher::needs)
            .chain(successes.flat_map(|sign| sign.needs()))
            .chain(signals)
            .chain(costs)
            .chain(self.refunds.iter().flat_map(|sign| sign.needs()));
        sorted(self.essential_needs().into_iter().chain(others))
    }
}

impl Matcher {
    pub(crate) fn needs(&self) -> impl Iterator<Item = Need> {
        let parts = [
            (self.methods.len(), Need::Method),
            (self.hosts.len(), Need::Host),
            (self.paths.len(), Need::Target),
        ];
        let fields = self.fields.iter().map(|field| match field.place {
            Place::Header => Need::Header(field.name.clone()),
            Place::Query => Need::Target,
            Place::Attr => Need::Attr(field.name.clone()),
        });
        parts
            .into_iter()
            .filter(|(conditions, _)| *conditions > 0)
            .map(|(_, need)| need)
            .chain(fields)
    }
}

impl super::failure::ResponseMatcher {
    fn needs(&self) -> impl Iterator<Item = Need> {
        self.headers
            .iter()
            .map(|(name, _)| Need::ResponseHeader(name.to_string()))
            .chain([Need::Status])
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Method => f.write_str("the method"),
            Self::Host => f.write_str("the host"),
            Self::Target => f.write_str("the path"),
            Self::Body => f.write_str("the body"),
            Self::Status => f.write_str("the status"),
            Self::Duration => f.write_str("how long requests took"),
            Self::Header(name) => write!(f, "the header {name}"),
            Self::ResponseHeader(name) => write!(f, "the response header {name}"),
            Self::Attr(name) => write!(f, "attr.{name}"),
            Self::Signal(name) => write!(f, "the signal {name}"),
        }
    }
}

fn sorted(needs: impl Iterator<Item = Need>) -> Vec<Need> {
    needs.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
