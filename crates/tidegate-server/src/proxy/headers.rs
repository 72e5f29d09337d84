//! The headers that change as a message passes the proxy.

use std::net::IpAddr;

use bytes::Bytes;
use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE, VIA,
};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version};
use hyper::body::Body as _;
use smallvec::SmallVec;
use tidegate::Verdict;
use tidegate_core::request::forwarding::{
    is_forwarding_header, is_rerouting_header, is_tidegate_header,
};
use tidegate_core::request::{Clients, is_header_named};

use crate::address_text::push_address;
use crate::body::OutgoingBody;
use crate::http_error::HttpError;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
/// How many headers the gate usually adds to a request.
const ADDED_HEADERS: usize = 5;

/// How a request reached the gate.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    pub peer: IpAddr,
    pub client: IpAddr,
    /// The address from which the rules find the same client, with as little work as possible.
    pub address_for_rules: IpAddr,
    /// Whether the peer is one of the policy's trusted proxies.
    pub is_trusted: bool,
    /// Whether the peer is or may be a proxy, whose connection carries other clients' requests too.
    pub is_shared: bool,
    /// Whether the connection uses TLS.
    pub secure: bool,
}

impl Hop {
    /// Works out who sent a request, and removes the headers that its sender may not set. Neither
    /// the rules nor the site then see them.
    pub(super) fn admit(
        clients: &Clients,
        peer: IpAddr,
        secure: bool,
        headers: &mut HeaderMap,
    ) -> Self {
        let is_trusted = clients.trusted_proxies.contains(peer);
        let client = clients.client(peer, Some(headers));
        let mut is_shared = is_trusted;
        let mut forged = Vec::new();
        for name in headers.keys() {
            let text = name.as_str();
            let is_forwarding =
                is_forwarding_header(text) || is_header_named(text, clients.header.as_str());
            is_shared |= is_forwarding || name == VIA;
            // A proxy writes its own headers with dashes, and passes other spellings on unchecked.
            let is_proxys_own =
                || is_trusted && (name == clients.header || !text.contains(['_', '.']));
            if (is_forwarding && !is_proxys_own())
                || is_tidegate_header(text)
                || is_rerouting_header(text)
            {
                forged.push(name.clone());
            }
        }
        for name in forged {
            headers.remove(name);
        }
        let address_for_rules =
            if client != peer && clients.trusted_proxies.contains(client) { peer } else { client };
        Self { peer, client, address_for_rules, is_trusted, is_shared, secure }
    }
}

/// Leaves exactly one valid `Host` header, so that the rules and the site see the same host.
pub(super) fn normalize_host(head: &mut Parts) -> Result<(), HttpError> {
    if let Some(authority) = head.uri.authority() {
        let host = authority.as_str().rsplit('@').next().unwrap_or_default();
        head.headers.insert(HOST, value(host));
    }
    let mut hosts = head.headers.get_all(HOST).iter();
    let is_valid = |host: &[u8]| {
        !host.iter().any(|byte| b"@,".contains(byte)) && Authority::try_from(host).is_ok()
    };
    match (hosts.next(), hosts.next()) {
        (Some(host), None) if is_valid(host.as_bytes()) => Ok(()),
        (None, _) if head.version <= Version::HTTP_10 => Ok(()),
        _ => Err(HttpError::bad_request("a request needs exactly one valid Host header")),
    }
}

/// Returns whether the request asks to upgrade to WebSocket. No other upgrade is forwarded, since
/// requests after an upgrade to `h2c` would not be counted.
pub(super) fn wants_websocket(head: &Parts) -> bool {
    head.method == Method::GET
        && head.version == Version::HTTP_11
        && has_token(&head.headers, &UPGRADE, "websocket")
        && has_token(&head.headers, &CONNECTION, "upgrade")
}

/// Rewrites a request's headers before it is forwarded to the site.
pub(super) fn for_upstream(
    head: &mut Parts,
    hop: &Hop,
    verdict: &Verdict,
    body: &OutgoingBody,
    websocket: bool,
) {
    let headers = &mut head.headers;
    let (chain, client) = address_values(headers, hop);
    let mut takes_trailers = false;
    if headers.keys().any(|name| is_hop_by_hop(name) || name == EXPECT) {
        takes_trailers = has_token(headers, &TE, "trailers");
        drop_hop_by_hop(headers);
        headers.remove(EXPECT);
    }

    headers.reserve(ADDED_HEADERS);
    headers.insert(REAL_IP, client);
    headers.insert(FORWARDED_FOR, chain);
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static(if hop.secure {
        "https"
    } else {
        "http"
    }));
    if let Some(host) = headers.get(HOST).cloned() {
        headers.entry(FORWARDED_HOST).or_insert(host);
    }
    for (name, value) in verdict.site_headers() {
        headers.insert(name, value);
    }
    // HTTP/2 lets a client split its cookies; HTTP/1.1 does not.
    if head.version == Version::HTTP_2 && headers.contains_key(COOKIE) {
        headers.insert(COOKIE, bytes(joined(headers, &COOKIE, b"; ")));
    }
    // Over HTTP/2 a body needs no header to announce it.
    if !body.is_end_stream() && body.size_hint().exact().is_none() {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if websocket {
        switch_to_websocket(headers);
    } else if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.insert(CONNECTION, HeaderValue::from_static("te"));
    }
    head.version = Version::HTTP_11;
}

/// Rewrites the headers of a response before it is sent to the client.
pub(super) fn for_client(headers: &mut HeaderMap, websocket: bool) {
    drop_hop_by_hop(headers);
    if websocket {
        switch_to_websocket(headers);
    }
}

/// Removes the headers that `Connection` names. The site will not get them, so the rules must not
/// see them either.
pub(super) fn remove_connection_options(headers: &mut HeaderMap) {
    for name in connection_options(headers) {
        if ![UPGRADE, TE, CONNECTION, FORWARDED_FOR].contains(&name) {
            headers.remove(name);
        }
    }
}

/// Returns the header names that `Connection` lists, apart from `Host`.
fn connection_options(headers: &HeaderMap) -> Vec<HeaderName> {
    let mut names = Vec::new();
    let is_usual = |text: &[u8]| {
        text.eq_ignore_ascii_case(b"keep-alive") || text.eq_ignore_ascii_case(b"close")
    };
    if !headers.get_all(CONNECTION).iter().all(|line| is_usual(line.as_bytes())) {
        let options = tokens(headers, &CONNECTION).filter(|token| !is_usual(token));
        names.extend(options.flat_map(HeaderName::from_bytes).filter(|name| name != HOST));
    }
    names
}

/// Returns the values of `X-Forwarded-For` and `X-Real-IP` for the site. They share one buffer.
fn address_values(headers: &HeaderMap, hop: &Hop) -> (HeaderValue, HeaderValue) {
    let mut buffer = Vec::with_capacity(64);
    if hop.is_trusted {
        for line in headers.get_all(FORWARDED_FOR).iter().filter(|line| !line.is_empty()) {
            buffer.extend_from_slice(line.as_bytes());
            buffer.extend_from_slice(b", ");
        }
    }
    push_address(&mut buffer, hop.peer);
    let chain_length = buffer.len();
    push_address(&mut buffer, hop.client);
    let mut chain = Bytes::from(buffer);
    let client = chain.split_off(chain_length);
    let value = |text| {
        HeaderValue::from_maybe_shared(text).expect("header values and addresses are printable")
    };
    (value(chain), value(client))
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let mut dropped: SmallVec<HeaderName, 4> = SmallVec::new();
    for name in headers.keys() {
        if is_hop_by_hop(name) {
            dropped.push(name.clone());
        }
    }
    if dropped.contains(&TRANSFER_ENCODING) {
        dropped.push(CONTENT_LENGTH);
    }
    if dropped.contains(&CONNECTION) {
        for name in connection_options(headers) {
            headers.remove(name);
        }
    }
    for name in &dropped {
        headers.remove(name);
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        *name,
        CONNECTION | TE | TRANSFER_ENCODING | UPGRADE | PROXY_AUTHENTICATE | PROXY_AUTHORIZATION
    ) || matches!(name.as_str(), "keep-alive" | "proxy-connection")
}

fn switch_to_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

fn tokens<'h>(
    headers: &'h HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'h [u8]> + use<'h> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|given| given.eq_ignore_ascii_case(token.as_bytes()))
}

fn joined(headers: &HeaderMap, name: &HeaderName, separator: &[u8]) -> Vec<u8> {
    headers.get_all(name).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(separator)
}

fn value(text: &str) -> HeaderValue {
    HeaderValue::from_str(text).expect("hosts and addresses are printable")
}

fn bytes(joined: Vec<u8>) -> HeaderValue {
    HeaderValue::try_from(joined).expect("header values joined are a header value")
}
