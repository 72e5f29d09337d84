//! Forward-auth: a proxy in front describes each request in headers, and asks whether to pass it.
//!
//! Every other header is the client's own, and so is any query, so neither may steer anything.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use tidegate::Verdict;
use tidegate_core::answer::{Audience, Language};
use tidegate_core::request::parse_address;

use crate::body::Body;
use crate::gate::Gate;
use crate::guard;
use crate::http_error::Fault;
use crate::listen::Request;
use crate::reply::{self, Response};

const TOKEN: HeaderName = HeaderName::from_static("tidegate-token");
const STATUS: HeaderName = HeaderName::from_static("tidegate-status");
const MESSAGE: HeaderName = HeaderName::from_static("tidegate-message");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Caller {
    /// Traefik and Caddy pass a refusal on as it is.
    Relaying,
    /// `auth_request` knows only 2xx, 401 and 403, and drops the body.
    Nginx,
}

impl Caller {
    pub(super) fn at(path: &str) -> Option<Self> {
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
    pub(super) async fn respond(&self, caller: Caller, request: Request, peer: IpAddr) -> Response {
        if request.method() != Method::GET {
            return Fault::wrong_method("GET").into_json();
        }
        let mut headers = request.into_parts().0.headers;
        if let Err(fault) = self.admit_proxy(&mut headers, peer) {
            self.gate.notice_rejected_proxy(peer, &fault);
            return fault.into_json();
        }
        let decided = self.decide_forwarded(&headers, peer).await;
        match (decided, caller) {
            (Ok(verdict), _) if verdict.is_allowed() => allow(&verdict),
            (Ok(verdict), Caller::Relaying) => Audience::of(&headers)
                .refusal(&verdict, &self.gate.limiter.policy())
                .map(Body::Whole),
            (Ok(verdict), Caller::Nginx) => {
                let mut response =
                    refuse_to_nginx(verdict.status(), &Language::of(&headers).refusal(&verdict));
                verdict.write_headers(response.headers_mut());
                response
            }
            (Err(fault), Caller::Relaying) => fault.tell(Audience::of(&headers)),
            (Err(fault), Caller::Nginx) => refuse_to_nginx(fault.status, &fault.cause),
        }
    }

    /// The client's `Authorization` may be a key, so the listener's token has a header of its own.
    fn admit_proxy(&self, headers: &mut HeaderMap, peer: IpAddr) -> Result<(), Fault> {
        let policy = self.gate.limiter.policy();
        guard::admit(policy.api.as_ref(), peer, |token| {
            headers.remove(TOKEN).is_some_and(|given| guard::is_token(given.as_bytes(), token))
                || (guard::bears(headers, token) && headers.remove(AUTHORIZATION).is_some())
        })
        .map_err(|fault| match fault.status {
            StatusCode::UNAUTHORIZED => {
                Fault::new(fault.status, "the proxy's Tidegate-Token header is missing or wrong")
            }
            _ => fault,
        })?;
        if headers.get("x-forwarded-uri").is_none_or(|target| target.is_empty()) {
            return Err(Fault::bad_request(
                "forward-auth needs the request's path and query in X-Forwarded-Uri",
            ));
        }
        // The client's Origin passes through, so a page that has rebound its name is told by Host.
        let is_open = self.address.ip().is_loopback()
            && policy.api.as_ref().is_some_and(|api| api.token.is_none());
        let host = || Authority::try_from(headers.get(HOST)?.as_bytes()).ok();
        let is_rebound = |host: Authority| {
            host.port_u16() == Some(self.address.port())
                && host.host() != "localhost"
                && parse_address(host.host()).is_none()
        };
        match is_open && host().is_some_and(is_rebound) {
            true => Err(Fault::new(
                StatusCode::FORBIDDEN,
                "call this listener by its address or as localhost, or give it a token",
            )),
            false => Ok(()),
        }
    }

    async fn decide_forwarded(
        &self,
        headers: &HeaderMap,
        caller: IpAddr,
    ) -> Result<Verdict, Fault> {
        let [target, method, host] = [
            forwarded(headers, "x-forwarded-uri")?,
            forwarded(headers, "x-forwarded-method")?,
            forwarded(headers, "x-forwarded-host")?,
        ];
        let target = target.unwrap_or_default();
        // The last entry is the proxy's own word on its peer. From there `[clients]` applies.
        let last = headers
            .get_all("x-forwarded-for")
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
        let has_more = || {
            headers.get_all("x-forwarded-for").iter().any(|line| line.as_bytes().contains(&b','))
        };
        if has_more() && !policy.clients.trusted_proxies.contains(peer) {
            self.gate.notice_untrusted(&policy, peer, headers);
        }

        let request = tidegate::Request::new()
            .ip(peer)
            .path(&target)
            .headers(headers)
            .method(method.as_deref().unwrap_or("GET"));
        let request = host.as_deref().into_iter().fold(request, tidegate::Request::host);
        let verdict = self.gate.limiter.check_unreserved(&request).await?;
        self.gate.notice_shadows(&verdict);
        Ok(verdict)
    }
}

fn forwarded<'h>(
    headers: &'h HeaderMap,
    name: &'static str,
) -> Result<Option<Cow<'h, str>>, Fault> {
    let mut values = headers.get_all(name).iter().filter(|value| !value.is_empty());
    match (values.next(), values.next()) {
        (only, None) => Ok(only.map(|value| String::from_utf8_lossy(value.as_bytes()))),
        _ => Err(Fault::bad_request(format!("{name} is given twice"))),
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

/// With no body, since nginx keeps a connection only after a response that has none.
fn with_status(sent: StatusCode, meant: StatusCode) -> Response {
    let mut response = reply::whole(sent, "text/plain", Bytes::new());
    response.headers_mut().insert(STATUS, meant.as_u16().into());
    response
}
