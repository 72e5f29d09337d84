//! The field names and paths to which web frameworks give a special meaning.

/// The query or form field with which a request overrides its method.
pub(crate) const METHOD_FIELD: &str = "_method";

/// The value assumed for [`METHOD_FIELD`] when a body could hide it. It matches every method.
pub(crate) const ANY_METHOD: &str = "*";

/// The query or form field that RFC 6750 allows in place of `Authorization: Bearer`.
pub(crate) const TOKEN_FIELD: &str = "access_token";

/// What WordPress's REST paths start with.
pub(crate) const REST_PREFIX: &str = "/wp-json";

/// The query or form field in which WordPress also takes a REST path.
pub(crate) const REST_FIELD: &str = "rest_route";

/// The headers in which a request names a method.
pub const METHOD_HEADERS: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];
