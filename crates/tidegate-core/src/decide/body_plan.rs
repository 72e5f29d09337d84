//! What must be read of a request's body before the request is decided.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use crate::context::DecisionContext;
use crate::key::KeySpec;
use crate::policy::{Mode, Policy, Rule};
use crate::request::conventions::{METHOD_FIELD, REST_FIELD, TOKEN_FIELD};
use crate::request::facts::Facts;
use crate::request::scanner::WantedField;
use crate::request::{FieldScanner, Listing, ParsedBody, Request, Source};

/// A body up to this size is read whole whenever a rule may have a use for it.
const TINY_BODY: usize = 16 << 10;

/// Whether a front end must read a request's body before it asks for a decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyNeed {
    /// No rule has a use for the body, or the request is refused whatever the body contains.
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

impl BodyPlan {
    /// Works out from the head of `request` what is wanted from its body.
    #[inline]
    pub fn new(policy: &Policy, request: &Request<'_>, context: &DecisionContext<'_>) -> Self {
        let mut plan = Self::default();
        let for_records =
            context.records.is_some_and(|records| records.key_specs().any(KeySpec::may_read_body));
        if for_records || !policy.body_readers.is_empty() {
            plan.fill(policy, Facts::new(request, &policy.clients), context);
        }
        plan
    }

    fn fill<'r>(&mut self, policy: &Policy, mut facts: Facts<'r>, context: &DecisionContext<'r>) {
        let only_fetches = (facts.is_method("GET") || facts.is_method("HEAD")) && !facts.has_body();
        if only_fetches || policy.clients.listing(facts.client) != Listing::Neither {
            return;
        }
        if let Some(records) = context.records {
            // A request that fails here fails its decision too.
            let attached = records.attrs().attach(&mut facts);
            let ban = policy.covering_ban(records.bans(), &facts, None, context, &mut Vec::new());
            if attached.is_err() || !matches!(ban, Ok(None)) {
                return;
            }
            for spec in records.key_specs() {
                self.add_key(spec, &facts, BodyNeed::IfSmall, false);
            }
        }
        // A key in the body may bring attrs that the head alone does not have.
        let may_gain_attrs = context
            .records
            .is_some_and(|records| records.attrs().key_specs().any(KeySpec::may_read_body));
        for rule in policy.body_readers.iter().map(|index| &policy.rules[*index]) {
            if rule
                .matcher
                .as_ref()
                .is_none_or(|matcher| matcher.may_be_met_with_body(&facts, may_gain_attrs))
            {
                self.add_rule(rule, &facts, may_gain_attrs);
            }
        }
    }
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
