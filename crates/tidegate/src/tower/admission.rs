//! Deciding whether a request may go to the service, with as much of its body as the rules need.

use std::error::Error;

use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use tidegate_core::decide::{BodyNeed, BodyPlan, LocalTicket, Verdict};
use tidegate_core::request::{ParsedBody, Request, RequestError};

use super::body::Body;
use super::options::Options;
use super::watch::{BodyWatch, LateDecisions, Stop};
use crate::engine::{Attempt, Caller};
use crate::http::{BodyMemory, Rejection, read_body};

const NO_ADDRESS: &str = "a rule needs the client's address, and the server gives the limiter none: \
                          see TidegateLayer::new";

/// A request that may go to the service. Its body may still stop it.
pub(super) struct Admitted<B> {
    pub attempt: Attempt,
    pub body: Body<B>,
    pub late: LateDecisions,
}

/// A body that keeps its part of the budget until the service has dropped it.
struct ReservedBytes {
    bytes: Bytes,
    _memory: Box<dyn BodyMemory>,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Decides a request if that needs neither its body nor any wait, and otherwise returns `None`.
/// What the request has reserved goes into `ticket`.
#[inline(always)]
pub(super) fn admit_now(
    options: &Options,
    head: &Parts,
    has_body: bool,
    ticket: &mut Option<LocalTicket>,
) -> Option<Result<Verdict, RequestError>> {
    let engine = options.limiter.engine();
    if !engine.with_policy(|policy| engine.never_waits(policy)) {
        return None;
    }
    let supplied = options.supplied_for(head);
    let request = supplied.request(head, has_body);
    if has_body && engine.body_plan(&request).need != BodyNeed::No {
        return None;
    }
    engine.decide_unless_waiting(&request, Caller::Settles, |decision| {
        *ticket = LocalTicket::of(decision)
    })
}

/// Decides a request. It reads the `body` whole if a rule needs that, and watches it as it streams
/// if a rule only might.
pub(super) async fn admit<B>(options: &Options, head: &Parts, body: B) -> Result<Admitted<B>, Stop>
where
    B: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    let engine = options.limiter.engine();
    let supplied = options.supplied_for(head);
    let has_body = !body.is_end_stream();
    let request = supplied.request(head, has_body);
    let body_plan = if has_body { engine.body_plan(&request) } else { BodyPlan::default() };

    if body_plan.need.is_met_by_reading(
        &head.headers,
        body.size_hint().exact(),
        options.body_limits.size,
    ) {
        return Box::pin(admit_with_body(options, head, request, body)).await;
    }

    let attempt = unless_stopped(options, head, Attempt::start(engine, &request).await)?;
    let scanner = (body_plan.need != BodyNeed::No).then(|| body_plan.scanner(&request)).flatten();
    let (watch, late) = scanner.map(|scanner| BodyWatch::new(engine, &request, scanner)).unzip();
    Ok(Admitted { attempt, body: Body::watched(body, watch), late: late.unwrap_or_default() })
}

/// Reads the whole `body` of a request, and then decides it.
async fn admit_with_body<B>(
    options: &Options,
    head: &Parts,
    request: Request<'_>,
    body: B,
) -> Result<Admitted<B>, Stop>
where
    B: http_body::Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>>,
{
    let mut memory = (options.body_memory)(head);
    let bytes = match read_body(body, options.body_limits, &mut *memory).await {
        Ok(bytes) => bytes,
        Err(rejection) => return Err(Box::pin(count_unread(options, &request, rejection)).await),
    };
    let engine = options.limiter.engine();
    let request = request.body(&bytes);
    // The policy or the records may have changed while the body was arriving.
    let parsed = engine.parse_body(&request);
    if !memory.reserve(parsed.as_ref().map_or(0, |parsed| parsed.size())) {
        return Err(Stop::Rejected(Rejection::busy()));
    }
    let with_parsed = parsed.as_ref().map(|parsed| request.with_parsed_body(parsed));
    let request = with_parsed.as_ref().unwrap_or(&request);
    if let Some(observe) = &options.on_body {
        observe(head, request);
    }
    let attempt = Attempt::start(engine, request).await;
    let attempt = unless_stopped(options, head, attempt)?;
    let body = Bytes::from_owner(ReservedBytes { bytes: bytes.clone(), _memory: memory });
    Ok(Admitted { attempt, body: body.into(), late: LateDecisions::default() })
}

/// Counts a request whose body was too large, slow or broken. It gets its `rejection`, unless its
/// client is over a limit.
async fn count_unread(options: &Options, request: &Request<'_>, rejection: Rejection) -> Stop {
    if rejection.status.is_client_error() {
        let unread = ParsedBody::unread();
        let verdict =
            options.limiter.check_unreserved_at_once(&request.with_parsed_body(&unread)).await;
        if let Some(refusal) = verdict.ok().filter(|verdict| !verdict.is_allowed()) {
            return Stop::Refused(Box::new(refusal));
        }
    }
    Stop::Rejected(rejection)
}

/// Returns the attempt if its request may go on.
pub(super) fn unless_stopped(
    options: &Options,
    head: &Parts,
    attempt: Result<Attempt, RequestError>,
) -> Result<Attempt, Stop> {
    let attempt = attempt.map_err(|error| Stop::Rejected(error.into()))?;
    let is_enforced =
        |name| options.limiter.policy().rule(name).is_some_and(|rule| !rule.is_shadow());
    if options.peer.is_none()
        && attempt.verdict.skipped().any(is_enforced)
        && options.peer_of(head).is_none()
    {
        return Err(Stop::Rejected(Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, NO_ADDRESS)));
    }
    if attempt.verdict.is_allowed() {
        Ok(attempt)
    } else {
        Err(Stop::Refused(Box::new(attempt.verdict)))
    }
}
