//! Why a request is rejected as malformed, and the limits that it must keep to.

/// How many different values of one key a request may be charged under.
pub(crate) const MAX_VALUES: usize = 8;
/// How many counters one request may meet. It bounds the work of an atomic step.
pub(crate) const MAX_CHARGES: usize = 2_048;

/// Why a request is rejected as malformed. Answer it with [`status`](Self::status).
///
/// The request still counts under the rules that it matches, with its address in place of a key
/// that could not be read. Once one of those limits is used up, such a request gets a refusal
/// instead of this error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// A rule's key has too many different values in the request. The client must send fewer.
    #[error("the key {key} has more than {} different values", MAX_VALUES)]
    TooManyValues {
        /// The key, as the policy writes it.
        key: String,
    },
    /// The request needs more counters than one atomic step allows. Make fewer rules match it.
    #[error("the request meets more than {} counters", MAX_CHARGES)]
    TooManyCharges,
    /// A rule's key is in the body, and the body does not parse. A more lenient site might find a
    /// key there that the rule never saw, so the client must send a valid body.
    #[error("the request body is not valid {format}: {cause}")]
    MalformedBody {
        /// What the body claims to be.
        format: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// A rule's key is in the body, and the body is compressed or in an unusual character set. The
    /// client must send plain UTF-8.
    #[error("the request body must be plain UTF-8, with no Content-Encoding")]
    EncodedBody,
    /// A rule depends on a field that a site may take from the body, and the body could hide it.
    /// The client must avoid what `cause` describes.
    #[error(
        "a rule depends on the field {field}, which cannot be read from the request body: {cause}"
    )]
    HiddenField {
        /// The field's name.
        field: String,
        /// Why it cannot be read.
        cause: &'static str,
    },
    /// A rule needs the body, and the front end could not read all of it. The client must send a
    /// smaller body, or send it faster.
    #[error("the request body could not be read")]
    UnreadBody,
    /// A field in a streamed body brings the request under a rule whose key is in the body. The
    /// client must send a `Content-Length`, and a body small enough to be read whole.
    #[error(
        "a rule for this request reads a key from its body, which must have a Content-Length and be small enough to be read whole"
    )]
    LateField,
}

impl RequestError {
    /// Returns the HTTP status with which to answer the request.
    pub fn status(&self) -> http::StatusCode {
        match self {
            Self::EncodedBody => http::StatusCode::UNSUPPORTED_MEDIA_TYPE,
            _ => http::StatusCode::BAD_REQUEST,
        }
    }
}
