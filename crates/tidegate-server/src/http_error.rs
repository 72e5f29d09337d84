//! The error that becomes an HTTP error response.

use std::borrow::Cow;

use http::{HeaderValue, StatusCode};
use tidegate::http::Rejection;
use tidegate::{Error, RequestError};

/// Why a request could not be served: the status and the message with which to answer it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct HttpError {
    pub(crate) status: StatusCode,
    pub(crate) message: Cow<'static, str>,
    /// The `Allow` header of a 405 response.
    pub(crate) allow: Option<HeaderValue>,
    /// Whether the gate has no room for the request, so that a retry may soon pass.
    pub(crate) is_busy: bool,
}

impl HttpError {
    pub(crate) fn new(status: StatusCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { status, message: message.into(), allow: None, is_busy: false }
    }

    pub(crate) fn bad_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// Returns the error for a request that arrives, or is cut short, while the gate shuts down.
    pub(crate) fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the gate is stopping")
    }

    /// Returns the error for a request that the gate has no room for.
    pub(crate) fn busy() -> Self {
        Rejection::busy().into()
    }

    /// Returns a 405 error. `allow` lists the accepted methods, such as `GET, POST`.
    pub(crate) fn wrong_method(allow: &str) -> Self {
        Self {
            allow: allow.parse().ok(),
            ..Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("use {allow}"))
        }
    }
}

impl From<Rejection> for HttpError {
    fn from(rejection: Rejection) -> Self {
        Self { is_busy: rejection.is_busy, ..Self::new(rejection.status, rejection.message) }
    }
}

impl From<RequestError> for HttpError {
    fn from(error: RequestError) -> Self {
        Self::new(error.status(), error.to_string())
    }
}

impl From<Error> for HttpError {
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
