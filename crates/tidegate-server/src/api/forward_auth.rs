//! Forward-auth: a proxy in front describes each request in headers, and asks whether to pass it.
//!
//! The client controls the query and every other header, so those must not select any behaviour.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use tidegate::Verdict;
use tidegate::http::{Audience, Language};
use tidegate_core::request::parse_address;

use crate::gate::Gate;
use crate::guard;
use crate::http_error::HttpError;
use crate::listen::Request;
use crate::reply::{self, Body, Response};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
const TOKEN: HeaderName = HeaderName::from_static("tidegate-token");
const STATUS: HeaderName = HeaderName::from_static("tidegate-status");
const MESSAGE: HeaderName = HeaderName::from_static("tidegate-message");

/// The kind of proxy that calls, which determines how a refusal is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FrontProxy {
    /// Traefik and Caddy pass a refusal on to the client unchanged.
    Relaying,
    /// nginx's `auth_request` accepts only 2xx, 401 and 403, and drops the body.
    Nginx,
}

impl FrontProxy {
    pub(super) fn for_path(path: &str) -> Option<Self> {
        match path {
            "/forward-auth" => Some(Self::Relaying),
            "/forward-auth/nginx" => Some(Self::Nginx),
            _ => None,
        }
    }
}

/// The forward-auth endpoints of the API listener.
pub(super) struct ForwardAuth<'g> {
    pub gate: &'g Gate,
    /// The address of the API listener.
    pub address: SocketAddr,
}

impl ForwardAuth<'_> {
    pub(super) async fn respond(
        &self,
        caller: FrontProxy,
        request: Request,
        peer: IpAddr,
    ) -> Response {
        if request.method() != Method::GET {
            return HttpError::wrong_method("GET").into_json();
        }
        let mut headers = request.into_parts().0.headers;
        if let Err(error) = self.admit_proxy(&mut headers, peer) {
            self.gate.log_rejected_proxy(peer, &error);
            return error.into_json();
        }
        let decided = self.decide_forwarded(&headers, peer).await;
        match (decided, caller) {
            (Ok(verdict), _) if verdict.is_allowed() => allow(&verdict),
            (Ok(verdict), FrontProxy::Relaying) => Audience::of(&headers)
                .refusal(&verdict, &self.gate.limiter.policy())
                .map(Body::Whole),
            (Ok(verdict), FrontProxy::Nginx) => {
                let mut response =
                    refuse_to_nginx(verdict.status(), &Language::of(&headers).refusal(&verdict));
                verdict.write_headers(response.headers_mut());
                response
            }
            (Err(error), FrontProxy::Relaying) => error.to_response(Audience::of(&headers)),
            (Err(error), FrontProxy::Nginx) => refuse_to_nginx(error.status, &error.message),
        }
    }

    /// Checks that the calling proxy may use this listener, and removes its token from `headers`.
    /// The token has its own header, since the client's `Authorization` may be a rule's key.
    fn admit_proxy(&self, headers: &mut HeaderMap, peer: IpAddr) -> Result<(), HttpError> {
        let server = self.gate.settings.load();
        guard::admit(server.api.as_ref(), peer, |token| {
            headers.remove(TOKEN).is_some_and(|given| guard::is_token(given.as_bytes(), token))
                || (guard::has_bearer_token(headers, token)
                    && headers.remove(AUTHORIZATION).is_some())
        })
        .map_err(|error| match error.status {
            StatusCode::UNAUTHORIZED => HttpError::new(
                error.status,
                "the proxy's Tidegate-Token header is missing or wrong",
            ),
            _ => error,
        })?;
        if headers.get(FORWARDED_URI).is_none_or(|target| target.is_empty()) {
            return Err(HttpError::bad_request(
                "forward-auth needs the request's path and query in X-Forwarded-Uri",
            ));
        }
        // The proxy passes on the client's Origin, so DNS rebinding is detected from Host instead.
        let needs_no_token = self.address.ip().is_loopback()
            && server.api.as_ref().is_some_and(|api| api.token.is_none());
        let other_host =
            headers.get(HOST).filter(|host| !host.as_bytes().starts_with(b"127.0.0.1:"));
        let host = || Authority::try_from(other_host?.as_bytes()).ok();
        let is_rebound = |host: Authority| {
            host.port_u16() == Some(self.address.port())
                && host.host() != "localhost"
                && parse_address(host.host()).is_none()
        };
        if needs_no_token && host().is_some_and(is_rebound) {
            Err(HttpError::new(
                StatusCode::FORBIDDEN,
                "call this listener by its address or as localhost, or give it a token",
            ))
        } else {
            Ok(())
        }
    }

    async fn decide_forwarded(
        &self,
        headers: &HeaderMap,
        caller: IpAddr,
    ) -> Result<Verdict, HttpError> {
        let [target, method, host] = [
            forwarded(headers, FORWARDED_URI)?,
            forwarded(headers, FORWARDED_METHOD)?,
            forwarded(headers, FORWARDED_HOST)?,
        ];
        let target = target.unwrap_or_default();
        // The proxy wrote the last entry, which is its peer. `[clients]` applies to the rest.
        let last = headers
            .get_all(FORWARDED_FOR)
            .iter()
            .next_back()
            .and_then(|line| line.as_bytes().rsplit(|byte| *byte == b',').next());
        let peer = last.map(String::from_utf8_lossy).map_or(caller, |entry| {
            parse_address(&entry).unwrap_or_else(|| {
                self.gate.limiter.note_unreadable_address(&entry);
                caller
            })
        });

        let policy = self.gate.limiter.policy();
        let has_several_hops =
            || headers.get_all(FORWARDED_FOR).iter().any(|line| line.as_bytes().contains(&b','));
        if has_several_hops() && !policy.clients.trusted_proxies.contains(peer) {
            self.gate.warn_of_untrusted_peer(&policy, peer, headers);
        }

        let request = tidegate::Request::new()
            .ip(peer)
            .path(&target)
            .headers(headers)
            .method(method.as_deref().unwrap_or("GET"));
        let request = host.as_deref().into_iter().fold(request, tidegate::Request::host);
        let verdict = self.gate.limiter.check_unreserved(&request).await?;
        self.gate.log_shadow_refusal(&verdict);
        Ok(verdict)
    }
}

/// Returns the value of an `X-Forwarded-*` header, which must not be given twice.
fn forwarded(headers: &HeaderMap, name: HeaderName) -> Result<Option<Cow<'_, str>>, HttpError> {
    let mut values = headers.get_all(&name).iter().filter(|value| !value.is_empty());
    match (values.next(), values.next()) {
        (only, None) => Ok(only.map(|value| String::from_utf8_lossy(value.as_bytes()))),
        _ => Err(HttpError::bad_request(format!("{name} is given twice"))),
    }
}

fn allow(verdict: &Verdict) -> Response {
    let mut response = with_status(StatusCode::OK, StatusCode::OK);
    verdict.write_headers(response.headers_mut());
    response.headers_mut().extend(verdict.site_headers());
    response
}

fn refuse_to_nginx(status: StatusCode, message: &str) -> Response {
    let mut response = with_status(StatusCode::FORBIDDEN, status);
    response
        .headers_mut()
        .extend(HeaderValue::from_bytes(message.as_bytes()).ok().map(|message| (MESSAGE, message)));
    response
}

/// Builds a response with the status `sent`, and `intended` in `Tidegate-Status`. It has no body,
/// since nginx reuses a connection only after a response without one.
fn with_status(sent: StatusCode, intended: StatusCode) -> Response {
    let mut response = reply::whole(sent, "text/plain", Bytes::new());
    response.headers_mut().insert(STATUS, intended.as_u16().into());
    response
}
