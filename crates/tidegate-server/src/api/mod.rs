//! The API listener: decisions for programs in any language.

mod check;
mod forward_auth;
mod report;
mod spec;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::{Method, StatusCode};
use tidegate_core::units::Size;

use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::reply::{self, Response};
use crate::{guard, json, probes};
pub use check::RequestDescription;
pub(crate) use check::RequestFields;
use forward_auth::{ForwardAuth, FrontProxy};
pub use spec::document;

const MAX_BODY: Size = Size(1 << 20);

/// The handler of the API listener.
pub(crate) struct Api {
    gate: Arc<Gate>,
    address: SocketAddr,
}

impl Api {
    pub(crate) fn new(gate: Arc<Gate>, address: SocketAddr) -> Self {
        Self { gate, address }
    }

    async fn route(&self, request: Request, peer: IpAddr) -> Result<Response, HttpError> {
        if let Some(response) = probes::respond(&self.gate, &request, peer) {
            return Ok(response);
        }
        if let Some(front_proxy) = FrontProxy::for_path(request.uri().path()) {
            let forward_auth = ForwardAuth { gate: &self.gate, address: self.address };
            return Ok(forward_auth.respond(front_proxy, request, peer).await);
        }
        guard::admit(self.gate.settings.load().api.as_ref(), peer, |token| {
            guard::has_bearer_token(request.headers(), token)
        })?;
        guard::refuse_foreign_origin(request.headers(), self.address)?;
        match (request.method(), request.uri().path()) {
            (&Method::POST, "/v1/check") => self.check(request).await,
            (&Method::POST, "/v1/report") => {
                let body = json::read_body(request, MAX_BODY).await?;
                Ok(reply::json(StatusCode::OK, &report::report(&self.gate.limiter, &body).await?))
            }
            (&Method::GET, "/openapi.json") => Ok(reply::json(StatusCode::OK, &spec::document())),
            (_, "/v1/check" | "/v1/report") => Err(HttpError::wrong_method("POST")),
            _ => Err(HttpError::new(
                StatusCode::NOT_FOUND,
                "there is nothing here; decisions are at POST /v1/check",
            )),
        }
    }

    async fn check(&self, request: Request) -> Result<Response, HttpError> {
        let body = json::read_body(request, MAX_BODY).await?;
        let described: RequestDescription<'_> = json::parse(&body)?;
        let verdict = described.check(&self.gate.limiter).await?;
        let mut response = reply::json(verdict.status(), &verdict);
        verdict.write_headers(response.headers_mut());
        response.headers_mut().extend(verdict.flagged_header());
        self.gate.log_shadow_refusal(&verdict);
        Ok(response)
    }
}

impl Handler for Api {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        self.route(request, peer.address).await.unwrap_or_else(HttpError::into_json)
    }
}
