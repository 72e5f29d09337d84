//! The dashboard's static files. They contain no data, so they are served without a token. The page
//! sends the token with each API call and uses no cookie, so other sites cannot forge calls.

use http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, StatusCode};
use tidegate::http::Audience;

use crate::listen::Request;
use crate::reply::{self, HTML, Response};

/// The content security policy: the page may load and call only its own origin.
const SAME_ORIGIN_ONLY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),*) => { [$((concat!("/dashboard/", $name), include_str!($name))),*] };
}

/// The path and the content of each script and style sheet.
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

/// Returns the dashboard file that `request` asks for, or `None` if it asks for something else.
pub(super) fn respond(request: &Request) -> Option<Response> {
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
    let security_headers = [
        (CONTENT_SECURITY_POLICY, SAME_ORIGIN_ONLY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
    ];
    response
        .headers_mut()
        .extend(security_headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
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
