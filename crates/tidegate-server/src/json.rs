//! Reads and parses the JSON bodies of API calls.

use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::Deserialize;
use tidegate_core::units::Size;

use crate::body;
use crate::capacity::Timeouts;
use crate::http_error::HttpError;
use crate::listen::Request;
use crate::reply::JSON;

/// Buffers a body that is declared as JSON. Browsers send that content type to another site only
/// after a CORS preflight, which the gate never grants.
pub(crate) async fn read_body(request: Request, max_size: Size) -> Result<Bytes, HttpError> {
    let content_type = request
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().split(|byte| *byte == b';').next());
    if !content_type.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(JSON.as_bytes())) {
        return Err(HttpError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send `Content-Type: application/json`",
        ));
    }
    body::read(request.into_body(), max_size, Timeouts::default().client).await
}

/// Parses a JSON object. An error names the field that is wrong.
pub(crate) fn parse<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, HttpError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(HttpError::bad_request("the body must be a JSON object"));
    }
    serde_json::from_slice(body).map_err(|error| {
        // Tracking the field is slow, so it is done only to explain a failure.
        let tracked = serde_path_to_error::deserialize::<_, T>(
            &mut serde_json::Deserializer::from_slice(body),
        );
        let mut message = tracked.err().filter(|_| error.is_data()).map_or_else(
            || format!("the body is not valid JSON: {error}"),
            |error| match error.path().to_string() {
                path if path.len() > 100 => error.inner().to_string(),
                _ => error.to_string(),
            },
        );
        message = message.replace("expected u64", "expected a whole number, 0 or more");
        message.truncate(message.floor_char_boundary(400));
        HttpError::bad_request(message)
    })
}
