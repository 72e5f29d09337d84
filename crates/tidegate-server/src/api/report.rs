//! `POST /v1/report`, with which an application says how a request ended.

use http::{HeaderMap, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tidegate::{Ending, Error, Limiter, Report, Ticket, Verdict};

use super::check::{Pairs, RequestDescription, RequestFields, headers};
use crate::http_error::HttpError;
use crate::json;

/// How a request ended. Without a ticket, the fields of a check say which request it was.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Reported {
    /// The ticket that `/v1/check` returned.
    ticket: Option<String>,
    /// `failure`, `success`, or `unanswered` if the request was never tried.
    outcome: Option<String>,
    /// The response's status, which can be given in place of `outcome`.
    #[schemars(range(min = 100, max = 999))]
    status: Option<u16>,
    /// The response's headers, which are used together with `status`.
    #[serde(default, deserialize_with = "headers")]
    #[schemars(with = "Option<Pairs>")]
    response_headers: HeaderMap,
    /// What the request really cost.
    cost: Option<u64>,
    #[serde(flatten)]
    #[schemars(with = "RequestFields")]
    request: Map<String, Value>,
}

/// The result of a report. If the failure used up the client's last chance, it also has the fields
/// of the refusal to send.
#[derive(Serialize, JsonSchema)]
pub(super) struct Settled {
    /// False if no rule was waiting for the outcome of this request.
    settled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    #[serde(flatten)]
    refusal: Option<Verdict>,
}

pub(super) async fn report(limiter: &Limiter, body: &[u8]) -> Result<Settled, HttpError> {
    let reported: Reported = json::parse(body)?;
    let refusal = match (&reported.ticket, reported.request.keys().next()) {
        (Some(ticket), None) => {
            let ticket: Ticket = ticket
                .parse()
                .map_err(|error| HttpError::bad_request(format!("ticket: {error}")))?;
            limiter
                .report(
                    &ticket,
                    reported
                        .ending(tidegate_core::settle::needs_outcome(&limiter.policy(), &ticket))?,
                )
                .await?
        }
        (None, Some(_)) => {
            let fields = Value::from(reported.request.clone()).to_string();
            let described: RequestDescription<'_> = json::parse(fields.as_bytes())?;
            match limiter
                .report_unreserved(&described.request()?, reported.ending(reported.cost.is_none())?)
                .await
            {
                Err(Error::NotFound(note)) => {
                    return Ok(Settled { settled: false, note: Some(note), refusal: None });
                }
                settled => settled?,
            }
        }
        (Some(_), Some(field)) => {
            return Err(HttpError::bad_request(format!("unknown field `{field}` beside a ticket")));
        }
        (None, None) => {
            return Err(HttpError::bad_request(
                "give the `ticket`, or else the fields of the request",
            ));
        }
    };
    Ok(Settled { settled: true, note: None, refusal })
}

impl Reported {
    fn ending(&self, needs_outcome: bool) -> Result<Ending<'_>, HttpError> {
        let outcome = self.outcome.as_ref().map(|outcome| outcome.trim().to_ascii_lowercase());
        let report = match (outcome.as_deref(), self.status.map(StatusCode::from_u16)) {
            (Some("failure"), None) => Report::Failure,
            (Some("success"), None) => Report::Success,
            (Some("unanswered"), None) => Report::Unanswered,
            (None, Some(Ok(status))) => Report::Response(status, &self.response_headers),
            (None, Some(Err(_))) => {
                return Err(HttpError::bad_request("status: this is not an HTTP status"));
            }
            (None, None) if !needs_outcome => Report::Untold,
            _ => {
                return Err(HttpError::bad_request(
                    "give either `outcome`, as \"failure\", \"success\" or \"unanswered\", or the response's `status`",
                ));
            }
        };
        Ok(self.cost.map_or(report.into(), |cost| report.costing(cost)))
    }
}
