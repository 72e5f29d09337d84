//! Tidegate's own answers: a page for a browser, a status for gRPC, and `application/problem+json`
//! for others.

use bytes::Bytes;
use http::header::{ACCEPT, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Serialize, Serializer};
use smallvec::SmallVec;
use tidegate_core::decide::Verdict;
use tidegate_core::policy::{Policy, RefusalPages};

use super::rejection::Rejection;
use super::wording::Language;

/// The content type of a page.
pub const HTML: &str = "text/html; charset=utf-8";
/// The content type of JSON.
pub const JSON: &str = "application/json";
const GRPC: &str = "application/grpc";
const PROBLEM: &str = "application/problem+json";
const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
const GRPC_ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// Who will read an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// A client that accepts `text/html`.
    Browser(Language),
    /// A client that speaks gRPC.
    Grpc,
    /// Any other client.
    Program,
}

/// The members of an `application/problem+json` body (RFC 9457) after its type, title and status.
#[derive(Serialize)]
struct ProblemDetails<'a> {
    detail: &'a str,
    #[serde(
        rename = "violated-policies",
        skip_serializing_if = "<[_]>::is_empty",
        serialize_with = "as_list"
    )]
    violated: SmallVec<&'a str, 2>,
    #[serde(flatten)]
    verdict: Option<&'a Verdict>,
}

impl Audience {
    /// Returns the audience of a request with these headers, for a front end that cannot carry gRPC.
    pub fn of(headers: &HeaderMap) -> Self {
        let mut accepted =
            headers.get_all(ACCEPT).iter().flat_map(|line| line.as_bytes().windows(9));
        if accepted.any(|text| text.eq_ignore_ascii_case(b"text/html")) {
            Self::Browser(Language::of(headers))
        } else {
            Self::Program
        }
    }

    /// Returns the audience of a request with these headers, for a front end that can carry gRPC.
    pub fn or_grpc(headers: &HeaderMap) -> Self {
        let is_grpc = headers
            .get(CONTENT_TYPE)
            .is_some_and(|value| value.as_bytes().starts_with(GRPC.as_bytes()));
        if is_grpc { Self::Grpc } else { Self::of(headers) }
    }

    /// Returns the answer to a refused request: the rule's own, or the built-in one.
    pub fn refusal(self, verdict: &Verdict, policy: &Policy) -> Response<Bytes> {
        let pages = verdict.rule().and_then(|name| policy.rule(name)).map(|rule| rule.pages());
        let custom_page = pages.and_then(|pages| match self {
            Self::Browser(_) => pages.html.as_ref(),
            Self::Program => pages.json.as_ref(),
            Self::Grpc => None,
        });
        let mut response = match custom_page {
            Some(page) => {
                let is_json = self == Self::Program;
                let content_type = if is_json { JSON } else { HTML };
                let no_wait = if is_json { "null" } else { "" };
                let wait =
                    verdict.retry_after_secs().map_or(no_wait.into(), |wait| wait.to_string());
                let reference =
                    verdict.reference().map(|code| code.to_string()).unwrap_or_default();
                whole(
                    verdict.status(),
                    content_type,
                    page.replace(RefusalPages::RETRY_AFTER, &wait)
                        .replace(RefusalPages::REFERENCE, &reference),
                )
            }
            None if let Self::Browser(language) = self => {
                whole(verdict.status(), HTML, language.refusal_page(verdict))
            }
            None => self.for_program(
                verdict.status(),
                &Language::English.refusal(verdict),
                Some(verdict),
            ),
        };
        verdict.write_headers(response.headers_mut());
        response
    }

    /// Returns the answer to a request that gets no decision, or no response from the site.
    pub fn rejection(self, rejection: &Rejection) -> Response<Bytes> {
        let mut response = if let Self::Browser(language) = self {
            whole(rejection.status, HTML, language.error_page(rejection))
        } else {
            let mut detail = format!("{rejection}.");
            if let Some(first_letter) = detail.get_mut(..1) {
                first_letter.make_ascii_uppercase();
            }
            self.for_program(rejection.status, &detail, None)
        };
        if rejection.is_busy {
            response.headers_mut().insert(RETRY_AFTER, Rejection::BUSY_WAIT_SECONDS.into());
        }
        response
    }

    /// Returns a response that tells `detail` to a client that is no browser.
    fn for_program(
        self,
        status: StatusCode,
        detail: &str,
        verdict: Option<&Verdict>,
    ) -> Response<Bytes> {
        if self == Self::Grpc {
            return grpc_status(status, detail, verdict);
        }
        let kind =
            if status == StatusCode::TOO_MANY_REQUESTS { QUOTA_EXCEEDED } else { "about:blank" };
        let title = status.canonical_reason().unwrap_or_default();
        let standings = verdict.iter().flat_map(|verdict| verdict.standings());
        let violated = standings.map(|standing| standing.rule()).collect();

        // These members need no escaping, and looking for any would be much of a refusal's cost.
        let mut body = Vec::with_capacity(512);
        for piece in
            [r#"{"type":""#, kind, r#"","title":""#, title, r#"","status":"#, status.as_str()]
        {
            body.extend_from_slice(piece.as_bytes());
        }
        let rest = body.len();
        serde_json::to_writer(&mut body, &ProblemDetails { detail, violated, verdict })
            .expect("a problem has only string keys");
        // The brace that opens the other members becomes the comma before them.
        body[rest] = b',';
        whole(status, PROBLEM, body)
    }
}

fn as_list<S: Serializer>(names: &[&str], serializer: S) -> Result<S::Ok, S::Error> {
    names.serialize(serializer)
}

/// Returns a response with all of its `body`, and a header that forbids caching it.
pub fn whole(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.reserve(12);
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// Returns the HTTP status that stands for a gRPC error in the headers of `response`. With no such
/// error, it returns the response's own status.
pub(crate) fn status_of<B>(response: &Response<B>) -> StatusCode {
    match response.headers().get("grpc-status").map(HeaderValue::as_bytes) {
        None | Some(b"0") => response.status(),
        Some(b"16") => StatusCode::UNAUTHORIZED,
        Some(b"7") => StatusCode::FORBIDDEN,
        Some(b"5") => StatusCode::NOT_FOUND,
        Some(b"8") => StatusCode::TOO_MANY_REQUESTS,
        Some(b"14") => StatusCode::SERVICE_UNAVAILABLE,
        Some(b"4") => StatusCode::GATEWAY_TIMEOUT,
        Some(b"2" | b"13" | b"15") => StatusCode::INTERNAL_SERVER_ERROR,
        Some(_) => StatusCode::BAD_REQUEST,
    }
}

/// Returns a gRPC error whose code stands for the HTTP `status`.
fn grpc_status(status: StatusCode, detail: &str, verdict: Option<&Verdict>) -> Response<Bytes> {
    let code: u16 = match status.as_u16() {
        429 => 8,
        401 => 16,
        403 => 7,
        503 => 14,
        500.. => 13,
        _ => 3,
    };
    let mut response = whole(StatusCode::OK, GRPC, Bytes::new());
    let headers = response.headers_mut();
    headers.insert("grpc-status", code.into());
    let message = utf8_percent_encode(detail, GRPC_ESCAPED).to_string();
    headers.insert("grpc-message", message.parse().expect("it is printable ASCII"));
    if let Some(wait) = verdict.and_then(Verdict::retry_after) {
        headers.insert("grpc-retry-pushback-ms", (wait.as_millis() as u64).into());
    }
    response
}
