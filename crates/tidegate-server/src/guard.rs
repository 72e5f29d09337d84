//! What a caller of a JSON API must get right before its request is looked at.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use subtle::ConstantTimeEq;
use tidegate_core::policy::{ApiSettings, Secret};
use tidegate_core::units::Size;

use crate::body;
use crate::http_error::Fault;
use crate::listen::{Request, Timeouts};
use crate::reply::JSON;

pub(crate) fn bears(headers: &HeaderMap, token: &Secret) -> bool {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case(b"bearer ") && is_token(given, token)
    })
}

pub(crate) fn is_token(given: &[u8], token: &Secret) -> bool {
    given.trim_ascii().ct_eq(token.reveal().as_bytes()).into()
}

/// `settings` are those of the policy in force, so that a reload can revoke a token.
pub(crate) fn admit<const PORT: u16>(
    settings: Option<&ApiSettings<PORT>>,
    peer: IpAddr,
    has_token: impl FnOnce(&Secret) -> bool,
) -> Result<(), Fault> {
    let settings = settings.ok_or_else(Fault::stopping)?;
    if !settings.admits(peer) {
        return Err(Fault::new(
            StatusCode::FORBIDDEN,
            format!("{peer} is not in this listener's allow_from"),
        ));
    }
    if settings.token.as_ref().is_none_or(has_token) { Ok(()) } else { Err(unauthorized()) }
}

pub(crate) fn unauthorized() -> Fault {
    Fault::new(StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong")
}

/// The listener's own origin is told by its address, not by `Host`, which DNS rebinding controls.
pub(crate) fn refuse_foreign_origin(headers: &HeaderMap, own: SocketAddr) -> Result<(), Fault> {
    let is_own = |origin: &[u8]| {
        origin == format!("http://{own}").as_bytes()
            || origin == format!("http://localhost:{}", own.port()).as_bytes()
    };
    match headers.get_all(ORIGIN).iter().all(|origin| is_own(origin.as_bytes())) {
        true => Ok(()),
        false => Err(Fault::new(
            StatusCode::FORBIDDEN,
            "a web page of another Origin may not call this API",
        )),
    }
}

/// Whether a page calls the host that it came from, under any name. That is enough only where a
/// token is needed too, which a page that has rebound its name lacks.
pub(crate) fn is_same_origin(headers: &HeaderMap) -> bool {
    let origin = headers.get(ORIGIN).and_then(|origin| origin.to_str().ok()?.split_once("://"));
    origin.is_some_and(|(_, host)| headers.get(HOST).is_some_and(|own| own == host))
        || headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin")
}

/// A browser sends this content type to another site only after asking, and is never told yes.
pub(crate) async fn json_body(request: Request, cap: Size) -> Result<Bytes, Fault> {
    let content_type = request
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().split(|byte| *byte == b';').next());
    if !content_type.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(JSON.as_bytes())) {
        return Err(Fault::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send `Content-Type: application/json`",
        ));
    }
    body::read(request.into_body(), cap, Timeouts::default().client).await
}

pub(crate) fn parse<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, Fault> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(Fault::bad_request("the body must be a JSON object"));
    }
    serde_json::from_slice(body).map_err(|error| {
        // Tracking the field is slow, so it is done only to explain a failure.
        let tracked = serde_path_to_error::deserialize::<_, T>(
            &mut serde_json::Deserializer::from_slice(body),
        );
        let mut cause = tracked.err().filter(|_| error.is_data()).map_or_else(
            || format!("the body is not valid JSON: {error}"),
            |error| match error.path().to_string() {
                path if path.len() > 100 => error.inner().to_string(),
                _ => error.to_string(),
            },
        );
        cause = cause.replace("expected u64", "expected a whole number, 0 or more");
        cause.truncate(cause.floor_char_boundary(400));
        Fault::bad_request(cause)
    })
}
