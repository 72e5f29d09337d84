//! Turns a log entry into a request that the limiter can decide.

use std::borrow::Cow;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tidegate::replay::{Outcome, Past};
use tidegate::{Ending, Policy, Report, Request};
use tidegate_core::policy::Need;
use tidegate_core::redact::restore_listed_secrets;
use tidegate_core::request::{METHOD_HEADERS, ParsedBody};

use crate::logs::{Entry, HAS_PASSWORD, Handling, WantedFields, lossy};

/// The header maps that a request borrows from. They are reused for each entry.
#[derive(Default)]
pub(super) struct RequestBuffers {
    headers: HeaderMap,
    response_headers: HeaderMap,
    /// How many entries have had an `X-Forwarded-For` header.
    pub forwarded: u64,
}

/// Returns all the log fields that any of the `policies` reads.
pub(super) fn fields_read_by<'p>(policies: impl Iterator<Item = &'p Policy>) -> WantedFields {
    let mut needs = vec![Need::Header("x-forwarded-for".into())];
    for policy in policies {
        needs.push(Need::Header(policy.clients.header.to_string()));
        needs.extend(policy.rules().iter().flat_map(|rule| rule.needs()));
        if policy.rules().iter().any(|rule| rule.bans()) {
            needs.push(Need::Host);
        }
        // A browser's first round of Basic authentication is no failure.
        if policy.rules().iter().any(|rule| rule.counts_failures()) {
            needs.extend([
                Need::ResponseHeader("www-authenticate".into()),
                Need::Header(HAS_PASSWORD.into()),
                Need::Header("content-length".into()),
                Need::ResponseHeader("location".into()),
                Need::Body,
            ]);
        }
    }
    if needs.contains(&Need::Method) || needs.contains(&Need::Target) {
        // A field of a form may stand for the method, or for a field of the query.
        needs.extend(METHOD_HEADERS.map(|name| Need::Header(name.into())));
        needs.push(Need::Body);
    }
    if needs.contains(&Need::Body) {
        needs.push(Need::Header("content-type".into()));
    }
    WantedFields::new(needs)
}

impl RequestBuffers {
    /// Calls `then` with the request that `entry` describes, and with how that request ended. The
    /// gate's own log has tags for the secrets that its `policy` lists.
    #[inline]
    pub(super) fn with_request<T>(
        &mut self,
        entry: &Entry<'_>,
        wanted_fields: &WantedFields,
        policy: &Policy,
        then: impl FnOnce(&Request<'_>, &Past<'_>) -> T,
    ) -> T {
        let Self { headers, response_headers, forwarded } = self;
        for map in [&mut *headers, response_headers] {
            if !map.is_empty() {
                map.clear();
            }
        }
        let mut method = None;
        let mut host = None;
        let mut target = None;
        let mut attrs = Vec::new();
        let mut body = Cow::Borrowed(&[][..]);
        let mut cost = None;
        let mut duration = None;
        let is_from_gate = entry.handling != Handling::Unknown;
        let restored = |value, is_encoded| with_secrets(policy, value, is_encoded);
        for (need, value) in entry.parts(wanted_fields) {
            match need {
                Some(Need::Method | Need::Target) if !wanted_fields.needs_request_line => {}
                Some(Need::Method) => method = Some(lossy(value)),
                Some(Need::Host) => host = Some(lossy(value)),
                Some(Need::Target) if is_from_gate => target = Some(restored(value, true)),
                Some(Need::Body) if is_from_gate => {
                    body =
                        restored(value, !value.starts_with(b"{")).into_owned().into_bytes().into()
                }
                Some(Need::Header(name)) if is_from_gate => {
                    append(headers, name, restored(value, false).as_bytes())
                }
                Some(Need::Target) => target = Some(lossy(value)),
                Some(Need::Body) => body = value.into(),
                Some(Need::Attr(name)) => attrs.push((name, lossy(value))),
                Some(Need::Header(name)) => append(headers, name, value),
                Some(Need::ResponseHeader(name)) => append(response_headers, name, value),
                Some(Need::Duration) => duration = lossy(value).parse().ok(),
                Some(Need::Status | Need::Signal(_)) => {}
                None => cost = lossy(value).parse().ok(),
            }
        }
        *forwarded += u64::from(!headers.is_empty() && headers.contains_key("x-forwarded-for"));
        let is_challenge =
            !response_headers.is_empty() && response_headers.contains_key("www-authenticate");
        if is_challenge && headers.insert(HAS_PASSWORD, HeaderValue::from_static("")).is_some() {
            // Logs leave the credentials themselves out.
            headers.entry(AUTHORIZATION).or_insert(HeaderValue::from_static("Basic hidden"));
        }
        let may_have_form = is_challenge && method.as_deref() == Some("POST") && !is_from_gate;
        let mut request = Request::new()
            .headers(headers)
            .body(&body)
            .streaming(may_have_form)
            .redacted(is_from_gate);
        if let Some(peer) = entry.peer {
            request = request.ip(peer);
        }
        if let Some(method) = &method {
            request = request.method(method);
        }
        if let Some(host) = &host {
            request = request.host(host);
        }
        if let Some(target) = &target {
            request = request.path(target);
        }
        if let Some(cost) = cost {
            request = request.cost(cost);
        }
        for (name, value) in &attrs {
            request = request.attr(name, value);
        }
        let status = entry.status.and_then(|status| StatusCode::from_u16(status).ok());
        let no_response = |report: Report<'static>| Outcome::NoResponse(report.into());
        let outcome = match (entry.handling, status) {
            (Handling::NotSent, _) => no_response(Report::Unanswered),
            (Handling::NoAnswer, _) => Outcome::NoResponse(Ending::ANSWER_LOST),
            (Handling::BrokenOff, _) => Outcome::Unsettled,
            (
                Handling::Unknown | Handling::Answered | Handling::AnsweredThenRefused,
                Some(status),
            ) => Outcome::Response(status, &*response_headers),
            _ => no_response(Report::Untold),
        };
        // A last chance is settled at once, since its verdict depends on that.
        let is_timed =
            matches!(entry.handling, Handling::Answered | Handling::NotSent | Handling::NoAnswer);
        let past = Past {
            time: entry.time,
            duration: duration.unwrap_or(0),
            response_time: is_timed.then_some(entry.response_time.into()),
            was_refused: entry.handling.was_refused_at_once(),
            is_after_delay: entry.handling == Handling::LimitedAfterDelay,
            outcome,
        };
        if entry.handling == Handling::Malformed {
            return then(&request.with_parsed_body(&ParsedBody::unread()), &past);
        }
        then(&request, &past)
    }
}

/// Returns a `value` of the gate's own log, with the secrets that `policy` lists put back.
fn with_secrets<'v>(policy: &Policy, value: &'v [u8], is_encoded: bool) -> Cow<'v, str> {
    str::from_utf8(value)
        .map_or_else(|_| lossy(value), |text| restore_listed_secrets(policy, text, is_encoded))
}

/// Appends a header. An invalid one is skipped, since no server would have accepted it.
fn append(headers: &mut HeaderMap, name: &str, value: &[u8]) {
    if let Some((name, value)) = name
        .parse::<HeaderName>()
        .ok()
        .zip(HeaderValue::from_bytes(value).ok())
        .filter(|_| headers.len() < 1_000)
    {
        headers.append(name, value);
    }
}
