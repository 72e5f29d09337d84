//! The one view of a request that every front end makes, and how its parts are read.

mod address;
mod body;
pub(crate) mod credentials;
pub(crate) mod facts;
pub mod forwarding;
mod owned;
mod parsed_body;
pub(crate) mod path;
pub(crate) mod route;
pub(crate) mod scanner;
pub(crate) mod text;

use std::net::IpAddr;

use http::HeaderMap;
use smallvec::SmallVec;

pub(crate) use address::Listing;
pub use address::{AddressSet, Clients, Range, counted_address, parse_address};
pub use owned::OwnedRequest;
pub use parsed_body::ParsedBody;
pub use scanner::{Field, FieldScanner};
pub use text::{is_header_named, lossless_text, printable};

/// What Tidegate needs to know of a request. Every part is optional.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Request<'a> {
    pub(crate) peer: Option<IpAddr>,
    pub(crate) method: Option<&'a str>,
    pub(crate) host: Option<&'a str>,
    pub(crate) target: Option<&'a str>,
    pub(crate) headers: Option<&'a HeaderMap>,
    pub(crate) attrs: SmallVec<[(&'a str, &'a str); 2]>,
    pub(crate) body: &'a [u8],
    /// What rules read of the body. They see nothing else of it.
    pub(crate) parsed_body: Option<&'a ParsedBody>,
    pub(crate) streaming: bool,
    pub(crate) cost: Option<u64>,
    pub(crate) attr_costs: &'a [(&'a str, u64)],
    pub(crate) zero_must_fit: bool,
}

/// Why a request is turned away as malformed. Answer it with [`status`](Self::status).
///
/// It still counts under the rules that it matches, with its address in place of a key that could
/// not be read. Once one of them is used up, such a request gets a refusal instead of this error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// A rule's key came with more different values than a request may be charged under.
    #[error("the key {key} has more than {} different values", crate::key::MAX_VALUES)]
    TooManyValues {
        /// The key, as the policy writes it.
        key: String,
    },
    /// The request meets more counters than one atomic step takes.
    #[error("the request meets more than {} counters", crate::decide::plan::MAX_CHARGES)]
    TooManyCharges,
    /// A rule's key is in the body, and the body does not parse. A more lenient site might find
    /// a key there that the rule never saw.
    #[error("the request body is not valid {format}: {cause}")]
    MalformedBody {
        /// What the body claims to be.
        format: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// A rule's key is in the body, and the body is compressed or in an unusual character set.
    #[error("the request body must be plain UTF-8, with no Content-Encoding")]
    EncodedBody,
    /// A rule depends on a field that a site may take from the body, and the body could hide it.
    #[error(
        "a rule depends on the field {field}, which cannot be read from the request body: {cause}"
    )]
    HiddenField {
        /// The field's name.
        field: String,
        /// Why it cannot be read.
        cause: &'static str,
    },
    /// A rule needs the body, and the front end could not read it whole.
    #[error("the request body could not be read")]
    UnreadBody,
    /// A field in a streamed body brings the request under a rule whose key is in the body.
    #[error(
        "a rule for this request reads a key from its body, which must have a Content-Length and be small enough to be read whole"
    )]
    LateField,
}

impl<'a> Request<'a> {
    /// A request of which nothing is known yet.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// The address that the request came from. If that is a trusted proxy, the client's address
    /// is read from the headers.
    #[inline]
    pub fn ip(mut self, peer: impl Into<IpAddr>) -> Self {
        self.peer = Some(peer.into());
        self
    }

    /// The method, in any case.
    #[inline]
    pub fn method(mut self, method: &'a str) -> Self {
        self.method = Some(method);
        self
    }

    /// The host, with or without a port. The default is the `Host` header.
    #[inline]
    pub fn host(mut self, host: &'a str) -> Self {
        self.host = Some(host);
        self
    }

    /// The path and query as they were sent, such as `/login?user=alice`, or a whole URL.
    #[inline]
    pub fn path(mut self, target: &'a str) -> Self {
        self.target = Some(target);
        self
    }

    /// The headers.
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

    /// The whole body, for `form` and `json` keys.
    #[inline]
    pub fn body(mut self, body: &'a [u8]) -> Self {
        self.body = body;
        self
    }

    /// A copy in which rules find what has been read of the body.
    #[doc(hidden)]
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
        }
    }

    /// Whether the body has yet to be parsed.
    #[doc(hidden)]
    #[inline]
    pub fn has_unparsed_body(&self) -> bool {
        !self.body.is_empty() && self.parsed_body.is_none()
    }

    /// Says whether it has a body that is not being passed.
    #[doc(hidden)]
    #[inline]
    pub fn streaming(mut self, streaming: bool) -> Self {
        self.streaming = streaming;
        self
    }

    /// What the request costs: under the rules with `true_cost` if it meets any, and otherwise
    /// under every rule. Cost 0 looks without charging, and passes.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        self.cost = Some(cost);
        self
    }

    /// Costs as Envoy's descriptors give them: for the rules that read these attrs, and for the
    /// `others`. Here 0 charges nothing, but is refused when nothing is left.
    #[doc(hidden)]
    pub fn attr_costs(mut self, costs: &'a [(&'a str, u64)], others: Option<u64>) -> Self {
        (self.attr_costs, self.cost, self.zero_must_fit) = (costs, others, true);
        self
    }
}

impl RequestError {
    /// The status to answer with.
    pub fn status(&self) -> http::StatusCode {
        match self {
            Self::EncodedBody => http::StatusCode::UNSUPPORTED_MEDIA_TYPE,
            _ => http::StatusCode::BAD_REQUEST,
        }
    }
}

/// The path of a request's target, as `match` spells it.
pub fn normal_path(target: &str) -> std::borrow::Cow<'_, str> {
    path::NormalPath::new(path::Target::parse(target).path).path
}
