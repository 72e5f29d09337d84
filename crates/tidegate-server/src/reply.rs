//! Responses, and those that Tidegate makes itself.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{ALLOW, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use tidegate::http::{Audience, Rejection};
pub(crate) use tidegate::http::{HTML, JSON};

use crate::http_error::HttpError;
pub(crate) use crate::reply_body::Body;

pub(crate) type Response = http::Response<Body>;

/// Why a call was not carried out.
#[derive(Serialize, JsonSchema)]
#[serde(rename = "Error")]
pub(crate) struct ErrorReply {
    error: Cow<'static, str>,
}

/// Builds a response with a buffered body, marked so that no cache stores it.
pub(crate) fn whole(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response {
    tidegate::http::whole(status, content_type, body).map(Body::Whole)
}

/// Builds a JSON response, marked so that no cache stores it.
pub(crate) fn json(status: StatusCode, value: &impl Serialize) -> Response {
    whole(status, JSON, serde_json::to_vec(value).expect("replies have only string keys"))
}

impl HttpError {
    /// Builds the response for a site's client, in the format that `audience` understands.
    pub(crate) fn to_response(&self, audience: Audience) -> Response {
        self.to_page(audience).map(Body::Whole)
    }

    /// Builds the response of [`to_response`](Self::to_response), with its body as bytes.
    pub(crate) fn to_page(&self, audience: Audience) -> http::Response<Bytes> {
        let rejection = Rejection::new(self.status, self.message.clone());
        audience.rejection(&Rejection { is_busy: self.is_busy, ..rejection })
    }

    /// Builds the response for a caller of a JSON API: `{"error": "..."}`.
    pub(crate) fn into_json(self) -> Response {
        let mut response = json(self.status, &ErrorReply { error: self.message });
        if let Some(allow) = self.allow {
            response.headers_mut().insert(ALLOW, allow);
        }
        if self.is_busy {
            response.headers_mut().insert(RETRY_AFTER, Rejection::BUSY_WAIT_SECONDS.into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
