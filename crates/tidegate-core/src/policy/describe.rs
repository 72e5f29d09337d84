//! Rules in plain words, and what about a valid policy may still surprise.

use std::fmt;

use super::{OnMissing, Policy, Rule};
use crate::algorithm::Algorithm;
use crate::key::Source;
use crate::units::Span;

const USUAL_METHODS: [&str; 8] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"];

impl Policy {
    /// What is valid but probably not meant, each with its remedy.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.rules.is_empty() {
            warnings.push("there is no [[rule]], so every request passes".to_owned());
        }
        let on_address: Vec<&Rule> =
            self.rules.iter().filter(|rule| rule.key.is_address()).collect();
        for rule in &self.rules {
            let mut warn =
                |warning: String| warnings.push(format!("rule {:?} {warning}", rule.name));
            if rule.key.can_be_invented() && !on_address.iter().any(|other| other.covers(rule)) {
                warn(format!(
                    "counts by {}, which a client can invent, and no rule on the client's address \
                     stands behind it: add one with key = \"ip\" for the same requests",
                    rule.key
                ));
            }
            if rule.limit.count > 0 && rule.cost > rule.terms.capacity {
                warn(format!(
                    "costs {} but admits at most {}, so it refuses every request",
                    rule.cost, rule.terms.capacity
                ));
            }
            for matcher in rule.matcher.iter().chain(&rule.exceptions) {
                if matcher.addresses.as_ref().is_some_and(|addresses| addresses.is_empty()) {
                    warn("names a file with no address in it".into());
                }
                for method in matcher
                    .methods
                    .iter()
                    .filter(|method| !USUAL_METHODS.contains(&method.as_str()))
                {
                    warn(format!("names the unusual method {method}: is it misspelt?"));
                }
            }
            if self.proxy.is_some() && rule.reads_attrs() {
                warn("reads an attr, which the proxy does not have: pass it to /v1/check or the library, or use a header".into());
            }
            if self.api.is_some() && self.proxy.is_none() && rule.key.reads_body() {
                warn("has its key in the body: callers of /v1/check must send `body`".into());
            }
        }
        warnings
    }
}

impl Rule {
    /// Whether this rule surely applies wherever `other` does.
    fn covers(&self, other: &Rule) -> bool {
        let matches = match (&self.matcher, &other.matcher) {
            (Some(ours), Some(theirs)) => ours.covers(theirs),
            (ours, _) => ours.as_ref().is_none_or(|ours| ours.is_empty()),
        };
        let overlaps = |exception| {
            other.matcher.as_ref().is_none_or(|theirs| theirs.may_share_paths(exception))
        };
        matches
            && self.exceptions.iter().all(|exception| {
                !overlaps(exception)
                    || other.exceptions.iter().any(|theirs| theirs.covers(exception))
            })
    }

    fn reads_attrs(&self) -> bool {
        self.key.sources.iter().any(|source| matches!(source, Source::Attr(_)))
            || self.matcher.iter().any(|matcher| matcher.reads_attrs())
    }

    fn describe_algorithm(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, period) = (self.limit.count, self.limit.period);
        match &self.algorithm {
            Algorithm::SlidingWindow { buckets } if count > *buckets => {
                let slice = Span::from_millis(period.millis().div_ceil(*buckets));
                write!(f, "Never more in any {period}; a hit may count up to {slice} longer")
            }
            Algorithm::SlidingWindow { .. } | Algorithm::SlidingLog => {
                write!(f, "Never more in any {period}, exactly")
            }
            Algorithm::FixedWindow => {
                write!(
                    f,
                    "A window opens at the first hit; up to {} can pass around its edge",
                    2 * count - 1
                )
            }
            Algorithm::CalendarWindow(zone) => {
                write!(
                    f,
                    "Windows follow the calendar in {zone}; up to {} can pass around an edge",
                    2 * count
                )
            }
            Algorithm::TokenBucket { burst } => {
                write!(
                    f,
                    "A steady {} and {burst} at once, so at most {} can pass in {period}",
                    self.limit,
                    burst + count
                )
            }
        }
    }
}

/// The rule in plain words, without its name.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.key.sources.iter().filter(|source| **source != Source::Global);
        let parts: Vec<String> = parts.map(describe_source).collect();
        match parts.is_empty() {
            true => write!(f, "{} for all clients together", self.limit)?,
            false => write!(f, "{} for each {}", self.limit, parts.join(" and "))?,
        }
        match self.matcher.as_ref().filter(|matcher| !matcher.is_empty()) {
            Some(matcher) => write!(f, ", on {matcher}")?,
            None => f.write_str(", on every request")?,
        }
        for exception in &self.exceptions {
            write!(f, ", except {exception}")?;
        }
        f.write_str(". ")?;
        match self.limit.count {
            0 => f.write_str("All are refused")?,
            _ => self.describe_algorithm(f)?,
        }
        write!(f, " ({}).", self.algorithm)?;
        if self.cost != 1 {
            write!(f, " A request costs {}.", self.cost)?;
        }
        if self
            .key
            .sources
            .iter()
            .all(|source| matches!(source, Source::Ip | Source::Subnet | Source::Global))
        {
            return Ok(());
        }
        f.write_str(match self.on_missing {
            OnMissing::Ip => " A request without the key counts under its address.",
            OnMissing::Skip => " A request without the key is not counted.",
            OnMissing::Deny => " A request without the key is denied.",
        })
    }
}

fn describe_source(source: &Source) -> String {
    match source {
        Source::Ip => "client address".into(),
        Source::Subnet => "client subnet".into(),
        Source::Bearer => "bearer token".into(),
        Source::Host | Source::Path => source.to_string(),
        _ => format!("value of {source}"),
    }
}
