//! The API listener: decisions for programs in any language.

mod check;
mod report;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::{Method, StatusCode};
use tidegate_core::policy::ApiSettings;

use crate::gate::Gate;
use crate::reply::{self, Fault, Response};
use crate::server::{Handler, Request};
use crate::{guard, probes};
use check::Described;

pub(crate) struct Api {
    gate: Arc<Gate>,
    settings: ApiSettings,
    address: SocketAddr,
}

impl Api {
    pub(crate) fn new(gate: Arc<Gate>, settings: ApiSettings, address: SocketAddr) -> Self {
        Self { gate, settings, address }
    }

    async fn route(&self, request: Request, peer: IpAddr) -> Result<Response, Fault> {
        if let Some(response) = probes::answer(&self.gate, request.uri().path()) {
            return Ok(response);
        }
        if !self.settings.admits(peer) {
            return Err(Fault::new(
                StatusCode::FORBIDDEN,
                format!("{peer} is not in this listener's allow_from"),
            ));
        }
        if self.settings.token.as_ref().is_some_and(|token| !guard::bears(request.headers(), token))
        {
            return Err(guard::unauthorized());
        }
        guard::refuse_foreign_origin(request.headers(), self.address)?;
        match (request.method(), request.uri().path()) {
            (&Method::POST, "/v1/check") => self.check(request).await,
            (&Method::POST, "/v1/report") => {
                report::report(&self.gate.limiter, &guard::json_body(request).await?).await
            }
            (_, "/v1/check" | "/v1/report") => Err(Fault::wrong_method("POST")),
            _ => Err(Fault::new(
                StatusCode::NOT_FOUND,
                "there is nothing here; decisions are at POST /v1/check",
            )),
        }
    }

    async fn check(&self, request: Request) -> Result<Response, Fault> {
        let body = guard::json_body(request).await?;
        let described: Described<'_> = guard::parse(&body)?;
        let verdict = self.gate.limiter.check(&described.request()).await?;
        let mut response = reply::json(verdict.status(), &verdict);
        verdict.write_headers(response.headers_mut());
        Ok(response)
    }
}

impl Handler for Api {
    async fn handle(&self, request: Request, peer: IpAddr) -> Response {
        self.route(request, peer).await.unwrap_or_else(Fault::into_json)
    }
}
