//! The responses that Tidegate makes itself.

use std::borrow::Cow;

use bytes::Bytes;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderName, HeaderValue, StatusCode};
use serde::Serialize;
use tidegate::{Error, RequestError};

use crate::body::Body;

pub(crate) type Response = http::Response<Body>;

pub(crate) const FLAGGED: HeaderName = HeaderName::from_static("tidegate-flagged");
pub(crate) const HTML: &str = "text/html; charset=utf-8";
pub(crate) const JSON: &str = "application/json";

/// Why a request gets no decision, or no answer from the site.
#[derive(Debug)]
pub(crate) struct Fault {
    pub status: StatusCode,
    pub cause: Cow<'static, str>,
    allow: Option<HeaderValue>,
}

/// A response that no cache may keep.
pub(crate) fn whole(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response {
    let mut response = Response::new(Body::Whole(body.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.reserve(8);
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(crate) fn json(status: StatusCode, value: &impl Serialize) -> Response {
    whole(status, JSON, serde_json::to_vec(value).expect("replies have only string keys"))
}

/// A small page. Both arguments are HTML, so text from elsewhere must be escaped first.
pub(crate) fn page(title: &str, content: &str) -> String {
    format!(include_str!("page.html"), title = title, content = content)
}

/// Rounds up, so that a retry at the time said passes.
pub(crate) fn wait_in_words(seconds: u64) -> String {
    let units = [(86_400, "day"), (3_600, "hour"), (60, "minute")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "second"));
    let number = seconds.div_ceil(length);
    format!("{number} {unit}{}", if number == 1 { "" } else { "s" })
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

    /// As the APIs answer.
    pub(crate) fn into_json(self) -> Response {
        let mut response = json(self.status, &serde_json::json!({ "error": self.cause }));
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
