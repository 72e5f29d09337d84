//! Whether a request's body must be read before it is decided.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::live::Live;
use crate::policy::{Mode, Policy};
use crate::request::facts::Facts;
use crate::request::{Listing, Request};

/// Whether a front end must read a request's body before it asks for a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
    /// No key is in it.
    No,
    /// A key that a ban, an attr or a shadow rule has may be in it: read it if it is a small form or JSON.
    IfSmall,
    /// A rule that matches has its key in it.
    Yes,
}

impl Policy {
    /// Whether the body of `request` must be read.
    pub fn needs_body(&self, request: &Request<'_>, live: Option<&Live>) -> BodyNeed {
        let for_records = live.is_some_and(Live::reads_body);
        if self.body_readers.is_empty() && !for_records {
            return BodyNeed::No;
        }
        let mut facts = Facts::new(request, &self.clients);
        // A request that fails here fails its decision too.
        if self.clients.listing(facts.client) != Listing::Neither
            || live.is_some_and(|live| live.attrs().attach(&mut facts).is_err())
        {
            return BodyNeed::No;
        }
        let readers = self
            .body_readers
            .iter()
            .map(|index| &self.rules[*index])
            .filter(|rule| rule.applies(&facts));
        let needs = readers
            .map(|rule| if rule.mode == Mode::Shadow { BodyNeed::IfSmall } else { BodyNeed::Yes });
        needs.max().unwrap_or(if for_records { BodyNeed::IfSmall } else { BodyNeed::No })
    }
}

impl BodyNeed {
    /// Whether to read a body that has these headers, and this `length` if that is known.
    pub fn is_met_by_reading(self, headers: &HeaderMap, length: Option<u64>, cap: usize) -> bool {
        let is_form = || {
            let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
            let content_type = content_type.unwrap_or("").to_ascii_lowercase();
            content_type.contains("form") || content_type.contains("json")
        };
        self == Self::Yes
            || (self == Self::IfSmall
                && length.is_some_and(|length| length <= cap as u64)
                && is_form())
    }
}
