//! Checks who may call a listener: by address, by token and by origin.

use std::net::{IpAddr, SocketAddr};

use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;
use tidegate_core::policy::Secret;

use crate::config::ApiSettings;
use crate::http_error::HttpError;

/// Returns whether `headers` have `Authorization: Bearer` with this token.
pub(crate) fn has_bearer_token(headers: &HeaderMap, token: &Secret) -> bool {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case(b"bearer ") && is_token(given, token)
    })
}

/// Compares `given` with `token` in constant time.
pub(crate) fn is_token(given: &[u8], token: &Secret) -> bool {
    given.trim_ascii().ct_eq(token.reveal().as_bytes()).into()
}

/// Checks a caller's address and token. Pass the current policy's `settings`, so that a reload can
/// revoke a token.
pub(crate) fn admit<const PORT: u16>(
    settings: Option<&ApiSettings<PORT>>,
    peer: IpAddr,
    has_token: impl FnOnce(&Secret) -> bool,
) -> Result<(), HttpError> {
    let settings = settings.ok_or_else(HttpError::stopping)?;
    if !settings.admits(peer) {
        return Err(HttpError::new(
            StatusCode::FORBIDDEN,
            format!("{peer} is not in this listener's allow_from"),
        ));
    }
    if settings.token.as_ref().is_none_or(has_token) { Ok(()) } else { Err(unauthorized()) }
}

pub(crate) fn unauthorized() -> HttpError {
    HttpError::new(StatusCode::UNAUTHORIZED, "the bearer token is missing or wrong")
}

/// Rejects a call from a web page of another origin. The listener's own origin comes from its
/// address, since an attacker controls `Host` through DNS rebinding.
pub(crate) fn refuse_foreign_origin(headers: &HeaderMap, own: SocketAddr) -> Result<(), HttpError> {
    let is_own = |origin: &[u8]| {
        origin == format!("http://{own}").as_bytes()
            || origin == format!("http://localhost:{}", own.port()).as_bytes()
    };
    if headers.get_all(ORIGIN).iter().all(|origin| is_own(origin.as_bytes())) {
        Ok(())
    } else {
        Err(HttpError::new(
            StatusCode::FORBIDDEN,
            "a web page of another Origin may not call this API",
        ))
    }
}

/// Returns whether a page is calling the host that served it, under any name. DNS rebinding passes
/// this check, so use it only where a token is required too.
pub(crate) fn is_same_origin(headers: &HeaderMap) -> bool {
    let origin = headers.get(ORIGIN).and_then(|origin| origin.to_str().ok()?.split_once("://"));
    origin.is_some_and(|(_, host)| headers.get(HOST).is_some_and(|own| own == host))
        || headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin")
}
