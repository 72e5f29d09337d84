//! The fields of requests and responses that a policy's rules read.

use std::collections::HashMap;

use http::HeaderName;
use http::header::{LOCATION, WWW_AUTHENTICATE};

use super::matcher::{Place, Wanted};
use super::rule::Rule;
use crate::key::Normalize;
use crate::request::Source;
use crate::request::text::hints_at_secret;

/// The fields that any rule reads, with what it takes to tell their values apart.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReadFields {
    /// The fields of a request, by their canonical sources.
    pub request: Vec<(Source, ReadField)>,
    /// The headers of a response, each with the patterns that its values are compared with.
    pub response: Vec<(HeaderName, Vec<String>)>,
    /// The values that conditions list for fields that hold secrets, in the policy's order.
    pub listed_secrets: Vec<String>,
    /// Whether a rule treats a request's path as a secret.
    pub has_secret_path: bool,
}

/// How rules read one field of a request.
#[derive(Clone, Debug)]
pub(crate) struct ReadField {
    /// The loosest way in which a key normalizes it.
    pub normalize: Normalize,
    /// The values that conditions compare it with. A secret has its index in `listed_secrets`.
    pub listed: HashMap<String, Option<usize>>,
    is_secret: bool,
}

impl ReadFields {
    pub(crate) fn of(rules: &[Rule]) -> Self {
        let mut fields = Self::default();
        for part in rules.iter().flat_map(|rule| rule.key.0.iter()) {
            fields.has_secret_path |= part.source == Source::Path && part.secret;
            if part.source.is_text() && !matches!(part.source, Source::Attr(_)) {
                let field = fields.request_field(part.source.canonical());
                field.is_secret |= part.secret;
                field.normalize = field.normalize.max(part.normalize);
            }
        }
        for condition in rules.iter().flat_map(Rule::matchers).flat_map(|matcher| &matcher.fields) {
            match condition.place {
                Place::Header => {
                    fields.add_condition(Source::Header(condition.name.clone()), &condition.wanted)
                }
                Place::Query => {
                    fields.add_condition(Source::Query(condition.name.clone()), &condition.wanted)
                }
                Place::Attr => {}
            }
        }
        for rule in rules {
            fields.add_response_fields(rule);
        }
        fields
    }

    fn add_condition(&mut self, source: Source, wanted: &Wanted) {
        let is_secret =
            hints_at_secret(&source.to_string()) | self.request_field(source.clone()).is_secret;
        let Wanted::OneOf(values) = wanted else { return };
        for value in values {
            let index = is_secret.then_some(self.listed_secrets.len());
            self.listed_secrets.extend(is_secret.then(|| value.clone()));
            self.request_field(source.clone()).listed.entry(value.clone()).or_insert(index);
        }
    }

    fn add_response_fields(&mut self, rule: &Rule) {
        let mut matchers: Vec<_> = rule.refunds.iter().collect();
        if let Some(failures) = &rule.failures {
            matchers.extend(failures.failure_responses.iter().chain(&failures.success_responses));
            self.response_header(&LOCATION);
            self.response_header(&WWW_AUTHENTICATE);
        }
        if let Some(name) = &rule.true_cost {
            self.response_header(name);
        }
        for (name, wanted) in matchers.into_iter().flat_map(|matcher| &matcher.headers) {
            let patterns = self.response_header(name);
            if let Wanted::OneOf(values) = wanted {
                patterns.extend(values.iter().map(|value| value.to_lowercase()));
            }
        }
    }

    fn request_field(&mut self, source: Source) -> &mut ReadField {
        let unread =
            ReadField { normalize: Normalize::Exact, listed: HashMap::new(), is_secret: false };
        entry(&mut self.request, source, unread)
    }

    fn response_header(&mut self, name: &HeaderName) -> &mut Vec<String> {
        entry(&mut self.response, name.clone(), Vec::new())
    }
}

/// Returns the value of `key` in `list`, which gets `default` if it has none.
fn entry<K: PartialEq, V>(list: &mut Vec<(K, V)>, key: K, default: V) -> &mut V {
    match list.iter().position(|(known, _)| *known == key) {
        Some(index) => &mut list[index].1,
        None => &mut list.push_mut((key, default)).1,
    }
}
