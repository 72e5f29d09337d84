//! The dashboard's files. They hold no data, so they need no token: the page sends one with each call.
//! With no cookie, there is nothing for another site to ride on.

use http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, StatusCode};
use tidegate_core::answer::Audience;

use crate::listen::Request;
use crate::reply::{self, HTML, Response};

const ONLY_ITSELF: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),*) => { [$((concat!("/dashboard/", $name), include_str!($name))),*] };
}

const FILES: [(&str, &str); 13] = files!(
    "style.css",
    "main.js",
    "api.js",
    "dom.js",
    "words.js",
    "chinese.js",
    "chart.js",
    "actions.js",
    "overview.js",
    "client.js",
    "rules.js",
    "lists.js",
    "nodes.js"
);

pub(super) fn answer(request: &Request) -> Option<Response> {
    let (content_type, text) = match request.uri().path() {
        _ if request.method() != Method::GET => return None,
        "/" if Audience::of(request.headers()) != Audience::Program => {
            (HTML, include_str!("index.html"))
        }
        path => {
            let (_, text) = FILES.iter().find(|(known, _)| *known == path)?;
            (
                if path.ends_with(".css") {
                    "text/css; charset=utf-8"
                } else {
                    "text/javascript; charset=utf-8"
                },
                *text,
            )
        }
    };
    let mut response = reply::whole(StatusCode::OK, content_type, text);
    let guards = [
        (CONTENT_SECURITY_POLICY, ONLY_ITSELF),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
    ];
    response
        .headers_mut()
        .extend(guards.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Some(response)
}

/// Returns a link that opens the dashboard at `origin`, signed in with `token`.
///
/// The token is in the fragment, which browsers do not send, so it appears in no access log.
pub fn link(origin: &str, token: &str) -> String {
    format!(
        "{}/#token={}",
        origin.trim_end_matches('/'),
        form_urlencoded::byte_serialize(token.as_bytes()).collect::<String>()
    )
}
