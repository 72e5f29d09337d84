//! Why a request gets no decision, or no answer from the site.

use http::StatusCode;
use tidegate_core::request::RequestError;
use tidegate_core::units::Size;

/// Why a request gets no decision, or no answer from the site.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    /// The status to answer with.
    pub status: StatusCode,
    /// What to tell the client, starting in lower case and with no full stop.
    pub message: String,
    /// Whether the server has no room for the request. The answer then has a `Retry-After`.
    pub is_busy: bool,
    /// The largest size that a body may have, if the request's is larger.
    pub size_limit: Option<Size>,
}

impl Rejection {
    /// How long a client is asked to wait when the server is busy.
    pub const BUSY_WAIT_SECONDS: u32 = 1;

    /// Returns a rejection with this `status` and `message`.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), is_busy: false, size_limit: None }
    }

    /// Returns the rejection of a request that the server has no room for.
    pub fn busy() -> Self {
        let message = "the server has no room for this request just now";
        Self { is_busy: true, ..Self::new(StatusCode::SERVICE_UNAVAILABLE, message) }
    }
}

impl From<RequestError> for Rejection {
    fn from(error: RequestError) -> Self {
        Self::new(error.status(), error.to_string())
    }
}
