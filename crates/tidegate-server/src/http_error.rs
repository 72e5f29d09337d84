//! The error that becomes an HTTP error response.

use std::borrow::Cow;

use http::{HeaderValue, StatusCode};
use tidegate::{Error, RequestError};

/// Why a request could not be decided, or got no response from the upstream.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    pub(crate) status: StatusCode,
    pub(crate) cause: Cow<'static, str>,
    /// The `Allow` header of a 405 response.
    pub(crate) allow: Option<HeaderValue>,
}

impl Fault {
    pub(crate) fn new(status: StatusCode, cause: impl Into<Cow<'static, str>>) -> Self {
        Self { status, cause: cause.into(), allow: None }
    }

    pub(crate) fn bad_request(cause: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }

    pub(crate) fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the gate is stopping")
    }

    pub(crate) fn wrong_method(allow: &str) -> Self {
        Self {
            allow: allow.parse().ok(),
            ..Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("use {allow}"))
        }
    }
}

impl From<RequestError> for Fault {
    fn from(error: RequestError) -> Self {
        Self::new(error.status(), error.to_string())
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Request(error) => error.status(),
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::AlreadySettled => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error.to_string())
    }
}
