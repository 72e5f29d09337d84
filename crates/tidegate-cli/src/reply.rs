//! The responses that Tidegate makes itself.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{ALLOW, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use tidegate::{Error, RequestError};
use tidegate_core::answer;
use tidegate_core::answer::Audience;
pub(crate) use tidegate_core::answer::{HTML, JSON, page, wait_in_words};

use crate::body::Body;

pub(crate) type Response = http::Response<Body>;

/// Why a request gets no decision, or no answer from the site.
#[derive(Debug)]
pub(crate) struct Fault {
    pub status: StatusCode,
    pub cause: Cow<'static, str>,
    allow: Option<HeaderValue>,
}

/// Why a call was not carried out.
#[derive(Serialize, JsonSchema)]
#[serde(rename = "Error")]
pub(crate) struct ErrorReply {
    error: Cow<'static, str>,
}

/// A response that no cache may keep.
pub(crate) fn whole(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response {
    answer::whole(status, content_type, body).map(Body::Whole)
}

pub(crate) fn json(status: StatusCode, value: &impl Serialize) -> Response {
    whole(status, JSON, serde_json::to_vec(value).expect("replies have only string keys"))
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

    /// As a site's clients are answered.
    pub(crate) fn tell(&self, audience: Audience) -> Response {
        audience.fault(self.status, &self.cause).map(Body::Whole)
    }

    /// As the APIs answer.
    pub(crate) fn into_json(self) -> Response {
        let mut response = json(self.status, &ErrorReply { error: self.cause });
        if let Some(allow) = self.allow {
            response.headers_mut().insert(ALLOW, allow);
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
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
