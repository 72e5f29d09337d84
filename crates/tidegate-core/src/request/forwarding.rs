//! The headers in which proxies describe a request to a site, and which a client must not set.

use super::names::is_header_named;

/// The headers, besides `X-Forwarded-*`, from which sites take the client's address, host or
/// scheme.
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

/// The headers that replace a request's path. Symfony and IIS route by the first three, and
/// gunicorn by the last two if a local proxy sends them.
const REROUTING: [&str; 5] =
    ["x-original-url", "x-original-uri", "x-rewrite-url", "script-name", "path-info"];

/// Returns whether a header's lower-case `name` is one of Tidegate's own, in any spelling.
#[inline]
pub fn is_tidegate_header(name: &str) -> bool {
    starts_with(name, "tidegate-")
}

/// Returns whether a response header's lower-case `name` is one that a site sends to the gate, and
/// that the client must not see. `Tidegate-Reference` is passed on, since it comes from another
/// gate's refusal and is meant for the client.
#[inline]
pub fn stays_behind_the_gate(name: &str) -> bool {
    is_tidegate_header(name) && name != "tidegate-reference"
}

/// Returns whether a header's lower-case `name` says who the client is or how it connected.
#[inline]
pub fn is_forwarding_header(name: &str) -> bool {
    starts_with(name, "x-forwarded-") || FORWARDING.iter().any(|known| is_header_named(name, known))
}

/// Returns whether a header's lower-case `name` is one by which some frameworks route, in place of
/// the request's path.
#[inline]
pub fn is_rerouting_header(name: &str) -> bool {
    REROUTING.iter().any(|known| is_header_named(name, known))
}

#[inline]
fn starts_with(name: &str, prefix: &str) -> bool {
    name.get(..prefix.len()).is_some_and(|start| is_header_named(start, prefix))
}
