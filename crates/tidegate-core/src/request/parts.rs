//! The description of a request that every front end builds.

use std::net::IpAddr;

use http::HeaderMap;
use smallvec::SmallVec;

use super::parsed_body::ParsedBody;

/// The parts of a request that rules can read. Every part is optional.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Request<'a> {
    pub(crate) peer: Option<IpAddr>,
    pub(crate) method: Option<&'a str>,
    pub(crate) host: Option<&'a str>,
    pub(crate) target: Option<&'a str>,
    pub(crate) headers: Option<&'a HeaderMap>,
    pub(crate) attrs: SmallVec<(&'a str, &'a str), 2>,
    pub(crate) body: &'a [u8],
    /// The keys and fields found in the body. Rules read the body only through this.
    pub(crate) parsed_body: Option<&'a ParsedBody>,
    /// Whether there is a body that is not in `body`.
    pub(crate) streaming: bool,
    pub(crate) cost: Option<u64>,
    pub(crate) attr_costs: &'a [(&'a str, u64)],
    /// Whether a cost of 0 is refused when nothing is left of a limit.
    pub(crate) zero_must_fit: bool,
    /// Whether it comes from the gate's access log, which has stand-ins for secrets.
    pub(crate) is_redacted: bool,
}

impl<'a> Request<'a> {
    /// Creates a request with no parts set.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the address that the request came from. If that is a trusted proxy, the client's
    /// address is read from the headers.
    #[inline]
    pub fn ip(mut self, peer: impl Into<IpAddr>) -> Self {
        self.peer = Some(peer.into());
        self
    }

    /// Sets the method, in any case.
    #[inline]
    pub fn method(mut self, method: &'a str) -> Self {
        self.method = Some(method);
        self
    }

    /// Sets the host, with or without a port. The default is the `Host` header.
    #[inline]
    pub fn host(mut self, host: &'a str) -> Self {
        self.host = Some(host);
        self
    }

    /// Sets the path and query as they were sent, such as `/login?user=alice`. A whole URL works
    /// too.
    #[inline]
    pub fn path(mut self, target: &'a str) -> Self {
        self.target = Some(target);
        self
    }

    /// Sets the request's headers.
    #[inline]
    pub fn headers(mut self, headers: &'a HeaderMap) -> Self {
        self.headers = Some(headers);
        self
    }

    /// Adds a value that the program knows, such as the user or the plan, as `attr.NAME`.
    #[inline]
    pub fn attr(mut self, name: &'a str, value: &'a str) -> Self {
        self.attrs.push((name, value));
        self
    }

    /// Sets the whole body, for `form` and `json` keys.
    #[inline]
    pub fn body(mut self, body: &'a [u8]) -> Self {
        self.body = body;
        self
    }

    /// Returns a copy of the request in which rules read the body's keys and fields from `parsed`.
    /// Front ends use this to parse a body once, or as it streams.
    pub fn with_parsed_body<'b>(&'b self, parsed: &'b ParsedBody) -> Request<'b> {
        let Self {
            peer,
            method,
            host,
            target,
            headers,
            body,
            streaming,
            cost,
            attr_costs,
            zero_must_fit,
            is_redacted,
            ..
        } = *self;
        let attrs = self.attrs.iter().copied().collect();
        let parsed_body = Some(parsed);
        Request {
            peer,
            method,
            host,
            target,
            headers,
            attrs,
            body,
            parsed_body,
            streaming,
            cost,
            attr_costs,
            zero_must_fit,
            is_redacted,
        }
    }

    /// Returns whether the request has a [`body`](Self::body) that has not been parsed yet.
    #[inline]
    pub fn has_unparsed_body(&self) -> bool {
        !self.body.is_empty() && self.parsed_body.is_none()
    }

    /// Says whether the request has a body that is passed on as it arrives, and so is not given to
    /// [`body`](Self::body).
    #[inline]
    pub fn streaming(mut self, streaming: bool) -> Self {
        self.streaming = streaming;
        self
    }

    /// Says whether the request comes from the gate's access log, in which a stand-in for a value
    /// tells which patterns that value matched. Never set it for a live request.
    pub fn redacted(mut self, is_redacted: bool) -> Self {
        self.is_redacted = is_redacted;
        self
    }

    /// Sets what the request costs. The cost applies to the rules with `true_cost` if the request
    /// matches any, and otherwise to every rule. A request that costs 0 is not charged, and passes.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = Some(cost);
        self
    }

    /// Sets a cost for the rules that read each attr in `costs`, as Envoy's descriptors do.
    /// `others` is the cost under all other rules.
    ///
    /// Unlike with [`cost`](Self::cost), a cost of 0 is refused when nothing is left of a limit.
    pub fn attr_costs(mut self, costs: &'a [(&'a str, u64)], others: Option<u64>) -> Self {
        self.attr_costs = costs;
        self.cost = others;
        self.zero_must_fit = true;
        self
    }
}
