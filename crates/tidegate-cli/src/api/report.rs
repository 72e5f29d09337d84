//! `POST /v1/report`.

use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tidegate::{Error, Limiter, Report, Ticket, Verdict};

use super::check::{Described, headers};
use crate::guard;
use crate::reply::{self, Fault, Response};

/// Any other fields describe a request for which nothing was reserved.
#[derive(Deserialize)]
struct Reported {
    ticket: Option<String>,
    outcome: Option<String>,
    status: Option<u16>,
    #[serde(default, deserialize_with = "headers")]
    response_headers: HeaderMap,
    #[serde(flatten)]
    request: Map<String, Value>,
}

#[derive(Serialize)]
struct Settled {
    settled: bool,
    /// If the failure was a last chance.
    #[serde(flatten)]
    refusal: Option<Verdict>,
}

pub(super) async fn report(limiter: &Limiter, body: &[u8]) -> Result<Response, Fault> {
    let reported: Reported = guard::parse(body)?;
    if reported.request.contains_key("cost") {
        return Err(Fault::bad_request("a report takes no `cost`"));
    }
    let report = reported.report()?;
    let refusal = match (&reported.ticket, reported.request.keys().next()) {
        (Some(ticket), None) => {
            let ticket: Ticket =
                ticket.parse().map_err(|error| Fault::bad_request(format!("ticket: {error}")))?;
            limiter.report(&ticket, report).await?
        }
        (None, Some(_)) => {
            let fields = Value::from(reported.request.clone()).to_string();
            let described: Described<'_> = guard::parse(fields.as_bytes())?;
            match limiter.report_unreserved(&described.request(), report).await {
                Err(Error::NotFound(note)) => {
                    return Ok(reply::json(
                        StatusCode::OK,
                        &json!({ "settled": false, "note": note }),
                    ));
                }
                settled => settled?,
            }
        }
        (Some(_), Some(field)) => {
            return Err(Fault::bad_request(format!("unknown field `{field}` beside a ticket")));
        }
        (None, None) => {
            return Err(Fault::bad_request("give the `ticket`, or else the fields of the request"));
        }
    };
    Ok(reply::json(StatusCode::OK, &Settled { settled: true, refusal }))
}

impl Reported {
    fn report(&self) -> Result<Report<'_>, Fault> {
        let outcome = self.outcome.as_ref().map(|outcome| outcome.trim().to_ascii_lowercase());
        match (outcome.as_deref(), self.status.map(StatusCode::from_u16)) {
            (Some("failure"), None) => Ok(Report::Failure),
            (Some("success"), None) => Ok(Report::Success),
            (Some("unanswered"), None) => Ok(Report::Unanswered),
            (None, Some(Ok(status))) => Ok(Report::Response(status, &self.response_headers)),
            (None, Some(Err(_))) => Err(Fault::bad_request("status: this is not an HTTP status")),
            _ => Err(Fault::bad_request(
                "give either `outcome`, as \"failure\", \"success\" or \"unanswered\", or the response's `status`",
            )),
        }
    }
}
