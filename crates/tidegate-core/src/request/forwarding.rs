//! The headers in which proxies describe a request to a site, and which a client must not set.

use super::text::is_header_named;

/// Sites take the client's address, host or scheme from these, as they do from `X-Forwarded-*`.
const FORWARDING: [&str; 16] = [
    "forwarded",
    "forwarded-for",
    "x-forwarded",
    "x-real-ip",
    "client-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "fastly-client-ip",
    "cloudfront-viewer-address",
    "x-envoy-external-address",
    "x-original-forwarded-for",
    "x-original-host",
    "x-url-scheme",
    "front-end-https",
];

/// Symfony and IIS route by the first three, and gunicorn by the last two if a local proxy sends them.
const REROUTING: [&str; 5] =
    ["x-original-url", "x-original-uri", "x-rewrite-url", "script-name", "path-info"];

/// Whether a header in lower case is one of Tidegate's own, in any spelling.
#[inline]
pub fn is_tidegate_header(name: &str) -> bool {
    starts_with(name, "tidegate-")
}

/// Whether a response header in lower case is one in which a site talks to the gate. The code on
/// the refusal of another gate behind this one is for the client.
#[inline]
pub fn stays_behind_the_gate(name: &str) -> bool {
    is_tidegate_header(name) && name != "tidegate-reference"
}

/// Whether a header in lower case says who the client is or how it connected, in any spelling.
#[inline]
pub fn is_forwarding_header(name: &str) -> bool {
    starts_with(name, "x-forwarded-") || FORWARDING.iter().any(|known| is_header_named(name, known))
}

/// Whether some frameworks route by a header in lower case, in place of the request's path.
#[inline]
pub fn is_rerouting_header(name: &str) -> bool {
    REROUTING.iter().any(|known| is_header_named(name, known))
}

#[inline]
fn starts_with(name: &str, prefix: &str) -> bool {
    name.get(..prefix.len()).is_some_and(|start| is_header_named(start, prefix))
}
