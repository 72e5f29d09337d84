//! The fields of requests and responses that a policy's rules read.

use std::collections::{HashMap, HashSet};

use http::HeaderName;
use http::header::{LOCATION, WWW_AUTHENTICATE};

use super::matcher::{FieldMatcher, Place, Strictness, ValuePatterns, Wanted};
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
    /// The values that conditions list and that may be secrets, by their tags.
    pub listed_secrets: HashMap<String, String>,
    /// The segments of the paths that conditions name, in lower case.
    pub path_segments: HashSet<String>,
    /// Whether a rule treats a request's path as a secret.
    pub has_secret_path: bool,
}

/// How rules read one field of a request.
#[derive(Clone, Debug)]
pub(crate) struct ReadField {
    /// The loosest way in which a key normalizes it.
    pub normalize: Normalize,
    /// The values that conditions compare it with. One that may be a secret has its tag.
    pub listed: HashMap<String, Option<String>>,
    /// The patterns of each condition that has any, and whether it compares folded values.
    pub patterns: Vec<(ValuePatterns, bool)>,
    /// The names of a cookie, as conditions write them.
    pub written_names: Vec<String>,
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
        for rule in rules {
            for matcher in rule.matchers() {
                // A value that exempts a request, or raises its count, works like a password.
                let grants_favour =
                    !rule.matcher.as_ref().is_some_and(|own| std::ptr::eq(own, matcher));
                for condition in &matcher.fields {
                    fields.add_condition(condition, matcher.strictness, grants_favour);
                }
                let segments = matcher.paths.iter().flat_map(|path| path.written().split('/'));
                fields.path_segments.extend(segments.map(str::to_lowercase));
            }
            fields.add_response_fields(rule);
        }
        fields
    }

    fn add_condition(
        &mut self,
        condition: &FieldMatcher,
        strictness: Strictness,
        grants_favour: bool,
    ) {
        let source = match condition.place {
            Place::Header => Source::Header(condition.name.clone()),
            Place::Query => Source::Query(condition.name.clone()),
            Place::Cookie => Source::Cookie(condition.name.clone()),
            Place::Attr => return,
        };
        if condition.place == Place::Cookie {
            self.request_field(source.clone()).written_names.push(condition.written_name.clone());
        }
        if let Some(patterns) = &condition.patterns {
            let is_folded = condition.place.folds_values(strictness);
            self.request_field(source.clone())
                .patterns
                .push((ValuePatterns::clone(patterns), is_folded));
        }
        let is_in_secret_key = self.request_field(source.clone()).is_secret;
        let is_secret = is_in_secret_key
            || grants_favour
            || source.is_secret()
            || hints_at_secret(&source.to_string());
        let Wanted::OneOf(values) = &condition.wanted else { return };
        for value in values {
            let tag = is_secret.then(|| self.tag_for(value));
            let known = self.request_field(source.clone()).listed.entry(value.clone()).or_default();
            *known = known.take().or(tag);
        }
    }

    /// Returns what a log shows for a listed secret. It has 12 bits of the secret's digest: enough to
    /// find it again in an edited policy, and too few to confirm a guess.
    fn tag_for(&mut self, secret: &str) -> String {
        let digest = blake3::hash(secret.as_bytes()).to_hex();
        let mut tags = (0..).map(|clash| format!("{}{clash}", &digest[..3]));
        let is_usable =
            |tag: &String| self.listed_secrets.get(tag).is_none_or(|known| known == secret);
        let tag = tags.find(is_usable).expect("there is no end to the tags");
        self.listed_secrets.insert(tag.clone(), secret.into());
        tag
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
        let unread = ReadField {
            normalize: Normalize::Exact,
            listed: HashMap::new(),
            patterns: Vec::new(),
            written_names: Vec::new(),
            is_secret: false,
        };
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
