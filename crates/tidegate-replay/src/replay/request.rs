//! Turns a log entry into a request that the limiter can decide.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tidegate::{Past, Policy, Report, Request};
use tidegate_core::policy::Need;

use crate::logs::{Entry, HAS_PASSWORD, Wants, lossy};

/// What a request's view borrows from, kept from one entry to the next.
#[derive(Default)]
pub(super) struct Scratch {
    headers: HeaderMap,
    response_headers: HeaderMap,
    /// How many entries have named a client behind their peer.
    pub forwarded: u64,
}

/// All that the policies read.
pub(super) fn fields_read_by<'p>(policies: impl Iterator<Item = &'p Policy>) -> Wants {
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
            ]);
        }
    }
    if needs.contains(&Need::Body) {
        needs.push(Need::Header("content-type".into()));
    }
    Wants::new(needs)
}

impl Scratch {
    #[inline]
    pub(super) fn describe<T>(
        &mut self,
        entry: &Entry<'_>,
        wants: &Wants,
        then: impl FnOnce(&Request<'_>, &Past<'_>) -> T,
    ) -> T {
        let Self { headers, response_headers, forwarded } = self;
        [&mut *headers, response_headers]
            .into_iter()
            .filter(|map| !map.is_empty())
            .for_each(HeaderMap::clear);
        let (mut method, mut host, mut target, mut attrs) = (None, None, None, Vec::new());
        let (mut body, mut cost, mut duration) = (&[][..], None, None);
        for (need, value) in entry.parts(wants) {
            match need {
                Some(Need::Method | Need::Target) if !wants.has_reader_of_line => {}
                Some(Need::Method) => method = Some(lossy(value)),
                Some(Need::Host) => host = Some(lossy(value)),
                Some(Need::Target) => target = Some(lossy(value)),
                Some(Need::Body) => body = value,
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
        let may_have_form = is_challenge && method.as_deref() == Some("POST");
        let mut request = Request::new().headers(headers).body(body).streaming(may_have_form);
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
        let report =
            status.map_or(Report::Untold, |status| Report::Response(status, response_headers));
        then(&request, &Past { time: entry.time, duration: duration.unwrap_or(0), report })
    }
}

/// No server would have taken a value that is not valid.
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
