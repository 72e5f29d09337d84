//! What must be read of a request's body before the request is decided.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::key::{KeySpec, Source};
use crate::moment::Moment;
use crate::policy::{Mode, Policy, Rule};
use crate::request::facts::{Facts, TINY_BODY};
use crate::request::scanner::WantedField;
use crate::request::{FieldScanner, Listing, ParsedBody, Request};

/// Whether a front end must read a request's body before it asks for a decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
    /// No rule has a use for it, or the request is refused whatever it holds.
    #[default]
    No,
    /// A field such as `_method` may be in it: read it if it is at most 16 KiB.
    IfTiny,
    /// A key that a ban, an attr or a shadow rule has may be in it: read it if it is a small form or JSON.
    IfSmall,
    /// A rule that matches has its key in it.
    Yes,
}

/// What the rules and records want from one request's body.
#[derive(Debug, Default)]
pub struct BodyQuery {
    /// Whether the body must be read whole for it.
    pub need: BodyNeed,
    /// The paths of `form` and `json` keys.
    paths: Vec<Vec<String>>,
    /// The fields that a framework may merge with the query's.
    fields: Vec<WantedField>,
}

impl Policy {
    /// Works out from the head of `request` what is wanted from its body.
    #[inline]
    pub fn body_query(&self, request: &Request<'_>, moment: &Moment<'_>) -> BodyQuery {
        let for_records =
            moment.live.is_some_and(|live| live.key_specs().any(KeySpec::may_read_body));
        if self.body_readers.is_empty() && !for_records {
            return BodyQuery::default();
        }
        self.gather_body_query(Facts::new(request, &self.clients), moment)
    }

    fn gather_body_query<'r>(&self, mut facts: Facts<'r>, moment: &Moment<'r>) -> BodyQuery {
        let mut query = BodyQuery::default();
        let only_fetches = (facts.is_method("GET") || facts.is_method("HEAD")) && !facts.has_body();
        if only_fetches || self.clients.listing(facts.client) != Listing::Neither {
            return query;
        }
        if let Some(live) = moment.live {
            // A request that fails here fails its decision too.
            let attached = live.attrs().attach(&mut facts);
            let ban = live.bans().covering(&facts, self, moment, &mut Vec::new());
            if attached.is_err() || !matches!(ban, Ok(None)) {
                return query;
            }
            for spec in live.key_specs() {
                query.add_key(spec, BodyNeed::IfSmall, false);
            }
        }
        // A key in the body may bring attrs that the head alone does not have.
        let may_gain_attrs =
            moment.live.is_some_and(|live| live.attrs().key_specs().any(KeySpec::may_read_body));
        for rule in self.body_readers.iter().map(|index| &self.rules[*index]) {
            if rule
                .matcher
                .as_ref()
                .is_none_or(|matcher| matcher.may_hold_with_body(&facts, may_gain_attrs))
            {
                query.add_rule(rule, &facts);
            }
        }
        query
    }
}

impl Rule {
    /// Whether anything in a request's body can bear on what the rule does with it.
    pub(crate) fn may_read_body(&self) -> bool {
        self.key.may_read_body()
            || self.condition_fields().next().is_some()
            || self.counts_challenges()
    }
}

impl BodyQuery {
    /// Reads what is wanted from the whole body of `request`.
    pub fn parse(self, request: &Request<'_>) -> ParsedBody {
        ParsedBody::parse(request, self.paths, &self.fields)
    }

    /// A scanner for the body of `request` as it streams, if that can have a wanted field.
    pub fn scanner(&self, request: &Request<'_>) -> Option<FieldScanner> {
        FieldScanner::for_request(request, &self.fields)
    }

    fn add_rule(&mut self, rule: &Rule, facts: &Facts<'_>) {
        let key_need = match rule.mode {
            _ if !rule.applies(facts) => BodyNeed::IfTiny,
            Mode::Shadow => BodyNeed::IfSmall,
            Mode::Refuse | Mode::Flag => BodyNeed::Yes,
        };
        let is_required = rule.mode == Mode::Refuse;
        self.add_key(&rule.key, key_need, is_required);
        for name in rule.condition_fields() {
            self.add_field(name, is_required);
        }
        // Only its body tells a login form from the first step of an authentication round.
        if rule.counts_challenges() && facts.is_method("POST") && facts.has_no_credentials() {
            self.need = self.need.max(BodyNeed::IfTiny);
        }
    }

    fn add_key(&mut self, spec: &KeySpec, need: BodyNeed, is_required: bool) {
        for source in spec.sources() {
            if let Source::Query(name) = source {
                self.add_field(name, is_required);
            } else if let Some(path) = source.body_path() {
                self.need = self.need.max(need);
                if !self.paths.iter().any(|known| known == path) {
                    self.paths.push(path.to_vec());
                }
            }
        }
    }

    fn add_field(&mut self, name: &str, is_required: bool) {
        self.need = self.need.max(BodyNeed::IfTiny);
        match self.fields.iter_mut().find(|field| field.name == name) {
            Some(field) => field.is_required |= is_required,
            None => self.fields.push(WantedField { name: name.into(), is_required }),
        }
    }
}

impl BodyNeed {
    /// Whether to read a body that has these headers, and this `length` if that is known.
    pub fn is_met_by_reading(self, headers: &HeaderMap, length: Option<u64>, cap: usize) -> bool {
        let is_within = |most: usize| length.is_some_and(|length| length <= most as u64);
        let is_form = || {
            let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
            let content_type = content_type.unwrap_or("").to_ascii_lowercase();
            content_type.contains("form") || content_type.contains("json")
        };
        match self {
            Self::No => false,
            Self::IfTiny => is_within(TINY_BODY.min(cap)),
            Self::IfSmall => is_within(TINY_BODY.min(cap)) || (is_within(cap) && is_form()),
            Self::Yes => true,
        }
    }
}
