//! `/metrics`, in Prometheus's text format, and the listener that serves only that.

mod collect;
mod family;

use std::sync::Arc;

use http::StatusCode;
use prometheus::TextEncoder;

use crate::gate::Gate;
use crate::http_error::HttpError;
use crate::listen::{Handler, Peer, Request};
use crate::probes;
use crate::reply::{self, Response};

pub(crate) const PATH: &str = "/metrics";
const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The handler of the metrics listener.
pub(crate) struct Metrics(pub Arc<Gate>);

impl Handler for Metrics {
    async fn handle(&self, request: Request, peer: &Peer) -> Response {
        match request.uri().path() {
            PATH => respond(&self.0),
            _ => probes::respond(&self.0, &request, peer.address).unwrap_or_else(|| {
                HttpError::new(StatusCode::NOT_FOUND, "there is nothing here; see /metrics")
                    .into_json()
            }),
        }
    }
}

/// Builds the response to a scrape.
pub(crate) fn respond(gate: &Gate) -> Response {
    let mut families = collect::families(gate);
    // The encoder rejects a family with no series, as that of the rules is when there are none.
    families.retain(|family| !family.get_metric().is_empty());
    let text =
        TextEncoder.encode_to_string(&families).expect("each family has a name and a series");
    reply::whole(StatusCode::OK, CONTENT_TYPE, text)
}
