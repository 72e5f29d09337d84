//! `/healthz` and `/readyz`.

use std::net::IpAddr;

use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use crate::gate::Gate;
use crate::http_error::Fault;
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

/// Store trouble goes in the body: as a failure, one outage would take every node out of service.
pub(crate) fn answer(gate: &Gate, request: &Request, peer: IpAddr) -> Option<Response> {
    // HAProxy probes with OPTIONS.
    let only_asks = matches!(*request.method(), Method::GET | Method::HEAD | Method::OPTIONS);
    match request.uri().path() {
        "/healthz" | "/readyz" if !only_asks => Some(Fault::wrong_method("GET").into_json()),
        "/healthz" => Some(reply::json(StatusCode::OK, &Alive { alive: true })),
        "/readyz" => {
            let (ready, health) = (!gate.is_draining(), gate.limiter.health());
            let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            // It needs no token, and the details name files and addresses.
            let (warnings, outage) = match peer.is_loopback() {
                true => (gate.warnings(&health), health.outage),
                false => (Vec::new(), health.outage.map(|_| "outage".into())),
            };
            Some(reply::json(
                status,
                &Ready { ready, store: outage.unwrap_or("ok".into()), warnings },
            ))
        }
        _ => None,
    }
}
