//! What is logged of one request. Its line is written when the last part of the gate is done with it.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Instant, SystemTime};

use bytes::Bytes;
use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use hyper::body::{Frame, SizeHint};
use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tidegate::tower::NoSiteResponse;
use tidegate::{Limiter, Request, Verdict};
use tidegate_core::redact;
use tidegate_core::request::lossless_text;

use super::json_line::JsonMembers;
use super::queue::AccessLog;
use crate::body::BodyError;
use crate::reply::Body;

/// The status that is logged if the connection ends before the answer, as in nginx.
const CLIENT_HUNG_UP: u16 = 499;
/// Longer texts are cut, and further headers left out, so that one client cannot fill the log's queue.
const MAX_TARGET_BYTES: usize = 8 << 10;
const MAX_HEADER_BYTES: usize = 1 << 10;
const MAX_HEADERS: usize = 32;
/// The start of a line, with room for its time.
const LINE_START: &str = r#"{"time":"1970-01-01T00:00:00.000Z""#;
const TIME_OFFSET: usize = r#"{"time":""#.len();
const TIME_PRINTER: DateTimePrinter = DateTimePrinter::new().precision(Some(3));

/// The line of one request, while the request goes on.
pub(crate) struct Entry {
    log: Arc<AccessLog>,
    state: Mutex<State>,
}

struct State {
    line: JsonMembers,
    /// When the request was decided, or until then, when it had arrived.
    started: Instant,
    /// The same moment on the store's clock, in milliseconds since 1970, once that is known.
    time: Option<u64>,
    /// Whether any rule has `max_delay`.
    may_be_delayed: bool,
    outcome: Outcome,
    status: u16,
    sent_bytes: u64,
}

enum Outcome {
    /// The request has no verdict yet.
    Undecided,
    /// The rules could not read the request.
    Malformed,
    Decided(Verdict),
}

/// The body of a logged response, which counts its bytes.
pub(crate) struct LoggedBody {
    pub body: Body,
    pub entry: Arc<Entry>,
}

impl Entry {
    /// Begins the line of a request with this `head`, which the rules see as `request`.
    pub(crate) fn begin(
        log: &Arc<AccessLog>,
        limiter: &Limiter,
        client: IpAddr,
        head: &Parts,
        request: &Request<'_>,
    ) -> Arc<Self> {
        let mut line = JsonMembers(Vec::with_capacity(512));
        line.0.extend_from_slice(LINE_START.as_bytes());
        line.address("ip", client);
        line.text("method", shortened(head.method.as_str(), MAX_HEADER_BYTES));
        if let Some(host) = head.headers.get(HOST) {
            // Only a request that is rejected can still have a user and a password there.
            let host = host.as_bytes().rsplit(|byte| *byte == b'@').next().unwrap_or_default();
            line.text("host", shortened(&lossless_text(host), MAX_HEADER_BYTES));
        }
        let may_be_delayed = limiter.with_redactor(|redactor| {
            let redacted = redactor.head(request);
            line.text("path", shortened(&redacted.target, MAX_TARGET_BYTES));
            let headers = redacted.headers.iter().take(MAX_HEADERS);
            let mut headers: SmallVec<_, 4> =
                headers.map(|(name, value)| (*name, shortened(value, MAX_HEADER_BYTES))).collect();
            line.headers("headers", &mut headers);
            redactor.policy.can_delay()
        });
        let state = State {
            line,
            started: Instant::now(),
            time: None,
            may_be_delayed,
            outcome: Outcome::Undecided,
            status: CLIENT_HUNG_UP,
            sent_bytes: 0,
        };
        Arc::new(Self { log: log.clone(), state: Mutex::new(state) })
    }

    /// Returns how many bytes of memory the line takes so far.
    pub(crate) fn memory(&self) -> usize {
        self.state.lock().line.0.capacity()
    }

    /// Adds what the rules read in the body of `request`, which they are about to decide.
    pub(crate) fn note_body(&self, limiter: &Limiter, request: &Request<'_>) {
        let body = limiter.with_redactor(|redactor| redactor.body(request));
        let mut state = self.state.lock();
        state.started = Instant::now();
        if let Some(body) = body {
            state.line.text("body", shortened(&body, MAX_TARGET_BYTES));
        }
    }

    /// Records a `verdict`. A refusal may follow an admission, if the request was a last chance.
    pub(crate) fn note_verdict(&self, verdict: Verdict) {
        let mut state = self.state.lock();
        if matches!(state.outcome, Outcome::Undecided)
            && let Some(time) = verdict.decided_at()
        {
            if state.may_be_delayed {
                let delay = state.started.elapsed();
                state.line.number("delayed_ms", delay.as_millis() as u64);
            }
            state.time = Some(time);
            state.started = Instant::now();
        }
        state.outcome = Outcome::Decided(verdict);
    }

    /// Records that the rules could not read the request.
    pub(crate) fn note_malformed(&self) {
        let mut state = self.state.lock();
        if matches!(state.outcome, Outcome::Undecided) {
            state.outcome = Outcome::Malformed;
        }
    }

    /// Adds the site's own response, with the headers that rules read.
    pub(crate) fn note_site_response(
        &self,
        limiter: &Limiter,
        status: StatusCode,
        headers: &HeaderMap,
    ) {
        let mut state = self.state.lock();
        state.line.json("upstream_status", status.as_str());
        state.note_upstream_time();
        limiter.with_redactor(|redactor| {
            let mut headers = redact::response_headers(redactor.policy, headers);
            if !headers.is_empty() {
                state.line.headers("response_headers", &mut headers);
            }
        });
    }

    /// Adds why the site gave no response.
    pub(crate) fn note_no_site_response(&self, cause: NoSiteResponse) {
        let cause = match cause {
            NoSiteResponse::AnswerLost => "no_answer",
            NoSiteResponse::RequestBroken => "request_broken",
            _ => "not_sent",
        };
        let mut state = self.state.lock();
        state.line.text("upstream_error", cause);
        state.note_upstream_time();
    }

    /// Records the status that the client gets.
    pub(crate) fn note_status(&self, status: StatusCode) {
        self.state.lock().status = status.as_u16();
    }
}

impl State {
    fn note_upstream_time(&mut self) {
        self.line.number("upstream_ms", self.started.elapsed().as_millis() as u64);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let State { line, started, time, outcome, status, sent_bytes, .. } = self.state.get_mut();
        let duration = started.elapsed();
        let time = match time {
            Some(millis) => Timestamp::from_millisecond(*millis as i64),
            None => Timestamp::try_from(SystemTime::now() - duration),
        };
        let room = jiff::fmt::StdIoWrite(&mut line.0[TIME_OFFSET..LINE_START.len() - 1]);
        // Only a year of more than four digits does not fit.
        let _ = TIME_PRINTER.print_timestamp(&time.unwrap_or_default(), room);

        line.number("status", (*status).into());
        line.number("bytes", *sent_bytes);
        line.number("duration_ms", duration.as_millis() as u64);
        match outcome {
            Outcome::Decided(verdict) => write_verdict(line, verdict),
            Outcome::Malformed => write_reason(line, false, "malformed"),
            Outcome::Undecided if *status == CLIENT_HUNG_UP => {
                write_reason(line, false, "abandoned")
            }
            Outcome::Undecided => write_reason(line, false, "undecided"),
        }
        line.0.extend_from_slice(b"}\n");
        self.log.push(&line.0);
    }
}

fn shortened(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

fn write_reason(line: &mut JsonMembers, is_allowed: bool, reason: &str) {
    line.json("allowed", if is_allowed { "true" } else { "false" });
    line.text("reason", reason);
}

fn write_verdict(line: &mut JsonMembers, verdict: &Verdict) {
    write_reason(line, verdict.is_allowed(), verdict.reason().name());
    if let Some(rule) = verdict.rule() {
        line.text("rule", rule);
    }
    if let Some(reference) = verdict.reference() {
        line.text("reference", &reference.to_string());
    }
    line.list("flagged", verdict.flagged());
    line.list("shadow_refused", verdict.shadow_refused());
}

impl hyper::body::Body for LoggedBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            self.entry.state.lock().sent_bytes += data.len() as u64;
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
