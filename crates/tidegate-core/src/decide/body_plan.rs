//! What must be read of a request's body before the request is decided.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::context::DecisionContext;
use crate::key::{KeySpec, Source};
use crate::policy::matcher::{Matcher, Strictness};
use crate::policy::{Mode, Policy, Rule};
use crate::request::conventions::{METHOD_FIELD, REST_FIELD, TOKEN_FIELD};
use crate::request::facts::Facts;
use crate::request::scanner::WantedField;
use crate::request::{FieldScanner, Listing, ParsedBody, Request};

/// A body up to this size is read whole whenever a rule may have a use for it.
const TINY_BODY: usize = 16 << 10;

/// Whether a front end must read a request's body before it asks for a decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
    /// No rule has a use for it, or the request is refused whatever it holds.
    #[default]
    No,
    /// A field such as `_method` may be in it: read it if it is at most 16 KiB.
    IfTiny,
    /// A key or a password may be in it: read it if it is a small form or JSON.
    IfSmall,
    /// A rule that matches has its key in it.
    Yes,
}

/// What the rules and records want from one request's body.
#[derive(Debug, Default)]
pub struct BodyPlan {
    /// Whether the body must be read whole for it.
    pub need: BodyNeed,
    /// The paths of `form` and `json` keys.
    paths: Vec<Vec<String>>,
    /// The fields that a framework may merge with the query's.
    fields: Vec<WantedField>,
    /// Whether a failure rule must know if the body has a password.
    looks_for_password: bool,
}

impl Policy {
    /// Works out from the head of `request` what is wanted from its body.
    #[inline]
    pub fn body_query(&self, request: &Request<'_>, context: &DecisionContext<'_>) -> BodyPlan {
        let for_records =
            context.records.is_some_and(|records| records.key_specs().any(KeySpec::may_read_body));
        if self.body_readers.is_empty() && !for_records {
            return BodyPlan::default();
        }
        self.gather_body_query(Facts::new(request, &self.clients), context)
    }

    fn gather_body_query<'r>(
        &self,
        mut facts: Facts<'r>,
        context: &DecisionContext<'r>,
    ) -> BodyPlan {
        let mut query = BodyPlan::default();
        let only_fetches = (facts.is_method("GET") || facts.is_method("HEAD")) && !facts.has_body();
        if only_fetches || self.clients.listing(facts.client) != Listing::Neither {
            return query;
        }
        if let Some(records) = context.records {
            // A request that fails here fails its decision too.
            let attached = records.attrs().attach(&mut facts);
            let ban = self.covering_ban(records.bans(), &facts, context, &mut Vec::new());
            if attached.is_err() || !matches!(ban, Ok(None)) {
                return query;
            }
            for spec in records.key_specs() {
                query.add_key(spec, &facts, BodyNeed::IfSmall, false);
            }
        }
        // A key in the body may bring attrs that the head alone does not have.
        let may_gain_attrs = context
            .records
            .is_some_and(|records| records.attrs().key_specs().any(KeySpec::may_read_body));
        for rule in self.body_readers.iter().map(|index| &self.rules[*index]) {
            if rule
                .matcher
                .as_ref()
                .is_none_or(|matcher| matcher.may_be_met_with_body(&facts, may_gain_attrs))
            {
                query.add_rule(rule, &facts, may_gain_attrs);
            }
        }
        query
    }
}

impl Rule {
    /// Whether anything in a request's body can bear on what the rule does with it.
    pub(crate) fn may_read_body(&self) -> bool {
        let reads_a_field = |(matcher, strictness): (&Matcher, Strictness)| {
            matcher.query_names().next().is_some()
                || matcher.depends_on_method_field(strictness)
                || matcher.depends_on_rest_field(strictness)
        };
        self.key.may_read_body() || self.counts_challenges() || self.conditions().any(reads_a_field)
    }

    /// Its tables of conditions, with each strictness under which they are tested.
    fn conditions(&self) -> impl Iterator<Item = (&Matcher, Strictness)> {
        let as_sent = self.matcher.iter().filter(|_| self.can_reset_or_refund());
        let own = self.matchers().map(|matcher| (matcher, matcher.strictness));
        own.chain(as_sent.map(|matcher| (matcher, Strictness::AsSent)))
    }
}

impl BodyPlan {
    /// Reads what is wanted from the whole body of `request`.
    pub fn parse(self, request: &Request<'_>) -> ParsedBody {
        ParsedBody::parse(
            request.headers,
            request.body,
            self.paths,
            &self.fields,
            self.looks_for_password,
        )
    }

    /// A scanner for the body of `request` as it streams, if that can have a wanted field.
    pub fn scanner(&self, request: &Request<'_>) -> Option<FieldScanner> {
        FieldScanner::for_body(request.headers, request.body, &self.fields)
    }

    fn add_rule(&mut self, rule: &Rule, facts: &Facts<'_>, may_gain_attrs: bool) {
        let is_sure = rule.mode != Mode::Shadow && rule.applies(facts);
        let key_need = if is_sure { BodyNeed::Yes } else { BodyNeed::IfSmall };
        let is_required = rule.mode == Mode::Refuse;
        self.add_key(&rule.key, facts, key_need, is_required);

        let conditions = rule.conditions();
        for (matcher, strictness) in
            conditions.filter(|(matcher, _)| matcher.may_be_met_with_body(facts, may_gain_attrs))
        {
            let by_method = matcher.depends_on_method_field(strictness) && facts.is_method("POST");
            let by_route = matcher.depends_on_rest_field(strictness) && facts.may_post_a_form();
            let names = matcher.query_names().chain(by_method.then_some(METHOD_FIELD));
            for name in names.chain(by_route.then_some(REST_FIELD)) {
                self.add_field(name, is_required);
            }
        }
        // Only its body tells a login form from the first step of an authentication round.
        if rule.counts_challenges() && facts.may_send_a_login_form() && facts.has_no_credentials() {
            self.need = self.need.max(BodyNeed::IfSmall);
            self.looks_for_password = true;
        }
    }

    fn add_key(&mut self, spec: &KeySpec, facts: &Facts<'_>, need: BodyNeed, is_required: bool) {
        for source in spec.sources() {
            match (source, source.body_path()) {
                (_, Some(path)) => {
                    self.need = self.need.max(need);
                    if !self.paths.iter().any(|known| known == path) {
                        self.paths.push(path.to_vec());
                    }
                }
                (Source::Query(name), _) => self.add_field(name, is_required),
                (Source::Bearer, _) if facts.header_tokens().is_empty() => {
                    self.add_field(TOKEN_FIELD, is_required)
                }
                (Source::Path, _) if facts.may_post_a_form() => {
                    self.add_field(REST_FIELD, is_required)
                }
                _ => {}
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
