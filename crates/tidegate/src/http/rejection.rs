//! Why a request gets no decision, or no answer from the site.

use http::StatusCode;
use tidegate_core::request::RequestError;

/// Why a request gets no decision, or no answer from the site.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    /// The status to answer with.
    pub status: StatusCode,
    /// What to tell the client, starting in lower case and with no full stop.
    pub message: String,
}

impl Rejection {
    /// Returns a rejection with this `status` and `message`.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }
}

impl From<RequestError> for Rejection {
    fn from(error: RequestError) -> Self {
        Self::new(error.status(), error.to_string())
    }
}
