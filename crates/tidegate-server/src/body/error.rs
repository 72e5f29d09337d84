//! Why a body could not be read to its end.

use http::StatusCode;

use crate::http_error::HttpError;

/// Why a body could not be read to its end. The sender must send it again.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BodyError {
    #[error("body did not arrive in time")]
    Stalled,
    #[error("body is broken: {0}")]
    Broken(Box<dyn std::error::Error + Send + Sync>),
}

impl BodyError {
    /// Returns the error for a client whose request body failed in this way.
    pub(crate) fn to_http_error(&self) -> HttpError {
        let status = if matches!(self, Self::Stalled) {
            StatusCode::REQUEST_TIMEOUT
        } else {
            StatusCode::BAD_REQUEST
        };
        HttpError::new(status, format!("the request {self}"))
    }
}
