//! `/healthz` and `/readyz`.

use std::net::IpAddr;

use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::Request;
use crate::reply::{self, Response};

#[derive(Serialize, JsonSchema)]
pub(crate) struct Alive {
    alive: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Ready {
    ready: bool,
    /// `ok`, or why the store cannot be used. Only loopback gets the cause, and the warnings.
    store: String,
    warnings: Vec<String>,
}

/// Answers a health probe, or returns `None` for any other path. A store outage is reported in the
/// body and not by the status, since it would otherwise take every node out of service.
pub(crate) fn respond(gate: &Gate, request: &Request, peer: IpAddr) -> Option<Response> {
    // HAProxy probes with OPTIONS.
    let is_read_only = matches!(*request.method(), Method::GET | Method::HEAD | Method::OPTIONS);
    match request.uri().path() {
        "/healthz" | "/readyz" if !is_read_only => Some(HttpError::wrong_method("GET").into_json()),
        "/healthz" => Some(reply::json(StatusCode::OK, &Alive { alive: true })),
        "/readyz" => {
            let ready = !gate.is_draining();
            let health = gate.limiter.health();
            let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            // Probes need no token, so details that name files and addresses go only to loopback.
            let (warnings, outage) = if peer.is_loopback() {
                (gate.warnings(&health), health.outage)
            } else {
                (Vec::new(), health.outage.map(|_| "outage".into()))
            };
            Some(reply::json(
                status,
                &Ready { ready, store: outage.unwrap_or("ok".into()), warnings },
            ))
        }
        _ => None,
    }
}
