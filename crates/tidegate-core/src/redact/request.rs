//! A request without its secrets.

use std::borrow::Cow;
use std::slice::from_ref;

use form_urlencoded::byte_serialize;
use http::HeaderName;
use http::header::{
    AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, REFERER, TRANSFER_ENCODING, USER_AGENT,
};
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use super::value::{HIDDEN, matched_patterns, stand_in};
use crate::policy::Policy;
use crate::policy::matcher::MATCH_MARK;
use crate::policy::read_fields::ReadField;
use crate::records::Mask;
use crate::request::conventions::{METHOD_FIELD, METHOD_HEADERS, REST_FIELD, TOKEN_FIELD};
use crate::request::credentials::{first_token, only_opens_handshake, tokens_in};
use crate::request::facts::Facts;
use crate::request::names::is_field_at;

use crate::request::{Request, Source, is_header_named, lossless_text};

/// The length of the longest suffix, such as `.json`, that is not taken for part of a secret.
const MAX_SUFFIX_BYTES: usize = 5;

/// Copies requests without their secrets.
pub struct Redactor<'a> {
    /// The policy that is to decide the copies as it decides the originals.
    pub policy: &'a Policy,
    /// What makes the pseudonyms.
    pub mask: &'a Mask,
}

/// The parts of a request's head that may have had secrets in them.
pub struct RedactedHead<'r> {
    /// The path and the query.
    pub target: Cow<'r, str>,
    /// The headers that rules read, and those that tell what kind of client sent the request.
    pub headers: SmallVec<(&'r str, Cow<'r, str>), 4>,
}

impl Redactor<'_> {
    /// Returns the head of `request` without its secrets.
    pub fn head<'r>(&self, request: &Request<'r>) -> RedactedHead<'r> {
        let mut headers = SmallVec::new();
        let reads_headers = self.fields().any(|(source, _)| matches!(source, Source::Header(_)));
        let all = request.headers.into_iter().flatten();
        for (name, value) in all.filter(|(name, _)| reads_headers || is_always_logged(name)) {
            let text = || lossless_text(value.as_bytes().trim_ascii());
            headers.extend(self.header(name.as_str(), text).map(|value| (name.as_str(), value)));
        }
        if self.fields().any(|(source, _)| matches!(source, Source::Cookie(_))) {
            headers.extend(self.cookies(request).map(|cookies| ("cookie", cookies.into())));
        }
        RedactedHead { target: self.target(request), headers }
    }

    /// Returns a small body with what rules read in that of `request`, which must have been parsed.
    /// It is JSON if the original is, and otherwise a form.
    pub fn body(&self, request: &Request<'_>) -> Option<String> {
        let parsed = request.parsed_body?;
        let mut members: Vec<(&[String], String)> = Vec::new();
        for (source, field) in self.fields() {
            let Some(path) = source.body_path() else { continue };
            let values = parsed.values_at(path).unwrap_or_default();
            members.extend(values.iter().map(|value| (path, stand_in(field, value, self.mask))));
        }
        for found in &parsed.fields {
            let name = from_ref(&found.name);
            if !self.fields().any(|(source, _)| source.body_path() == Some(name))
                || !members.iter().any(|(path, _)| *path == name)
            {
                members.extend(
                    self.query_value(&found.name, &found.value).map(|value| (name, value.into())),
                );
            }
        }
        let password = ["password".to_owned()];
        if parsed.may_name_a_password == Some(true)
            && !members.iter().any(|(path, _)| *path == password)
        {
            members.push((&password, HIDDEN.into()));
        }

        let facts = Facts::new(request, &self.policy.clients);
        let is_json =
            facts.header("content-type").any(|value| value.to_ascii_lowercase().contains("json"));
        Some(if is_json { as_json(&members) } else { as_form(&members) })
    }

    fn target<'r>(&self, request: &Request<'r>) -> Cow<'r, str> {
        let target = request.target.unwrap_or_default();
        let (path, query) = target.split_once('?').unzip();
        let path = self.path(path.unwrap_or(target), request);
        let Some(query) = query else { return path };

        let mut text = String::with_capacity(target.len() + 32);
        text.extend([&path, "?"]);
        // Rack also splits a query at `;`.
        for piece in query.split_inclusive(['&', ';']) {
            let field = piece.trim_end_matches(['&', ';']);
            if let Some((name, value)) = form_urlencoded::parse(field.as_bytes()).next() {
                // A token may have no name, end in `=` as base64 does, or have a `;` in it.
                let may_be_token = value.bytes().all(|byte| byte == b'=') || text.ends_with(';');
                match (self.query_value(&name, &value), field.split_once('=')) {
                    (None, _) if may_be_token => text.push_str(HIDDEN),
                    (_, None) => text.push_str(field),
                    (shown, Some((sent_name, _))) => {
                        text.extend([sent_name, "="]);
                        text.extend(byte_serialize(shown.as_deref().unwrap_or(HIDDEN).as_bytes()));
                    }
                }
            }
            text.push_str(&piece[field.len()..]);
        }
        text.into()
    }

    /// Returns `path`, with pseudonyms for the segments that the policy does not name if a rule treats it as a secret.
    fn path<'r>(&self, path: &'r str, request: &Request<'_>) -> Cow<'r, str> {
        if !self.policy.read_fields().has_secret_path {
            return path.into();
        }
        let facts = Facts::new(request, &self.policy.clients);
        let is_secret = self.policy.rules().iter().any(|rule| {
            rule.key.0.iter().any(|part| part.source == Source::Path && part.secret)
                && rule.applies(&facts)
        });
        if !is_secret {
            return path.into();
        }
        let shown = |segment: &str| {
            let normal = percent_decode_str(segment).decode_utf8_lossy().to_lowercase();
            // Rules take `/a.json` for `/a` too.
            let stem_length =
                normal.rfind('.').filter(|dot| normal.len() - dot <= MAX_SUFFIX_BYTES);
            let (stem, suffix) = normal.split_at(stem_length.unwrap_or(normal.len()));
            let is_named = |text: &str| self.policy.read_fields().path_segments.contains(text);
            if matches!(stem, "" | ".") || is_named(stem) || is_named(&normal) {
                segment.to_owned()
            } else {
                format!("x{:016x}{suffix}", self.mask.pseudonym(stem))
            }
        };
        path.split('/').map(shown).collect::<Vec<_>>().join("/").into()
    }

    /// Returns what to show for the value of a query's field, or `None` if no rule reads it.
    fn query_value<'v>(&self, name: &str, value: &'v str) -> Option<Cow<'v, str>> {
        // Comparing spellings is slow, and none is shorter than the name itself.
        let is_special =
            |special: &str| name.len() >= special.len() && is_field_at(name, &[special]);
        if let Some(field) = self.query_field(name) {
            Some(stand_in(field, value, self.mask).into())
        } else if let Some(field) = self.field(&Source::Bearer).filter(|_| is_special(TOKEN_FIELD))
        {
            Some(stand_in(field, first_token(value), self.mask).into())
        } else {
            (is_special(METHOD_FIELD) || is_special(REST_FIELD)).then_some(value.into())
        }
    }

    /// Returns what to show for the header `name`, or `None` to leave it out.
    fn header<'r>(&self, name: &str, value: impl Fn() -> Cow<'r, str>) -> Option<Cow<'r, str>> {
        let is_named =
            |source: &Source| matches!(source, Source::Header(read) if is_header_named(name, read));
        let field = self.fields().find(|(source, _)| is_named(source)).map(|(_, field)| field);
        match (name, field) {
            ("authorization", _) => self.authorization(&value(), field).map(Cow::Owned),
            // A multipart body is logged as a form.
            ("content-type", _) if value().to_ascii_lowercase().starts_with("multipart/") => {
                Some("application/x-www-form-urlencoded".into())
            }
            ("user-agent", Some(field))
                if field.listed.get(&*value()).is_some_and(Option::is_some) =>
            {
                Some(stand_in(field, &value(), self.mask).into())
            }
            // The client's own text must not pass for the tags of patterns.
            ("user-agent" | "content-type", Some(field)) if value().contains(MATCH_MARK) => {
                Some(value() + Cow::from(matched_patterns(field, &value())))
            }
            ("user-agent" | "content-type" | "content-length" | "transfer-encoding", _) => {
                Some(value())
            }
            (_, Some(field)) => Some(stand_in(field, &value(), self.mask).into()),
            // It may be the address of a page with a secret path.
            ("referer", None) if self.policy.read_fields().has_secret_path => None,
            ("referer", None) => Some(without_secrets(value())),
            _ => METHOD_HEADERS.iter().any(|known| is_header_named(name, known)).then(value),
        }
    }

    /// `field` is set if a rule reads the header whole.
    fn authorization(&self, value: &str, field: Option<&ReadField>) -> Option<String> {
        if let Some(field) = field.filter(|field| field.listed.contains_key(value)) {
            return Some(stand_in(field, value, self.mask));
        }
        if let Some(bearer) = self.field(&Source::Bearer) {
            let tokens = tokens_in(value).filter(|token| !token.is_empty());
            let shown: Vec<_> = tokens
                .map(|token| format!("Bearer {}", stand_in(bearer, token, self.mask)))
                .collect();
            if !shown.is_empty() {
                let matched = field.map(|field| matched_patterns(field, value));
                return Some(shown.join(", ") + &matched.unwrap_or_default());
            }
        }
        match field {
            Some(field) => Some(stand_in(field, value, self.mask)),
            // A failure rule must know whether a password was tried.
            None => (!only_opens_handshake(value)).then(|| HIDDEN.into()),
        }
    }

    fn cookies(&self, request: &Request<'_>) -> Option<String> {
        let facts = Facts::new(request, &self.policy.clients);
        let mut cookies = Vec::new();
        for (source, field) in self.fields() {
            let Source::Cookie(name) = source else { continue };
            // A strict condition needs the name as the policy writes it, so any other spelling stays another.
            let shown_name = match field.written_names.iter().find(|name| facts.has_cookie(name)) {
                Some(written) => written.clone(),
                None if field.written_names.contains(name) => name.to_uppercase(),
                None => name.clone(),
            };
            for value in facts.cookie(name) {
                cookies.push(format!("{shown_name}={}", stand_in(field, &value, self.mask)));
            }
        }
        (!cookies.is_empty()).then(|| cookies.join("; "))
    }

    fn fields(&self) -> impl Iterator<Item = &(Source, ReadField)> {
        self.policy.read_fields().request.iter()
    }

    fn field(&self, wanted: &Source) -> Option<&ReadField> {
        self.fields().find(|(source, _)| source == wanted).map(|(_, field)| field)
    }

    /// Returns how rules read the field `name` of a query. Keys in the body read the query too.
    fn query_field(&self, name: &str) -> Option<&ReadField> {
        let is_named =
            |source: &Source| source.field_path().is_some_and(|path| is_field_at(name, path));
        self.fields().find(|(source, _)| is_named(source)).map(|(_, field)| field)
    }
}

/// Returns whether a header is logged even if no rule names it.
fn is_always_logged(name: &HeaderName) -> bool {
    matches!(
        *name,
        AUTHORIZATION | CONTENT_LENGTH | CONTENT_TYPE | REFERER | TRANSFER_ENCODING | USER_AGENT
    ) || METHOD_HEADERS.iter().any(|known| is_header_named(name.as_str(), known))
}

/// Returns `url` without its query, and without any user and password.
fn without_secrets(mut url: Cow<'_, str>) -> Cow<'_, str> {
    if url.contains('@')
        && let Some((scheme, rest)) = url.split_once("://")
        && let Some(at) = rest.split('/').next().and_then(|authority| authority.rfind('@'))
    {
        url = format!("{scheme}://{}", &rest[at + 1..]).into();
    }
    match memchr::memchr3(b'?', b'#', b';', url.as_bytes()) {
        Some(end) => url[..end].to_owned().into(),
        None => url,
    }
}

/// Writes values as one JSON object, in which a name may repeat.
fn as_json(members: &[(&[String], String)]) -> String {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let members = members.iter().map(|(path, value)| {
        let names: Vec<_> = path.iter().map(|name| quoted(name)).collect();
        format!("{}:{}{}", names.join(":{"), quoted(value), "}".repeat(path.len() - 1))
    });
    format!("{{{}}}", members.collect::<Vec<_>>().join(","))
}

fn as_form(members: &[(&[String], String)]) -> String {
    let pairs = members.iter().map(|(path, value)| (path.join("."), value));
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}
