//! `/healthz` and `/readyz`.

use http::StatusCode;
use serde_json::json;

use crate::gate::Gate;
use crate::reply::{self, Response};

/// Store trouble goes in the body: as a failure, one outage would take every node out of service.
pub(crate) fn answer(gate: &Gate, path: &str) -> Option<Response> {
    match path {
        "/healthz" => Some(reply::json(StatusCode::OK, &json!({ "alive": true }))),
        "/readyz" => {
            let ready = !gate.is_draining();
            let health = gate.limiter.health();
            let store = health.outage.as_deref().unwrap_or("ok");
            let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            Some(reply::json(
                status,
                &json!({ "ready": ready, "store": store, "warnings": gate.warnings(&health) }),
            ))
        }
        _ => None,
    }
}
